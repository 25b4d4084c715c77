// Losses over classes. Class indices without weights take the fused kernels; the other cases are
// built from log_softmax.
#include <array>
#include <limits>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/index/detail/lookup.h>
#include <spool/ops/loss/detail/shared.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/detail/op.h>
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

/// The parameters of cross entropy against class indices.
struct CrossEntropy {
  using Parameters = CrossEntropy;
  static constexpr const char* name = "cross_entropy";
  Reduction reduction;
  std::int64_t ignore_index;
  double smoothing;

  Classification problem(const Tensor& logits, const Tensor& targets,
                         const Tensor& statistics) const {
    return {packed(logits), targets,  statistics, split_at(logits.shape(), class_axis(logits)),
            ignore_index,   smoothing};
  }
};

struct CrossEntropyBackwardOp : CrossEntropy {
  Tensor forward(const Tensor& g, const Tensor& logits, const Tensor& targets,
                 const Tensor& statistics, const Operand& count) const {
    Tensor dx = allocate(logits.shape(), logits);
    if (dx.numel() > 0) {
      kernels_for(dx).cross_entropy_backward(dx, {packed(g), reduction_slope(reduction, count)},
                                             problem(logits, targets, statistics));
    }
    return dx;
  }

  Tensor composite(const Tensor& g, const Tensor& logits, const Tensor& targets,
                   const Tensor& /*statistics*/, const Operand& count) const {
    const std::int64_t axis = class_axis(logits);
    const std::int64_t classes = logits.size(axis);
    const Tensor labels = unsqueeze(targets, axis);
    const Tensor counts = labels != ignore_index;
    const Tensor numbers = along_classes(arange(classes, {.device = logits.device()}), logits);
    const Tensor wanted = astype(labels == numbers, g.dtype()) * (1 - smoothing) +
                          smoothing / static_cast<double>(classes);
    // An ignored slice may hold anything, and must not send NaN back.
    const Tensor predicted = softmax(where(counts, widened(logits), 0), axis);
    const Tensor error =
        with_dominant_recomputed(Softmax::plain, predicted - wanted, predicted, AlongAxis{axis});
    const Tensor factor =
        (g.rank() == 0 ? g : unsqueeze(g, axis)) * reduction_slope(reduction, count);
    return astype(where(counts, error * factor, 0), logits.dtype());
  }
};

/// `count` is the number of targets that are not ignored. The result has the compute dtype.
struct CrossEntropyOp : CrossEntropy {
  static constexpr std::size_t by_products = 1;
  using Results = std::array<Tensor, 2>;

  Results forward(const Tensor& logits, const Tensor& targets, const Operand& count) const {
    const Tensor losses = allocate(targets.shape(), compute_dtype(logits.dtype()), logits.device());
    const Tensor statistics = allocate({2, losses.numel()}, losses);
    if (losses.numel() > 0)
      kernels_for(logits).cross_entropy(losses, problem(logits, targets, statistics));
    return {reduce_losses(losses, reduction, count), statistics};
  }
  static void save(Node& node, const Results& results, const Tensor& logits, const Tensor& targets,
                   const Operand& count) {
    node.save(logits, targets, results[1], count);
  }
  void vjp(Backward& tape) const {
    tape.set(0, apply(CrossEntropyBackwardOp{*this}, tape.grad(), tape.saved(0), tape.saved(1),
                      tape.saved(2), tape.saved_operand(3)));
  }
  void sparsity(Sparsity& pattern) const {
    if (reduction != Reduction::none) return pattern.add_dense();
    const std::int64_t axis = class_axis(pattern.tangent());
    pattern.add(squeeze(AlongAxis{axis}.unions(pattern, pattern.tangent()), axis));
  }
};

/// factors * log_probs, with 0 * -inf taken as 0.
Tensor weighted(const Tensor& factors, const Tensor& log_probs) {
  const Tensor impossible = log_probs == -std::numeric_limits<double>::infinity();
  return factors * where(logical_and(impossible, factors == 0), 0, log_probs);
}

/// `total` over the number of targets that count, or over their weights if those are set, where the
/// host does not know that number. With none it is NaN, and has gradient 0.
Tensor mean_over(const Tensor& counts, const Tensor& total, const Tensor& weights = {}) {
  const Tensor count = sum(astype(counts, DType::float64));
  const Tensor is_empty = count == 0;
  const Tensor divisor = weights.defined() ? sum(weights) : astype(count, total.dtype());
  return where(is_empty, std::numeric_limits<double>::quiet_NaN(),
               total / where(is_empty, 1, divisor));
}

/// The loss of class indices under `log_probs`. Without smoothing, `weight` may be unset.
Tensor likelihood_loss(const char* op, const Tensor& log_probs, const CheckedIndices& targets,
                       const Tensor& weight, const CrossEntropyOptions& options) {
  const std::int64_t axis = class_axis(log_probs);
  const bool has_ignored = targets.ignored != 0;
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
  if (!targets.ignored) return mean_over(counts, total, weights);
  const std::int64_t count = classes.numel() - *targets.ignored;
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
  const Tensor total = fused_pointwise("cross_entropy", {PointwiseLoss::soft_nll},
                                       log_softmax(widened(logits), axis), factors,
                                       options.reduction, logits.numel() / logits.size(axis));
  return options.reduction == Reduction::none ? sum(total, {.axes = axis}) : total;
}

Tensor class_loss(const char* op, const Tensor& logits, const Tensor& targets,
                  const CrossEntropyOptions& options) {
  const CheckedIndices classes = check_classes(op, logits, targets, options.ignore_index);
  if (!options.weight.defined()) {
    const bool is_readable = kernels_for(logits).reads_half_precision();
    const bool divides_later = options.reduction == Reduction::mean && !classes.ignored;
    const CrossEntropyOp fused{{divides_later ? Reduction::sum : options.reduction,
                                options.ignore_index, options.label_smoothing}};
    const Tensor loss = apply(fused, is_readable ? logits : widened(logits), classes.indices,
                              Operand(targets.numel() - classes.ignored.value_or(0)))[0];
    return divides_later ? mean_over(classes.indices != options.ignore_index, loss) : loss;
  }
  const std::int64_t axis = class_axis(logits);
  Tensor scores = widened(logits);
  if (classes.ignored != 0) {
    scores = where(unsqueeze(classes.indices != options.ignore_index, axis), scores, 0);
  }
  return likelihood_loss(op, log_softmax(scores, axis), classes, widened(options.weight), options);
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets,
                     const CrossEntropyOptions& options) {
  const char* op = "cross_entropy";
  if (const Autocaster cast{op}) {
    CrossEntropyOptions converted = options;
    converted.weight = cast(options.weight);
    return cross_entropy(cast(logits), cast(targets), converted);
  }
  check_scores(op, logits, targets, options.weight);
  check_fraction("cross_entropy", "label_smoothing", options.label_smoothing);
  return compose(op, {logits, targets}, [&] {
    const Tensor loss = is_floating(targets.dtype()) ? probability_loss(logits, targets, options)
                                                     : class_loss(op, logits, targets, options);
    return astype(loss, logits.dtype());
  });
}

Tensor nll_loss(const Tensor& log_probs, const Tensor& targets, const NllLossOptions& options) {
  const char* op = "nll_loss";
  if (const Autocaster cast{op}) {
    NllLossOptions converted = options;
    converted.weight = cast(options.weight);
    return nll_loss(cast(log_probs), targets, converted);
  }
  check_scores(op, log_probs, targets, options.weight);
  return compose(op, {log_probs, targets}, [&] {
    const CheckedIndices classes = check_classes(op, log_probs, targets, options.ignore_index);
    const Tensor loss =
        likelihood_loss(op, widened(log_probs), classes, widened(options.weight),
                        {.reduction = options.reduction, .ignore_index = options.ignore_index});
    return astype(loss, log_probs.dtype());
  });
}

}  // namespace spool
