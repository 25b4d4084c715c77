// The elementwise ops, and the helpers that check and promote a public function's arguments for
// them.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/ops/elementwise/detail/promotion.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>

namespace spool::detail {

/// function(inputs...), for operands as ElementwiseKernels::map takes them. It has no derivative;
/// the ops that have one derive from it, and need only a `vjp`.
struct MapOp {
  static constexpr bool is_transparent = true;
  const char* name;
  Function function;
  DType dtype = DType::float32;

  template <class... Inputs>
  Tensor forward(const Inputs&... inputs) const {
    return map({inputs...});
  }
  template <class... Inputs>
  Tensor forward(Tensor&& first, const Inputs&... others) const {
    return map({first, others...}, &first);
  }

  /// Throws if the operands do not broadcast. The result takes over `spare`, which is one of them,
  /// if it fits and nobody else can see it.
  Tensor map(const Operands& in, Tensor* spare = nullptr) const;
  /// The kernel call.
  void map_into(const Tensor& out, const Operands& in) const {
    if (capture() != nullptr) [[unlikely]] {
      return capture()->map(name, function, dtype, out, in);
    }
    backend(out.device()).elementwise.map(function, dtype, out, in);
  }

  /// The Jacobian is diagonal, so the slopes of `vjp` serve.
  static void jvp(std::span<Forward> directions);
  static void sparsity(Sparsity& pattern) { pattern.add_elementwise(); }
};

/// A function that is flat wherever it is continuous.
struct FlatOp : MapOp {
  static void vjp(Backward& tape);
  static void sparsity(Sparsity& /*pattern*/) {}
};

/// A linear function of one tensor that is its own adjoint.
struct SelfAdjointOp : MapOp {
  void vjp(Backward& tape) const { tape.set(0, apply(*this, tape.take_grad())); }
};

/// The parameters of the rules below: g is the gradient of y, which is the function of x.
using In = const Tensor&;
using Gradient = Tensor&&;

/// Which tensor an op of one input keeps for its rule.
enum class Keep : std::uint8_t { input, output };

/// A function of one tensor whose rule is a formula. That sees no 16-bit floats: for those the
/// input is kept, and an output is computed again in float32.
struct UnaryOp : MapOp {
  Keep keep;
  Tensor (*rule)(Gradient g, In kept);

  void save(Node& node, const Tensor& y, const Tensor& x) const {
    node.save(keep == Keep::input || is_half(dtype) ? x : y);
  }
  void vjp(Backward& tape) const;
};

/// The same for two operands, which are both kept.
struct BinaryOp : MapOp {
  void (*rule)(Backward& tape, In g, const Operand& a, const Operand& b);

  static void save(Node& node, const Tensor& /*y*/, const Operand& a, const Operand& b) {
    node.save(a, b);
  }
  void vjp(Backward& tape) const;
};

/// A function whose gradient is one kernel, `backward(g, kept)`. Both kernels take the parameter
/// last, if they have one.
struct ActivationOp : MapOp {
  Function backward;
  /// g times the second derivative at x, for float32 or float64. Null where that is 0.
  Tensor (*curvature)(In g, In x) = nullptr;
  Keep keep = Keep::input;
  /// Whether `curvature` leaves out a factor of the first derivative. The two gradients of the
  /// backward kernel then share one evaluation of that.
  bool is_curvature_relative = false;
  double parameter = 0;

  Tensor forward(const Tensor& x) const;
  void save(Node& node, const Tensor& y, const Tensor& x) const {
    node.save(keep == Keep::input ? x : y);
  }
  void vjp(Backward& tape) const { tape.set(0, gradient(tape.take_grad(), tape.saved(0))); }

  /// The backward kernel, as an op that can be differentiated in turn.
  Tensor gradient(Tensor g, const Tensor& kept) const;
};

/// Gives an input that may have been broadcast its gradient, which may have been widened.
void set_summed(Backward& tape, std::size_t input, Tensor gradient);
/// Gives an input a gradient of zeros, if it needs one.
void set_zeros(Backward& tape, std::size_t input);
/// An operand as a tensor like `model`, for rules that must apply functions to it.
Tensor as_tensor(const Operand& operand, const Tensor& model);
/// g * factor, for a factor of g's dtype or a mask. It reuses g's memory where it can.
Tensor scaled(Gradient g, const Operand& factor);

/// y in `dtype`.
inline Tensor rounded(Tensor y, DType dtype) {
  return y.dtype() == dtype ? std::move(y) : astype(y, dtype);
}

/// Whether a kernel that computes in `dtype` takes x as it is. A mask then stays one byte wide.
inline bool is_readable(const Operand& x, DType dtype) {
  return x.tensor() == nullptr || x.tensor()->dtype() == dtype ||
         x.tensor()->dtype() == DType::boolean;
}

/// `tensor` if it is set, and otherwise x.
inline Operand replaced(const Operand& x, const Tensor& tensor) {
  return tensor.defined() ? Operand(tensor) : x;
}

/// Applies a MapOp to the operands in its dtype. The conversions are ops of their own, so no rule
/// meets a mixture of dtypes.
template <class Op, std::same_as<Operand>... Inputs>
Tensor apply_converted(const Op& op, const Inputs&... in) {
  if ((is_readable(in, op.dtype) && ...)) return apply(op, in...);
  const auto converted = [&](const Operand& x) {
    return is_readable(x, op.dtype) ? Tensor() : astype(*x.tensor(), op.dtype);
  };
  return apply(op, replaced(in, converted(in))...);
}

/// The same for a result of `dtype`, in the working_dtype of that.
template <class Op, std::same_as<Operand>... Inputs>
Tensor apply_as(DType dtype, Op op, const Inputs&... in) {
  op.dtype = is_half(dtype) ? working_dtype(dtype, {in...}) : dtype;
  return rounded(apply_converted(op, in...), dtype);
}

/// The same for the dtype to which the operands promote, once they are checked.
template <class Op, std::same_as<Operand>... Inputs>
Tensor apply_promoted(const Op& op, const Inputs&... in) {
  return apply_as(dtype_for(op.name, op.function, {in...}), op, in...);
}

/// The same for an op that refuses an integer number outside the range of that dtype.
template <class Op, std::same_as<Operand>... Inputs>
Tensor apply_in_range(const Op& op, const Inputs&... in) {
  const DType dtype = dtype_for(op.name, op.function, {in...});
  check_in_range(op.name, {in...}, dtype);
  return apply_as(dtype, op, in...);
}

/// Applies a MapOp of one tensor, once that is checked and has a dtype that the function takes,
/// and that autocast asks for.
template <class Op>
Tensor apply_unary(Op op, const Tensor& x) {
  check_defined(op.name, "the input", x);
  op.dtype = x.dtype();
  if (is_autocasting()) [[unlikely]] {
    op.dtype = Autocaster(op.name).dtype_for(x.dtype());
  }
  if (!op.function.takes(op.dtype)) op.dtype = widen_for(op.name, op.function, op.dtype);
  if (op.dtype == x.dtype()) return apply(op, x);
  const Tensor converted = astype(x, op.dtype);
  return apply(op, converted);
}

/// The same for a UnaryOp.
Tensor unary(const char* op, Function function, const Tensor& x, Keep keep,
             Tensor (*rule)(Gradient g, In kept));

}  // namespace spool::detail
