#include <spool/ops/norm/detail/derivative.h>

#include <spool/autograd/convert.h>
#include <spool/autograd/widen.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/norm/detail/kernels.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool::detail {
namespace {

using Over = NormDerivative::Over;

/// Gives an input a gradient that has the right elements in any shape and floating dtype.
void give(Backward& tape, std::size_t input, const Tensor& gradient) {
  if (!tape.needs(input)) return;
  const TensorType& type = tape.input(input);
  const bool has_shape = gradient.shape() == type.shape;
  tape.set(input, astype(has_shape ? gradient : reshape(gradient, type.shape), type.dtype));
}

void fused_backward(const NormDerivative& norm, Backward& tape) {
  const Tensor x = packed(tape.saved(0));
  const Tensor weight = tape.saved(1);
  const DType wide = compute_dtype(x.dtype());
  const auto room_for = [&](std::size_t input, DType dtype) {
    return tape.needs(input) ? allocate(tape.input(input).shape, dtype, x.device()) : Tensor();
  };
  const NormBackward pass{.y_grad = packed(tape.grad()),
                          .x = x,
                          .weight = weight.defined() ? packed(weight, wide) : weight,
                          .statistics = tape.saved(2),
                          .x_grad = room_for(0, x.dtype()),
                          .weight_grad = room_for(1, wide),
                          .bias_grad = room_for(2, wide)};
  const NormKernels& kernels = backend(x.device()).norm;
  if (norm.over == Over::layer) {
    kernels.layer_norm_backward(norm.split.size, norm.centers, pass);
  } else {
    kernels.batch_norm_backward(norm.split, norm.over == Over::batch, pass);
  }
  give(tape, 0, pass.x_grad);
  give(tape, 1, pass.weight_grad);
  give(tape, 2, pass.bias_grad);
}

/// The same gradients from recorded ops, so that they can be differentiated in turn.
void recorded_backward(const NormDerivative& norm, Backward& tape) {
  const auto [outer, size, inner] = norm.split;
  const DType wide = compute_dtype(tape.grad().dtype());
  const Tensor x = reshape(widened(tape.saved(0)), {outer, size, inner});
  const Tensor grad = reshape(widened(tape.grad()), x.shape());
  const Tensor weight = tape.saved(1);
  const Shape parameter_shape{size, 1};
  const auto statistic = [&](std::int64_t which) {
    const Shape shape = norm.over == Over::layer ? Shape{outer, 1, 1} : parameter_shape;
    return reshape(select(tape.saved(2), 1, which), shape);
  };
  const auto average = [&](const Tensor& values) {
    return mean(values,
                {.axes = norm.over == Over::layer ? Ints{1} : Ints{0, 2}, .keepdims = true});
  };
  const auto without_mean = [&](const Tensor& values) {
    return norm.centers ? values - average(values) : values;
  };

  // The saved statistics are constants. Normalising by them first and then again by what they leave
  // is as accurate as the forward pass, squares nothing large or small, and has the whole
  // derivative.
  const bool depends_on_x = norm.over != Over::nothing;
  const Tensor scale = astype(statistic(1), wide);
  Tensor normalized = (x - astype(statistic(0), wide)) * scale;
  Tensor rescale;
  if (depends_on_x) {
    const Tensor centered = without_mean(normalized);
    const Tensor scaled_eps = astype(statistic(1) * norm.eps * statistic(1), wide);
    rescale = rsqrt(average(square(centered)) + scaled_eps);
    normalized = centered * rescale;
  }

  if (tape.needs(0)) {
    Tensor pull = weight.defined() ? grad * reshape(widened(weight), parameter_shape) : grad;
    if (depends_on_x) {
      pull = (without_mean(pull) - normalized * average(pull * normalized)) * rescale;
    }
    give(tape, 0, pull * scale);
  }
  if (tape.needs(1)) give(tape, 1, sum_to(grad * normalized, parameter_shape));
  if (tape.needs(2)) give(tape, 2, sum_to(grad, parameter_shape));
}

}  // namespace

void NormDerivative::operator()(Backward& tape) const {
  if (tape.grad().numel() == 0) return;
  if (grad_enabled()) {
    recorded_backward(*this, tape);
  } else {
    fused_backward(*this, tape);
  }
}

}  // namespace spool::detail
