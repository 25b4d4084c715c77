#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/ops/pool/cpu/gather.h>
#include <spool/ops/pool/cpu/loops.h>
#include <spool/ops/pool/cpu/spans.h>
#include <spool/ops/pool/cpu/streaming.h>

#define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/gather.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/ops/pool/cpu/vectors-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;
using namespace simd;
using std::int64_t;

/// Testing two taps of a vector of windows takes about as long as scattering one of its lanes.
constexpr int64_t taps_per_lane = 2;

/// A row of windows over a row of cells: where it starts, and the first of its taps in those cells.
struct WindowRow {
  int64_t offset;
  int64_t tap;
};

template <class T>
struct Gatherer {
  const PoolGeometry& pool;
  const Spans& cells;
  const T* values;
  const std::uint8_t* taps;
  T* out;
  bool streams;

  /// The cells in [begin, end), numbered through all the images.
  HWY_NOINLINE void run(int64_t begin, int64_t end) const {
    const auto& [depth, height, width] = pool.axes;
    for (int64_t row = begin / width.input; row * width.input < end; ++row) {
      const int64_t y = row % height.input;
      const int64_t z = row / height.input % depth.input;
      const int64_t first_slice = row / height.input / depth.input * depth.output;
      WindowRow rows[taps_per_lane * planes_per_line<T>];
      int64_t count = 0;
      for (int64_t k = cells.depth[z].first; k < cells.depth[z].first + cells.depth[z].count; ++k) {
        for (int64_t j = cells.height[y].first; j < cells.height[y].first + cells.height[y].count;
             ++j) {
          rows[count++] = {
              ((first_slice + k) * height.output + j) * width.output * pool.channels,
              (tap_of(depth, k, z) * height.kernel + tap_of(height, j, y)) * width.kernel};
        }
      }
      const int64_t first = row * width.input;
      const auto write = [&](int64_t known_count) HWY_ATTR __attribute__((always_inline)) {
        write_row(out + first * pool.channels, rows, known_count,
                  std::max<int64_t>(begin - first, 0), std::min(width.input, end - first));
      };
      // A constant count unrolls the commonest cases.
      switch (count) {
        case 1: write(1); break;
        case 2: write(2); break;
        case 4: write(4); break;
        default: write(count);
      }
    }
    if (streams) hwy::FlushStream();
  }

  static int64_t tap_of(const WindowAxis& axis, int64_t window, int64_t cell) {
    return cell + axis.before - window * axis.stride;
  }

  /// The last vector of a cell may overlap the one before.
  HWY_INLINE void write_row(T* to, const WindowRow* rows, int64_t count, int64_t begin,
                            int64_t end) const {
    const Full<T> d;
    const Full<Tap<T>> du;
    const WindowAxis width = pool.axes[2];
    const int64_t channels = pool.channels;
    const Gatherer g = *this;  // The compiler then knows that no store changes it.
    const Span* const spans = &cells.width[0];
    const auto stride = hn::Set(du, static_cast<Tap<T>>(width.stride));
    for (int64_t x = begin; x < end; ++x) {
      const auto first_tap = hn::Set(du, static_cast<Tap<T>>(tap_of(width, spans[x].first, x)));
      const int64_t first = spans[x].first * channels;
      const auto write_cell = [&](int64_t columns) HWY_ATTR __attribute__((always_inline)) {
        for (int64_t next = 0; next < channels; next += full_lanes<T>) {
          const int64_t channel = std::min(next, channels - full_lanes<T>);
          auto sum = hn::Zero(d);
#pragma GCC unroll 4
          for (int64_t r = 0; r < count; ++r) {
            auto tap = hn::Add(first_tap, hn::Set(du, static_cast<Tap<T>>(rows[r].tap)));
            for (int64_t i = 0; i < columns; ++i, tap = hn::Sub(tap, stride)) {
              const int64_t at = rows[r].offset + first + i * channels + channel;
              sum = hn::Add(sum,
                            hn::BitCast(d, values_with_tap(du, g.values + at, g.taps + at, tap)));
            }
          }
          if (count > 0)
            prefetch_windows(g.values, g.taps, rows[count - 1].offset + first + channel);
          T* const cell = to + x * channels + channel;
          g.streams ? hn::Stream(sum, d, cell) : hn::StoreU(sum, d, cell);
        }
      };
      switch (spans[x].count) {
        case 1: write_cell(1); break;
        case 2: write_cell(2); break;
        default: write_cell(spans[x].count);
      }
    }
  }
};

bool try_gather(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                const PoolGeometry& pool) {
  const auto is_dilated = [](const WindowAxis& axis) { return axis.dilation > 1; };
  if (is_half(cells.dtype()) || pool.adaptive || std::ranges::any_of(pool.axes, is_dilated))
    return false;
  const int64_t lanes = full_lanes<float> * sizeof(float) / size_of(cells.dtype());
  if (lanes <= 1 || pool.inner() < lanes || pool.tap_count() > taps_per_lane * lanes) return false;
  dispatch<NativeFloats>(cells.dtype(), [&]<class T>() {
    const Spans over_cells = inverse_of(windows_of(pool), pool);
    const Gatherer<T> gatherer{pool,
                               over_cells,
                               windows.data<T>(),
                               taps.data<std::uint8_t>(),
                               cells.data<T>(),
                               has_aligned_cells(cells, pool) && should_stream(cells, windows)};
    parallel_for(cells.numel() / pool.channels, pool.channels,
                 [&](int64_t begin, int64_t end) { gatherer.run(begin, end); });
  });
  return true;
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(try_gather);

bool cpu::try_gather_at_taps(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                             const PoolGeometry& pool) {
  return HWY_DYNAMIC_DISPATCH(try_gather)(cells, windows, taps, pool);
}

}  // namespace spool::detail
#endif
