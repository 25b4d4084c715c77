#include <spool/ops/softmax/softmax.h>

#include <spool/autograd/record.h>
#include <spool/autograd/widen.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/softmax/detail/gradient.h>

namespace spool {
namespace {

using namespace detail;

const SoftmaxKernels& kernels_for(const Tensor& x) { return backend(x.device()).softmax; }

Tensor softmax_gradient(Softmax kind, const Tensor& dy, const Tensor& y, std::int64_t axis) {
  if (is_recorded(dy, y)) {
    return softmax_input_gradient(
        kind, dy, y, [&](const Tensor& x) { return sum(x, {.axes = axis, .keepdims = true}); });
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
  const Tensor x =
      is_recorded(input) || !kernels_for(input).reads_half_precision() ? widened(input) : input;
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

Tensor detail::softmax_input_gradient(Softmax kind, const Tensor& dy, const Tensor& y,
                                      SliceSums sums) {
  const Tensor dx = kind == Softmax::log ? dy - exp(y) * sums(dy) : y * (dy - sums(dy * y));
  return balanced(kind, dx, y, sums);
}

Tensor detail::balanced(Softmax kind, const Tensor& dx, const Tensor& y, SliceSums sums) {
  const Tensor is_dominant = y > dominance(kind);
  return where(is_dominant, 0 - sums(where(is_dominant, 0, dx)), dx);
}

Tensor softmax(const Tensor& x, std::int64_t axis) {
  return normalized("softmax", Softmax::plain, x, axis);
}

Tensor log_softmax(const Tensor& x, std::int64_t axis) {
  return normalized("log_softmax", Softmax::log, x, axis);
}

}  // namespace spool
