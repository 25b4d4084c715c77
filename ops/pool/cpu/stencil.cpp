#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/pool/cpu/spans.h>
#include <spool/ops/pool/cpu/stencil.h>
#include <spool/ops/pool/cpu/streaming.h>

#define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/stencil.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/ops/pool/cpu/bands-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

#if SPOOL_HAS_VECTORS
using namespace bands;

enum class Result { average, max, max_and_taps };

/// The larger of two numbers, and the earlier of 0 and -0.
HWY_INLINE Values larger(Values earlier, Values later) {
  // On x86, a tie gives the second operand.
  return HWY_ARCH_X86 ? hn::Max(later, earlier)
                      : hn::IfThenElse(hn::Gt(later, earlier), later, earlier);
}

/// A vector of windows, reduced over a part of their cells. Max takes no care of NaN, which would
/// make each step several times as long.
template <Result result>
struct Partial {
  Values value;
  Integers tap;  ///< Counted from that of the part's first cell.

  /// An implicit constructor would not be compiled for the SIMD target.
  HWY_INLINE Partial() = default;
  HWY_INLINE Partial(Values reduced, Integers best_tap) : value(reduced), tap(best_tap) {}

  /// Padding holds the value that changes no bit of a sum, or displaces nothing.
  static HWY_INLINE Values padding() {
    return hn::Set(df, result == Result::average ? -0.0F : -std::numeric_limits<float>::infinity());
  }

  /// Takes in a later part, which starts at `first_tap`.
  HWY_INLINE void extend(const Partial& later, int first_tap) {
    if constexpr (result == Result::average) {
      value = hn::Add(value, later.value);
    } else {
      const auto wins = hn::Gt(later.value, value);
      value = larger(value, later.value);
      tap = hn::IfThenElse(hn::RebindMask(di, wins), hn::Add(later.tap, broadcast(first_tap)), tap);
    }
  }
};

/// A vector of neighbouring windows that moves down a block.
template <Result result, int Kernel, int Stride, int Depth>
class WindowColumn {
  using Part = Partial<result>;

 public:
  /// The first window starts at column `left` and row `top`, which may lie in the padding.
  HWY_INLINE WindowColumn(const Block<float>& cells, int64_t left, int64_t top)
      : cells_(cells), left_(left), y_(top) {
    for (int i = 0; i < Kernel; ++i) is_real_[i] = within(positions(i), cells.row_pitch);
    for (int i = Stride; i < Kernel; ++i) read_row(i);
  }

  /// The columns of the windows' tap i.
  HWY_INLINE Integers positions(int i) const {
    return hn::Add(hn::Mul(hn::Iota(di, 0), broadcast(Stride)), broadcast(left_ + i));
  }

  HWY_INLINE Part next() {
    for (int i = 0; i < Kernel - Stride; ++i) {
      for (int z = 0; z < Depth; ++z) rows_[z][i] = rows_[z][i + Stride];
    }
#pragma GCC unroll 2
    for (int i = Kernel - Stride; i < Kernel; ++i) read_row(i);
    Part whole = reduce_slice(0);
#pragma GCC unroll 2
    for (int z = 1; z < Depth; ++z) whole.extend(reduce_slice(z), z * Kernel * Kernel);
    return whole;
  }

  /// False only if no cell so far was NaN.
  HWY_INLINE bool may_have_nan() const { return !hn::AllTrue(df, hn::Eq(total_, total_)); }

 private:
  static HWY_INLINE void load_taps(const float* row, Values (&taps)[Kernel]) {
    if constexpr (Stride == 1) {
      for (int i = 0; i < Kernel; ++i) taps[i] = in_register(hn::LoadU(df, row + i));
    } else {
      const Values low = in_register(hn::LoadU(df, row));
      const Values high = in_register(hn::LoadU(df, row + lanes));
      taps[0] = hn::ConcatEven(df, high, low);
      taps[1] = hn::ConcatOdd(df, high, low);
      if constexpr (Kernel == 3) {
        // Tap 2 is the next window's tap 0, and a shuffle costs less than two more loads.
        const auto next = hn::IndicesFromVec(df, hn::Min(hn::Iota(di, 1), broadcast(lanes - 1)));
        taps[2] = hn::IfThenElse(hn::FirstN(df, lanes - 1), hn::TableLookupLanes(taps[0], next),
                                 hn::Set(df, row[2 * lanes]));
      }
    }
  }

  HWY_INLINE Part reduce_row(const float* row) {
    Values taps[Kernel];
    load_taps(row, taps);
    Part part{hn::IfThenElse(is_real_[0], taps[0], Part::padding()), hn::Zero(di)};
    Values sum = taps[0];
#pragma GCC unroll 2
    for (int i = 1; i < Kernel; ++i) {
      part.extend({hn::IfThenElse(is_real_[i], taps[i], Part::padding()), hn::Zero(di)}, i);
      sum = hn::Add(sum, taps[i]);
    }
    total_ = hn::Add(total_, sum);
    return part;
  }

  /// Reduces the next row of each slice along the width, as the windows' row `slot`.
  HWY_INLINE void read_row(int slot) {
    if (HWY_LIKELY(cells_.has(y_))) {
#pragma GCC unroll 3
      for (int z = 0; z < Depth; ++z) rows_[z][slot] = reduce_row(cells_.row(z, y_) + left_);
    } else {
      for (int z = 0; z < Depth; ++z) rows_[z][slot] = {Part::padding(), hn::Zero(di)};
    }
    ++y_;
  }

  HWY_INLINE Part reduce_slice(int z) const {
    Part part = rows_[z][0];
#pragma GCC unroll 2
    for (int i = 1; i < Kernel; ++i) part.extend(rows_[z][i], i * Kernel);
    return part;
  }

  Block<float> cells_;
  int64_t left_;
  int64_t y_;
  hn::Mask<Full<float>> is_real_[Kernel];
  Part rows_[Depth][Kernel];
  Values total_ = hn::Zero(df);  ///< Of all that was read.
};

struct BandTask {
  Block<float> cells;
  Interval rows;
  Span slices;
  WindowAxis height;
  WindowAxis width;
  const float* row_divisors;
  const float* column_divisors;
  float* out;
  std::uint8_t* taps;
  /// The last two slices that a later band reads, from the first row that is new.
  const float* upcoming[2];
  std::atomic<bool>* may_have_nan;
};

/// `task` is a copy, so that the compiler knows that no store changes it. The last column of
/// vectors may overlap the one before.
template <Result result, int Kernel, int Stride, int Depth>
HWY_NOINLINE Backlog pool_band(const BandTask task, Backlog backlog) {
  constexpr int64_t cells_per_step = Stride * Stride * lanes;
  const int64_t width = task.width.output;
  const int64_t count = std::min(width, lanes);
  const Integers slice_tap = broadcast(task.slices.skipped_taps * Kernel * Kernel);
  int64_t fetched = 0;
  for (int64_t next = 0; next < width; next += lanes) {
    const int64_t x = std::min(next, width - count);
    WindowColumn<result, Kernel, Stride, Depth> column(
        task.cells, x * Stride - task.width.before, task.rows.begin * Stride - task.height.before);
    const Integers skipped_columns = hn::Max(hn::Neg(column.positions(0)), hn::Zero(di));
    const Values divisors = hn::Mul(hn::LoadU(df, task.column_divisors + x),
                                    hn::Set(df, static_cast<float>(task.slices.divisor)));
    for (int64_t y = task.rows.begin, at = x; y < task.rows.end; ++y, at += width) {
      for (int64_t i = 0; i < cells_per_step; i += line) {
        if (Depth > 1) hwy::Prefetch(task.upcoming[0] + fetched + i);
        hwy::Prefetch(task.upcoming[1] + fetched + i);
      }
      fetched += cells_per_step;
      backlog.advance<lanes>();

      auto [value, tap] = column.next();
      if constexpr (result == Result::average)
        value = hn::Div(value, hn::Mul(divisors, hn::Set(df, task.row_divisors[y])));
      store_first(value, df, task.out + at, count);
      if constexpr (result == Result::max_and_taps) {
        prefetch(task.taps + task.rows.size() * width + at);
        // If every cell is -inf then tap 0 was kept, and the first real cell must replace it.
        const int64_t skipped_rows = std::max<int64_t>(task.height.before - y * Stride, 0);
        tap = hn::Max(tap, hn::Add(skipped_columns, broadcast(skipped_rows * Kernel)));
        const hn::Rebind<std::uint8_t, Full<float>> bytes;
        store_first(
            hn::TruncateTo(bytes, hn::BitCast(Full<std::uint32_t>(), hn::Add(tap, slice_tap))),
            bytes, task.taps + at, count);
      }
    }
    if (result != Result::average && column.may_have_nan()) *task.may_have_nan = true;
  }
  return backlog;
}

using BandKernel = Backlog (*)(BandTask, Backlog);

/// The kernels for windows of 1, 2 and 3 real slices.
template <Result result>
const BandKernel* kernels_for(const WindowAxis& width) {
  return with_window(width, []<int Kernel, int Stride>() -> const BandKernel* {
    static constexpr BandKernel kernels[] = {pool_band<result, Kernel, Stride, 1>,
                                             pool_band<result, Kernel, Stride, 2>,
                                             pool_band<result, Kernel, Stride, 3>};
    return kernels;
  });
}

bool try_pool(Sweep kind, const Tensor& windows, const Tensor& taps, const Tensor& cells,
              const PoolGeometry& pool) {
  if (!suits_stencil(pool, cells.dtype())) return false;
  const WindowAxis& height = pool.axes[1];
  const WindowAxis& width = pool.axes[2];
  const BandKernel* kernels = kind == Sweep::average ? kernels_for<Result::average>(width)
                              : taps.defined()       ? kernels_for<Result::max_and_taps>(width)
                                                     : kernels_for<Result::max>(width);
  const Spans spans = windows_of(pool);
  const Divisors row_divisors(spans.height);
  const Divisors column_divisors(spans.width);
  const Volume input(pool, &WindowAxis::input);
  const Volume output(pool, &WindowAxis::output);
  const Banding bands(pool.outer(), spans.depth.size(), height.output, height.stride * width.input);
  const float* const in = cells.data<float>();
  float* const out = windows.data<float>();
  std::uint8_t* const chosen = data_or_null<std::uint8_t>(taps);

  const auto upcoming = [&](const Band& band, int64_t from_last) {
    const Span& slices = spans.depth[band.z];
    const int64_t z = slices.first + std::max<int64_t>(slices.count - 1 - from_last, 0);
    const int64_t y = band.rows.begin == 0 ? 0 : spans.height.stop(band.rows.begin - 1);
    return in + input.offset(band.plane, z, y);
  };
  const int64_t cost = ceil_div(cells.numel() + windows.numel(), bands.size());
  std::atomic<bool> may_have_nan = false;
  parallel_for(bands.size(), cost, [&](int64_t begin, int64_t end) HWY_ATTR {
    BandWriter writer(should_stream(windows, cells), bands.most_rows() * width.output);
    std::vector<float> spare;
    for (int64_t i = begin; i < end && !may_have_nan; ++i) {
      const Band band = bands[i];
      const Band next = bands[std::min(i + bands.lead(), end - 1)];
      const Span& slices = spans.depth[band.z];
      const Interval rows{spans.height[band.rows.begin].first,
                          spans.height.stop(band.rows.end - 1)};
      const int64_t at = output.offset(band.plane, band.z, band.rows.begin);
      writer.write(out + at, band.rows.size() * width.output, [&](float* to, Backlog backlog) {
        return kernels[slices.count - 1]({input.block(in, band.plane, slices, rows, spare),
                                          band.rows,
                                          slices,
                                          height,
                                          width,
                                          row_divisors.data(),
                                          column_divisors.data(),
                                          to,
                                          chosen != nullptr ? chosen + at : nullptr,
                                          {upcoming(next, 1), upcoming(next, 0)},
                                          &may_have_nan},
                                         backlog);
      });
    }
    writer.finish();
  });
  return !may_have_nan;
}
#else
bool try_pool(cpu::Sweep /*kind*/, const Tensor& /*windows*/, const Tensor& /*taps*/,
              const Tensor& /*cells*/, const PoolGeometry& /*pool*/) {
  return false;
}
#endif

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(try_pool);

bool cpu::try_stencil(Sweep kind, const Tensor& windows, const Tensor& taps, const Tensor& cells,
                      const PoolGeometry& pool) {
  return HWY_DYNAMIC_DISPATCH(try_pool)(kind, windows, taps, cells, pool);
}

}  // namespace spool::detail
#endif
