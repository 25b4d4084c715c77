// Losses over classes. Class indices without weights take the fused kernels; the other cases are
// built from log_softmax.
#include <limits>

#include <spool/autograd/record.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/core/op_scope.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/detail/lookup.h>
#include <spool/ops/loss/detail/shared.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/detail/gradient.h>
#include <spool/ops/softmax/softmax.h>

namespace spool {
namespace {

using namespace detail;

std::int64_t class_axis(const Tensor& scores) { return scores.rank() == 1 ? 0 : 1; }

/// A vector of one value for each class, shaped to broadcast against `scores`.
Tensor along_classes(const Tensor& vector, const Tensor& scores) {
  Shape shape = Shape::filled(scores.rank(), 1);
  shape[class_axis(scores)] = vector.numel();
  return reshape(vector, shape);
}

void check_scores(const char* op, const Tensor& scores, const Tensor& targets,
                  const Tensor& weight) {
  check_floating(op, "the input", scores);
  check_same_device(op, "the target tensor", targets, "the input", scores);
  if (scores.rank() == 0 || scores.size(class_axis(scores)) == 0) {
    fail("{}: the input has shape {}, and must be [N, C], [N, C, d...] or [C], with C above 0", op,
         scores.shape());
  }
  if (!weight.defined()) return;
  check_same_type(op, "the weight", weight, "the input", scores);
  if (const Shape expected{scores.size(class_axis(scores))}; weight.shape() != expected) {
    fail("{}: the weight has shape {}, but the input has {}, which needs {}", op, weight.shape(),
         scores.shape(), expected);
  }
}

CheckedIndices check_classes(const char* op, const Tensor& scores, const Tensor& targets,
                             std::int64_t ignore_index) {
  check_integer(op, "the target tensor", targets);
  Shape expected = scores.shape();
  expected.erase(class_axis(scores));
  if (targets.shape() != expected) {
    fail(
        "{}: the targets have shape {}, but the input has {}, which needs class indices of shape "
        "{}",
        op, targets.shape(), scores.shape(), expected);
  }
  return check_indices(
      op, "target", targets,
      {.limit = scores.size(class_axis(scores)), .can_ignore = true, .ignore_index = ignore_index});
}

/// The gradient of the fused op, from recorded ops.
Tensor recorded_gradient(const Classification& problem, const Tensor& incoming) {
  const Tensor logits = astype(problem.logits, incoming.dtype());
  const std::int64_t axis = class_axis(logits);
  const std::int64_t classes = problem.split.size;
  const Tensor targets = unsqueeze(problem.targets, axis);
  const Tensor counts = targets != problem.ignore_index;
  const Tensor numbers = along_classes(arange(classes, {.device = logits.device()}), logits);
  const Tensor wanted = astype(targets == numbers, logits.dtype()) * (1 - problem.smoothing) +
                        problem.smoothing / static_cast<double>(classes);
  // An ignored slice may hold anything, and must not send NaN back.
  const Tensor predicted = softmax(where(counts, logits, 0), axis);
  const Tensor error =
      balanced(Softmax::plain, predicted - wanted, predicted,
               [&](const Tensor& x) { return sum(x, {.axes = axis, .keepdims = true}); });
  const Tensor factor = incoming.rank() == 0 ? incoming : unsqueeze(incoming, axis);
  return astype(where(counts, error * factor, 0), problem.logits.dtype());
}

Tensor fused_cross_entropy(const Tensor& logits, const CheckedIndices& targets,
                           const CrossEntropyOptions& options) {
  const DType dtype = compute_dtype(logits.dtype());
  const Tensor losses = allocate(targets.indices.shape(), dtype, logits.device());
  const Classification problem{.logits = packed(logits),
                               .targets = targets.indices,
                               .statistics = allocate({2, losses.numel()}, losses),
                               .split = split_at(logits.shape(), class_axis(logits)),
                               .ignore_index = options.ignore_index,
                               .smoothing = options.label_smoothing};
  if (losses.numel() > 0) kernels_for(logits).cross_entropy(losses, problem);
  const LossReduction reduction{options.reduction, losses.numel() - targets.ignored};
  Tensor y = reduction.apply(losses);
  if (is_recorded(logits)) {
    const auto rule = [split = problem.split, ignore_index = problem.ignore_index,
                       smoothing = problem.smoothing, slope = reduction.slope()](Backward& tape) {
      Classification saved{tape.saved(0), tape.saved(1), tape.saved(2),
                           split,         ignore_index,  smoothing};
      if (grad_enabled()) return tape.set(0, recorded_gradient(saved, tape.grad() * slope));
      saved.logits = packed(saved.logits);
      Tensor dx = allocate(saved.logits.shape(), saved.logits);
      if (dx.numel() > 0) {
        kernels_for(dx).cross_entropy_backward(dx, {packed(tape.grad()), slope}, saved);
      }
      tape.set(0, std::move(dx));
    };
    record("cross_entropy", {logits}, y, rule).save(logits, problem.targets, problem.statistics);
  }
  return y;
}

/// factors * log_probs, where a factor of 0 silences a log probability of -inf.
Tensor weighted(const Tensor& factors, const Tensor& log_probs) {
  const Tensor impossible = log_probs == -std::numeric_limits<double>::infinity();
  return factors * where(logical_and(impossible, factors == 0), 0, log_probs);
}

/// The loss of class indices under `log_probs`. Without smoothing, `weight` may be unset.
Tensor likelihood_loss(const char* op, const Tensor& log_probs, const CheckedIndices& targets,
                       const Tensor& weight, const CrossEntropyOptions& options) {
  const std::int64_t axis = class_axis(log_probs);
  const bool has_ignored = targets.ignored > 0;
  const Tensor counts = has_ignored ? targets.indices != options.ignore_index : Tensor();
  const auto counted = [&](const Tensor& x) { return has_ignored ? where(counts, x, 0) : x; };
  const Tensor classes = counted(targets.indices);

  Tensor scores =
      counted(squeeze(take_checked(op, log_probs, unsqueeze(classes, axis), axis), axis));
  Tensor weights;
  if (weight.defined()) {
    weights = counted(
        reshape(take_checked(op, weight, reshape(classes, {classes.numel()}), 0), classes.shape()));
    scores = weighted(weights, scores);
  }
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    const Tensor kept = has_ignored ? where(unsqueeze(counts, axis), log_probs, 0) : log_probs;
    const Tensor spread = mean(weighted(along_classes(weight, kept), kept), {.axes = axis});
    scores = smoothing == 1 ? spread : scores * (1 - smoothing) + spread * smoothing;
  }
  if (options.reduction == Reduction::none) return 0 - scores;
  Tensor total = 0 - sum(scores);
  if (options.reduction == Reduction::sum) return total;
  const std::int64_t count = classes.numel() - targets.ignored;
  if (count == 0) return total + std::numeric_limits<double>::quiet_NaN();
  return weight.defined() ? total / sum(weights) : total / count;
}

Tensor probability_loss(const Tensor& logits, const Tensor& targets,
                        const CrossEntropyOptions& options) {
  if (targets.shape() != logits.shape() || targets.dtype() != logits.dtype()) {
    fail(
        "cross_entropy: floating targets are probabilities and must be {} {} like the logits, but "
        "are {} {}; class indices need an integer dtype",
        logits.dtype(), logits.shape(), targets.dtype(), targets.shape());
  }
  const std::int64_t axis = class_axis(logits);
  Tensor factors = widened(targets);
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    factors = factors * (1 - smoothing) + smoothing / static_cast<double>(logits.size(axis));
  }
  if (options.weight.defined()) factors = factors * along_classes(widened(options.weight), logits);
  const Tensor total =
      fused_pointwise("cross_entropy", PointwiseLoss::surprise, log_softmax(widened(logits), axis),
                      factors, {options.reduction, logits.numel() / logits.size(axis)});
  return options.reduction == Reduction::none ? sum(total, {.axes = axis}) : total;
}

Tensor class_loss(const char* op, const Tensor& logits, const Tensor& targets,
                  const CrossEntropyOptions& options) {
  const CheckedIndices classes = check_classes(op, logits, targets, options.ignore_index);
  if (!options.weight.defined()) {
    const bool is_readable = kernels_for(logits).reads_half_precision();
    return fused_cross_entropy(is_readable ? logits : widened(logits), classes, options);
  }
  const std::int64_t axis = class_axis(logits);
  Tensor scores = widened(logits);
  if (classes.ignored > 0) {
    scores = where(unsqueeze(classes.indices != options.ignore_index, axis), scores, 0);
  }
  return likelihood_loss(op, log_softmax(scores, axis), classes, widened(options.weight), options);
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets,
                     const CrossEntropyOptions& options) {
  const char* op = "cross_entropy";
  const OpScope scope(op);
  check_scores(op, logits, targets, options.weight);
  check_fraction("cross_entropy", "label_smoothing", options.label_smoothing);
  const Tensor loss = is_floating(targets.dtype()) ? probability_loss(logits, targets, options)
                                                   : class_loss(op, logits, targets, options);
  return scope.checked(astype(loss, logits.dtype()), logits, targets);
}

Tensor nll_loss(const Tensor& log_probs, const Tensor& targets, const NllLossOptions& options) {
  const char* op = "nll_loss";
  const OpScope scope(op);
  check_scores(op, log_probs, targets, options.weight);
  const CheckedIndices classes = check_classes(op, log_probs, targets, options.ignore_index);
  return scope.checked(
      astype(
          likelihood_loss(op, widened(log_probs), classes, widened(options.weight),
                          {.reduction = options.reduction, .ignore_index = options.ignore_index}),
          log_probs.dtype()),
      log_probs, targets);
}

}  // namespace spool
