#include <spool/ops/loss/distance.h>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/convert.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;

/// In x's compute_dtype.
Tensor directions(const char* op, const Tensor& x, const DirectionOptions& options) {
  check_not_negative(op, "eps", options.eps);
  const Tensor wide = widened(x);
  const std::int64_t axis = normalize_axis(op, options.axis.value, x.rank());
  return wide / maximum(norm(wide, {.axes = axis, .keepdims = true}), options.eps);
}

}  // namespace

Tensor normalize(const Tensor& x, const DirectionOptions& options) {
  if (const Autocaster cast{"normalize"}) return normalize(cast(x), options);
  check_floating("normalize", "the input", x);
  return compose("normalize", {x},
                 [&] { return astype(directions("normalize", x, options), x.dtype()); });
}

Tensor cosine_similarity(const Tensor& a, const Tensor& b, const DirectionOptions& options) {
  constexpr const char* op = "cosine_similarity";
  if (const Autocaster cast{op}) return cosine_similarity(cast(a), cast(b), options);
  check_floating(op, "a", a);
  check_same_type(op, "b", b, "a", a);
  const Shape shape = broadcast_shapes(op, a.shape(), b.shape());
  const std::int64_t axis = normalize_axis(op, options.axis.value, shape.rank());
  // Only the vectors are stretched, so that all pairs of two sets cost one length for each vector.
  const auto unit = [&](const Tensor& x) {
    Shape own = x.shape();
    while (own.rank() < shape.rank()) own.insert(0, 1);
    own[axis] = shape[axis];
    return directions(op, broadcast_to(x, own), options);
  };
  return compose(op, {a, b}, [&] {
    const Tensor cosines = sum(unit(a) * unit(b), {.axes = axis});
    // Rounding may leave [-1, 1]. Only the value is clamped, since the derivatives there are not 0.
    const Tensor overshoot = detach(cosines) - clamp(detach(cosines), -1, 1);
    return astype(cosines - overshoot, a.dtype());
  });
}

}  // namespace spool
