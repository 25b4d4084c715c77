#include <spool/train/optim/clip.h>

#include <cmath>
#include <optional>

#include <spool/autograd/convert.h>
#include <spool/autograd/grad_mode.h>
#include <spool/autograd/leaf.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/detail/map.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/optim/detail/step.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/train/optim/parameters.h>
#include <spool/train/optim/stored_gradient.h>

namespace spool::optim {
namespace {

using detail::fail;
using detail::widened;  // A large norm, or its inverse, is out of range in 16 bits.

/// A parameter's gradient, as elements to change in place.
class ClippedGradient {
 public:
  explicit ClippedGradient(const Tensor& parameter) : parameter_(parameter) {
    if (parameter.has_sparse_grad()) sparse_ = detail::merge_rows(parameter.sparse_grad()).gradient;
    elements_ = sparse_ ? sparse_->values : detail::unrounded_gradient(parameter);
  }

  const Tensor& elements() const { return elements_; }

  /// Writes the changed elements back to the parameter. It must be the last call.
  void store() {
    if (!sparse_) return detail::round_stored_gradient(parameter_);
    elements_ = Tensor();  // The leaf copies values that it does not hold alone.
    detail::GradientSum replacement;
    replacement.add(*std::exchange(sparse_, std::nullopt));
    parameter_.zero_grad();
    static_cast<detail::Leaf*>(detail::node_of(parameter_))->accumulate(replacement);
  }

 private:
  Tensor parameter_;
  std::optional<RowSparse> sparse_;
  Tensor elements_;
};

/// The gradients that exist and are not empty.
std::vector<ClippedGradient> gradients_of(const char* op, TensorList parameters) {
  std::vector<ClippedGradient> gradients;
  for (const Tensor& parameter : detail::distinct_parameters(op, parameters)) {
    if (!parameter.has_grad()) continue;
    if (gradients.emplace_back(parameter).elements().numel() == 0) gradients.pop_back();
  }
  return gradients;
}

Tensor joint_norm(const std::vector<ClippedGradient>& gradients, double p) {
  if (gradients.empty()) return zeros({});
  std::vector<Tensor> norms;
  DType dtype = DType::float32;
  for (const ClippedGradient& gradient : gradients) {
    norms.push_back(norm(widened(gradient.elements()), {.p = p}));
    dtype = promote(dtype, norms.back().dtype());
  }
  const Device device = norms[0].device();
  for (Tensor& part : norms) part = astype(to(part, device), dtype);
  return norm(stack(norms), {.p = p});
}

Tensor is_not_finite(const Tensor& norm) { return logical_not(isfinite(norm)); }

void check_finite(const Tensor& norm) {
  const auto value = norm.item<double>();
  if (!std::isfinite(value)) fail("clip_grad_norm: the norm of the gradients is {}", value);
}

/// Multiplies each tensor by the factor, in place.
struct ScaleOp {
  static constexpr const char* name = "clip_grad_norm";

  static constexpr detail::Effect effect() { return detail::Effect::updates; }
  static std::tuple<> forward(TensorList tensors, const Tensor& factor) {
    // On the CPU reading the factor needs no synchronisation, and most steps need no clipping.
    const bool is_idle = factor.device().is_cpu() && factor.item<double>() == 1;
    for (const Tensor& x : tensors) {
      detail::mark_written(x);  // What a leaf keeps must not depend on the values.
      if (is_idle) continue;
      const Tensor wide = widened(x);
      wide *= to(factor, wide.device());
      if (!wide.is(x)) assign(x, wide);
    }
    return {};
  }
};

/// Clamps a contiguous tensor of reals, in place.
struct ClampOp : detail::MapOp {
  std::tuple<> forward(const Tensor& x, const Operand& low, const Operand& high) const {
    map_into(x, {x, low, high});
    detail::mark_written(x);
    return {};
  }
};

void check_limit(const char* op, const char* name, double limit) {
  if (std::isnan(limit) || limit < 0) fail("{}: {} is {}, but must be at least 0", op, name, limit);
}

}  // namespace

Tensor clip_grad_norm(TensorList parameters, double max_norm, const ClipNormOptions& options) {
  constexpr const char* op = "clip_grad_norm";
  check_limit(op, "max_norm", max_norm);
  if (!(options.p > 0)) fail("{}: p is {}, but must be above 0", op, options.p);
  const detail::OpScope scope(op);
  const NoGrad unrecorded;
  std::vector<ClippedGradient> gradients = gradients_of(op, parameters);
  Tensor total = joint_norm(gradients, options.p);
  if (options.error_if_nonfinite) detail::check_values(op, total, check_finite, is_not_finite);

  std::vector<Tensor> elements;
  elements.reserve(gradients.size());
  for (const ClippedGradient& gradient : gradients) elements.push_back(gradient.elements());
  detail::apply(ScaleOp(), elements, minimum(max_norm / (total + 1e-6), 1));
  for (ClippedGradient& gradient : gradients) gradient.store();
  return total;
}

void clip_grad_value(TensorList parameters, double limit) {
  constexpr const char* op = "clip_grad_value";
  check_limit(op, "the limit", limit);
  const detail::OpScope scope(op);
  const NoGrad unrecorded;
  for (ClippedGradient& gradient : gradients_of(op, parameters)) {
    const Tensor reals = detail::as_reals(gradient.elements());
    if (reals.is_contiguous()) {
      const ClampOp in_place{{op, detail::function_of<detail::fn::Clamp>, reals.dtype()}};
      detail::apply(in_place, reals, Operand(-limit), Operand(limit));
    } else {
      assign(reals, clamp(reals, -limit, limit));
    }
    gradient.store();
  }
}

}  // namespace spool::optim
