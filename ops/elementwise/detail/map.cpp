#include <spool/ops/elementwise/detail/map.h>

#include <algorithm>
#include <optional>

#include <spool/autograd/basic_ops.h>
#include <spool/core/raw.h>
#include <spool/ops/concat/detail/directions.h>

namespace spool::detail {
namespace {

/// A saved operand, in float32 if it is a 16-bit tensor. `holder` keeps that alive.
Operand widened_operand(Backward& tape, std::size_t index, Tensor& holder) {
  holder = widened(tape.saved(index));
  return replaced(tape.saved_operand(index), holder);
}

/// Whether all the operands broadcast to x's shape.
[[gnu::noinline]] bool has_joint_shape(const Tensor& x, const Operands& in) {
  return std::ranges::all_of(in, [&](const Operand& other) {
    return other.tensor() == nullptr || broadcasts_to(other.tensor()->shape(), x.shape());
  });
}

/// A tensor of the shape to which the operands broadcast.
[[gnu::noinline]] Tensor allocate_joint(const char* op, const Operands& in, DType dtype,
                                        Device device) {
  std::optional<Shape> shape;
  for (const Operand& x : in) {
    if (x.tensor() == nullptr) continue;
    shape = shape ? broadcast_shapes(op, *shape, x.tensor()->shape()) : x.tensor()->shape();
  }
  return allocate(*shape, dtype, device);
}

struct ActivationBackwardOp {
  static constexpr bool is_transparent = true;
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
      const Tensor x = widened(kept);
      const bool is_relative = activation.is_curvature_relative;
      Tensor factor = widened(is_relative ? tape.take_grad() : tape.grad());
      if (is_relative) factor = apply(*this, std::move(factor), x);
      set_summed(tape, 1, activation.curvature(factor * widened(tape.saved(0)), x));
      if (is_relative && tape.needs(0)) return set_summed(tape, 0, std::move(factor));
    }
    if (tape.needs(0)) tape.set(0, apply(*this, tape.take_grad(), kept));
  }
  static void jvp(std::span<Forward> directions) { MapOp::jvp(directions); }
  static void sparsity(Sparsity& pattern) { pattern.add_elementwise(); }
};

}  // namespace

Tensor MapOp::map(const Operands& in, Tensor* spare) const {
  const Tensor* lead = nullptr;
  bool have_one_shape = true;
  for (const Operand& x : in) {
    if (x.tensor() == nullptr) continue;
    if (lead == nullptr) {
      lead = x.tensor();
    } else if (x.tensor()->shape() != lead->shape()) {
      have_one_shape = false;
    }
  }
  const DType result = function.is_predicate ? DType::boolean : dtype;
  const bool is_reused = spare != nullptr && spare->dtype() == result && !spare->requires_grad() &&
                         is_exclusive(*spare) && (have_one_shape || has_joint_shape(*spare, in));
  Tensor out;
  if (!is_reused)
    out = have_one_shape ? allocate_like(*lead, result)
                         : allocate_joint(name, in, result, lead->device());
  const Tensor& target = is_reused ? *spare : out;
  if (target.numel() > 0) map_into(target, in);
  if (is_reused) out = std::move(*spare);
  return out;
}

void MapOp::jvp(std::span<Forward> directions) {
  const Forward& first = directions[0];
  const Shape& shape = first.output(0).shape;
  Tensor total;
  for (std::size_t i = 0; i < first.input_count(); ++i) {
    if (!first.has_tangent(i)) continue;
    // The gradient of a holomorphic function has the conjugate of its slope.
    Tensor term = conj(first.times_slope(i, conj(stack_tangents(directions, i, shape))));
    total = total.defined() ? total + term : std::move(term);
  }
  add_stacked(directions, total);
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

Tensor unary(const char* op, Function function, const Tensor& x, Keep keep,
             Tensor (*rule)(Gradient g, In kept)) {
  return apply_unary(UnaryOp{{op, function}, keep, rule}, x);
}

Tensor as_tensor(const Operand& operand, const Tensor& model) {
  if (operand.tensor() != nullptr) return astype(*operand.tensor(), model.dtype());
  return constant("full", {{}, model.dtype(), model.device()}, operand.scalar());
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
