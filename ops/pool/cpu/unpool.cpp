#include <spool/core/cpu/simd.h>

#include <algorithm>

#include <spool/core/cpu/parallel.h>
#include <spool/ops/pool/cpu/unpool.h>

#define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/unpool.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;

/// Memory is the limit, so wider vectors would only exclude more shapes.
using D = hn::CappedTag<float, 8>;
constexpr int64_t lanes = hn::MaxLanes(D());

struct Windows {
  const float* values;
  const std::uint8_t* taps;

  /// The values from `at` on, but 0 for a window that chose another tap.
  HWY_INLINE hn::Vec<D> with_tap(int64_t at, int64_t tap) const {
    const hn::RebindToSigned<D> di;
    const auto chosen = hn::PromoteTo(di, hn::LoadU(hn::Rebind<std::uint8_t, D>(), taps + at));
    const auto is_tap = hn::Eq(chosen, hn::Set(di, static_cast<std::int32_t>(tap)));
    return hn::IfThenElseZero(hn::RebindMask(D(), is_tap), hn::LoadU(D(), values + at));
  }
};

/// Writes the cells under a row of windows. The last vector of a run may overlap the one before.
HWY_INLINE void write_row(float* cells, Windows row, int64_t first_tap, WindowAxis width,
                          int64_t inner) {
  if (inner == 1) {
    for (int64_t next = 0; next < width.output; next += lanes) {
      const int64_t x = std::min(next, width.output - lanes);
      hn::StoreInterleaved2(row.with_tap(x, first_tap), row.with_tap(x, first_tap + 1), D(),
                            cells + 2 * x);
    }
    return;
  }
  for (int64_t window = 0; window < width.output * inner; window += inner) {
    for (int64_t tap = first_tap; tap < first_tap + width.kernel; ++tap, cells += inner) {
      for (int64_t next = 0; next < inner; next += lanes) {
        const int64_t channel = std::min(next, inner - lanes);
        hn::StoreU(row.with_tap(window + channel, tap), D(), cells + channel);
      }
    }
  }
}

/// Writes the rows of cells in [begin, end), numbered through all planes and depths.
void write_rows(float* cells, const float* values, const std::uint8_t* taps,
                const PoolGeometry& pool, int64_t begin, int64_t end) {
  const auto [depth, height, width] = pool.axes;
  const int64_t inner = pool.inner();
  const int64_t pitch = width.input * inner;
  const int64_t covered = width.output * width.kernel * inner;
  for (int64_t slice = begin / height.input; slice * height.input < end; ++slice) {
    const int64_t z = slice % depth.input;
    const int64_t window_slice = slice / depth.input * depth.output + z / depth.kernel;
    const int64_t top = slice * height.input;
    const bool is_under_windows = z < depth.output * depth.kernel;
    for (int64_t y = std::max<int64_t>(begin - top, 0); y < std::min(height.input, end - top);
         ++y) {
      float* row = cells + (top + y) * pitch;
      if (!is_under_windows || y >= height.output * height.kernel) {
        std::fill_n(row, pitch, 0.0F);
        continue;
      }
      const int64_t at = (window_slice * height.output + y / height.kernel) * width.output * inner;
      const int64_t tap_row = z % depth.kernel * height.kernel + y % height.kernel;
      write_row(row, {values + at, taps + at}, tap_row * width.kernel, width, inner);
      std::fill(row + covered, row + pitch, 0.0F);
    }
  }
}

}  // namespace
}  // namespace spool::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail::cpu {

HWY_EXPORT(write_rows);

bool can_unpool(const PoolGeometry& pool, DType dtype) {
  constexpr std::int64_t most_lanes = 8;
  const auto is_tiled = [](const WindowAxis& axis) {
    return axis.stride == axis.kernel && axis.dilation == 1 && axis.before == 0 &&
           axis.output * axis.kernel <= axis.input;
  };
  const WindowAxis& width = pool.axes[2];
  const bool fills_vectors = pool.inner() == 1 ? width.kernel == 2 && width.output >= most_lanes
                                               : pool.inner() >= most_lanes;
  return dtype == DType::float32 && pool.tap_dtype() == DType::uint8 && !pool.adaptive &&
         fills_vectors && std::ranges::all_of(pool.axes, is_tiled);
}

void unpool(const Tensor& cells, const Tensor& windows, const Tensor& taps,
            const PoolGeometry& pool) {
  const std::int64_t rows = pool.outer() * pool.axes[0].input * pool.axes[1].input;
  parallel_for(rows, cells.numel() / rows, [&](std::int64_t begin, std::int64_t end) {
    HWY_DYNAMIC_DISPATCH(write_rows)
    (cells.data<float>(), windows.data<float>(), taps.data<std::uint8_t>(), pool, begin, end);
  });
}

}  // namespace spool::detail::cpu
#endif
