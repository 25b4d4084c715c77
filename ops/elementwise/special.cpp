#include <spool/ops/elementwise/special.h>

#include <numbers>

#include <spool/ops/elementwise/activation.h>
#include <spool/ops/elementwise/detail/map.h>

namespace spool {

using namespace detail;

namespace {

/// One of a family of functions, each of which is the derivative of the one before.
struct DerivativeOp : MapOp {
  std::int64_t order;
  std::int64_t highest_order = special::highest_polygamma_order;

  Tensor forward(const Tensor& x) const { return map({x, order}); }
  static void save(Node& node, const Tensor& /*y*/, const Tensor& x) { node.save(x); }
  void vjp(Backward& tape) const {
    if (order == highest_order)
      fail<Error>("backward: {} has no derivative above order {}", name, order);
    const DerivativeOp next{*this, order + 1, highest_order};
    set_summed(tape, 0, widened(tape.grad()) * apply_unary(next, widened(tape.saved(0))));
  }
};

void logaddexp_rule(Backward& tape, In g, const Operand& a, const Operand& b) {
  const Tensor difference = subtract(a, b);
  const Tensor gap = where(logical_and(isnan(difference), equal(a, b)), 0, difference);
  if (tape.needs(0)) set_summed(tape, 0, g * sigmoid(gap));
  if (tape.needs(1)) set_summed(tape, 1, g * sigmoid(-gap));
}

void xlogy_rule(Backward& tape, In g, const Operand& a, const Operand& b) {
  const Tensor factor = as_tensor(a, g);
  const Tensor argument = as_tensor(b, g);
  const Tensor safe = where(logical_and(factor == 0, argument <= 0), 1, argument);
  if (tape.needs(0)) set_summed(tape, 0, g * log(safe));
  if (tape.needs(1)) set_summed(tape, 1, g * (factor / safe));
}

}  // namespace

Tensor lgamma(const Tensor& x) {
  return unary("lgamma", function_of<fn::Lgamma>, x, Keep::input,
               [](Gradient g, In x) { return g * digamma(x); });
}

Tensor digamma(const Tensor& x) {
  return apply_unary(DerivativeOp{{"digamma", function_of<fn::Polygamma>}, 0}, x);
}

Tensor polygamma(std::int64_t n, const Tensor& x) {
  if (n < 0 || n > special::highest_polygamma_order)
    fail("polygamma: the order is {}, but must be from 0 to {}", n,
         special::highest_polygamma_order);
  return apply_unary(DerivativeOp{{"polygamma", function_of<fn::Polygamma>}, n}, x);
}

Tensor erfc(const Tensor& x) {
  return unary("erfc", function_of<fn::Erfc>, x, Keep::input, [](Gradient g, In x) {
    return g * (-2 * std::numbers::inv_sqrtpi * exp(-square(x)));
  });
}

Tensor erfinv(const Tensor& x) {
  return unary("erfinv", function_of<fn::Erfinv>, x, Keep::output, [](Gradient g, In y) {
    return g * (0.5 / std::numbers::inv_sqrtpi * exp(square(y)));
  });
}

Tensor log_ndtr(const Tensor& x) {
  return apply_unary(
      DerivativeOp{{"log_ndtr", function_of<fn::LogNdtr>}, 0, special::highest_log_ndtr_order}, x);
}

Tensor logaddexp(const Operand& a, const Operand& b) {
  return apply_promoted(BinaryOp{{"logaddexp", function_of<fn::LogAddExp>}, logaddexp_rule}, a, b);
}

Tensor xlogy(const Operand& a, const Operand& b) {
  return apply_promoted(BinaryOp{{"xlogy", function_of<fn::XLogY>}, xlogy_rule}, a, b);
}

}  // namespace spool
