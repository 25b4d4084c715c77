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

/// How many elements ahead a pass prefetches, or 0 for no prefetch. The hardware prefetcher is idle
/// during a tile's other passes, and cannot follow the order in which taps are read.
struct PrefetchDistances {
  std::int64_t in;
  std::int64_t out;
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
  PrefetchDistances ahead;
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
  void (*divide)(const Division<T>&);
  /// From planes to [length, planes_per_line], where the last plane stands in for missing ones.
  void (*interleave)(T* to, const T* from, Planes planes);
  /// The reverse. With a count of 0, a plain copy of `length` elements.
  void (*store_values)(T* to, const T* from, Planes planes);
  void (*store_narrow_taps)(std::uint8_t* to, const Tap<T>* from, Planes planes);
  void (*store_wide_taps)(std::uint32_t* to, const Tap<T>* from, Planes planes);
};

using AllPoolLoops = std::tuple<PoolLoops<float>, PoolLoops<double>>;

/// The loops for the best instruction set that this processor has.
AllPoolLoops pool_loops();

}  // namespace spool::detail::cpu
