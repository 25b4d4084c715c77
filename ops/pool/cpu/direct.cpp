#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/pool/cpu/direct.h>
#include <spool/ops/pool/cpu/loops.h>
#include <spool/ops/pool/cpu/spans.h>
#include <spool/ops/pool/cpu/streaming.h>

#define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/direct.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/ops/pool/cpu/vectors-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;
using namespace simd;
using std::int64_t;

/// A vector of channels, reduced over a part of their window.
template <class T>
struct Reduced {
  hn::Vec<Full<T>> value;
  hn::Vec<Full<Tap<T>>> tap;  ///< Counted from that of the part's first cell.
};

/// A window's real cells along one axis, and the distances between their addresses and their taps.
struct Extent {
  int64_t count;
  int64_t pitch;
  int64_t tap_weight;
};

template <Sweep kind, class T, class... Inner>
HWY_INLINE Reduced<T> reduce(const T* from) {
  return {hn::LoadU(Full<T>(), from), hn::Zero(Full<Tap<T>>())};
}

template <Sweep kind, class T, class... Inner>
HWY_INLINE Reduced<T> reduce(const T* from, Extent outer, Inner... inner) {
  const Full<Tap<T>> du;
  Reduced<T> result = reduce<kind>(from, inner...);
  auto tap = hn::Zero(du);
  for (int64_t i = 1; i < outer.count; ++i) {
    const Reduced<T> next = reduce<kind>(from + i * outer.pitch, inner...);
    if constexpr (kind == Sweep::average) {
      result.value = hn::Add(result.value, next.value);
    } else {
      const auto wins = displaces(next.value, result.value);
      tap = hn::Add(tap, hn::Set(du, static_cast<Tap<T>>(outer.tap_weight)));
      result = {hn::IfThenElse(wins, next.value, result.value),
                hn::IfThenElse(hn::RebindMask(du, wins), hn::Add(tap, next.tap), result.tap)};
    }
  }
  return result;
}

template <class T>
struct Arrays {
  const T* in;
  T* out;
  std::uint8_t* taps;
  int64_t channels;
  bool streams;
};

/// All the channels of one window, which starts at `at.in`. The last vector may overlap the one
/// before.
template <Sweep kind, bool GivesTaps, class T>
HWY_INLINE void pool_window(Arrays<T> at, T divisor, int64_t first_tap, auto... extents) {
  const Full<T> d;
  const Full<Tap<T>> du;
  for (int64_t next = 0; next < at.channels; next += full_lanes<T>) {
    const int64_t channel = std::min(next, at.channels - full_lanes<T>);
    auto [value, tap] = reduce<kind>(at.in + channel, extents...);
    if constexpr (kind == Sweep::average) value = hn::Div(value, hn::Set(d, divisor));
    at.streams ? hn::Stream(value, d, at.out + channel) : hn::StoreU(value, d, at.out + channel);
    if constexpr (GivesTaps)
      store_as(du, hn::Add(tap, hn::Set(du, static_cast<Tap<T>>(first_tap))), at.taps + channel);
  }
}

/// The windows of one image, depth and height.
template <class T>
struct WindowRow {
  Span z;
  Span y;
  const T* corner;  ///< The start of the first row of cells that they read.
  int64_t first;    ///< The number of the first in the output.
};

/// The windows in [begin, end). They are taken by width, then depth and then height, since the
/// cache can keep the rows that neighbours share, but not whole slices.
template <Sweep kind, bool GivesTaps, class T>
HWY_NOINLINE void pool_windows(const Arrays<T> all, const PoolGeometry& pool, const Spans& spans,
                               int64_t begin, int64_t end) {
  const auto [depth, height, width] = pool.axes;
  const int64_t row_pitch = width.input * all.channels;
  const int64_t slice_pitch = height.input * row_pitch;
  const auto row_at = [&, depths = depth.output, heights = height.output](int64_t row) {
    const int64_t z = row % depths;
    const int64_t y = row / depths % heights;
    const int64_t image = row / depths / heights;
    const int64_t slice = image * spans.depth.sources() + spans.depth[z].first;
    return WindowRow<T>{spans.depth[z], spans.height[y],
                        all.in + slice * slice_pitch + spans.height[y].first * row_pitch,
                        ((image * depths + z) * heights + y) * spans.width.size()};
  };
  // Each window prefetches its share of the rows of cells that the next row of windows is the first
  // to read. An input that is cached needs none, and the processor follows very long rows itself.
  const bool prefetches = pool.batch * depth.input * slice_pitch * sizeof(T) > 4 << 20 &&
                          depth.kernel * height.kernel * row_pitch * sizeof(T) <= 512 << 10;
  const int64_t share = ceil_div(row_pitch, width.output);

  for (int64_t row = begin / width.output; row * width.output < end; ++row) {
    const auto [z, y, corner, first] = row_at(row);
    const Extent along_z{z.count, depth.dilation * slice_pitch, height.kernel * width.kernel};
    const Extent along_y{y.count, height.dilation * row_pitch, width.kernel};
    const T row_divisor = static_cast<T>(z.divisor) * static_cast<T>(y.divisor);
    const int64_t row_tap = z.skipped_taps * along_z.tap_weight + y.skipped_taps * width.kernel;

    const T* upcoming[most_direct_taps];
    int64_t upcoming_count = 0;
    if (prefetches && (row + 1) * width.output < end) {
      const WindowRow<T> next = row_at(row + 1);
      for (int64_t k = std::max<int64_t>(next.z.count - depth.stride, 0); k < next.z.count; ++k) {
        for (int64_t j = std::max<int64_t>(next.y.count - height.stride, 0); j < next.y.count; ++j)
          upcoming[upcoming_count++] = next.corner + k * along_z.pitch + j * along_y.pitch;
      }
    }

    const int64_t stop = std::min(width.output, end - row * width.output);
    for (int64_t i = std::max<int64_t>(begin - row * width.output, 0); i < stop; ++i) {
      for (int64_t k = 0; k < upcoming_count; ++k) {
        for (int64_t at = i * share; at < (i + 1) * share; at += planes_per_line<T>)
          prefetch(upcoming[k] + at);
      }
      const Span x = spans.width[i];
      const int64_t offset = (first + i) * all.channels;
      const Arrays<T> at{corner + x.first * all.channels, all.out + offset,
                         GivesTaps ? all.taps + offset : nullptr, all.channels, all.streams};
      const auto run = [&](int64_t rows, int64_t columns) HWY_ATTR __attribute__((always_inline)) {
        pool_window<kind, GivesTaps>(at, row_divisor * static_cast<T>(x.divisor),
                                     row_tap + x.skipped_taps, along_z,
                                     Extent{rows, along_y.pitch, along_y.tap_weight},
                                     Extent{columns, width.dilation * all.channels, 1});
      };
      // Constant counts unroll the commonest windows.
      if (y.count == 2 && x.count == 2) {
        run(2, 2);
      } else if (y.count == 3 && x.count == 3) {
        run(3, 3);
      } else {
        run(y.count, x.count);
      }
    }
  }
  if (all.streams) hwy::FlushStream();
}

void pool_all(Sweep kind, const Tensor& out, const Tensor& taps, const Tensor& in,
              const PoolGeometry& pool) {
  const Spans spans = windows_of(pool);
  dispatch<NativeFloats>(in.dtype(), [&]<class T>() {
    const Arrays<T> all{in.data<T>(), out.data<T>(), data_or_null<std::uint8_t>(taps),
                        pool.channels, has_aligned_cells(out, pool) && should_stream(out, in)};
    const auto run = kind == Sweep::average ? pool_windows<Sweep::average, false, T>
                     : taps.defined()       ? pool_windows<Sweep::max, true, T>
                                            : pool_windows<Sweep::max, false, T>;
    const int64_t windows = out.numel() / pool.channels;
    parallel_for(windows, ceil_div(in.numel() + out.numel(), windows),
                 [&](int64_t begin, int64_t end) { run(all, pool, spans, begin, end); });
  });
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(pool_all);

bool cpu::suits_direct(Sweep kind, bool gives_taps, const PoolGeometry& pool, DType dtype) {
  // A comparison costs more than an addition, and so does more to repay a sweep's passes. Those
  // cost more if they carry taps.
  const std::int64_t most_reads_per_cell = kind == Sweep::average ? 9 : gives_taps ? 4 : 3;
  return !is_half(dtype) && pool.inner() * size_of(dtype) >= 64 &&
         pool.tap_count() <= most_direct_taps &&
         pool.tap_count() * pool.output_cells() <= most_reads_per_cell * pool.input_cells();
}

void cpu::pool_directly(Sweep kind, const Tensor& out, const Tensor& taps, const Tensor& in,
                        const PoolGeometry& pool) {
  HWY_DYNAMIC_DISPATCH(pool_all)(kind, out, taps, in, pool);
}

}  // namespace spool::detail
#endif
