// How a sweep cuts its tensors into tiles, and which way its vectors run.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include <spool/core/layout.h>
#include <spool/core/numbers.h>
#include <spool/core/small_vector.h>
#include <spool/ops/pool/cpu/loops.h>
#include <spool/ops/pool/cpu/spans.h>
#include <spool/ops/pool/cpu/sweep.h>

namespace spool::detail::cpu {

/// A tile's share of one axis: the results that it writes, and the positions that they read.
struct AxisSegment {
  Interval out;
  Interval in;
};

/// An axis in segments of nearly equal length.
class AxisTiling {
 public:
  /// A segment reads and writes at most `budget` positions, unless the inputs of neighbouring
  /// segments would then mostly overlap.
  AxisTiling(const AxisSpans& spans, std::int64_t budget);

  std::int64_t size() const { return std::ssize(segments_); }
  const AxisSegment& operator[](std::int64_t index) const { return segments_[index]; }
  std::int64_t most_in() const { return most_in_; }
  std::int64_t most_out() const { return most_out_; }
  std::int64_t most() const { return std::max(most_in_, most_out_); }

 private:
  SmallVector<AxisSegment, 8> segments_;
  std::int64_t most_in_ = 0;
  std::int64_t most_out_ = 0;
};

inline bool is_identity(const WindowAxis& axis) {
  return axis.kernel == 1 && axis.input == axis.output;
}

/// Whether vectors should run along the rows of a plane.
template <class T>
bool suits_rows(const PoolGeometry& pool, const Spans& spans) {
  using Pass = RowPass<T>;
  const AxisSpans& width = spans.width;
  if (pool.inner() != 1 || pool.axes[2].dilation != 1 || width.sources() > INT32_MAX) return false;
  if (width.size() < Pass::shortest_row || width.longest() > Pass::longest_span ||
      width.longest_advance() > Pass::longest_advance) {
    return false;
  }
  if (pool.outer() <= planes_per_line<T> / 2) return true;
  // Interleaving has a cost for each cell, and rows have one for each slice and for each tap.
  const std::int64_t slice =
      std::max(spans.height.sources() * width.sources(), spans.height.size() * width.size());
  const std::int64_t most_taps = width.size() >= 3 * planes_per_line<T> ? 5 : 4;
  return slice >= (spans.height.size() == 1 ? 24 : 40) * planes_per_line<T> &&
         width.longest() <= most_taps;
}

/// The fields of the spans along the width, each in an array, for vectors that run along the rows.
template <class T>
struct RowSpans {
  RowSpans() = default;
  RowSpans(const AxisSpans& spans, const AxisSpans& windows)
      : longest(spans.longest()), advance(spans.longest_advance()) {
    for (const Span& span : spans.sub(0, spans.size())) {
      firsts.emplace_back(static_cast<Tap<T>>(span.first));
      counts.emplace_back(static_cast<Tap<T>>(span.count));
      skipped_taps.emplace_back(static_cast<Tap<T>>(span.skipped_taps));
    }
    for (const Span& window : windows.sub(0, windows.size())) {
      divisors.emplace_back(static_cast<T>(window.divisor));
    }
  }

  std::int64_t longest = 0;
  std::int64_t advance = 0;
  SmallVector<Tap<T>, 64> firsts;
  SmallVector<Tap<T>, 64> counts;
  SmallVector<Tap<T>, 64> skipped_taps;
  SmallVector<T, 64> divisors;
};

/// What all threads share. The tensors hold Stored, and the passes work on T.
template <class Stored>
struct SweepPlan {
  using T = Compute<Stored>;

  /// A slice of a tile should fit in the L1 cache, and the whole tile in L2.
  static constexpr std::int64_t row_budget = (8 << 10) / sizeof(T);
  static constexpr std::int64_t slice_budget = (16 << 10) / sizeof(T);
  static constexpr std::int64_t tile_budget = (256 << 10) / sizeof(T);

  Sweep kind;
  const PoolGeometry& pool;
  /// The spans that the passes follow, and those that hold the divisors.
  const Spans& spans;
  const Spans& windows;
  const Stored* in;
  Stored* out;
  void* taps;
  bool may_stream;
  bool has_aligned_cells;

  bool along_rows = suits_rows<T>(pool, spans);
  RowSpans<T> row_spans = along_rows ? RowSpans<T>(spans.width, windows.width) : RowSpans<T>();
  /// Failing that, planes are interleaved if there are enough, and too few channels for a vector.
  bool interleaves = !along_rows && pool.inner() < 4 && pool.outer() >= 4;
  std::int64_t planes_per_tile = interleaves ? planes_per_line<T> : 1;
  /// Elements in a cell of a tile.
  std::int64_t cell = pool.inner() * planes_per_tile;
  bool pools_height = !is_identity(pool.axes[1]);
  bool pools_depth = !is_identity(pool.axes[0]);
  AxisTiling width{spans.width, row_budget / cell};
  AxisTiling height{spans.height, slice_budget / (cell * width.most())};
  AxisTiling depth{spans.depth, tile_budget / (cell * width.most() * height.most())};
  /// Whether results get non-temporal stores. Short runs would be mostly partial cache lines.
  bool streams = may_stream && std::is_same_v<T, Stored> && !interleaves &&
                 (width.size() == 1 ? height.most_out() : 1) * width.most_out() * cell >=
                     16 * planes_per_line<T>;
  /// Whether the last pass makes those itself. Otherwise they copy its results from a buffer.
  bool streams_in_pass = streams && has_aligned_cells && kind == Sweep::spread;
  bool streams_from_buffer = streams && !streams_in_pass;
  /// Prefetch distances, in elements.
  std::int64_t input_lead = input_prefetch_distance();
  static constexpr std::int64_t output_lead = (4 << 10) / sizeof(T);

  /// Whole rows where there are several, so that a narrow tile prefetches its own columns.
  std::int64_t input_prefetch_distance() const {
    constexpr std::int64_t elements = (16 << 10) / sizeof(T);
    if (spans.height.sources() == 1) return elements;
    return ceil_div(elements, cell * width.most()) * spans.width.sources() * cell;
  }

  std::int64_t tile_count() const {
    return ceil_div(pool.outer(), planes_per_tile) * depth.size() * height.size() * width.size();
  }
};

}  // namespace spool::detail::cpu
