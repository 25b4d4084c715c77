#include <spool/train/optim/schedule.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/train/optim/parameters.h>

namespace spool::optim {
namespace {

using detail::check_not_negative;
using detail::fail;

template <class Number>
void check_positive(const char* op, const char* name, Number value) {
  if (!(value > 0)) fail("{}: {} is {}, but must be positive", op, name, value);
}

/// Half a cosine: `from` at progress 0, and `to` from progress 1 on.
double cosine_between(double from, double to, double progress) {
  if (progress >= 1) return to;
  return to + (from - to) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace

Schedule::Schedule(double rate) : rate_at_([rate](std::int64_t) { return rate; }) {
  check_not_negative("Schedule", "the learning rate", rate);
}

double Schedule::operator()(std::int64_t step) const {
  if (step < 0) fail("Schedule: the step is {}, but cannot be negative", step);
  const double rate = rate_at_(step);
  if (!std::isfinite(rate) || rate < 0) {
    fail("Schedule: the rate at step {} is {}, but must be finite and at least 0", step, rate);
  }
  return rate;
}

Schedule step_decay(double rate, std::int64_t period, double factor) {
  check_not_negative("step_decay", "the rate", rate);
  check_positive("step_decay", "the period", period);
  check_not_negative("step_decay", "the factor", factor);
  return [=](std::int64_t step) {
    const std::int64_t whole_periods = step / period;
    return rate * std::pow(factor, whole_periods);
  };
}

Schedule multi_step_decay(double rate, std::vector<std::int64_t> milestones, double factor) {
  check_not_negative("multi_step_decay", "the rate", rate);
  check_not_negative("multi_step_decay", "the factor", factor);
  for (const auto step : milestones) check_not_negative("multi_step_decay", "a milestone", step);
  std::ranges::sort(milestones);
  return [rate, factor, milestones = std::move(milestones)](std::int64_t step) {
    return rate * std::pow(factor, std::ranges::upper_bound(milestones, step) - milestones.begin());
  };
}

Schedule exponential_decay(double rate, double factor) {
  check_not_negative("exponential_decay", "the rate", rate);
  check_not_negative("exponential_decay", "the factor", factor);
  return step_decay(rate, 1, factor);
}

Schedule linear_decay(double rate, std::int64_t steps, double final_rate) {
  check_not_negative("linear_decay", "the rate", rate);
  check_positive("linear_decay", "the number of steps", steps);
  check_not_negative("linear_decay", "the final rate", final_rate);
  return [=](std::int64_t step) {
    return std::lerp(rate, final_rate, double(std::min(step, steps)) / double(steps));
  };
}

Schedule polynomial_decay(double rate, std::int64_t steps, double power) {
  check_not_negative("polynomial_decay", "the rate", rate);
  check_positive("polynomial_decay", "the number of steps", steps);
  check_positive("polynomial_decay", "the power", power);
  return [=](std::int64_t step) {
    return rate * std::pow(1 - double(std::min(step, steps)) / double(steps), power);
  };
}

Schedule cosine_decay(double rate, std::int64_t steps, double final_rate) {
  check_not_negative("cosine_decay", "the rate", rate);
  check_positive("cosine_decay", "the number of steps", steps);
  check_not_negative("cosine_decay", "the final rate", final_rate);
  return [=](std::int64_t step) {
    return cosine_between(rate, final_rate, double(step) / double(steps));
  };
}

Schedule linear_warmup(std::int64_t steps, Schedule then) {
  if (steps < 0) fail("linear_warmup: the number of steps is {}, but cannot be negative", steps);
  return [steps, then = std::move(then)](std::int64_t step) {
    return step < steps ? then(0) * double(step + 1) / double(steps) : then(step - steps);
  };
}

Schedule cosine_restarts(double rate, std::int64_t period, const RestartOptions& options) {
  check_not_negative("cosine_restarts", "the rate", rate);
  check_positive("cosine_restarts", "the period", period);
  check_positive("cosine_restarts", "growth", options.growth);
  check_not_negative("cosine_restarts", "the final rate", options.final_rate);
  return [=](std::int64_t step) {
    auto length = double(period);
    auto elapsed = double(options.growth == 1 ? step % period : step);
    while (elapsed >= length) elapsed -= std::exchange(length, length * double(options.growth));
    return cosine_between(rate, options.final_rate, elapsed / length);
  };
}

Schedule one_cycle(double peak, std::int64_t steps, const OneCycleOptions& options) {
  check_not_negative("one_cycle", "the peak", peak);
  check_positive("one_cycle", "the number of steps", steps);
  check_positive("one_cycle", "initial_divisor", options.initial_divisor);
  check_positive("one_cycle", "final_divisor", options.final_divisor);
  detail::check_fraction("one_cycle", "warmup_fraction", options.warmup_fraction);
  const double first_rate = peak / options.initial_divisor;
  const double last_rate = first_rate / options.final_divisor;
  const double peak_step = options.warmup_fraction * double(steps) - 1;
  return [=](std::int64_t step) {
    const auto now = static_cast<double>(std::min(step, steps - 1));
    if (now == peak_step) return peak;
    if (now < peak_step) return cosine_between(first_rate, peak, now / peak_step);
    return cosine_between(peak, last_rate, (now - peak_step) / (double(steps - 1) - peak_step));
  };
}

}  // namespace spool::optim
