#include <spool/ops/softmax/softmax.h>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/ops/softmax/detail/op.h>

namespace spool {
namespace {

using namespace detail;

Tensor normalized(const char* name, Softmax kind, const Tensor& x, std::int64_t axis) {
  if (const Autocaster cast{name}) return normalized(name, kind, cast(x), axis);
  check_floating(name, "the input", x);
  const SoftmaxOp<AlongAxis> op{name, kind, {normalize_axis(name, axis, x.rank())}};
  // The gradient is computed from the result, which must not be rounded to 16 bits.
  if (is_half(x.dtype()) && is_recorded(x)) {
    return compose(name, {x}, [&] { return astype(apply(op, widened(x)), x.dtype()); });
  }
  return apply(op, x);
}

}  // namespace

Tensor softmax(const Tensor& x, std::int64_t axis) {
  return normalized("softmax", Softmax::plain, x, axis);
}

Tensor log_softmax(const Tensor& x, std::int64_t axis) {
  return normalized("log_softmax", Softmax::log, x, axis);
}

}  // namespace spool
