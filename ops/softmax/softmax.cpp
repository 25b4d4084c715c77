#include <spool/autograd/record.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/loss/detail/shared.h>
#include <spool/ops/reduce/reduce.h>

namespace spool {
namespace {

using namespace detail;

Tensor softmax_gradient(Softmax kind, const Tensor& dy, const Tensor& y, std::int64_t axis) {
  if (is_recorded(dy, y)) {
    const ReduceOptions along{.axes = axis, .keepdims = true};
    const Tensor dx =
        kind == Softmax::log ? dy - exp(y) * sum(dy, along) : y * (dy - sum(dy * y, along));
    return balanced(dx, y > dominance(kind), axis);
  }
  Tensor dx = allocate(y.shape(), y);
  if (y.numel() > 0) {
    kernels_for(y).softmax_backward(kind, dx, packed(dy), y, split_at(y.shape(), axis));
  }
  return dx;
}

Tensor normalized(const char* op, Softmax kind, const Tensor& input, std::int64_t axis) {
  const OpScope scope(op);
  check_floating(op, "the input", input);
  axis = normalize_axis(op, axis, input.rank());
  // The gradient is computed from the result, which must not be rounded to 16 bits.
  const Tensor x = is_recorded(input) ? widened(input) : readable(input);
  const Tensor y = allocate(x.shape(), x);
  if (x.numel() > 0) kernels_for(x).softmax(kind, y, packed(x), split_at(x.shape(), axis));
  if (is_recorded(x)) {
    record(op, {x}, y, [kind, axis](Backward& tape) {
      tape.set(0, softmax_gradient(kind, tape.grad(), tape.saved(0), axis));
    }).save(y);
  }
  return scope.checked(astype(y, input.dtype()), input);
}

}  // namespace

Tensor detail::balanced(const Tensor& gradient, const Tensor& is_dominant, std::int64_t axis) {
  const Tensor others = where(is_dominant, 0, gradient);
  return where(is_dominant, 0 - sum(others, {.axes = axis, .keepdims = true}), gradient);
}

Tensor softmax(const Tensor& x, std::int64_t axis) {
  return normalized("softmax", Softmax::plain, x, axis);
}

Tensor log_softmax(const Tensor& x, std::int64_t axis) {
  return normalized("log_softmax", Softmax::log, x, axis);
}

}  // namespace spool
