#include <spool/ops/pool/cpu/sweep.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/numbers.h>
#include <spool/core/raw.h>
#include <spool/ops/pool/cpu/loops.h>
#include <spool/ops/pool/cpu/spans.h>
#include <spool/ops/pool/cpu/streaming.h>
#include <spool/ops/pool/cpu/sweep_plan.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

/// Copies `count` runs of `length` elements, converting them if their types differ.
template <class To, class From>
void copy_runs(To* to, int64_t to_pitch, const From* from, int64_t from_pitch, int64_t count,
               int64_t length) {
  if (to_pitch == length && from_pitch == length) length *= std::exchange(count, 1);
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<To, From>) {
      std::copy_n(from + i * from_pitch, length, to + i * to_pitch);
    } else {
      convert_run(to + i * to_pitch, from + i * from_pitch, length);
    }
  }
}

/// One depth of a tile: rows of cells, with their taps if those are tracked.
template <class T>
struct Slice {
  T* values;
  int64_t row_pitch;
  Tap<T>* taps;
};

/// One thread's buffers, and its work on a tile.
template <class Stored>
class Sweeper {
  using T = Compute<Stored>;
  /// 16-bit floats are converted a slice at a time, while it is in the cache.
  static constexpr bool converts = !std::is_same_v<T, Stored>;

 public:
  explicit Sweeper(const SweepPlan<Stored>& plan) : plan_(plan) {
    const int64_t out_row = plan.width.most_out() * plan.cell;
    const int64_t out_slice = plan.height.most_out() * out_row;
    const auto whole_lines = [](bool needed, int64_t size) {
      return needed ? ceil_div(size, planes_per_line<T>) * planes_per_line<T> : 0;
    };
    const int64_t in_slice = plan.height.most_in() * plan.width.most_in() * plan.cell;
    const int64_t planes = whole_lines(converts && plan.interleaves, std::max(in_slice, out_slice));
    const int64_t staged =
        whole_lines(converts || plan.along_rows || plan.interleaves || plan.kind == Sweep::spread,
                    in_slice + RowPass<T>::overrun);
    const int64_t rows = whole_lines(plan.pools_height, plan.height.most_in() * out_row);
    const int64_t slices = whole_lines(plan.pools_depth, plan.depth.most_in() * out_slice);
    const int64_t result = whole_lines(true, out_slice);
    tap_distance_ = rows + slices + result;
    memory_ = allocate({planes + staged + tap_distance_ * (plan.taps != nullptr ? 2 : 1)},
                       dtype_of<T>, Device::cpu());
    planes_ = memory_.data<T>();
    staged_ = planes_ + planes;
    rows_ = staged_ + staged;
    slices_ = rows_ + rows;
    result_ = slices_ + slices;
  }

  void run(int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) run_tile(tile);
    if (plan_.streams) simd_.end_streams();
  }

 private:
  void run_tile(int64_t tile) {
    const auto next = [&](const AxisTiling& axis) {
      return axis[std::exchange(tile, tile / axis.size()) % axis.size()];
    };
    width_ = next(plan_.width);
    height_ = next(plan_.height);
    const AxisSegment depth = next(plan_.depth);
    first_plane_ = tile * plan_.planes_per_tile;
    row_ = width_.out.size() * plan_.cell;
    const int64_t slice = height_.out.size() * row_;

    for (int64_t z = depth.in.begin; z < depth.in.end; ++z) {
      if (plan_.pools_depth) {
        pool_slice(z, buffer(slices_ + (z - depth.in.begin) * slice));
      } else {
        pool_slice(z, destination(z));
        finish(z);
      }
    }
    if (!plan_.pools_depth) return;
    for (int64_t z = depth.out.begin; z < depth.out.end; ++z) {
      const Slice<T> to = destination(z);
      const int64_t runs = to.row_pitch == row_ ? 1 : height_.out.size();
      pass(plan_.spans.depth, {{z, z + 1}, depth.in}, runs, slice / runs, {slices_, row_, slice},
           taps_of(slices_), {to.values, to.row_pitch, 0}, {to.taps, row_, 0},
           plan_.pool.axes[1].kernel * plan_.pool.axes[2].kernel);
      finish(z);
    }
  }

  /// Each buffer of pooled values has a twin for their taps.
  Tap<T>* taps_of(T* values) const {
    return plan_.taps != nullptr ? reinterpret_cast<Tap<T>*>(values + tap_distance_) : nullptr;
  }
  Slice<T> buffer(T* values) const { return {values, row_, taps_of(values)}; }
  bool is_buffer(const T* values) const { return values >= staged_ && values <= result_; }
  Prefetches<T> ahead(const T* in, const T* out) const {
    return {is_buffer(in) ? nullptr : in + plan_.input_lead,
            is_buffer(out) ? nullptr : out + plan_.output_lead};
  }

  void pass(const AxisSpans& spans, AxisSegment segment, int64_t groups, int64_t length,
            Grid<const T> in, const Tap<T>* in_taps, Grid<T> out, Grid<Tap<T>> out_taps,
            int64_t tap_weight, const T* upcoming = nullptr) const {
    Prefetches<T> prefetches = ahead(in.data, out.data);
    if (upcoming != nullptr) prefetches.in = upcoming;
    const bool streams = plan_.streams_in_pass && !is_buffer(out.data);
    if (streams) prefetches.out = nullptr;
    (plan_.kind == Sweep::max ? simd_.max : simd_.sum)(
        {spans.sub(segment.out.begin, segment.out.end), spans.step(), segment.in.begin, groups,
         length, in, out, in_taps, out_taps, static_cast<Tap<T>>(tap_weight), prefetches, streams});
  }

  void pool_width(Grid<const T> in, Grid<T> out, Grid<Tap<T>> out_taps) const {
    const int64_t rows = height_.in.size();
    // A tile at the end of a row may be too short for a vector, or lie under no window.
    if (!plan_.along_rows || row_ < RowPass<T>::shortest_row || width_.in.size() == 0) {
      return pass(plan_.spans.width, width_, rows, plan_.cell, in, nullptr, out, out_taps, 1);
    }
    const RowSpans<T>& spans = plan_.row_spans;
    const int64_t x = width_.out.begin;
    (plan_.kind == Sweep::max ? simd_.max_rows : simd_.sum_rows)(
        {&spans.firsts[x], &spans.counts[x], &spans.skipped_taps[x], row_, spans.longest,
         spans.advance, width_.in.begin, rows, in, out, out_taps, ahead(in.data, out.data)});
  }

  void pool_slice(int64_t z, Slice<T> to) const {
    const int64_t cell = plan_.cell;
    const Slice<T> rows = plan_.pools_height ? buffer(rows_) : to;
    const Grid<const T> cells = source(z);
    pool_width(cells, {rows.values, rows.row_pitch, cell}, {rows.taps, row_, cell});
    if (!plan_.pools_height) return;
    // Memory would be idle during the second pass, so that goes on with the first one's prefetches.
    const bool continues = plan_.along_rows && !is_buffer(cells.data) && plan_.width.size() == 1;
    const T* upcoming =
        continues ? cells.data + height_.in.size() * cells.group_pitch + plan_.input_lead : nullptr;
    pass(plan_.spans.height, height_, 1, row_, {rows.values, 0, row_}, rows.taps,
         {to.values, 0, to.row_pitch}, {to.taps, 0, row_}, plan_.pool.axes[2].kernel, upcoming);
  }

  /// Where the tile's part of one depth lies in the input or the output, in elements.
  struct Patch {
    int64_t offset;
    int64_t plane_pitch;
    int64_t row_pitch;
    int64_t rows;
    int64_t row_length;

    /// Calls `body(offset in the tensor, offset in the patch, length)` for runs without gaps.
    template <class Body>
    void for_each_run(const Body& body) const {
      if (row_length == row_pitch) return body(offset, 0, rows * row_length);
      for (int64_t i = 0; i < rows; ++i) body(offset + i * row_pitch, i * row_length, row_length);
    }
  };

  Patch patch(int64_t (AxisSpans::*size)() const, int64_t z, Interval rows,
              Interval columns) const {
    const auto& [depth, height, width] = plan_.spans;
    const int64_t inner = plan_.pool.inner();
    const int64_t row_pitch = (width.*size)() * inner;
    const int64_t plane_pitch = (depth.*size)() * (height.*size)() * row_pitch;
    const int64_t row = z * (height.*size)() + rows.begin;
    return {first_plane_ * plane_pitch + row * row_pitch + columns.begin * inner, plane_pitch,
            row_pitch, rows.size(), columns.size() * inner};
  }
  Patch out_patch(int64_t z) const { return patch(&AxisSpans::size, z, height_.out, width_.out); }

  Planes planes(const Patch& of, int64_t offset, int64_t length) const {
    const int64_t count = std::min(plan_.planes_per_tile, plan_.pool.outer() - first_plane_);
    const bool ends_plane = offset + length == (first_plane_ + 1) * of.plane_pitch;
    const int64_t next = ends_plane ? (first_plane_ + count) * of.plane_pitch - offset : length;
    return {plan_.interleaves ? count : 0, of.plane_pitch, length, next};
  }

  void divide(int64_t z, Interval rows, Interval columns, Grid<const T> in, Grid<T> out) const {
    const auto& [depth, height, width] = plan_.windows;
    simd_.divide({static_cast<T>(depth[z].divisor), height.sub(rows.begin, rows.end),
                  width.sub(columns.begin, columns.end), plan_.cell, in, out,
                  plan_.along_rows ? plan_.row_spans.divisors.begin() + columns.begin : nullptr,
                  is_buffer(in.data) ? 0 : plan_.input_lead});
  }

  void interleave(T* to, const Stored* from, Planes planes) const {
    if constexpr (converts) {
      copy_runs(planes_, planes.length, from, planes.pitch, planes.count, planes.length);
      simd_.interleave(to, planes_, {planes.count, planes.length, planes.length, 0});
    } else {
      simd_.interleave(to, from, planes);
    }
  }

  void deinterleave(Stored* to, const T* from, Planes planes) const {
    if constexpr (converts) {
      simd_.store_values(planes_, from, {planes.count, planes.length, planes.length, 0});
      copy_runs(to, planes.pitch, planes_, planes.length, planes.count, planes.length);
    } else {
      simd_.store_values(to, from, planes);
    }
  }

  /// Whether a RowPass over the patch would read past the end of the input.
  bool is_near_end(const Patch& from) const {
    return from.offset + from.rows * from.row_pitch + RowPass<T>::overrun >
           plan_.pool.outer() * from.plane_pitch;
  }

  /// A patch of the input, in place if the passes can read it there.
  Grid<const T> load(const Patch& from) const {
    if constexpr (!converts) {
      if (!plan_.interleaves && !(plan_.along_rows && is_near_end(from))) {
        return {plan_.in + from.offset, from.row_pitch, plan_.cell};
      }
    }
    if (plan_.interleaves) {
      from.for_each_run([&](int64_t offset, int64_t position, int64_t length) {
        interleave(staged_ + position * planes_per_line<T>, plan_.in + offset,
                   planes(from, offset, length));
      });
    } else {
      copy_runs(staged_, from.row_length, plan_.in + from.offset, from.row_pitch, from.rows,
                from.row_length);
    }
    return staged();
  }
  Grid<T> staged() const { return {staged_, width_.in.size() * plan_.cell, plan_.cell}; }

  /// The rows of cells that the first pass reads.
  Grid<const T> source(int64_t z) const {
    const Grid<const T> rows = load(patch(&AxisSpans::sources, z, height_.in, width_.in));
    if (plan_.kind != Sweep::spread) return rows;
    divide(z, height_.in, width_.in, rows, staged());
    return staged();
  }

  /// Where the last pass writes.
  Slice<T> destination(int64_t z) const {
    if constexpr (!converts) {
      if (!plan_.interleaves && !plan_.streams_from_buffer) {
        const Patch to = out_patch(z);
        return {plan_.out + to.offset, to.row_pitch, taps_of(result_)};
      }
    }
    return buffer(result_);
  }

  /// Divides the sums of an average, and stores the buffered values and taps in their tensors.
  void finish(int64_t z) const {
    if (plan_.kind == Sweep::average) {
      const Slice<T> sums = destination(z);
      const Grid<T> cells{sums.values, sums.row_pitch, plan_.cell};
      divide(z, height_.out, width_.out, cells, cells);
    }
    const Patch to = out_patch(z);
    const auto store = [&](const auto& write, auto* tensor, const auto* from) {
      to.for_each_run([&](int64_t offset, int64_t position, int64_t length) {
        write(tensor + offset, from + position * plan_.planes_per_tile, planes(to, offset, length));
      });
    };
    if (plan_.interleaves) {
      store([&](auto... run) { deinterleave(run...); }, plan_.out, result_);
    } else if (plan_.streams_from_buffer) {
      to.for_each_run([&](int64_t offset, int64_t position, int64_t length) {
        simd_.stream(plan_.out + offset, result_ + position, length * sizeof(T));
      });
    } else if (converts) {
      copy_runs(plan_.out + to.offset, to.row_pitch, result_, row_, to.rows, row_);
    }
    if (plan_.taps == nullptr) return;
    if (plan_.pool.tap_dtype() == DType::uint8) {
      store(simd_.store_narrow_taps, static_cast<std::uint8_t*>(plan_.taps), taps_of(result_));
    } else {
      store(simd_.store_wide_taps, static_cast<std::uint32_t*>(plan_.taps), taps_of(result_));
    }
  }

  const SweepPlan<Stored>& plan_;
  const PoolLoops<T> simd_ = std::get<PoolLoops<T>>(pool_loops());

  Tensor memory_;
  T* planes_;  ///< Runs of planes, between their conversion and their interleaving.
  T* staged_;  ///< One depth of the input, converted, interleaved or divided.
  T* rows_;    ///< The same, pooled along the width.
  T* slices_;  ///< Every depth, pooled along the width and the height.
  T* result_;  ///< One depth of the output.
  int64_t tap_distance_;

  // The current tile.
  int64_t first_plane_ = 0;
  AxisSegment height_{};
  AxisSegment width_{};
  int64_t row_ = 0;  ///< Elements in one of its pooled rows.
};

void sweep_along(const Spans& spans, const Spans& windows, Sweep kind, const Tensor& out,
                 const Tensor& taps, const Tensor& in, const PoolGeometry& pool) {
  dispatch<Floats>(in.dtype(), [&]<class T>() {
    const SweepPlan<T> plan{kind,
                            pool,
                            spans,
                            windows,
                            in.data<T>(),
                            out.data<T>(),
                            data_or_null<void>(taps),
                            should_stream(out, in),
                            has_aligned_cells(out, pool)};
    const int64_t tiles = plan.tile_count();
    parallel_for(tiles, ceil_div(in.numel() + out.numel(), tiles),
                 [&](int64_t begin, int64_t end) { Sweeper<T>(plan).run(begin, end); });
  });
}

}  // namespace

void sweep(Sweep kind, const Tensor& out, const Tensor& taps, const Tensor& in,
           const PoolGeometry& pool) {
  const Spans windows = windows_of(pool);
  if (kind != Sweep::spread) return sweep_along(windows, windows, kind, out, taps, in, pool);
  sweep_along(inverse_of(windows, pool), windows, kind, out, taps, in, pool);
}

}  // namespace spool::detail::cpu
