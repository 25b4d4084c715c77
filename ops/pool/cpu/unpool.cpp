#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <numeric>

#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/pool/cpu/streaming.h>
#include <spool/ops/pool/cpu/unpool.h>

#define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/unpool.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/ops/pool/cpu/vectors-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using std::int64_t;

/// Values are only moved, so D's lanes are unsigned integers of their size.
template <class D>
struct Windows {
  using Bits = hn::TFromD<D>;

  const Bits* values;
  const std::uint8_t* taps;

  HWY_INLINE hn::Vec<D> with_tap(int64_t at, int64_t tap) const {
    return values_with_tap(D(), values + at, taps + at, hn::Set(D(), static_cast<Bits>(tap)));
  }
};

/// Writes the cells under a row of windows. The last vector of a run may overlap the one before.
/// `streams` needs channels that are whole, aligned vectors.
template <class D, class Bits>
HWY_INLINE void write_row(Bits* cells, Windows<D> row, int64_t first_tap, WindowAxis width,
                          int64_t inner, bool streams) {
  constexpr int64_t lanes = lanes_of<D>;
  if (inner == 1) {
    for (int64_t next = 0; next < width.output; next += lanes) {
      const int64_t x = std::min(next, width.output - lanes);
      prefetch_windows(row.values, row.taps, x);
      hn::StoreInterleaved2(row.with_tap(x, first_tap), row.with_tap(x, first_tap + 1), D(),
                            cells + 2 * x);
    }
    return;
  }
  for (int64_t window = 0; window < width.output * inner; window += inner) {
    for (int64_t tap = first_tap; tap < first_tap + width.kernel; ++tap, cells += inner) {
      for (int64_t next = 0; next < inner; next += lanes) {
        const int64_t channel = std::min(next, inner - lanes);
        if (tap == 0) prefetch_windows(row.values, row.taps, window + channel);
        const auto values = row.with_tap(window + channel, tap);
        streams ? hn::Stream(values, D(), cells + channel)
                : hn::StoreU(values, D(), cells + channel);
      }
    }
  }
}

/// Writes the rows of cells in [begin, end), numbered through all planes and depths. `cells` is
/// where the first goes.
template <class D, class Bits>
HWY_NOINLINE void write_rows(Bits* cells, Windows<D> all, const PoolGeometry& pool, int64_t begin,
                             int64_t end, bool streams) {
  const auto [depth, height, width] = pool.axes;
  const int64_t inner = pool.inner();
  const int64_t pitch = width.input * inner;
  const int64_t covered = width.output * width.kernel * inner;
  for (int64_t slice = begin / height.input; slice * height.input < end; ++slice) {
    const int64_t z = slice % depth.input;
    const int64_t window_slice = slice / depth.input * depth.output + z / depth.kernel;
    const int64_t top = slice * height.input;
    const int64_t windows = z < depth.output * depth.kernel ? height.output : 0;
    const int64_t first_tap_row = z % depth.kernel * height.kernel;
    const int64_t first = std::max<int64_t>(begin - top, 0);
    // Short rows have no time for a division each.
    int64_t window = first / height.kernel;
    int64_t tap_row = first % height.kernel;
    for (int64_t y = first; y < std::min(height.input, end - top); ++y, cells += pitch) {
      if (window >= windows) {
        std::fill_n(cells, pitch, 0);
        continue;
      }
      const int64_t at = (window_slice * height.output + window) * width.output * inner;
      write_row(cells, Windows<D>{all.values + at, all.taps + at},
                (first_tap_row + tap_row) * width.kernel, width, inner, streams);
      std::fill(cells + covered, cells + pitch, 0);
      if (++tap_row < height.kernel) continue;
      tap_row = 0;
      ++window;
    }
  }
}

/// The same into the whole tensor, whose rows need not be aligned, with non-temporal stores from a
/// buffer of a few rows.
template <class D, class Bits>
void stream_rows(Bits* cells, Windows<D> all, const PoolGeometry& pool, int64_t begin,
                 int64_t end) {
  const int64_t pitch = pool.axes[2].input * pool.inner();
  const int64_t bytes = pitch * sizeof(Bits);
  // That many rows make whole cache lines.
  const int64_t group = std::lcm(bytes, int64_t{64}) / bytes;
  const int64_t step = ceil_div(int64_t{4} << 10, group * bytes) * group;
  const Tensor buffer = allocate({step * bytes}, DType::uint8, Device::cpu());
  for (int64_t first = begin; first < end;) {
    const int64_t stop = std::min((first / step + 1) * step, end);
    write_rows(data_or_null<Bits>(buffer), all, pool, first, stop, /*streams=*/false);
    stream_out(cells + first * pitch, data_or_null<Bits>(buffer), (stop - first) * bytes);
    first = stop;
  }
}

template <class D>
void write_with(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                const PoolGeometry& pool) {
  using Bits = hn::TFromD<D>;
  Bits* const to = data_or_null<Bits>(cells);
  const Windows<D> all{data_or_null<Bits>(windows), taps.data<std::uint8_t>()};
  const int64_t pitch = pool.axes[2].input * pool.inner();
  const bool streams = cpu::should_stream(cells, windows);
  const bool is_aligned = cpu::has_aligned_cells(cells, pool);
  // A longer row would not stay in the first-level cache between the two steps.
  const bool is_buffered = streams && !is_aligned && pitch * sizeof(Bits) <= 8 << 10;
  parallel_for(cells.numel() / pitch, pitch, [&](int64_t begin, int64_t end) HWY_ATTR {
    is_buffered ? stream_rows(to, all, pool, begin, end)
                : write_rows(to + begin * pitch, all, pool, begin, end, streams && is_aligned);
    if (streams) hwy::FlushStream();
  });
}

void write_cells(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                 const PoolGeometry& pool) {
  const int64_t run = pool.inner() == 1 ? pool.axes[2].output : pool.inner();
  dispatch<Floats>(cells.dtype(), [&]<class T>() {
    using Bits = hwy::UnsignedFromSize<sizeof(T)>;
    const auto write = run >= full_lanes<Bits>
                           ? write_with<Full<Bits>>
                           : write_with<hn::CappedTag<Bits, cpu::shortest_unpooled_run>>;
    write(cells, windows, taps, pool);
  });
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(write_cells);

bool cpu::can_unpool(const PoolGeometry& pool) {
  const auto is_tiled = [](const WindowAxis& axis) {
    return axis.stride == axis.kernel && axis.dilation == 1 && axis.before == 0 &&
           axis.output * axis.kernel <= axis.input;
  };
  const WindowAxis& width = pool.axes[2];
  const bool fills_vectors = pool.inner() == 1
                                 ? width.kernel == 2 && width.output >= shortest_unpooled_run
                                 : pool.inner() >= shortest_unpooled_run;
  return pool.tap_dtype() == DType::uint8 && !pool.adaptive && fills_vectors &&
         std::ranges::all_of(pool.axes, is_tiled);
}

void cpu::unpool(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                 const PoolGeometry& pool) {
  HWY_DYNAMIC_DISPATCH(write_cells)(cells, windows, taps, pool);
}

}  // namespace spool::detail
#endif
