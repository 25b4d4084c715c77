// Sharing the segments of a pattern among threads, by the entries that they hold.
#pragma once

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/parallel.h>
#include <spool/ops/sparse/detail/kernels.h>

namespace spool::detail::cpu {

/// Work is measured in steps: each segment takes one to begin, and one for each of its entries.
inline std::int64_t steps_per_copy(const Segments& segments) {
  return segments.count + segments.entries;
}

/// How many segments of one copy begin before `step`.
inline std::int64_t segments_before(const Segments& segments, std::int64_t step) {
  const std::int64_t* offsets = segments.offsets;
  return std::partition_point(
             offsets, offsets + segments.count,
             [&](const std::int64_t& offset) { return offset + (&offset - offsets) < step; }) -
         offsets;
}

/// A parallel_for over `copies` blocks of `size` items, which calls `body(copy, from, to)` on
/// ranges that each lie within one block.
template <class Body>
void parallel_for_copies(std::int64_t copies, std::int64_t size, std::int64_t item_cost,
                         const Body& body) {
  parallel_for(copies * size, item_cost, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t copy = begin / size; copy * size < end; ++copy) {
      body(copy, std::max<std::int64_t>(begin - copy * size, 0), std::min(end - copy * size, size));
    }
  });
}

/// Calls `body(copy, first, last)` in parallel, on ranges of whole segments that cover all of them.
template <class Body>
void for_each_range(const Segments& segments, std::int64_t step_cost, const Body& body) {
  parallel_for_copies(segments.copies, steps_per_copy(segments), step_cost,
                      [&](std::int64_t copy, std::int64_t from, std::int64_t to) {
                        body(copy, segments_before(segments, from), segments_before(segments, to));
                      });
}

}  // namespace spool::detail::cpu
