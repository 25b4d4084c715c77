#include <spool/ops/norm/detail/norm_op.h>

#include <spool/autograd/convert.h>
#include <spool/autograd/widen.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/norm/detail/kernels.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool::detail {
namespace {

/// A tensor that goes with x, as the kernels take it.
Tensor for_kernel(const Tensor& parameter, const Tensor& x) {
  return parameter.defined() ? packed(parameter, compute_dtype(x.dtype())) : parameter;
}

void store(const Tensor& running, const Tensor& updated) {
  if (!updated.is(running)) copy(running, updated);
  mark_written(running);
}

/// The gradients of x, the weight and the bias, in any shapes and floating dtypes.
struct NormBackwardOp : Normalization {
  using Gradients = std::array<Tensor, 3>;
  std::array<bool, 3> needs;

  Gradients forward(const Tensor& g, const Tensor& x, const Tensor& weight,
                    const Tensor& statistics) const;
  Gradients composite(const Tensor& g, const Tensor& input, const Tensor& weight,
                      const Tensor& statistics) const;
};

NormBackwardOp::Gradients NormBackwardOp::forward(const Tensor& g, const Tensor& x,
                                                  const Tensor& weight,
                                                  const Tensor& statistics) const {
  const auto parameter_room = [&](bool is_needed) {
    return is_needed ? allocate({split.size}, compute_dtype(x.dtype()), x.device()) : Tensor();
  };
  const NormBackward tensors{.y_grad = packed(g),
                             .x = packed(x),
                             .weight = for_kernel(weight, x),
                             .statistics = statistics,
                             .x_grad = needs[0] ? allocate(x.shape(), x) : Tensor(),
                             .weight_grad = parameter_room(needs[1]),
                             .bias_grad = parameter_room(needs[2])};
  const NormKernels& kernels = backend(x.device()).norm;
  if (over == Over::layer) {
    kernels.layer_norm_backward(split.size, centers, tensors);
  } else {
    kernels.batch_norm_backward(split, over == Over::batch, tensors);
  }
  return {tensors.x_grad, tensors.weight_grad, tensors.bias_grad};
}

NormBackwardOp::Gradients NormBackwardOp::composite(const Tensor& g, const Tensor& input,
                                                    const Tensor& weight,
                                                    const Tensor& statistics) const {
  const DType wide = compute_dtype(g.dtype());
  const Tensor x = reshape(widened(input), {split.outer, split.size, split.inner});
  const Tensor grad = reshape(widened(g), x.shape());
  const Shape parameter_shape{split.size, 1};
  const auto statistic = [&](std::int64_t which) {
    const Shape shape = over == Over::layer ? Shape{split.outer, 1, 1} : parameter_shape;
    return reshape(select(statistics, 1, which), shape);
  };
  const auto average = [&](const Tensor& values) {
    return mean(values, {.axes = over == Over::layer ? Ints{1} : Ints{0, 2}, .keepdims = true});
  };
  const auto without_mean = [&](const Tensor& values) {
    return centers ? values - average(values) : values;
  };

  // The saved statistics are constants. Normalising by them first and then again by what they leave
  // is as accurate as the forward pass, squares nothing large or small, and has the whole
  // derivative.
  const bool depends_on_x = over != Over::nothing;
  const Tensor scale = astype(statistic(1), wide);
  Tensor normalized = (x - astype(statistic(0), wide)) * scale;
  Tensor rescale;
  if (depends_on_x) {
    const Tensor centered = without_mean(normalized);
    const Tensor scaled_eps = astype(statistic(1) * eps * statistic(1), wide);
    rescale = rsqrt(average(square(centered)) + scaled_eps);
    normalized = centered * rescale;
  }

  Gradients gradients;
  if (needs[0]) {
    Tensor pull = weight.defined() ? grad * reshape(widened(weight), parameter_shape) : grad;
    if (depends_on_x) {
      pull = (without_mean(pull) - normalized * average(pull * normalized)) * rescale;
    }
    gradients[0] = pull * scale;
  }
  if (needs[1]) gradients[1] = sum_to(grad * normalized, parameter_shape);
  if (needs[2]) gradients[2] = sum_to(grad, parameter_shape);
  return gradients;
}

}  // namespace

NormOp::Results NormOp::forward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                const RunningStatistics& running) const {
  const std::int64_t count = over == Over::layer ? split.outer : split.size;
  const NormForward tensors{
      .x = packed(x),
      .weight = for_kernel(weight, x),
      .bias = for_kernel(bias, x),
      .eps = eps,
      .y = allocate(x.shape(), x),
      .statistics = allocate({x.numel() > 0 ? count : 0, 2}, DType::float64, x.device())};
  if (x.numel() == 0) return {tensors.y, tensors.statistics};

  const NormKernels& kernels = backend(x.device()).norm;
  if (over == Over::layer) {
    kernels.layer_norm(split.size, centers, tensors);
  } else {
    const RunningStatistics own{for_kernel(running.mean, x), for_kernel(running.variance, x),
                                running.momentum};
    kernels.batch_norm(split, over == Over::batch, tensors, own);
    if (over == Over::batch && running.mean.defined()) {
      store(running.mean, own.mean);
      store(running.variance, own.variance);
    }
  }
  return {tensors.y, tensors.statistics};
}

void NormOp::vjp(Backward& tape) const {
  if (tape.grad().numel() == 0) return;
  const NormBackwardOp backward{*this, {tape.needs(0), tape.needs(1), tape.needs(2)}};
  auto gradients = apply(backward, tape.grad(), tape.saved(0), tape.saved(1), tape.saved(2));
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!tape.needs(i)) continue;
    const TensorType& type = tape.input(i);
    if (gradients[i].shape() != type.shape) gradients[i] = reshape(gradients[i], type.shape);
    tape.set(i, astype(gradients[i], type.dtype));
  }
}

}  // namespace spool::detail
