#include <spool/ops/index/repeat.h>

#include <vector>

#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/layout.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;
using std::int64_t;

/// Makes each axis counts[axis] times as long, from copies of the whole axis or of each entry.
Tensor repeated(const char* op, const Tensor& x, const Shape& counts, bool interleaves) {
  Shape once;
  Shape stretched;
  Shape result = x.shape();
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (counts[axis] < 0) fail("{}: a count is {}, but cannot be negative", op, counts[axis]);
    once.push_back(x.size(axis));
    stretched.push_back(x.size(axis));
    if (counts[axis] == 1) continue;
    const int64_t place = once.rank() - (interleaves ? 0 : 1);
    once.insert(place, 1);
    stretched.insert(place, counts[axis]);
    check_shape(op, stretched);
    result[axis] *= counts[axis];
  }
  return compose(op, {x},
                 [&] { return reshape(clone(broadcast_to(reshape(x, once), stretched)), result); });
}

}  // namespace

Tensor tile(const Tensor& x, const Ints& counts) {
  check_defined("tile", "the input", x);
  if (counts.rank() > x.rank()) {
    fail("tile: there are more counts, {}, than shape {} has axes", counts, x.shape());
  }
  Shape all = Shape::filled(x.rank() - counts.rank(), 1);
  for (const int64_t count : counts) all.push_back(count);
  return repeated("tile", x, all, false);
}

Tensor repeat_interleave(const Tensor& x, int64_t count, int64_t axis) {
  constexpr const char* op = "repeat_interleave";
  check_defined(op, "the input", x);
  Shape counts = Shape::filled(x.rank(), 1);
  counts[normalize_axis(op, axis, x.rank())] = count;
  return repeated(op, x, counts, true);
}

Tensor roll(const Tensor& x, int64_t shift, int64_t axis) {
  check_defined("roll", "the input", x);
  const int64_t size = x.size(normalize_axis("roll", axis, x.rank()));
  const int64_t leaving = size > 0 ? wrapped(shift, size) : 0;
  return compose("roll", {x}, [&] {
    const std::vector<Tensor> parts = split(x, {size - leaving, leaving}, axis);
    return concat({parts[1], parts[0]}, axis);
  });
}

}  // namespace spool
