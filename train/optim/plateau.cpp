#include <spool/train/optim/plateau.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/ops/create/create.h>
#include <spool/train/optim/parameters.h>
#include <spool/train/state_transfer.h>

namespace spool::optim {

ReduceOnPlateau::ReduceOnPlateau(Optimizer& optimizer, const PlateauOptions& options)
    : optimizer_(&optimizer),
      options_(options),
      best_((options.maximize ? -1 : 1) * std::numeric_limits<double>::infinity()) {
  constexpr const char* op = "ReduceOnPlateau";
  detail::check_below_one(op, "factor", options.factor);
  detail::check_not_negative(op, "patience", options.patience);
  detail::check_not_negative(op, "threshold", options.threshold);
  detail::check_not_negative(op, "cooldown", options.cooldown);
  detail::check_not_negative(op, "min_rate", options.min_rate);
}

void ReduceOnPlateau::step(double metric) {
  if (optimizer_->group_count() == 0) {
    detail::fail("ReduceOnPlateau: its optimiser was moved; make this after the move");
  }
  const double margin = std::isfinite(best_) ? options_.threshold * std::abs(best_) : 0;
  if (options_.maximize ? metric > best_ + margin : metric < best_ - margin) {
    best_ = metric;
    stalls_ = 0;
  } else if (cooldown_ == 0) {
    ++stalls_;
  }
  if (cooldown_ > 0) --cooldown_;
  if (stalls_ <= options_.patience) return;

  for (std::int64_t group = 0; group < optimizer_->group_count(); ++group) {
    const double rate = optimizer_->learning_rate(group);
    const double lowered = std::max(rate * options_.factor, options_.min_rate);
    if (lowered < rate) optimizer_->set_learning_rate(lowered, group);
  }
  stalls_ = 0;
  cooldown_ = options_.cooldown;
}

TensorMap ReduceOnPlateau::state() const {
  return {{"best", tensor<double>({best_}, {})},
          {"stalls", tensor<std::int64_t>({stalls_}, {})},
          {"cooldown", tensor<std::int64_t>({cooldown_}, {})}};
}

SkippedState ReduceOnPlateau::load_state(const TensorMap& state, const LoadStateOptions& options) {
  const TensorMap loaded = this->state();
  SkippedState skipped = detail::write_state(loaded, state, options);
  const std::int64_t stalls = detail::read_count(loaded, "stalls");
  cooldown_ = detail::read_count(loaded, "cooldown");
  stalls_ = stalls;
  best_ = loaded.at("best").item<double>();
  return skipped;
}

}  // namespace spool::optim
