// Divides a scatter among threads, so that one thread sees all the values for an element of the
// table, in order. A kernel is then written once, as passes over a share:
//
//   for_each_share(indices, lookup, [&](const auto& share) {
//     share.for_each([=](std::int64_t cell, std::int64_t value) { table[cell] += values[value]; });
//   });
//
// The passes are always inlined, so that they are vectorised for their caller's SIMD target.
#pragma once

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/crowded_rows.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/prefetch.h>
#include <spool/core/layout.h>
#include <spool/ops/index/detail/kernels.h>

namespace spool::detail::cpu {

enum class Direction : std::uint8_t { forwards, backwards };

/// Some columns of one matrix of the values.
struct Columns {
  /// Calls `visit(offset in the table, offset in the values)` for each value, row after row.
  /// `streamed` is an array like the values, whose later rows are prefetched if that helps.
  template <Direction Way = Direction::forwards, class Visit, class T = char>
  [[gnu::always_inline]] void for_each(const Visit visit, const T* /*streamed*/ = nullptr) const {
    const Columns own = *this;  // A copy, which no store can change.
    const std::int64_t count = lookup.count;
    const std::int64_t inner = lookup.inner;
    const std::int64_t cells = outer * lookup.size * inner;
    const std::int64_t values = outer * count * inner;
    const std::int64_t* const names = indices + (lookup.per_element ? values : 0);
    const auto nth = [count](std::int64_t k) {
      return Way == Direction::forwards ? k : count - 1 - k;
    };
    if (inner == 1) {
#pragma GCC unroll 8
      for (std::int64_t k = 0; k < count; ++k) visit(cells + names[nth(k)], values + nth(k));
    } else if (lookup.per_element) {
      for (std::int64_t k = 0; k < count; ++k) {
        const std::int64_t row = nth(k) * inner;
        for (auto i = own.begin; i < own.end; ++i)
          visit(cells + names[row + i] * inner + i, values + row + i);
      }
    } else {
      for (std::int64_t k = 0; k < count; ++k) {
        const std::int64_t to = cells + names[nth(k)] * inner;
        const std::int64_t from = values + nth(k) * inner;
#pragma omp simd
        for (auto i = own.begin; i < own.end; ++i) visit(to + i, from + i);
      }
    }
  }

  /// The same, but it may skip all but one of the values for an element of the table.
  template <class Visit>
  [[gnu::always_inline]] void for_each_cell(const Visit& visit) const {
    for_each(visit);
  }

  const std::int64_t* indices;
  Lookup lookup;
  std::int64_t outer;
  std::int64_t begin;
  std::int64_t end;
};

/// The rows of one matrix of the values that have the same index. It has Columns' passes.
struct Segment {
  template <Direction Way = Direction::forwards, class Visit, class T = char>
  [[gnu::always_inline]] void for_each(const Visit visit, const T* streamed = nullptr) const {
    const Segment own = *this;
    for (std::int64_t k = 0; k < own.length; ++k) {
      if (streamed != nullptr && k + prefetched_rows < own.rows_left) {
        prefetch_row(streamed + own.offset_of(k + prefetched_rows), own.inner);
      }
      const std::int64_t from = own.offset_of(Way == Direction::forwards ? k : own.length - 1 - k);
#pragma omp simd
      for (std::int64_t i = 0; i < own.inner; ++i) visit(own.cell + i, from + i);
    }
  }

  template <class Visit>
  [[gnu::always_inline]] void for_each_cell(const Visit& visit) const {
    Segment first_row = *this;
    first_row.length = 1;
    first_row.for_each(visit);
  }

  std::int64_t offset_of(std::int64_t k) const { return matrix + rows[k].position * inner; }

  const ScatteredRow* rows;
  std::int64_t length;
  std::int64_t rows_left;  ///< In this segment and the later ones.
  std::int64_t inner;
  std::int64_t cell;    ///< The offset of the table's row.
  std::int64_t matrix;  ///< The offset of the matrix in the values.
};

/// Whether to share the work by segments, which takes a sort.
inline bool prefers_segments(const Lookup& lookup) {
  const bool names_rows = !lookup.per_element || lookup.outer * lookup.inner == 1;
  return names_rows && threads_for(lookup.count * lookup.inner / 4) > lookup.outer &&
         repays_sorting(lookup.size, lookup.inner, lookup.count);
}

/// Threads get about equally many rows, in whole segments.
template <class Body>
void for_each_segment(const std::int64_t* indices, const Lookup& lookup, const Body& body) {
  const std::int64_t count = lookup.count;
  const std::int64_t inner = lookup.inner;
  const auto sorted = sorted_by_target(count, [indices](std::int64_t k) { return indices[k]; });
  const ScatteredRow* const rows = sorted.data();
  const auto next_start = [=](std::int64_t k) {
    while (k > 0 && k < count && rows[k].key == rows[k - 1].key) ++k;
    return k;
  };
  for (std::int64_t outer = 0; outer < lookup.outer; ++outer) {
    parallel_for(count, inner + 8, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t start = next_start(begin); start < end;) {
        const std::int64_t stop = next_start(start + 1);
        body(Segment{.rows = rows + start,
                     .length = stop - start,
                     .rows_left = count - start,
                     .inner = inner,
                     .cell = (outer * lookup.size + rows[start].key) * inner,
                     .matrix = outer * count * inner});
        start = stop;
      }
    });
  }
}

/// Shares out one matrix, by stretches of columns that are wide enough not to share cache lines.
template <class Body>
void for_each_columns(const std::int64_t* indices, const Lookup& lookup, std::int64_t outer,
                      const Body& body) {
  constexpr std::int64_t stretch = 64;
  const std::int64_t stretches = lookup.per_element ? ceil_div(lookup.inner, stretch) : 1;
  parallel_for(stretches, lookup.count * stretch, [&](std::int64_t begin, std::int64_t end) {
    body(Columns{indices, lookup, outer, begin * stretch,
                 end == stretches ? lookup.inner : end * stretch});
  });
}

/// Calls `body` on Segments or on Columns that cover the values.
template <class Body>
void for_each_share(const std::int64_t* indices, const Lookup& lookup, const Body& body) {
  if (prefers_segments(lookup)) return for_each_segment(indices, lookup, body);
  parallel_for_each(lookup.outer, lookup.count * lookup.inner,
                    [&](std::int64_t outer) { for_each_columns(indices, lookup, outer, body); });
}

}  // namespace spool::detail::cpu
