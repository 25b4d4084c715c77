// The SIMD loops from which every pooling is put together.
#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <type_traits>

#include <spool/ops/pool/cpu/spans.h>

namespace spool::detail::cpu {

/// A tap's number, as wide as T so that vectors of taps and of values have equally many lanes.
template <class T>
using Tap = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

/// How many planes are interleaved to fill vectors: a cache line's worth.
template <class T>
inline constexpr std::int64_t planes_per_line = 64 / sizeof(T);

/// Item i of group g is a run of elements that starts at `data + g * group_pitch + i * item_pitch`.
template <class T>
struct Grid {
  T* data = nullptr;
  std::int64_t group_pitch = 0;
  std::int64_t item_pitch = 0;

  operator Grid<const T>() const { return {data, group_pitch, item_pitch}; }
};

/// As a pass moves through its input and its output, it prefetches at the same offsets from these
/// addresses, unless they are null. The hardware prefetcher is idle during a tile's other passes,
/// and cannot follow the order in which taps are read.
template <class T>
struct Prefetches {
  const T* in;
  const T* out;
};

/// Pooling along one axis: in each group, output item i combines the input items of spans[i].
template <class T>
struct AxisPass {
  std::span<const Span> spans;
  std::int64_t step;
  /// The position of the first input item.
  std::int64_t origin;
  std::int64_t groups;
  /// Elements in an item.
  std::int64_t length;
  Grid<const T> in;
  Grid<T> out;
  /// The taps that earlier passes chose, laid out like `in`; null in the first pass.
  const Tap<T>* in_taps;
  /// Null if taps are not wanted. Each is this axis's tap times `tap_weight`, plus the earlier tap.
  Grid<Tap<T>> out_taps;
  Tap<T> tap_weight;
  Prefetches<T> ahead;
  /// Whether a sum may use non-temporal stores, which need items that are whole cache lines.
  bool streams;
};

/// Pooling along rows of single elements, with a span for each lane of a vector. The spans have a
/// step of 1, their starts do not decrease, and each of their fields is in an array of its own.
template <class T>
struct RowPass {
  /// Limits on `length`, `longest` and `advance`.
  static constexpr std::int64_t shortest_row = planes_per_line<T> / 2;
  static constexpr std::int64_t longest_span = 16;
  static constexpr std::int64_t longest_advance = 4;
  /// This many elements after an input row must be readable. Their values do not matter.
  static constexpr std::int64_t overrun = longest_span + longest_advance * planes_per_line<T>;

  const Tap<T>* firsts;
  const Tap<T>* counts;
  const Tap<T>* skipped_taps;
  /// The number of spans, the most positions in one, and the greatest distance between two starts.
  std::int64_t length;
  std::int64_t longest;
  std::int64_t advance;
  /// The position of the first input element.
  std::int64_t origin;
  std::int64_t rows;
  Grid<const T> in;
  Grid<T> out;
  /// Null if taps are not wanted.
  Grid<Tap<T>> out_taps;
  Prefetches<T> ahead;
};

/// Item i of group g is divided by `factor * rows[g].divisor * columns[i].divisor`.
template <class T>
struct Division {
  T factor;
  std::span<const Span> rows;
  std::span<const Span> columns;
  std::int64_t length;
  Grid<const T> in;
  Grid<T> out;  ///< May be `in`.
  /// If items are single elements, the columns' divisors in an array, or else null.
  const T* column_divisors;
  std::int64_t lead;  ///< How far ahead in `in` to prefetch.
};

/// Runs of `length` elements in `count` planes, which is at most planes_per_line.
struct Planes {
  std::int64_t count;
  std::int64_t pitch;
  std::int64_t length;
  /// The distance to the runs that are likely to come next, which are prefetched.
  std::int64_t next;
};

template <class T>
struct PoolLoops {
  void (*sum)(const AxisPass<T>&);
  void (*max)(const AxisPass<T>&);
  void (*sum_rows)(const RowPass<T>&);
  void (*max_rows)(const RowPass<T>&);
  void (*divide)(const Division<T>&);
  /// The mean of each of `count` neighbouring runs. Its rounding error grows with their length.
  void (*average_runs)(T* to, const T* from, std::int64_t count, std::int64_t length);
  /// From planes to [length, planes_per_line], where the last plane stands in for missing ones.
  void (*interleave)(T* to, const T* from, Planes planes);
  /// The reverse. With a count of 0, a plain copy of `length` elements.
  void (*store_values)(T* to, const T* from, Planes planes);
  void (*store_narrow_taps)(std::uint8_t* to, const Tap<T>* from, Planes planes);
  void (*store_wide_taps)(std::uint32_t* to, const Tap<T>* from, Planes planes);
  /// A memcpy with non-temporal stores, and the fence that must follow a thread's last.
  void (*stream)(void* to, const void* from, std::int64_t bytes);
  void (*end_streams)();
};

using AllPoolLoops = std::tuple<PoolLoops<float>, PoolLoops<double>>;

/// The loops for the best instruction set that this processor has.
AllPoolLoops pool_loops();

}  // namespace spool::detail::cpu
