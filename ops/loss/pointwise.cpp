// Losses that compare element by element.
#include <cfloat>
#include <cmath>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/kernel_call.h>
#include <spool/core/layout.h>
#include <spool/ops/elementwise/activation.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/loss/detail/shared.h>
#include <spool/ops/loss/distance.h>
#include <spool/ops/reduce/reduce.h>

namespace spool {
namespace {

using namespace detail;

/// max(log(p), least_log_probability), with gradient 0 and not NaN at p = 0.
Tensor limited_log(const Tensor& p) {
  const Tensor is_limited = log(detach(p)) < least_log_probability;
  return where(is_limited, least_log_probability, log(where(is_limited, 1, p)));
}

/// A computed probability of 1 may be a rounded sigmoid, whose slope can be as large as p (1 - p)
/// at the next representable p below 1. Dividing by less than that would give the logit a huge
/// gradient.
EndpointVariance endpoint_variance(const Tensor& probabilities) {
  if (probabilities.is_leaf()) return {};
  switch (probabilities.dtype()) {
    case DType::bfloat16: return {.at_one = 0x1p-8};
    case DType::float16: return {.at_one = 0x1p-11};
    case DType::float32: return {.at_one = 0x1p-24};
    default: return {};
  }
}

/// The derivatives of each loss, from recorded ops.
Tensor slope_for_prediction(PointwiseLoss kind, const Tensor& x, const Tensor& target,
                            const EndpointVariance& endpoints) {
  if (kind.formula == PointwiseLoss::squared_error) return 2 * (x - target);
  if (kind.formula == PointwiseLoss::absolute_error) return sign(x - target);
  if (kind.formula == PointwiseLoss::huber) return clamp(x - target, -kind.delta, kind.delta);
  if (kind.formula == PointwiseLoss::soft_nll) return -target;
  if (kind.formula == PointwiseLoss::binary_with_logits) {
    return (1 - target) * sigmoid(x) - target * sigmoid(-x);
  }
  const double least = x.dtype() == DType::float32 ? FLT_MIN : DBL_MIN;
  const Tensor variance = where(x == 1, endpoints.at_one, maximum(x * (1 - x), least));
  return (x - target) / where(x == 0, endpoints.at_zero, variance);
}

Tensor slope_for_target(PointwiseLoss kind, const Tensor& x, const Tensor& target) {
  if (kind.formula == PointwiseLoss::soft_nll)
    return where(logical_and(isinf(x), target == 0), 0, -x);
  if (kind.formula == PointwiseLoss::binary_with_logits) return -x;
  if (kind.formula == PointwiseLoss::binary) return limited_log(1 - x) - limited_log(x);
  return slope_for_prediction(kind, target, x, {});  // The others are symmetric.
}

struct PointwiseKernel {
  static constexpr std::size_t outputs = 1;
  static constexpr bool tiles_exactly = true;
  PointwiseLoss kind;
  double slope = 1;
  EndpointVariance endpoints = {};

  void operator()(const Tensor& losses, const Tensor& x, const Tensor& targets) const {
    kernels_for(x).pointwise(kind, losses, x, targets);
  }
  /// g has an element for each loss, or just one.
  void operator()(const Tensor& dx, const Tensor& g, const Tensor& x, const Tensor& targets) const {
    kernels_for(x).pointwise_backward(kind, dx, {g, slope}, x, targets, endpoints);
  }
  static auto cuts(const Tensor& out, const auto&... in) {
    const Cut cut = cut_anywhere(out.shape());
    return std::array{cut, (in.numel() == 1 ? Cut::whole : cut)...};
  }
};

/// The parameters of a loss that compares element by element.
struct Pointwise {
  static constexpr bool is_transparent = true;
  const char* name;
  PointwiseLoss kind;
  Reduction reduction;
  std::int64_t count;
  EndpointVariance endpoints;

  double slope() const { return reduction_slope(reduction, count); }
};

struct PointwiseBackwardOp : Pointwise {
  Tensor forward(const Tensor& g, const Tensor& x, const Tensor& targets) const {
    Tensor dx = allocate(x.shape(), x);
    if (x.numel() > 0) {
      run_kernel(name, PointwiseKernel{kind, slope(), endpoints}, dx, packed(g), packed(x),
                 packed(targets));
    }
    return dx;
  }
  Tensor composite(const Tensor& g, const Tensor& x, const Tensor& targets) const {
    return g * slope() * slope_for_prediction(kind, x, targets, endpoints);
  }
};

struct PointwiseOp : Pointwise {
  Tensor forward(const Tensor& x, const Tensor& targets) const {
    const Tensor losses = allocate(x.shape(), x);
    if (x.numel() > 0) run_kernel(name, PointwiseKernel{kind}, losses, packed(x), packed(targets));
    return reduce_losses(losses, reduction, count);
  }
  static void save(Node& node, const Tensor& /*y*/, const Tensor& x, const Tensor& targets) {
    node.save(x, targets);
  }
  void vjp(Backward& tape) const {
    const Tensor& x = tape.saved(0);
    const Tensor& targets = tape.saved(1);
    if (tape.needs(1)) tape.set(1, tape.grad() * slope() * slope_for_target(kind, x, targets));
    if (tape.needs(0)) tape.set(0, apply(PointwiseBackwardOp{*this}, tape.grad(), x, targets));
  }
  void sparsity(Sparsity& pattern) const {
    reduction == Reduction::none ? pattern.add_elementwise() : pattern.add_dense();
  }
};

Tensor is_probability(const Tensor& p) { return logical_and(p >= 0, p <= 1); }
Tensor has_improper(const Tensor& p) { return logical_not(all(is_probability(p))); }

void check_probabilities(const Tensor& x) {
  const Tensor p = detach(x);
  const Tensor is_valid = is_probability(p);
  if (all(is_valid).item<bool>()) return;
  const auto first = argmin(is_valid).item<std::int64_t>();
  fail(
      "binary_cross_entropy: the probability {} at position {} is outside [0, 1]; for logits use "
      "binary_cross_entropy_with_logits",
      view(packed(p), {}, {}, first).item<double>(), unravel_index(first, p.shape()));
}

void check_pointwise(const char* op, const Tensor& predictions, const Tensor& targets) {
  check_floating(op, "the input", predictions);
  check_same_device(op, "the target tensor", targets, "the input", predictions);
  if (is_complex(targets.dtype())) {
    fail("{}: the targets are {}, and must be real", op, targets.dtype());
  }
  if (targets.shape() != predictions.shape()) {
    fail("{}: the targets have shape {}, but the input has {}; they must be equal", op,
         targets.shape(), predictions.shape());
  }
}

Tensor pointwise_loss(const char* op, PointwiseLoss kind, const Tensor& predictions,
                      const Tensor& targets, const LossOptions& options) {
  check_pointwise(op, predictions, targets);
  // The predictions are not converted first, since endpoint_variance needs their own dtype.
  const DType result_dtype = Autocaster(op).dtype_for(predictions.dtype());
  return compose(op, {predictions, targets}, [&] {
    if (kind.formula == PointwiseLoss::binary)
      check_values(op, predictions, check_probabilities, has_improper);
    const DType dtype = compute_dtype(predictions.dtype());
    const Tensor y =
        fused_pointwise(op, kind, astype(predictions, dtype), astype(targets, dtype),
                        options.reduction, predictions.numel(), endpoint_variance(predictions));
    return astype(y, result_dtype);
  });
}

}  // namespace

Tensor detail::fused_pointwise(const char* op, PointwiseLoss kind, const Tensor& x,
                               const Tensor& targets, Reduction reduction, std::int64_t count,
                               const EndpointVariance& endpoints) {
  return apply(PointwiseOp{{op, kind, reduction, count, endpoints}}, x, targets);
}

Tensor mse_loss(const Tensor& predictions, const Tensor& targets, const LossOptions& options) {
  return pointwise_loss("mse_loss", {PointwiseLoss::squared_error}, predictions, targets, options);
}

Tensor l1_loss(const Tensor& predictions, const Tensor& targets, const LossOptions& options) {
  return pointwise_loss("l1_loss", {PointwiseLoss::absolute_error}, predictions, targets, options);
}

Tensor huber_loss(const Tensor& predictions, const Tensor& targets,
                  const HuberLossOptions& options) {
  if (!std::isfinite(options.delta) || options.delta <= 0) {
    fail("huber_loss: delta is {}, but must be finite and positive", options.delta);
  }
  return pointwise_loss("huber_loss", {PointwiseLoss::huber, options.delta}, predictions, targets,
                        {.reduction = options.reduction});
}

Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& targets,
                            const LossOptions& options) {
  return pointwise_loss("binary_cross_entropy", {PointwiseLoss::binary}, probabilities, targets,
                        options);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        const LossOptions& options) {
  return pointwise_loss("binary_cross_entropy_with_logits", {PointwiseLoss::binary_with_logits},
                        logits, targets, options);
}

}  // namespace spool
