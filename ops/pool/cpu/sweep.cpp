#include <spool/ops/pool/cpu/sweep.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/core/small_vector.h>
#include <spool/ops/pool/cpu/loops.h>
#include <spool/ops/pool/cpu/spans.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

struct Interval {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

/// A tile's share of one axis: the results that it writes, and the positions that they read.
struct Segment {
  Interval out;
  Interval in;
};

Interval positions_read(const AxisSpans& spans, Interval out) {
  Interval in{spans.sources(), 0};
  for (int64_t i = out.begin; i < out.end; ++i) {
    if (spans[i].count == 0) continue;
    in = {std::min(in.begin, spans[i].first), std::max(in.end, spans.stop(i))};
  }
  return in.size() > 0 ? in : Interval{0, 0};
}

int64_t results_per_segment(const AxisSpans& spans, int64_t budget) {
  int64_t longest = 1;
  for (int64_t i = 0; i < spans.size(); ++i) {
    longest = std::max(longest, spans.stop(i) - spans[i].first);
  }
  const double advance = static_cast<double>(spans.sources()) / spans.size();
  const double overlap = std::max(longest - advance, 0.0);
  constexpr double fresh_per_repeated = 6;
  return static_cast<int64_t>(
      std::max({budget / std::max(advance, 1.0), fresh_per_repeated * overlap / advance, 1.0}));
}

/// An axis in segments of nearly equal length.
class AxisTiling {
 public:
  /// A segment reads and writes at most `budget` positions, unless the inputs of neighbouring
  /// segments would then mostly overlap.
  AxisTiling(const AxisSpans& spans, int64_t budget) {
    const int64_t count = ceil_div(spans.size(), results_per_segment(spans, budget));
    most_out_ = ceil_div(spans.size(), count);
    for (int64_t begin = 0; begin < spans.size(); begin += most_out_) {
      const Interval out{begin, std::min(begin + most_out_, spans.size())};
      const Interval in = positions_read(spans, out);
      segments_.emplace_back(out, in);
      most_in_ = std::max(most_in_, in.size());
    }
  }

  int64_t size() const { return std::ssize(segments_); }
  const Segment& operator[](int64_t index) const { return segments_[index]; }
  int64_t most_in() const { return most_in_; }
  int64_t most_out() const { return most_out_; }
  int64_t most() const { return std::max(most_in_, most_out_); }

 private:
  SmallVector<Segment, 8> segments_;
  int64_t most_in_ = 0;
  int64_t most_out_ = 0;
};

bool is_identity(const WindowAxis& axis) { return axis.kernel == 1 && axis.input == axis.output; }

/// What all threads share.
template <class T>
struct Plan {
  /// A slice of a tile should fit in the L1 cache, and the whole tile in L2.
  static constexpr int64_t row_budget = (8 << 10) / sizeof(T);
  static constexpr int64_t slice_budget = (16 << 10) / sizeof(T);
  static constexpr int64_t tile_budget = (256 << 10) / sizeof(T);

  Sweep kind;
  const PoolGeometry& pool;
  /// The spans that the passes follow, and those that hold the divisors.
  const Spans& spans;
  const Spans& windows;
  const T* in;
  T* out;
  void* taps;

  /// Planes are interleaved if there are too few channels for a short vector, but enough planes.
  bool interleaves = pool.inner() < 4 && pool.outer() >= 4;
  int64_t planes_per_tile = interleaves ? planes_per_line<T> : 1;
  /// Elements in a cell of a tile.
  int64_t cell = pool.inner() * planes_per_tile;
  bool pools_height = !is_identity(pool.axes[1]);
  bool pools_depth = !is_identity(pool.axes[0]);
  AxisTiling width{spans.width, row_budget / cell};
  AxisTiling height{spans.height, slice_budget / (cell * width.most())};
  AxisTiling depth{spans.depth, tile_budget / (cell * width.most() * height.most())};
  PrefetchDistances ahead{input_prefetch_distance(), (4 << 10) / sizeof(T)};

  /// Whole rows where there are several, so that a narrow tile prefetches its own columns.
  int64_t input_prefetch_distance() const {
    constexpr int64_t elements = (16 << 10) / sizeof(T);
    if (spans.height.sources() == 1) return elements;
    return ceil_div(elements, cell * width.most()) * spans.width.sources() * cell;
  }

  int64_t tile_count() const {
    return ceil_div(pool.outer(), planes_per_tile) * depth.size() * height.size() * width.size();
  }
};

/// One depth of a tile: rows of cells, with their taps if those are tracked.
template <class T>
struct Slice {
  T* values;
  int64_t row_pitch;
  Tap<T>* taps;
};

/// One thread's buffers, and its work on a tile.
template <class T>
class Sweeper {
 public:
  explicit Sweeper(const Plan<T>& plan) : plan_(plan) {
    const int64_t out_row = plan.width.most_out() * plan.cell;
    const int64_t out_slice = plan.height.most_out() * out_row;
    const auto whole_lines = [](bool needed, int64_t size) {
      return needed ? ceil_div(size, planes_per_line<T>) * planes_per_line<T> : 0;
    };
    const int64_t staged = whole_lines(plan.interleaves || plan.kind == Sweep::spread,
                                       plan.height.most_in() * plan.width.most_in() * plan.cell);
    const int64_t rows = whole_lines(plan.pools_height, plan.height.most_in() * out_row);
    const int64_t slices = whole_lines(plan.pools_depth, plan.depth.most_in() * out_slice);
    const int64_t result = whole_lines(true, out_slice);
    tap_distance_ = rows + slices + result;
    memory_ = allocate({staged + tap_distance_ * (plan.taps != nullptr ? 2 : 1)}, dtype_of<T>,
                       Device::cpu());
    staged_ = memory_.data<T>();
    rows_ = staged_ + staged;
    slices_ = rows_ + rows;
    result_ = slices_ + slices;
  }

  void run(int64_t tile) {
    const auto next = [&](const AxisTiling& axis) {
      return axis[std::exchange(tile, tile / axis.size()) % axis.size()];
    };
    width_ = next(plan_.width);
    height_ = next(plan_.height);
    const Segment depth = next(plan_.depth);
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
      pass(plan_.spans.depth, {{z, z + 1}, depth.in}, height_.out.size(), row_,
           {slices_, row_, slice}, taps_of(slices_), {to.values, to.row_pitch, 0},
           {to.taps, row_, 0}, plan_.pool.axes[1].kernel * plan_.pool.axes[2].kernel);
      finish(z);
    }
  }

 private:
  /// Each buffer of pooled values has a twin for their taps.
  Tap<T>* taps_of(T* values) const {
    return plan_.taps != nullptr ? reinterpret_cast<Tap<T>*>(values + tap_distance_) : nullptr;
  }
  Slice<T> buffer(T* values) const { return {values, row_, taps_of(values)}; }
  bool is_buffer(const T* values) const { return values >= staged_ && values <= result_; }

  void pass(const AxisSpans& spans, Segment segment, int64_t groups, int64_t length,
            Grid<const T> in, const Tap<T>* in_taps, Grid<T> out, Grid<Tap<T>> out_taps,
            int64_t tap_weight) const {
    const PrefetchDistances ahead{is_buffer(in.data) ? 0 : plan_.ahead.in,
                                  is_buffer(out.data) ? 0 : plan_.ahead.out};
    (plan_.kind == Sweep::max ? simd_.max : simd_.sum)(
        {spans.sub(segment.out.begin, segment.out.end), spans.step(), segment.in.begin, groups,
         length, in, out, in_taps, out_taps, static_cast<Tap<T>>(tap_weight), ahead});
  }

  void pool_slice(int64_t z, Slice<T> to) const {
    const int64_t cell = plan_.cell;
    const Slice<T> rows = plan_.pools_height ? buffer(rows_) : to;
    pass(plan_.spans.width, width_, height_.in.size(), cell, source(z), nullptr,
         {rows.values, rows.row_pitch, cell}, {rows.taps, row_, cell}, 1);
    if (!plan_.pools_height) return;
    pass(plan_.spans.height, height_, 1, row_, {rows.values, 0, row_}, rows.taps,
         {to.values, 0, to.row_pitch}, {to.taps, 0, row_}, plan_.pool.axes[2].kernel);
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
                  width.sub(columns.begin, columns.end), plan_.cell, in, out});
  }

  /// The rows of cells that the first pass reads.
  Grid<const T> source(int64_t z) const {
    const Patch from = patch(&AxisSpans::sources, z, height_.in, width_.in);
    const Grid<T> staged{staged_, width_.in.size() * plan_.cell, plan_.cell};
    Grid<const T> rows{plan_.in + from.offset, from.row_pitch, plan_.cell};
    if (plan_.interleaves) {
      from.for_each_run([&](int64_t offset, int64_t position, int64_t length) {
        simd_.interleave(staged_ + position * planes_per_line<T>, plan_.in + offset,
                         planes(from, offset, length));
      });
      rows = staged;
    }
    if (plan_.kind != Sweep::spread) return rows;
    divide(z, height_.in, width_.in, rows, staged);
    return staged;
  }

  /// Where the last pass writes.
  Slice<T> destination(int64_t z) const {
    if (plan_.interleaves) return buffer(result_);
    const Patch to = out_patch(z);
    return {plan_.out + to.offset, to.row_pitch, taps_of(result_)};
  }

  /// Divides the sums of an average, and stores the buffered values and taps in their tensors.
  void finish(int64_t z) const {
    if (plan_.kind == Sweep::average) {
      const Slice<T> sums = destination(z);
      const Grid<T> cells{sums.values, sums.row_pitch, plan_.cell};
      divide(z, height_.out, width_.out, cells, cells);
    }
    const Patch to = out_patch(z);
    const auto store = [&]<class To, class From>(void (*write)(To*, const From*, Planes),
                                                 void* tensor, const From* from) {
      to.for_each_run([&](int64_t offset, int64_t position, int64_t length) {
        write(static_cast<To*>(tensor) + offset, from + position * plan_.planes_per_tile,
              planes(to, offset, length));
      });
    };
    if (plan_.interleaves) store(simd_.store_values, plan_.out, result_);
    if (plan_.taps == nullptr) return;
    if (plan_.pool.tap_dtype() == DType::uint8) {
      store(simd_.store_narrow_taps, plan_.taps, taps_of(result_));
    } else {
      store(simd_.store_wide_taps, plan_.taps, taps_of(result_));
    }
  }

  const Plan<T>& plan_;
  const PoolLoops<T> simd_ = std::get<PoolLoops<T>>(pool_loops());

  Tensor memory_;
  T* staged_;  ///< One depth of the input, interleaved or divided.
  T* rows_;    ///< The same, pooled along the width.
  T* slices_;  ///< Every depth, pooled along the width and the height.
  T* result_;  ///< One depth of the output.
  int64_t tap_distance_;

  // The current tile.
  int64_t first_plane_ = 0;
  Segment height_{};
  Segment width_{};
  int64_t row_ = 0;  ///< Elements in one of its pooled rows.
};

void sweep_along(const Spans& spans, const Spans& windows, Sweep kind, const Tensor& out,
                 const Tensor& taps, const Tensor& in, const PoolGeometry& pool) {
  dispatch<NativeFloats>(in.dtype(), [&]<class T>() {
    const Plan<T> plan{
        kind, pool, spans, windows, in.data<T>(), out.data<T>(), data_or_null<void>(taps)};
    const int64_t tiles = plan.tile_count();
    parallel_for(tiles, ceil_div(in.numel() + out.numel(), tiles), [&](int64_t begin, int64_t end) {
      Sweeper<T> sweeper(plan);
      for (int64_t tile = begin; tile < end; ++tile) sweeper.run(tile);
    });
  });
}

}  // namespace

void sweep(Sweep kind, const Tensor& out, const Tensor& taps, const Tensor& in,
           const PoolGeometry& pool) {
  const Spans windows = windows_of(pool);
  if (kind != Sweep::spread) return sweep_along(windows, windows, kind, out, taps, in, pool);
  const AxisSpans::Inverse inverse;
  const Spans cells{{inverse, windows.depth, pool.axes[0]},
                    {inverse, windows.height, pool.axes[1]},
                    {inverse, windows.width, pool.axes[2]}};
  sweep_along(cells, windows, kind, out, taps, in, pool);
}

}  // namespace spool::detail::cpu
