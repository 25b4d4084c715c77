#include <algorithm>
#include <utility>
#include <vector>

#include <spool/autograd/convert.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/create/create.h>
#include <spool/ops/index/detail/arguments.h>
#include <spool/ops/index/detail/lookup.h>
#include <spool/ops/shape/detail/selection.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;
using std::int64_t;

/// A box within a larger tensor.
struct Box {
  Shape corner;
  Shape shape;

  Tensor operator()(const Tensor& x) const {
    int64_t offset = 0;
    for (int64_t axis = 0; axis < x.rank(); ++axis) offset += corner[axis] * x.strides()[axis];
    return view(x, shape, x.strides(), shape.numel() > 0 ? offset : 0);
  }
};

/// The result's shape, and the corner at which x lies in it.
Box checked_frame(const Tensor& x, const Ints& before, const Ints& after) {
  check_defined("pad", "the input", x);
  if (before.rank() != after.rank() || before.rank() > x.rank()) {
    fail("pad: before, {}, and after, {}, must be equally long, and no longer than shape {}",
         before, after, x.shape());
  }
  Box frame{Shape::filled(x.rank(), 0), x.shape()};
  for (int64_t i = 0; i < before.rank(); ++i) {
    if (before[i] < 0 || after[i] < 0) {
      fail("pad: before, {}, and after, {}, must not be negative; slice crops", before, after);
    }
    const int64_t axis = x.rank() - before.rank() + i;
    frame.corner[axis] = before[i];
    int64_t& size = frame.shape[axis];
    if (__builtin_add_overflow(size, before[i], &size) ||
        __builtin_add_overflow(size, after[i], &size)) {
      fail("pad: before, {}, and after, {}, make shape {} too large", before, after, x.shape());
    }
  }
  check_shape("pad", frame.shape);
  return frame;
}

int64_t source_of(int64_t cell, int64_t size, PadMode mode) {
  if (mode == PadMode::replicate || size == 1) return std::clamp<int64_t>(cell, 0, size - 1);
  if (mode == PadMode::circular) return wrapped(cell, size);
  const int64_t period = 2 * (size - 1);
  return std::min(wrapped(cell, period), wrapped(-cell, period));
}

/// Padding with the input's own cells. Only the borders are looked up, an axis at a time.
struct PadOp {
  static constexpr Linearity linearity = Linearity::selection;
  static constexpr const char* name = "pad";
  static constexpr Role role = Role::moves;
  Shape shape;
  Box inside;
  PadMode mode;

  /// The positions of an axis's two borders, or of the cells that those repeat.
  Tensor border(int64_t axis, Device device, bool gives_sources) const {
    const int64_t before = inside.corner[axis];
    const int64_t size = inside.shape[axis];
    std::vector<int64_t> cells(shape[axis] - size);
    for (int64_t i = 0; i < std::ssize(cells); ++i) {
      const int64_t cell = i < before ? i : i + size;
      cells[i] = gives_sources ? before + source_of(cell - before, size, mode) : cell;
    }
    return tensor(cells, {cells.size()}, {.device = device});
  }

  Tensor forward(const Tensor& x) const {
    Tensor y = EmbedOp<Box>{name, shape, inside}.forward(x);
    for (int64_t axis = x.rank() - 1; axis >= 0; --axis) {
      const int64_t before = inside.corner[axis];
      const int64_t after = shape[axis] - before - x.size(axis);
      if (before + after == 0) continue;
      const Tensor cells = gather_checked(name, y, border(axis, x.device(), true), axis);
      copy(narrow_view(y, axis, 0, before), narrow_view(cells, axis, 0, before));
      copy(narrow_view(y, axis, shape[axis] - after, after),
           narrow_view(cells, axis, before, after));
    }
    return y;
  }

  void vjp(Backward& tape) const {
    Tensor g = tape.take_grad();
    const DType dtype = g.dtype();
    g = widened(g);
    for (int64_t axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == inside.shape[axis]) continue;
      const Tensor sources = border(axis, g.device(), true);
      const Tensor cells = gather_checked(name, g, border(axis, g.device(), false), axis);
      g = add_at(name, std::move(g), sources, cells,
                 lookup_along(shape, axis, sources.numel(), false), shape);
    }
    tape.set(0, astype(apply(ViewOp<Box>{name, inside}, g), dtype));
  }
};

}  // namespace

Tensor pad(const Tensor& x, const Ints& before, const Ints& after, const PadOptions& options) {
  const Box frame = checked_frame(x, before, after);
  if (options.mode == PadMode::constant) {
    return apply(EmbedOp<Box>{"pad", frame.shape, {frame.corner, x.shape()}, options.value}, x);
  }
  if (options.value.real() != 0 || options.value.imag() != 0) {
    fail("pad: a value is given, but only the constant mode has one");
  }
  for (int64_t axis = x.rank() - 1; axis >= 0; --axis) {
    if (x.size(axis) == 0 && frame.shape[axis] > 0) {
      fail("pad: axis {} of shape {} has no cells to pad with", axis, x.shape());
    }
  }
  return apply(PadOp{frame.shape, {frame.corner, x.shape()}, options.mode}, x);
}

}  // namespace spool
