#include <spool/ops/elementwise/detail/map.h>

#include <optional>

#include <spool/autograd/basic_ops.h>
#include <spool/core/raw.h>

namespace spool::detail {
namespace {

/// A saved operand, in float32 if it is a 16-bit tensor. `holder` keeps that alive.
Operand widened_operand(Backward& tape, std::size_t index, Tensor& holder) {
  holder = widened(tape.saved(index));
  return replaced(tape.saved_operand(index), holder);
}

struct ActivationBackwardOp {
  const char* name;
  ActivationOp activation;

  Tensor forward(Tensor g, const Tensor& kept) const {
    const Operand in[] = {g, kept, activation.parameter};
    const MapOp kernel{name, activation.backward, g.dtype()};
    return kernel.map(std::span(in, kernel.function.arity), &g);
  }
  void save(Node& node, const Tensor& /*dx*/, const Tensor& g, const Tensor& kept) const {
    node.save(activation.curvature != nullptr && kept.requires_grad() ? g : Tensor(), kept);
  }
  void vjp(Backward& tape) const {
    const Tensor& kept = tape.saved(1);
    if (tape.needs(1) && activation.curvature != nullptr) {
      const Tensor weight = widened(tape.grad()) * widened(tape.saved(0));
      set_summed(tape, 1, activation.curvature(activation, weight, widened(kept)));
    }
    if (tape.needs(0)) tape.set(0, apply(*this, tape.take_grad(), kept));
  }
};

}  // namespace

Tensor MapOp::map(const Operands& in, Tensor* spare) const {
  std::size_t index = 0;
  while (in[index].tensor() == nullptr) ++index;
  const Tensor& lead = *in[index].tensor();
  const Shape* shape = &lead.shape();
  std::optional<Shape> stretched;
  while (++index < in.size()) {
    const Tensor* x = in[index].tensor();
    if (x == nullptr || x->shape() == *shape) continue;
    stretched = broadcast_shapes(name, *shape, x->shape());
    shape = &*stretched;
  }

  const DType result = function.is_predicate ? DType::boolean : dtype;
  const auto write = [&](const Tensor& out) {
    if (out.numel() > 0) backend(out.device()).elementwise.map(function, dtype, out, in);
  };
  if (spare != nullptr && spare->dtype() == result && (!stretched || spare->shape() == *shape) &&
      !spare->requires_grad() && is_exclusive(*spare)) {
    write(*spare);
    return std::move(*spare);
  }
  Tensor out = stretched ? allocate(*shape, result, lead.device()) : allocate_like(lead, result);
  write(out);
  return out;
}

void FlatOp::vjp(Backward& tape) {
  for (std::size_t i = 0; i < tape.input_count(); ++i) set_zeros(tape, i);
}

void UnaryOp::vjp(Backward& tape) const {
  if (!is_half(dtype)) return tape.set(0, rule(tape.take_grad(), tape.saved(0)));
  Tensor kept = widened(tape.saved(0));
  if (keep == Keep::output) kept = apply_unary(*this, kept);
  set_summed(tape, 0, rule(widened(tape.grad()), kept));
}

void BinaryOp::vjp(Backward& tape) const {
  Tensor a;
  Tensor b;
  const Operand first = widened_operand(tape, 0, a);
  const Operand second = widened_operand(tape, 1, b);
  rule(tape, widened(tape.grad()), first, second);
}

Tensor ActivationOp::forward(const Tensor& x) const {
  const Operand in[] = {x, parameter};
  return map(std::span(in, function.arity));
}

Tensor ActivationOp::gradient(Tensor g, const Tensor& kept) const {
  return apply(ActivationBackwardOp{name, *this}, std::move(g), kept);
}

void set_summed(Backward& tape, std::size_t input, Tensor gradient) {
  const TensorType& type = tape.input(input);
  if (gradient.shape() != type.shape) gradient = sum_to(gradient, type.shape);
  tape.set(input, rounded(std::move(gradient), type.dtype));
}

void set_zeros(Backward& tape, std::size_t input) {
  if (tape.needs(input)) tape.set(input, constant("zeros", tape.input(input), 0));
}

}  // namespace spool::detail
