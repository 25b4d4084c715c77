#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/pool/cpu/direct.h>
#include <spool/ops/pool/cpu/gather.h>
#include <spool/ops/pool/cpu/loops.h>
#include <spool/ops/pool/cpu/spans.h>
#include <spool/ops/pool/cpu/stencil.h>
#include <spool/ops/pool/cpu/sweep.h>
#include <spool/ops/pool/cpu/unpool.h>
#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

/// Maps each window's saved tap to its cell. Positions count elements from the start of a tensor.
class TapMap {
 public:
  explicit TapMap(const PoolGeometry& pool)
      : windows_(windows_of(pool)),
        inner_(pool.inner()),
        row_pitch_(pool.axes[2].input * inner_),
        depth_pitch_(pool.axes[1].input * row_pitch_),
        plane_pitch_(pool.axes[0].input * depth_pitch_) {
    const auto& [depth, height, width] = pool.axes;
    tap_offsets_.reserve(pool.tap_count());
    for (int64_t z = 0; z < depth.extent(); z += depth.dilation) {
      for (int64_t y = 0; y < height.extent(); y += height.dilation) {
        for (int64_t x = 0; x < width.extent(); x += width.dilation) {
          tap_offsets_.emplace_back(z * depth_pitch_ + y * row_pitch_ + x * inner_);
        }
      }
    }
    column_offsets_.reserve(width.output);
    for (int64_t x = 0; x < width.output; ++x) {
      column_offsets_.emplace_back(windows_.width.origin(x) * inner_);
    }
  }

  /// The windows of one plane, depth and height.
  struct Row {
    int64_t first_window;
    int64_t origin;
    /// Bounds on the positions of its real cells.
    int64_t begin;
    int64_t end;
  };

  int64_t plane_pitch() const { return plane_pitch_; }

  /// Calls `body(row)` for each row of the planes in [begin, end), in order.
  template <class Body>
  void for_each_row(int64_t begin, int64_t end, const Body& body) const {
    const auto& [depth, height, width] = windows_;
    const int64_t row_length = width.size() * inner_;
    int64_t window = begin * depth.size() * height.size() * row_length;
    for (int64_t plane = begin; plane < end; ++plane) {
      const auto position = [&](int64_t z, int64_t y) {
        return plane * plane_pitch_ + z * depth_pitch_ + y * row_pitch_;
      };
      for (int64_t z = 0; z < depth.size(); ++z) {
        for (int64_t y = 0; y < height.size(); ++y, window += row_length) {
          body(Row{window, position(depth.origin(z), height.origin(y)),
                   position(depth[z].first, height[y].first),
                   position(depth.stop(z) - 1, height.stop(y))});
        }
      }
    }
  }

  /// Calls `body(window, cell)` with the positions of each window in the row and its chosen cell.
  template <class Tap, class Body>
  void for_each_choice(Row row, const Tap* taps, const Body& body) const {
    const int64_t* offsets = tap_offsets_.begin();
    const int64_t inner = inner_;
    int64_t window = row.first_window;
    if (inner == 1) {
      for (const int64_t column : column_offsets_) {
        body(window, row.origin + column + offsets[taps[window]]);
        ++window;
      }
      return;
    }
    for (const int64_t column : column_offsets_) {
#pragma GCC unroll 4
      for (int64_t channel = 0; channel < inner; ++channel, ++window) {
        body(window, row.origin + column + channel + offsets[taps[window]]);
      }
    }
  }

 private:
  Spans windows_;
  int64_t inner_;
  int64_t row_pitch_;
  int64_t depth_pitch_;
  int64_t plane_pitch_;
  SmallVector<int64_t, 32> tap_offsets_;
  SmallVector<int64_t, 32> column_offsets_;
};

using TapTypes = Types<std::uint8_t, std::uint32_t>;

/// Calls `body(window, cell)` for every window, on any thread.
template <class Body>
void for_each_choice(const Tensor& taps, const PoolGeometry& pool, const Body& body) {
  const TapMap map(pool);
  dispatch<TapTypes>(taps.dtype(), [&]<class Tap>() {
    const Tap* chosen = taps.data<Tap>();
    parallel_for(pool.outer(), taps.numel() / pool.outer(), [&](int64_t begin, int64_t end) {
      map.for_each_row(begin, end,
                       [&](TapMap::Row row) { map.for_each_choice(row, chosen, body); });
    });
  });
}

/// Writes the cells at positions [begin, end). A cell's terms are added in window order, so the
/// result does not depend on the range. Cells are zeroed just before use, so that they are still
/// cached.
template <class T, class Tap>
void add_to_range(T* cells, const T* windows, const Tap* taps, const TapMap& map, int64_t begin,
                  int64_t end) {
  constexpr int64_t zeroed_at_once = (32 << 10) / sizeof(T);
  int64_t zeroed = begin;
  const auto zero_until = [&](int64_t position) {
    const int64_t stop = std::min(position, end);
    std::fill(cells + std::exchange(zeroed, stop), cells + stop, T{0});
  };
  const int64_t pitch = map.plane_pitch();
  map.for_each_row(begin / pitch, ceil_div(end, pitch), [&](TapMap::Row row) {
    if (row.end <= begin || row.begin >= end) return;
    if (row.end > zeroed) zero_until(row.end + zeroed_at_once);
    if (row.begin >= begin && row.end <= end) {
      map.for_each_choice(row, taps,
                          [=](int64_t window, int64_t cell) { cells[cell] += windows[window]; });
    } else {
      map.for_each_choice(row, taps, [=](int64_t window, int64_t cell) {
        if (cell >= begin && cell < end) cells[cell] += windows[window];
      });
    }
  });
  zero_until(end);
}

/// Calls `kernel(out, in)`, through float32 copies if they are 16-bit floats.
template <class Kernel>
void in_compute_dtype(const Tensor& out, const Tensor& in, const Kernel& kernel) {
  const DType dtype = compute_dtype(in.dtype());
  if (dtype == in.dtype()) return kernel(out, in);
  const Tensor wide = allocate(out.shape(), dtype, out.device());
  kernel(wide, packed(in, dtype));
  copy(out, wide);
}

void reduce_windows(Sweep kind, const Tensor& windows, const Tensor& taps, const Tensor& cells,
                    const PoolGeometry& pool) {
  if (try_stencil(kind, windows, taps, cells, pool)) return;
  const bool is_direct = suits_direct(kind, taps.defined(), pool, cells.dtype());
  (is_direct ? pool_directly : sweep)(kind, windows, taps, cells, pool);
}

/// Whether each window is a whole plane, and short enough to need no pairwise sum.
bool is_global(const PoolGeometry& pool) {
  const auto is_whole = [](const WindowAxis& axis) {
    return axis.output == 1 && axis.kernel == axis.input && axis.before == 0 && axis.dilation == 1;
  };
  return pool.inner() == 1 && pool.input_cells() <= 4096 &&
         std::ranges::all_of(pool.axes, is_whole);
}

void average_planes(const Tensor& windows, const Tensor& cells) {
  const int64_t length = cells.numel() / windows.numel();
  dispatch<NativeFloats>(cells.dtype(), [&]<class T>() {
    const auto average = std::get<PoolLoops<T>>(pool_loops()).average_runs;
    parallel_for(windows.numel(), length, [&](int64_t begin, int64_t end) {
      average(windows.data<T>() + begin, cells.data<T>() + begin * length, end - begin, length);
    });
  });
}

struct Kernels final : PoolKernels {
  void max(const Tensor& windows, const Tensor& taps, const Tensor& cells,
           const PoolGeometry& pool) const override {
    reduce_windows(Sweep::max, windows, taps, cells, pool);
  }

  void take_at_taps(const Tensor& windows, const Tensor& cells, const Tensor& taps,
                    const PoolGeometry& pool) const override {
    in_compute_dtype(windows, cells, [&](const Tensor& out, const Tensor& in) {
      dispatch<NativeFloats>(in.dtype(), [&]<class T>() {
        for_each_choice(taps, pool,
                        [to = out.data<T>(), from = in.data<T>()](int64_t window, int64_t cell) {
                          to[window] = from[cell];
                        });
      });
    });
  }

  void add_at_taps(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                   const PoolGeometry& pool) const override {
    if (try_adjoint_stencil(cells, windows, taps, pool)) return;
    if (can_unpool(pool)) return unpool(cells, windows, taps, pool);
    if (try_gather_at_taps(cells, windows, taps, pool)) return;
    in_compute_dtype(cells, windows, [&](const Tensor& out, const Tensor& in) {
      const TapMap map(pool);
      dispatch<NativeFloats>(in.dtype(), [&]<class T>() {
        dispatch<TapTypes>(taps.dtype(), [&]<class Tap>() {
          parallel_for(out.numel(), 1, [&](int64_t begin, int64_t end) {
            add_to_range(out.data<T>(), in.data<T>(), taps.data<Tap>(), map, begin, end);
          });
        });
      });
    });
  }

  void locate_taps(const Tensor& indices, const Tensor& taps,
                   const PoolGeometry& pool) const override {
    for_each_choice(
        taps, pool,
        [to = indices.data<int64_t>(), inner = pool.inner(), cells = pool.input_cells()](
            int64_t window, int64_t cell) { to[window] = cell / inner % cells; });
  }

  void average(const Tensor& windows, const Tensor& cells,
               const PoolGeometry& pool) const override {
    if (is_global(pool)) return in_compute_dtype(windows, cells, average_planes);
    reduce_windows(Sweep::average, windows, {}, cells, pool);
  }

  void spread(const Tensor& cells, const Tensor& windows, const PoolGeometry& pool) const override {
    if (try_adjoint_stencil(cells, windows, {}, pool)) return;
    sweep(Sweep::spread, cells, {}, windows, pool);
  }
};

}  // namespace

const PoolKernels& pool_kernels() { return immortal<Kernels>(); }

}  // namespace spool::detail::cpu
