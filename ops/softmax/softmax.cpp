#include <spool/ops/softmax/softmax.h>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/ops/softmax/detail/op.h>

namespace spool {
namespace {

using namespace detail;

/// The gradient of a 16-bit softmax, from its input.
struct HalfSoftmaxBackwardOp {
  static constexpr bool is_transparent = true;
  static constexpr const char* name = "softmax gradient";
  Softmax kind;
  AlongAxis slices;

  Tensor forward(const Tensor& dy, const Tensor& x) const {
    return SoftmaxBackwardOp<AlongAxis>{kind, slices}.forward(dy, packed(x));
  }
  Tensor composite(const Tensor& dy, const Tensor& x) const {
    const Tensor y = apply(SoftmaxOp<AlongAxis>{name, kind, slices}, widened(x));
    return astype(apply(SoftmaxBackwardOp<AlongAxis>{kind, slices}, widened(dy), y), x.dtype());
  }
};

/// The gradient needs the result before it is rounded to 16 bits, so this saves the input instead.
struct HalfSoftmaxOp {
  static constexpr bool is_transparent = true;
  const char* name;
  Softmax kind;
  AlongAxis slices;

  SoftmaxOp<AlongAxis> plain() const { return {name, kind, slices}; }
  Tensor forward(const Tensor& x) const { return plain().forward(x); }
  static void save(Node& node, const Tensor& /*y*/, const Tensor& x) { node.save(x); }
  void vjp(Backward& tape) const {
    tape.set(0, apply(HalfSoftmaxBackwardOp{kind, slices}, tape.grad(), tape.saved(0)));
  }
  void sparsity(Sparsity& pattern) const { plain().sparsity(pattern); }
};

Tensor normalized(const char* name, Softmax kind, const Tensor& x, std::int64_t axis) {
  if (const Autocaster cast{name}) return normalized(name, kind, cast(x), axis);
  check_floating(name, "the input", x);
  const SoftmaxOp<AlongAxis> op{name, kind, {normalize_axis(name, axis, x.rank())}};
  if (!is_half(x.dtype()) || !is_recorded(x)) return apply(op, x);
  return apply(HalfSoftmaxOp{name, kind, op.slices}, x);
}

}  // namespace

Tensor softmax(const Tensor& x, std::int64_t axis) {
  return normalized("softmax", Softmax::plain, x, axis);
}

Tensor log_softmax(const Tensor& x, std::int64_t axis) {
  return normalized("log_softmax", Softmax::log, x, axis);
}

}  // namespace spool
