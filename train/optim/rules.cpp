// From each optimiser's options to the rule that its kernel applies.
#include <cmath>

#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/ops/optim/detail/kernels.h>
#include <spool/train/optim/optim.h>
#include <spool/train/optim/parameters.h>

namespace spool::optim {
namespace {

using detail::check_not_negative;
using detail::fail;

constexpr const char* sgd_averages[] = {"momentum_buffer"};
constexpr const char* adam_averages[] = {"exp_avg", "exp_avg_sq"};

detail::StepRule sgd_rule(const SgdOptions& options, const SgdGroupOptions& group = {}) {
  const double momentum = group.momentum.value_or(options.momentum);
  const double decay = group.weight_decay.value_or(options.weight_decay);
  const bool nesterov = group.nesterov.value_or(options.nesterov);
  check_not_negative("Sgd", "momentum", momentum);
  check_not_negative("Sgd", "weight_decay", decay);
  if (nesterov && momentum == 0) fail("Sgd: nesterov needs a momentum above 0");
  return {.average_names = std::span(sgd_averages, momentum != 0 ? 1 : 0),
          .keeps_to_rows = momentum == 0 && decay == 0,
          .kernel = [=](const detail::Updates& updates, double rate) {
            detail::backend(updates.device).optim.sgd(updates, {rate, momentum, decay, nesterov});
          }};
}

struct AdamKind {
  const char* name;
  bool decouples_decay = false;
  bool is_sparse = false;
};

constexpr AdamKind adam{.name = "Adam"};
constexpr AdamKind adam_w{.name = "AdamW", .decouples_decay = true};
constexpr AdamKind sparse_adam{.name = "SparseAdam", .is_sparse = true};

template <class Options>
detail::StepRule adam_rule(const AdamKind& kind, const Options& options,
                           const AdamGroupOptions& group = {}) {
  const double decay = group.weight_decay.value_or(options.weight_decay);
  const detail::AdamRule rule{.rate = 0,
                              .beta1 = group.beta1.value_or(options.beta1),
                              .beta2 = group.beta2.value_or(options.beta2),
                              .eps = group.eps.value_or(options.eps),
                              .weight_decay = kind.decouples_decay ? 0 : decay,
                              .decoupled_decay = kind.decouples_decay ? decay : 0,
                              .corrects_eps = kind.is_sparse};
  detail::check_below_one(kind.name, "beta1", rule.beta1);
  detail::check_below_one(kind.name, "beta2", rule.beta2);
  check_not_negative(kind.name, "eps", rule.eps);
  check_not_negative(kind.name, "weight_decay", decay);
  return {.average_names = adam_averages,
          .keeps_to_rows = kind.is_sparse,
          .kernel = [rule](const detail::Updates& updates, double rate) {
            detail::AdamRule at_rate = rule;
            at_rate.rate = rate;
            detail::backend(updates.device).optim.adam(updates, at_rate);
          }};
}

}  // namespace

Sgd::Sgd(TensorList parameters, const SgdOptions& options)
    : Optimizer("Sgd", parameters, options.learning_rate, sgd_rule(options)), options_(options) {}

std::int64_t Sgd::add_group(TensorList parameters, const SgdGroupOptions& options) {
  return append_group(parameters, options.learning_rate.value_or(options_.learning_rate),
                      sgd_rule(options_, options));
}

Adam::Adam(TensorList parameters, const AdamOptions& options)
    : Optimizer(adam.name, parameters, options.learning_rate, adam_rule(adam, options)),
      options_(options) {}

std::int64_t Adam::add_group(TensorList parameters, const AdamGroupOptions& options) {
  return append_group(parameters, options.learning_rate.value_or(options_.learning_rate),
                      adam_rule(adam, options_, options));
}

AdamW::AdamW(TensorList parameters, const AdamWOptions& options)
    : Optimizer(adam_w.name, parameters, options.learning_rate, adam_rule(adam_w, options)),
      options_(options) {}

std::int64_t AdamW::add_group(TensorList parameters, const AdamGroupOptions& options) {
  return append_group(parameters, options.learning_rate.value_or(options_.learning_rate),
                      adam_rule(adam_w, options_, options));
}

SparseAdam::SparseAdam(TensorList parameters, const AdamOptions& options)
    : Optimizer(sparse_adam.name, parameters, options.learning_rate,
                adam_rule(sparse_adam, options)),
      options_(options) {}

std::int64_t SparseAdam::add_group(TensorList parameters, const AdamGroupOptions& options) {
  return append_group(parameters, options.learning_rate.value_or(options_.learning_rate),
                      adam_rule(sparse_adam, options_, options));
}

}  // namespace spool::optim
