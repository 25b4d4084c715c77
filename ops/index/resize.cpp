// Resizing is separable: one sparse matrix product (SpMM) along each axis in turn. The adjoint uses
// the transposed matrix, so one kernel, with no atomics, serves every derivative.
#include <spool/ops/index/resize.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include <spool/autograd/cast_policy.h>
#include <spool/autograd/op.h>
#include <spool/core/check.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>
#include <spool/ops/common/detail/geometry.h>
#include <spool/ops/create/create.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/index/detail/lookup.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;
using std::int64_t;

/// One term of a map along an axis: result[to] += weight * x[from].
struct Tap {
  int64_t to;
  int64_t from;
  double weight;
};
using Taps = std::vector<Tap>;

bool is_nearest(Interpolation mode) {
  return mode == Interpolation::nearest || mode == Interpolation::nearest_exact;
}

int64_t nearest_cell(int64_t cell, int64_t from, int64_t to, Interpolation mode) {
  const int64_t offset = mode == Interpolation::nearest_exact ? from / 2 : 0;
  return static_cast<int64_t>((static_cast<__uint128_t>(cell) * from + offset) / to);
}

double weight_at(double distance, const ResizeOptions& options) {
  const double d = std::abs(distance);
  if (options.mode == Interpolation::linear) return std::max(1 - d, 0.0);
  const double a = options.antialias ? -0.5 : -0.75;
  if (d < 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  return d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

/// Appends the terms of one cell of the result. None has weight 0, which would spread a NaN.
void interpolate(Taps& taps, int64_t cell, int64_t from, int64_t to, const ResizeOptions& options) {
  const double ratio = static_cast<double>(from) / to;
  const double center = options.align_corners
                            ? static_cast<double>(cell) * (from - 1) / std::max<int64_t>(to - 1, 1)
                            : (cell + 0.5) * ratio - 0.5;
  const double stretch = options.antialias ? std::max(ratio, 1.0) : 1;
  const double reach = (options.mode == Interpolation::linear ? 1 : 2) * stretch;
  const std::size_t first = taps.size();
  double total = 0;
  for (auto i = static_cast<int64_t>(std::ceil(center - reach)); i < center + reach; ++i) {
    // Beyond the ends, an average leaves cells out, and plain interpolation repeats the last one.
    const int64_t source = std::clamp<int64_t>(i, 0, from - 1);
    const double weight = weight_at((i - center) / stretch, options);
    if (weight == 0 || (options.antialias && source != i)) continue;
    if (taps.size() == first || taps.back().from != source) taps.push_back({cell, source, 0});
    taps.back().weight += weight;
    total += weight;
  }
  for (std::size_t i = first; i < taps.size(); ++i) taps[i].weight /= total;
}

Taps taps_for(int64_t from, int64_t to, const ResizeOptions& options) {
  Taps taps;
  for (int64_t cell = 0; cell < to; ++cell) {
    if (is_nearest(options.mode)) {
      taps.push_back({cell, nearest_cell(cell, from, to, options.mode), 1});
    } else {
      interpolate(taps, cell, from, to, options);
    }
  }
  return taps;
}

/// The transpose of a map from `size` cells, by a counting sort.
Taps adjoint(const Taps& taps, int64_t size) {
  std::vector<int64_t> next(size + 1);
  for (const Tap& tap : taps) ++next[tap.from + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  Taps sorted(taps.size());
  for (const Tap& tap : taps) sorted[next[tap.from]++] = {tap.from, tap.to, tap.weight};
  return sorted;
}

/// `taps` is in the order of the result's `size` cells.
CsrMap upload(const Taps& taps, int64_t size, const Tensor& model) {
  std::vector<int64_t> table(size + 1);
  std::vector<double> weights;
  table.reserve(size + 1 + taps.size());
  weights.reserve(taps.size());
  for (const Tap& tap : taps) {
    ++table[tap.to + 1];
    table.push_back(tap.from);
    weights.push_back(tap.weight);
  }
  std::partial_sum(table.begin(), table.begin() + size + 1, table.begin());
  const Tensor both = tensor(table, {table.size()}, {.device = model.device()});
  return {narrow_view(both, 0, 0, size + 1), narrow_view(both, 0, size + 1, std::ssize(taps)),
          tensor(weights, {weights.size()}, like(model, {.dtype = compute_dtype(model.dtype())}))};
}

/// The map along one axis, to `size` cells.
struct ResampleOp {
  static constexpr Linearity linearity = Linearity::linear;
  static constexpr const char* name = "resize";
  int64_t axis;
  int64_t size;
  Taps taps;

  Tensor forward(const Tensor& x) const {
    // Shrinking a long axis to a few cells, or the adjoint of the reverse, makes long sums.
    const bool is_long = std::ssize(taps) > size * longest_serial_sum;
    Shape shape = x.shape();
    shape[axis] = size;
    const Tensor y = allocate(shape, is_long ? DType::float64 : x.dtype(), x.device());
    if (y.numel() > 0) {
      const AxisSplit split = split_at(x.shape(), axis);
      backend(x.device())
          .index.spmm(y, packed(x, y.dtype()), upload(taps, size, y),
                      {split.outer, split.size, size, split.inner, false});
    }
    return packed(y, x.dtype());
  }
  void vjp(Backward& tape) const {
    const int64_t from = tape.input(0).shape[axis];
    tape.set(0, apply(ResampleOp{axis, from, adjoint(taps, from)}, tape.grad()));
  }
};

Tensor resize_axis(const Tensor& x, int64_t axis, int64_t size, const ResizeOptions& options) {
  Taps taps = taps_for(x.size(axis), size, options);
  if (is_floating(x.dtype())) return apply(ResampleOp{axis, size, std::move(taps)}, x);
  std::vector<int64_t> cells(size);
  std::ranges::transform(taps, cells.begin(), &Tap::from);
  return gather_checked("resize", x, tensor(cells, {size}, {.device = x.device()}), axis);
}

/// Whether to map all the spatial axes at once. 16-bit floats then need no float32 copy, which
/// otherwise keeps the gradient from being rounded after each axis. The CPU's kernel needs enough
/// channels to fill its vectors, and each pixel enough elements to amortise making its tap.
bool prefers_whole_pixels(const Tensor& x, const ResizeOptions& options) {
  return is_half(x.dtype()) && x.device().is_cpu() && is_nearest(options.mode) &&
         options.layout == Layout::channels_last && x.size(-1) >= 32 &&
         x.size(0) * x.size(-1) >= 128;
}

/// A nearest mode with the channels last, as one map between the flattened spatial axes.
Tensor resize_whole_pixels(const Tensor& x, const Shape& shape, const ResizeOptions& options) {
  Taps pixels{{0, 0, 1}};
  for (int64_t axis = 1; axis + 1 < x.rank(); ++axis) {
    const int64_t from = x.size(axis);
    const Taps cells = taps_for(from, shape[axis], options);
    Taps product(pixels.size() * cells.size());
    int64_t to = 0;
    for (const Tap& pixel : pixels) {
      for (const Tap& cell : cells) {
        product[to] = {to, pixel.from * from + cell.from, 1};
        ++to;
      }
    }
    pixels = std::move(product);
  }
  const int64_t size = std::ssize(pixels);
  const Tensor lines = reshape(x, {x.size(0), -1, x.size(-1)});
  return reshape(apply(ResampleOp{1, size, std::move(pixels)}, lines), shape);
}

void check_mode(const Tensor& x, const ResizeOptions& options) {
  if (!is_nearest(options.mode)) {
    check_floating("resize", "the input", x);
  } else if (options.align_corners || options.antialias) {
    fail("resize: {} needs the mode linear or cubic",
         options.antialias ? "antialias" : "align_corners");
  }
  if (options.align_corners && options.antialias) {
    fail("resize: align_corners and antialias cannot both be set");
  }
}

}  // namespace

Tensor resize(const Tensor& x, const Ints& size, const ResizeOptions& options) {
  if (const Autocaster cast{"resize"}) return resize(cast(x), size, options);
  check_defined("resize", "the input", x);
  check_mode(x, options);
  const int64_t rank = describe_input("resize", x.shape(), options.layout).rank;
  const Shape sizes = per_axis("resize", "the size", size, rank, 1);
  const int64_t first = options.layout == Layout::channels_first ? 2 : 1;
  Shape shape = x.shape();
  for (int64_t i = 0; i < rank; ++i) {
    if (shape[first + i] == 0) fail("resize: the input {} has an empty spatial axis", x.shape());
    shape[first + i] = sizes[i];
  }
  check_shape("resize", shape);
  return compose("resize", {x}, [&] {
    if (shape == x.shape()) return clone(x);
    if (prefers_whole_pixels(x, options)) return resize_whole_pixels(x, shape, options);

    // Inner axes cost most for each element, so they are done while there are fewest.
    Tensor y = astype(x, compute_dtype(x.dtype()));
    for (int64_t axis = first; axis < first + rank; ++axis) {
      if (shape[axis] < y.size(axis)) y = resize_axis(y, axis, shape[axis], options);
    }
    for (int64_t axis = first + rank - 1; axis >= first; --axis) {
      if (shape[axis] > y.size(axis)) y = resize_axis(y, axis, shape[axis], options);
    }
    return astype(y, x.dtype());
  });
}

}  // namespace spool
