// Scatter-add for rows that receive too many terms for a running sum.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/prefetch.h>
#include <spool/core/cpu/radix_sort.h>
#include <spool/core/layout.h>
#include <spool/core/numbers.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>

namespace spool::detail::cpu {

/// The rows that `target(i)` names much more than longest_serial_sum times for i in [0, count), and
/// perhaps a few others, in ascending order. Counting every target would take as long as adding
/// single elements does, so this counts a fixed pseudo-random sample, in a hash table. It
/// stops once it has found `most`.
template <class Target>
std::vector<std::int64_t> find_crowded_rows(std::int64_t count, const Target& target,
                                            std::int64_t most) {
  constexpr int stride_bits = 5;
  constexpr std::uint8_t enough_hits = longest_serial_sum >> stride_bits;
  const auto hash = [](std::uint64_t key, int bits) {
    key *= 0x9e3779b97f4a7c15;
    return static_cast<std::int64_t>((key ^ key >> 32) * 0x9e3779b97f4a7c15 >> (64 - bits));
  };
  const std::int64_t samples = count >> stride_bits;
  const int table_bits = std::bit_width(static_cast<std::uint64_t>(samples)) + 2;
  std::vector<std::uint8_t> hits(std::size_t{1} << table_bits);
  std::vector<std::int64_t> rows;
  for (std::int64_t sample = 0; sample < samples && std::ssize(rows) < most; ++sample) {
    const std::int64_t row = target((sample << stride_bits) + hash(sample, stride_bits));
    std::uint8_t& bucket = hits[hash(row, table_bits)];
    if (++bucket < enough_hits) continue;
    rows.push_back(row);
    bucket = 0;
  }
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return rows;
}

/// A row of the values, by its position, and as its key the row of the table that it goes to.
using ScatteredRow = Keyed<std::uint32_t>;

/// Sorting the terms by their target rows is repaid by wide rows or by many threads.
inline bool repays_sorting(std::int64_t height, std::int64_t width, std::int64_t count) {
  constexpr std::int64_t least_width_times_threads = 64;
  const std::int64_t threads = threads_for(count * width / 4);
  return threads > 1 && width * threads >= least_width_times_threads &&
         std::max(height, count) <= UINT32_MAX;
}

template <class Target>
SortedItems<ScatteredRow> sorted_by_target(std::int64_t count, const Target& target) {
  return {count, [target](std::int64_t i) {
            return ScatteredRow{static_cast<std::uint32_t>(target(i)),
                                static_cast<std::uint32_t>(i)};
          }};
}

/// Adds sorted terms to their rows of `out`. `add(sums, begin, end)` adds some terms of one row to
/// `width` sums, which are of T or of Total.
///
/// Threads take equal numbers of terms. So a crowded row is cut at each multiple of
/// longest_serial_sum in the list, and its pieces are added up afterwards, all as Totals. The
/// thread count changes no bits.
template <class Total, class T, class Add>
void add_sorted_rows(T* out, std::int64_t width, const ScatteredRow* terms, std::int64_t count,
                     const Add& add) {
  constexpr std::int64_t block = longest_serial_sum;
  const auto is_crowded = [=](std::int64_t start) {
    return start + block < count && terms[start + block].key == terms[start].key;
  };
  const auto run_around = [=](std::int64_t i) {
    const auto run =
        std::ranges::equal_range(terms, terms + count, terms[i].key, {}, &ScatteredRow::key);
    return std::pair{run.begin() - terms, run.end() - terms};
  };
  const auto next_cut = [](std::int64_t i) { return (i / block + 1) * block; };
  // A block has at most two pieces: one from its start, and one that starts a row within it.
  const std::int64_t blocks = count > block ? ceil_div(count, block) : 0;
  const Tensor memory = allocate({blocks, 2, width}, dtype_of<Total>, Device::cpu());
  const auto piece_at = [width, pieces = memory.data<Total>()](std::int64_t i) {
    return pieces + (i / block * 2 + (i % block == 0 ? 0 : 1)) * width;
  };
  std::vector<std::int64_t> crowded_starts(blocks, -1);

  // A thread takes the short rows and the pieces that start in its range.
  parallel_for(count, width + 8, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t start = run_around(begin).first, stop = start; start < end; start = stop) {
      if (!is_crowded(start)) {
        while (stop < count && terms[stop].key == terms[start].key) ++stop;
        if (start >= begin) add(out + terms[start].key * width, start, stop);
        continue;
      }
      stop = run_around(start).second;
      if (start >= begin) crowded_starts[start / block] = start;
      for (auto i = start >= begin ? start : next_cut(begin - 1); i < std::min(stop, end);
           i = next_cut(i)) {
        std::fill_n(piece_at(i), width, 0);
        add(piece_at(i), i, std::min(next_cut(i), stop));
      }
    }
  });
  std::erase(crowded_starts, -1);
  const std::int64_t rows = std::ssize(crowded_starts);
  parallel_for_each(rows, blocks * width / (rows + 1), [&](std::int64_t crowded) {
    const auto [start, stop] = run_around(crowded_starts[crowded]);
    Total* const totals = piece_at(start);
    for (std::int64_t i = next_cut(start); i < stop; i += block) {
      std::transform(totals, totals + width, piece_at(i), totals, std::plus());
    }
    T* const row = out + terms[start].key * width;
    for (std::int64_t j = 0; j < width; ++j)
      row[j] = convert<T>(convert<Total>(row[j]) + totals[j]);
  });
}

template <class Sum, class Term>
[[gnu::always_inline]] inline void add_row(Sum* sums, const Term* terms, std::int64_t width) {
  if (width == 1) return void(*sums += *terms);
#pragma omp simd
  for (std::int64_t j = 0; j < width; ++j) sums[j] += terms[j];
}

/// out[target(i)] += values[i] for i in [0, count), for rows of `width` floats or doubles.
template <class T, class Target>
void sort_and_add_rows(T* out, std::int64_t width, const T* values, std::int64_t count,
                       const Target& target) {
  const auto sorted = sorted_by_target(count, target);
  const ScatteredRow* const terms = sorted.data();
  const auto add = [=](auto* sums, std::int64_t i, std::int64_t end) {
    for (; i < end; ++i) {
      const ScatteredRow later = terms[std::min(i + prefetched_rows, count - 1)];
      prefetch_row(values + later.position * width, width);
      prefetch_row(out + later.key * width, width);
      add_row(sums, values + terms[i].position * width, width);
    }
  };
  add_sorted_rows<double>(out, width, terms, count, add);
}

/// out[target(i)] += values[i] for i in [0, count), where `out` is [height, width], with the
/// crowded rows totalled in double precision. If there are none, it does nothing and returns false.
template <class Target>
bool try_add_crowded_rows(float* out, std::int64_t height, std::int64_t width, const float* values,
                          std::int64_t count, const Target& target) {
  if (count <= longest_serial_sum) return false;
  const bool sorts = repays_sorting(height, width, count);
  const std::vector<std::int64_t> crowded = find_crowded_rows(count, target, sorts ? 1 : count);
  if (crowded.empty()) return false;
  if (sorts) {
    sort_and_add_rows(out, width, values, count, target);
    return true;
  }

  std::vector<double> totals(crowded.size() * width);
  // The place in `totals` of each row from the lowest crowded one to the highest, or -1.
  const std::int64_t base = crowded.front();
  std::vector<std::int32_t> slots(crowded.back() - base + 1, -1);
  for (std::int32_t i = 0; i < std::ssize(crowded); ++i) slots[crowded[i] - base] = i;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t row = target(i);
    if (row >= base && row - base < std::ssize(slots) && slots[row - base] >= 0) {
      add_row(totals.data() + slots[row - base] * width, values + i * width, width);
    } else {
      add_row(out + row * width, values + i * width, width);
    }
  }
  for (const std::int64_t row : crowded) {
    add_row(out + row * width, totals.data() + slots[row - base] * width, width);
  }
  return true;
}

}  // namespace spool::detail::cpu
