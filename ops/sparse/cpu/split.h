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

/// Calls `body(copy, first, last)` in parallel, on ranges of whole segments that cover those which
/// begin in the steps [begin, end).
template <class Body>
void for_each_range(const Segments& segments, std::int64_t begin, std::int64_t end,
                    std::int64_t step_cost, const Body& body) {
  parallel_for_copies(segments.copies, end - begin, step_cost,
                      [&](std::int64_t copy, std::int64_t from, std::int64_t to) {
                        body(copy, segments_before(segments, begin + from),
                             segments_before(segments, begin + to));
                      });
}

/// The same for all the segments.
template <class Body>
void for_each_range(const Segments& segments, std::int64_t step_cost, const Body& body) {
  for_each_range(segments, 0, steps_per_copy(segments), step_cost, body);
}

/// The same, except that a segment which is more than one thread's share of the work is left to
/// `share_out(copy, segment)`. That runs on the calling thread, so it can use all the threads.
template <class Body, class ShareOut>
void for_each_range(const Segments& segments, std::int64_t step_cost, const Body& body,
                    const ShareOut& share_out) {
  const std::int64_t steps = steps_per_copy(segments);
  const std::int64_t share =
      std::max(segments.copies * steps / available_threads(), 2 * work_per_thread);
  std::int64_t done = 0;
  // Such a segment spans a multiple of the share.
  for (std::int64_t step = share; step < steps; step += share) {
    const std::int64_t segment = segments_before(segments, step) - 1;
    const std::int64_t begin = segments.offsets[segment] + segment;
    const std::int64_t end = segments.offsets[segment + 1] + segment + 1;
    if (begin < done || end - begin <= share) continue;
    for_each_range(segments, done, begin, step_cost, body);
    for (std::int64_t copy = 0; copy < segments.copies; ++copy) share_out(copy, segment);
    done = end;
  }
  for_each_range(segments, done, steps, step_cost, body);
}

}  // namespace spool::detail::cpu
