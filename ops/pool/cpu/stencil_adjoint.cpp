// Each cell gathers from the windows over it. With a stride of 2, even and odd cells lie under
// different taps, so each of these phases has its own vector until they are stored.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/ops/pool/cpu/spans.h>
#include <spool/ops/pool/cpu/stencil.h>
#include <spool/ops/pool/cpu/streaming.h>
#include <spool/ops/pool/cpu/unpool.h>

#define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/stencil_adjoint.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/ops/pool/cpu/bands-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

#if SPOOL_HAS_VECTORS
using namespace bands;

/// The windows over a square of Stride x Stride cells. Squares start at multiples of the stride:
/// along the height counting the padding, and along the width not, so that vectors start where rows
/// do. `Shift` is the padding before a row, modulo the stride.
template <int Kernel, int Stride, int Shift>
struct Cover {
  static constexpr int kernel = Kernel;
  static constexpr int stride = Stride;
  static constexpr int rows = (Kernel + Stride - 1) / Stride;
  /// Columns of windows before the last one that starts at or before the square.
  static constexpr int earlier_columns = (Kernel - 1 - Shift) / Stride;
  static constexpr int columns = earlier_columns + 1 + Shift;

  /// The tap that one of those rows or columns has at a phase of the square, if it is a tap.
  static constexpr int row_tap(int row, int phase) { return phase + (rows - 1 - row) * Stride; }
  static constexpr int column_tap(int column, int phase) {
    return phase + Shift + (earlier_columns - column) * Stride;
  }
  static constexpr bool is_tap(int tap) { return tap >= 0 && tap < Kernel; }

  /// A vector of neighbouring squares, by row and then by column.
  using Squares = Values[Stride][Stride];
};

struct BandTask {
  Block<float> values;
  Block<std::uint8_t> taps;
  Interval rows;
  WindowAxis height;
  WindowAxis width;
  /// For each slice of windows, its tap along the depth and its share of the divisor.
  int64_t slice_taps[3];
  float slice_divisors[3];
  const float* row_divisors;
  const float* column_divisors;
  /// What a cell's only term is added to: -0 to copy it as `unpool` does, and otherwise 0.
  float zero;
  float* out;
  /// The last slice that a later band reads.
  const float* upcoming_values;
  const std::uint8_t* upcoming_taps;
};

// The two classes below move down a band. They start at the windows of column `left` and row `top`,
// which need not exist, and `next` gives a vector of squares.

/// The adjoint of max pooling.
template <class C, int Depth>
class TapColumn {
 public:
  static constexpr bool reads_taps = true;

  HWY_INLINE TapColumn(const BandTask& task, int64_t left, int64_t top)
      : task_(task), left_(left), top_(top) {
    for (int i = 0; i < C::kernel * C::kernel; ++i) numbers_[i] = in_register(broadcast(i));
    for (int i = 0; i < C::columns; ++i) {
      const auto exists = within(hn::Add(hn::Iota(di, 0), broadcast(left + i)), task.width.output);
      // The taps of a window that does not exist are made negative, and so match nothing.
      for (int z = 0; z < Depth; ++z) {
        first_taps_[z][i] =
            hn::IfThenElse(hn::RebindMask(di, exists),
                           broadcast(task.slice_taps[z] * C::kernel * C::kernel), broadcast(256));
      }
    }
  }

  HWY_INLINE void next(typename C::Squares& sums) {
    for (auto& row : sums) {
      for (Values& sum : row) sum = hn::Zero(df);
    }
#pragma GCC unroll 3
    for (int z = 0; z < Depth; ++z) {
#pragma GCC unroll 3
      for (int row = 0; row < C::rows; ++row) {
        if (HWY_UNLIKELY(!task_.values.has(top_ + row))) continue;
#pragma GCC unroll 3
        for (int column = 0; column < C::columns; ++column) add(sums, z, row, column);
      }
    }
    ++top_;
  }

 private:
  HWY_INLINE void add(typename C::Squares& sums, int z, int row, int column) const {
    const hn::Rebind<std::uint8_t, Full<float>> bytes;
    const Values values =
        in_register(hn::LoadU(df, task_.values.row(z, top_ + row) + left_ + column));
    const auto saved = hn::LoadU(bytes, task_.taps.row(z, top_ + row) + left_ + column);
    const Integers taps = hn::Sub(hn::PromoteTo(di, saved), first_taps_[z][column]);
#pragma GCC unroll 2
    for (int y = 0; y < C::stride; ++y) {
#pragma GCC unroll 2
      for (int x = 0; x < C::stride; ++x) {
        if (!C::is_tap(C::row_tap(row, y)) || !C::is_tap(C::column_tap(column, x))) continue;
        const int tap = C::row_tap(row, y) * C::kernel + C::column_tap(column, x);
        const auto chose = hn::RebindMask(df, hn::Eq(taps, numbers_[tap]));
        const bool is_only_term = C::kernel == C::stride && Depth == 1;
        const Values before = is_only_term ? hn::Set(df, task_.zero) : sums[y][x];
        sums[y][x] = hn::IfThenElse(chose, hn::Add(before, values), sums[y][x]);
      }
    }
  }

  const BandTask& task_;
  int64_t left_;
  int64_t top_;
  Integers numbers_[C::kernel * C::kernel];
  Integers first_taps_[Depth][C::columns];
};

/// The adjoint of average pooling.
template <class C, int Depth>
class ShareColumn {
 public:
  static constexpr bool reads_taps = false;

  HWY_INLINE ShareColumn(const BandTask& task, int64_t left, int64_t top)
      : task_(task), left_(left), y_(top) {
    for (int i = 0; i < C::columns; ++i) {
      exists_[i] = within(hn::Add(hn::Iota(di, 0), broadcast(left + i)), task.width.output);
      divisors_[i] = hn::LoadU(df, task.column_divisors + left + i);
    }
    for (int row = 1; row < C::rows; ++row) read_row(row);
  }

  HWY_INLINE void next(typename C::Squares& sums) {
    for (int row = 1; row < C::rows; ++row) {
      for (int z = 0; z < Depth; ++z) {
        for (int x = 0; x < C::stride; ++x) rows_[row - 1][z][x] = rows_[row][z][x];
      }
    }
    read_row(C::rows - 1);
#pragma GCC unroll 2
    for (int y = 0; y < C::stride; ++y) {
#pragma GCC unroll 2
      for (int x = 0; x < C::stride; ++x) {
        sums[y][x] = nothing();
        for (int z = 0; z < Depth; ++z) sums[y][x] = hn::Add(sums[y][x], sum_of_slice(z, y, x));
      }
    }
  }

 private:
  /// Adding it changes no bit.
  static HWY_INLINE Values nothing() { return hn::Set(df, -0.0F); }

  /// Divides the next row of each slice and sums it along the width, as row `slot` of the cover.
  HWY_INLINE void read_row(int slot) {
#pragma GCC unroll 3
    for (int z = 0; z < Depth; ++z) {
      Values(&sums)[C::stride] = rows_[slot][z];
      for (Values& sum : sums) sum = nothing();
      if (HWY_UNLIKELY(!task_.values.has(y_))) continue;
      const Values factor = hn::Set(df, task_.slice_divisors[z] * task_.row_divisors[y_]);
#pragma GCC unroll 3
      for (int i = 0; i < C::columns; ++i) {
        const Values values = hn::LoadU(df, task_.values.row(z, y_) + left_ + i);
        const Values shares =
            hn::IfThenElse(exists_[i], hn::Div(values, hn::Mul(factor, divisors_[i])), nothing());
        for (int x = 0; x < C::stride; ++x) {
          if (C::is_tap(C::column_tap(i, x))) sums[x] = hn::Add(sums[x], shares);
        }
      }
    }
    ++y_;
  }

  HWY_INLINE Values sum_of_slice(int z, int y, int x) const {
    Values sum = nothing();
    for (int row = 0; row < C::rows; ++row) {
      if (C::is_tap(C::row_tap(row, y))) sum = hn::Add(sum, rows_[row][z][x]);
    }
    return sum;
  }

  const BandTask& task_;
  int64_t left_;
  int64_t y_;
  hn::Mask<Full<float>> exists_[C::columns];
  Values divisors_[C::columns];
  Values rows_[C::rows][Depth][C::stride];
};

/// Stores the first `count` cells of a row of squares.
template <int Stride>
HWY_INLINE void store_cells(const Values (&phases)[Stride], float* to, int64_t count) {
  if constexpr (Stride == 1) {
    store_first(phases[0], df, to, count);
  } else {
    HWY_ALIGN float cells[2 * lanes];
    hn::StoreInterleaved2(phases[0], phases[1], df, cells);
    store_first(hn::Load(df, cells), df, to, std::min(count, lanes));
    if (count > lanes) store_first(hn::Load(df, cells + lanes), df, to + lanes, count - lanes);
  }
}

/// `task` is a copy, so that the compiler knows that no store changes it. The last column of
/// vectors may overlap the one before.
template <class C, class Column>
HWY_NOINLINE Backlog gather_band(const BandTask task, Backlog backlog) {
  constexpr int stride = C::stride;
  const int64_t width = task.width.input;
  const int64_t squares = ceil_div(width, int64_t{stride});
  const int64_t first_square = (task.rows.begin + task.height.before) / stride;
  int64_t fetched = 0;
  for (int64_t next = 0; next < squares; next += lanes) {
    const int64_t x = std::max<int64_t>(std::min(next, squares - lanes), 0);
    const int64_t count = std::min(width - x * stride, stride * lanes);
    Column column(task, x + task.width.before / stride - C::earlier_columns,
                  first_square - (C::rows - 1));
    for (int64_t y = first_square * stride - task.height.before; y < task.rows.end; y += stride) {
      prefetch(task.upcoming_values + fetched);
      if (Column::reads_taps) prefetch(task.upcoming_taps + fetched);
      fetched += lanes;
      backlog.advance<int64_t{stride} * stride * lanes>();

      typename C::Squares sums;
      column.next(sums);
#pragma GCC unroll 2
      for (int i = 0; i < stride; ++i) {
        if (HWY_UNLIKELY(y + i < task.rows.begin || y + i >= task.rows.end)) continue;
        store_cells(sums[i], task.out + (y + i - task.rows.begin) * width + x * stride, count);
      }
    }
  }
  return backlog;
}

using BandKernel = Backlog (*)(BandTask, Backlog);

/// The kernels for cells under 1, 2 and 3 slices of windows.
template <template <class, int> class Column, class C>
constexpr BandKernel by_depth[] = {gather_band<C, Column<C, 1>>, gather_band<C, Column<C, 2>>,
                                   gather_band<C, Column<C, 3>>};

template <template <class, int> class Column>
const BandKernel* kernels_for(const WindowAxis& width) {
  return with_window(width, [&]<int Kernel, int Stride>() -> const BandKernel* {
    return width.before % Stride == 0 ? by_depth<Column, Cover<Kernel, Stride, 0>>
                                      : by_depth<Column, Cover<Kernel, Stride, Stride - 1>>;
  });
}

/// A sum of no shares comes out as -0, so the cells past the last window are set to 0 afterwards.
void zero_uncovered(float* out, Interval rows, const Spans& windows) {
  const int64_t width = windows.width.sources();
  const int64_t covered_rows = windows.height.stop(windows.height.size() - 1);
  const int64_t covered_columns = windows.width.stop(windows.width.size() - 1);
  if (rows.end <= covered_rows && covered_columns == width) return;
  for (int64_t y = rows.begin; y < rows.end; ++y, out += width)
    std::fill(out + (y < covered_rows ? covered_columns : 0), out + width, 0.0F);
}

/// Whether gathering is faster than the general kernels.
bool gathering_pays(bool has_taps, const PoolGeometry& pool) {
  // Testing two taps of a vector of windows takes about as long as scattering one of its lanes.
  // With vectors narrower than a cache line, `unpool` is faster where it applies.
  if (has_taps) return pool.tap_count() <= 2 * lanes && (lanes >= line || !can_unpool(pool));
  // An average would divide each window up to nine times, where a sweep does so once.
  return pool.axes[2].stride > 1 || pool.axes[0].kernel <= pool.axes[0].stride;
}

bool try_gather(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                const PoolGeometry& pool) {
  if (!suits_stencil(pool, cells.dtype()) || !gathering_pays(taps.defined(), pool)) return false;
  const WindowAxis& height = pool.axes[1];
  const WindowAxis& width = pool.axes[2];
  const BandKernel* kernels =
      taps.defined() ? kernels_for<TapColumn>(width) : kernels_for<ShareColumn>(width);
  const Spans spans = windows_of(pool);
  const AxisSpans slices_over(AxisSpans::Inverse(), spans.depth, pool.axes[0]);
  const Divisors row_divisors(spans.height);
  const Divisors column_divisors(spans.width);
  const Volume input(pool, &WindowAxis::output);
  const Volume output(pool, &WindowAxis::input);
  const Banding bands(pool.outer(), slices_over.size(), height.input, width.input);
  const float* const values = windows.data<float>();
  const std::uint8_t* const chosen = data_or_null<std::uint8_t>(taps);
  float* const out = cells.data<float>();

  const auto rows_over = [&](const Band& band) {
    const int64_t first = band.rows.begin + height.before - height.kernel + height.stride;
    return Interval{std::max<int64_t>(first, 0) / height.stride,
                    (band.rows.end - 1 + height.before) / height.stride + 1};
  };
  const int64_t cost = ceil_div(cells.numel() + windows.numel(), bands.size());
  parallel_for(bands.size(), cost, [&](int64_t begin, int64_t end) HWY_ATTR {
    BandWriter writer(should_stream(cells, windows), bands.most_rows() * width.input);
    std::vector<float> spare_values;
    std::vector<std::uint8_t> spare_taps;
    BandTask task{};
    task.height = height;
    task.width = width;
    task.zero = can_unpool(pool) ? -0.0F : 0.0F;
    task.row_divisors = row_divisors.data();
    task.column_divisors = column_divisors.data();
    for (int64_t i = begin; i < end; ++i) {
      const Band band = bands[i];
      const Span& slices = slices_over[band.z];
      const int64_t size = band.rows.size() * width.input;
      float* const to = out + output.offset(band.plane, band.z, band.rows.begin);
      if (slices.count == 0) {
        std::fill_n(to, size, 0.0F);
        continue;
      }
      const Band next = bands[std::min(i + bands.lead(), end - 1)];
      const int64_t upcoming =
          input.offset(next.plane, slices_over.stop(next.z) - 1, rows_over(next).begin);
      task.rows = band.rows;
      task.values = input.block(values, band.plane, slices, rows_over(band), spare_values);
      task.upcoming_values = values + upcoming;
      if (chosen != nullptr) {
        task.taps = input.block(chosen, band.plane, slices, rows_over(band), spare_taps);
        task.upcoming_taps = chosen + upcoming;
      }
      for (int64_t k = 0; k < slices.count; ++k) {
        task.slice_taps[k] = band.z - spans.depth.origin(slices.first + k);
        task.slice_divisors[k] = static_cast<float>(spans.depth[slices.first + k].divisor);
      }
      writer.write(to, size, [&](float* place, Backlog backlog) {
        task.out = place;
        backlog = kernels[slices.count - 1](task, backlog);
        if (chosen == nullptr) zero_uncovered(place, band.rows, spans);
        return backlog;
      });
    }
    writer.finish();
  });
  return true;
}
#else
bool try_gather(const Tensor& /*cells*/, const Tensor& /*windows*/, const Tensor& /*taps*/,
                const PoolGeometry& /*pool*/) {
  return false;
}
#endif

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(try_gather);

bool cpu::try_adjoint_stencil(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                              const PoolGeometry& pool) {
  return HWY_DYNAMIC_DISPATCH(try_gather)(cells, windows, taps, pool);
}

}  // namespace spool::detail
#endif
