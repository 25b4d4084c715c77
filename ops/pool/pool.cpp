#include <spool/ops/pool/pool.h>

#include <algorithm>
#include <numeric>
#include <string_view>

#include <spool/autograd/record.h>
#include <spool/core/check.h>
#include <spool/core/layout.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/pool/detail/kernels.h>

namespace spool {

using namespace detail;
using std::int64_t;

namespace {

/// The first window that lies wholly in the padding, or steps over the input; -1 if there is none.
int64_t first_empty_window(const WindowAxis& axis) {
  if (axis.extent() <= axis.before) return 0;
  if (axis.dilation > axis.input) {
    for (int64_t i = 0; i < axis.output && i * axis.stride < axis.before; ++i) {
      const int64_t start = i * axis.stride - axis.before;
      if (start + ceil_div(-start, axis.dilation) * axis.dilation >= axis.input) return i;
    }
  }
  const int64_t first_past_end = ceil_div(axis.input + axis.before, axis.stride);
  return first_past_end < axis.output ? first_past_end : -1;
}

template <class Options>
PoolGeometry sliding_windows(std::string_view op, const Tensor& x, const Options& options) {
  check_floating(op, "the input", x);
  if (options.kernel.empty()) fail("{}: no kernel was given; set .kernel", op);
  const Shape& stride = options.stride.empty() ? options.kernel : options.stride;
  const PoolGeometry pool{resolve_window(op, x.shape(),
                                         {options.kernel, stride, options.padding, options.dilation,
                                          options.ceil_mode, options.layout})};
  for (int64_t i = 0; i < pool.rank; ++i) {
    const WindowAxis& axis = pool.axes[3 - pool.rank + i];
    if (const int64_t window = first_empty_window(axis); window >= 0) {
      fail(
          "{}: window {} on spatial axis {} holds only padding, but every window needs a real "
          "cell; the size is {}, the kernel {}, the dilation {} and the padding {} and {}",
          op, window, i, axis.input, axis.kernel, axis.dilation, axis.before, axis.after);
    }
  }
  return pool;
}

PoolGeometry adaptive_windows(std::string_view op, const Tensor& x, const Shape& output_size,
                              Layout layout) {
  check_floating(op, "the input", x);
  PoolGeometry pool{describe_input(op, x.shape(), layout)};
  const Shape outputs = per_axis(op, "the output size", output_size, pool.rank, 1);
  for (int64_t i = 0; i < pool.rank; ++i) {
    WindowAxis& axis = pool.axes[3 - pool.rank + i];
    if (axis.input == 0) {
      fail("{}: the input has shape {}, but no spatial axis may be empty", op, x.shape());
    }
    axis.output = outputs[i];
    // Windows start at every multiple of gcd / output past a whole cell; the last is the longest.
    const int64_t latest_start = axis.output - std::gcd(axis.input, axis.output);
    axis.kernel = axis.stride = ceil_div(latest_start + axis.input, axis.output);
    if (axis.input % axis.output != 0) pool.adaptive = true;
  }
  return pool;
}

const PoolKernels& kernels(const Tensor& x) { return backend(x.device()).pool; }

// Once the taps are chosen max pooling is linear, as average pooling is. Each map's derivative is
// its adjoint, so these four functions give gradients of any order.

Tensor take_at_taps(const char* op, const Tensor& cells, const Tensor& taps,
                    const PoolGeometry& pool);

Tensor add_at_taps(const char* op, const Tensor& windows, const Tensor& taps,
                   const PoolGeometry& pool) {
  Tensor cells = allocate(pool.input_shape(), windows);
  if (cells.numel() > 0) kernels(cells).add_at_taps(cells, packed(windows), taps, pool);
  if (is_recorded(windows)) {
    record(op, {windows}, cells, [op, pool](Backward& tape) {
      tape.set(0, take_at_taps(op, tape.grad(), tape.saved(0), pool));
    }).save(taps);
  }
  return cells;
}

void record_taking(const char* op, const Tensor& windows, const Tensor& cells, const Tensor& taps,
                   const PoolGeometry& pool) {
  record(op, {cells}, windows, [op, pool](Backward& tape) {
    tape.set(0, add_at_taps(op, tape.grad(), tape.saved(0), pool));
  }).save(taps);
}

Tensor take_at_taps(const char* op, const Tensor& cells, const Tensor& taps,
                    const PoolGeometry& pool) {
  Tensor windows = allocate(taps.shape(), cells);
  if (windows.numel() > 0) kernels(cells).take_at_taps(windows, packed(cells), taps, pool);
  if (is_recorded(cells)) record_taking(op, windows, cells, taps, pool);
  return windows;
}

Tensor average(const char* op, const Tensor& cells, const PoolGeometry& pool);

Tensor spread(const char* op, const Tensor& windows, const PoolGeometry& pool) {
  Tensor cells = allocate(pool.input_shape(), windows);
  if (cells.numel() > 0) kernels(cells).spread(cells, packed(windows), pool);
  if (is_recorded(windows)) {
    record(op, {windows}, cells,
           [op, pool](Backward& tape) { tape.set(0, average(op, tape.grad(), pool)); });
  }
  return cells;
}

Tensor average(const char* op, const Tensor& cells, const PoolGeometry& pool) {
  const OpScope scope(op);
  Tensor windows = allocate(pool.output_shape(pool.channels), cells);
  if (windows.numel() > 0) kernels(cells).average(windows, packed(cells), pool);
  if (is_recorded(cells)) {
    record(op, {cells}, windows,
           [op, pool](Backward& tape) { tape.set(0, spread(op, tape.grad(), pool)); });
  }
  scope.check(windows, cells);
  return windows;
}

enum class Indices { omit, give };

MaxPoolResult largest(const char* op, const Tensor& x, const PoolGeometry& pool, Indices indices) {
  const OpScope scope(op);
  const auto& [depth, height, width] = pool.axes;
  if (static_cast<double>(depth.kernel) * height.kernel * width.kernel > INT32_MAX) {
    fail("{}: the window is {}, but must have fewer than 2^31 cells", op,
         Shape{depth.kernel, height.kernel, width.kernel}.sub(3 - pool.rank, 3));
  }
  const Shape shape = pool.output_shape(pool.channels);
  const bool recorded = is_recorded(x);
  MaxPoolResult result{allocate(shape, x), Tensor()};
  Tensor taps;
  if (recorded || indices == Indices::give) taps = allocate(shape, pool.tap_dtype(), x.device());
  if (x.numel() > 0) kernels(x).max(result.values, taps, packed(x), pool);
  if (indices == Indices::give) {
    result.indices = allocate(shape, DType::int64, x.device());
    if (x.numel() > 0) kernels(x).locate_taps(result.indices, taps, pool);
  }
  if (recorded) record_taking(op, result.values, x, taps, pool);
  scope.check(result.values, x);
  return result;
}

}  // namespace

Tensor max_pool(const Tensor& x, const MaxPoolOptions& options) {
  const char* op = "max_pool";
  return largest(op, x, sliding_windows(op, x, options), Indices::omit).values;
}

MaxPoolResult max_pool_with_indices(const Tensor& x, const MaxPoolOptions& options) {
  const char* op = "max_pool_with_indices";
  return largest(op, x, sliding_windows(op, x, options), Indices::give);
}

Tensor avg_pool(const Tensor& x, const AvgPoolOptions& options) {
  const char* op = "avg_pool";
  PoolGeometry pool = sliding_windows(op, x, options);
  pool.counts_padding = options.count_include_pad;
  return average(op, x, pool);
}

Tensor adaptive_avg_pool(const Tensor& x, const Ints& output_size,
                         const AdaptivePoolOptions& options) {
  const char* op = "adaptive_avg_pool";
  return average(op, x, adaptive_windows(op, x, output_size, options.layout));
}

Tensor adaptive_max_pool(const Tensor& x, const Ints& output_size,
                         const AdaptivePoolOptions& options) {
  const char* op = "adaptive_max_pool";
  return largest(op, x, adaptive_windows(op, x, output_size, options.layout), Indices::omit).values;
}

MaxPoolResult adaptive_max_pool_with_indices(const Tensor& x, const Ints& output_size,
                                             const AdaptivePoolOptions& options) {
  const char* op = "adaptive_max_pool_with_indices";
  return largest(op, x, adaptive_windows(op, x, output_size, options.layout), Indices::give);
}

}  // namespace spool
