#include <spool/ops/elementwise/activation.h>

#include <numbers>

#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/detail/map.h>

namespace spool {

using namespace detail;

namespace {

/// The parameters of a rule: g is the gradient of y, which is the function of x.
using In = const Tensor&;

/// function(x, parameter). Its rule is `fused`, or under create_graph `composed`.
Tensor with_parameter(const char* op, Function function, Function fused, const Tensor& x,
                      double parameter, Tensor (*composed)(In g, In x, double parameter)) {
  const DType dtype = dtype_for(op, function, {x});
  Tensor y = map(op, function, dtype, {Argument(x, dtype), parameter});
  if (is_recorded(x)) {
    record(op, {x}, y, [=](Backward& tape) {
      const Tensor& g = tape.grad();
      const Tensor input = tape.saved(0);
      set_summed(tape, 0,
                 grad_enabled() ? composed(widened(g), widened(input), parameter)
                                : map_gradient(fused, {g, input, parameter}));
    }).save(x);
  }
  return y;
}

/// For a factor of a density, which is 0 beyond these bounds and must not meet an infinity.
Tensor bounded(const Tensor& x) { return clamp(x, -1e3, 1e3); }

constexpr Activation sigmoid_activation{"sigmoid", function_of<fn::Sigmoid>,
                                        function_of<fn::SigmoidBackward>,
                                        [](In x, In slope) { return -tanh(x / 2) * slope; }};
constexpr Activation softplus_activation{
    "softplus", function_of<fn::Softplus>, function_of<fn::SoftplusBackward>,
    [](In x, In /*slope*/) { return sigmoid_activation.slope(x); }};
constexpr Activation silu_activation{
    "silu", function_of<fn::Silu>, function_of<fn::SiluBackward>, [](In x, In /*slope*/) {
      return sigmoid_activation.slope(x) * (2 - bounded(x) * tanh(x / 2));
    }};
constexpr Activation gelu_activation{
    "gelu", function_of<fn::Gelu>, function_of<fn::GeluBackward>, [](In x, In /*slope*/) {
      const Tensor squared = square(bounded(x));
      return std::numbers::inv_sqrtpi / std::numbers::sqrt2 * (2 - squared) * exp(squared / -2);
    }};

}  // namespace

Tensor relu(const Tensor& x) {
  if (x.defined() && x.dtype() == DType::boolean) return clone(x);
  Tensor y = map_unary("relu", function_of<fn::Relu>, x);
  if (is_recorded(x)) {
    record("relu", {x}, y, [](Backward& tape) {
      const Tensor& output = tape.saved(0);
      tape.set(0, grad_enabled() ? where(output <= 0, 0, tape.grad())
                                 : map_gradient(function_of<fn::ReluBackward>, tape, output));
    }).save(y);
  }
  return y;
}

Tensor leaky_relu(const Tensor& x, double slope) {
  return with_parameter("leaky_relu", function_of<fn::LeakyRelu>,
                        function_of<fn::LeakyReluBackward>, x, slope,
                        [](In g, In x, double slope) { return where(x > 0, g, g * slope); });
}

Tensor elu(const Tensor& x, double alpha) {
  return with_parameter("elu", function_of<fn::Elu>, function_of<fn::EluBackward>, x, alpha,
                        [](In g, In x, double alpha) {
                          // The branch not taken must stay finite, or its zero gradient is NaN.
                          const Tensor is_linear = x > 0;
                          return where(is_linear, g, g * alpha * exp(where(is_linear, 0, x)));
                        });
}

Tensor sigmoid(const Tensor& x) { return sigmoid_activation(x); }
Tensor silu(const Tensor& x) { return silu_activation(x); }
Tensor gelu(const Tensor& x) { return gelu_activation(x); }
Tensor softplus(const Tensor& x) { return softplus_activation(x); }

Tensor dropout(const Tensor& x, double probability, const DropoutOptions& options) {
  const OpScope scope("dropout");
  check_floating("dropout", "the input", x);
  const bool is_probability = probability >= 0 && probability <= 1;
  if (!is_probability) fail("dropout: the probability must be in [0, 1], but is {}", probability);
  if (!options.training) return x;
  const double kept = 1 - probability;
  // A 16-bit mask would round the scale, and so bias every result the same way.
  const bool mask_scales = !is_half(x.dtype());
  const double scale = kept == 0 ? 0 : 1 / kept;
  const Tensor mask = allocate(x.shape(), x);
  fill_random(
      mask,
      {.kind = RandomDraw::Kind::bernoulli, .scale = mask_scales ? scale : 1, .probability = kept});
  return scope.checked(mask_scales ? x * mask : x * mask * scale, x);
}

}  // namespace spool
