#include <spool/ops/elementwise/activation.h>

#include <cstdint>
#include <numbers>

#include <spool/core/check.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/elementwise/detail/map.h>

namespace spool {

using namespace detail;

namespace {

/// Clamps a factor of a density. The density is 0 beyond these bounds, and 0 times infinity is NaN.
Tensor bounded(const Tensor& x) { return clamp(x, -1e3, 1e3); }

constexpr ActivationOp sigmoid_op{{"sigmoid", function_of<fn::Sigmoid>},
                                  function_of<fn::SigmoidBackward>,
                                  [](In g, In x) { return scaled(tanh(x / -2), g); },
                                  Keep::input,
                                  /*is_curvature_relative=*/true};

constexpr ActivationOp softplus_op{{"softplus", function_of<fn::Softplus>},
                                   function_of<fn::SoftplusBackward>,
                                   [](In g, In x) { return sigmoid_op.gradient(g, x); }};

constexpr ActivationOp silu_op{
    {"silu", function_of<fn::Silu>}, function_of<fn::SiluBackward>, [](In g, In x) {
      return sigmoid_op.gradient(g, x) * (2 - bounded(x) * tanh(x / 2));
    }};

constexpr ActivationOp gelu_op{
    {"gelu", function_of<fn::Gelu>}, function_of<fn::GeluBackward>, [](In g, In x) {
      const Tensor squared = square(bounded(x));
      return g *
             (std::numbers::inv_sqrtpi / std::numbers::sqrt2 * (2 - squared) * exp(squared / -2));
    }};

constexpr ActivationOp gelu_tanh_op{
    {"gelu_tanh", function_of<fn::GeluTanh>},
    function_of<fn::GeluTanhBackward>,
    [](In g, In input) {
      const Tensor x = bounded(input);
      const Tensor cubic_term = fn::GeluTanh::cubic * square(x);
      const Tensor logit = x * (fn::GeluTanh::linear + cubic_term);
      const Tensor slope = fn::GeluTanh::linear + 3 * cubic_term;
      return sigmoid_op.gradient(g, logit) *
             (2 * slope + 6 * cubic_term - x * square(slope) * tanh(logit / 2));
    }};

constexpr ActivationOp elu_op{{"elu", function_of<fn::Elu>},
                              function_of<fn::EluBackward>,
                              [](In g, In x) { return where(x > 0, 0, g); },
                              Keep::input,
                              /*is_curvature_relative=*/true};

constexpr ActivationOp leaky_relu_op{{"leaky_relu", function_of<fn::LeakyRelu>},
                                     function_of<fn::LeakyReluBackward>};

constexpr ActivationOp relu_op{
    {"relu", function_of<fn::Relu>}, function_of<fn::ReluBackward>, nullptr, Keep::output};

ActivationOp with_parameter(ActivationOp op, double parameter) {
  op.parameter = parameter;
  return op;
}

void check_dropout(const char* op, const Tensor& x, double probability) {
  check_floating(op, "the input", x);
  const bool is_probability = probability >= 0 && probability <= 1;
  if (!is_probability) fail("{}: the probability must be in [0, 1], but is {}", op, probability);
}

/// Dropout by a mask of a shape that broadcasts to x's.
Tensor drop(const char* op, const Tensor& x, double probability, const Shape& mask_shape) {
  const double kept = 1 - probability;
  // A 16-bit mask would round the scale, and so bias every result the same way.
  const bool mask_scales = !is_half(x.dtype());
  const double scale = kept == 0 ? 0 : 1 / kept;
  return compose(op, {x}, [&] {
    const Tensor mask = draw_tensor(op, {mask_shape, x.dtype(), x.device()},
                                    {.kind = RandomDraw::Kind::bernoulli,
                                     .scale = mask_scales ? scale : 1,
                                     .probability = kept});
    return mask_scales ? x * mask : x * mask * scale;
  });
}

}  // namespace

Tensor relu(const Tensor& x) {
  return x.defined() && x.dtype() == DType::boolean ? clone(x) : apply_unary(relu_op, x);
}

Tensor leaky_relu(const Tensor& x, double slope) {
  return apply_unary(with_parameter(leaky_relu_op, slope), x);
}

Tensor elu(const Tensor& x, double alpha) { return apply_unary(with_parameter(elu_op, alpha), x); }

Tensor sigmoid(const Tensor& x) { return apply_unary(sigmoid_op, x); }
Tensor silu(const Tensor& x) { return apply_unary(silu_op, x); }
Tensor gelu(const Tensor& x) { return apply_unary(gelu_op, x); }
Tensor gelu_tanh(const Tensor& x) { return apply_unary(gelu_tanh_op, x); }
Tensor softplus(const Tensor& x) { return apply_unary(softplus_op, x); }

Tensor dropout(const Tensor& x, double probability, const DropoutOptions& options) {
  check_dropout("dropout", x, probability);
  return options.training ? drop("dropout", x, probability, x.shape()) : x;
}

Tensor channel_dropout(const Tensor& x, double probability, const ChannelDropoutOptions& options) {
  constexpr const char* op = "channel_dropout";
  check_dropout(op, x, probability);
  if (x.rank() < 3) {
    fail(
        "{}: the input has shape {}, but needs a batch axis, a channel axis and at least one other",
        op, x.shape());
  }
  if (!options.training) return x;
  const std::int64_t channel_axis = options.layout == Layout::channels_first ? 1 : x.rank() - 1;
  Shape channels = x.shape();
  for (std::int64_t axis = 1; axis < x.rank(); ++axis) {
    if (axis != channel_axis) channels[axis] = 1;
  }
  return drop(op, x, probability, channels);
}

}  // namespace spool
