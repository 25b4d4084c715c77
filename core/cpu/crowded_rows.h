// Scatter-add for float32 rows that receive too many terms for a running sum.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>
#include <spool/core/summation.h>

namespace spool::detail::cpu {

/// The rows that `target(i)` names much more than longest_serial_sum times for i in [0, count), and
/// perhaps a few others, in ascending order. Counting every target would take as long as adding
/// single elements does, so this counts a fixed pseudo-random sample, in a hash table.
template <class Target>
std::vector<std::int64_t> find_crowded_rows(std::int64_t count, const Target& target) {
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
  for (std::int64_t sample = 0; sample < samples; ++sample) {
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

/// out[target(i)] += values[i] for i in [0, count), where `out` is [height, width], with the
/// crowded rows totalled in double precision. If there are none, it does nothing and returns false.
template <class Target>
bool try_add_crowded_rows(float* out, std::int64_t height, std::int64_t width, const float* values,
                          std::int64_t count, const Target& target) {
  if (count <= longest_serial_sum) return false;
  const std::vector<std::int64_t> crowded = find_crowded_rows(count, target);
  if (crowded.empty()) return false;

  // A thread owns some rows of `out` and reads the whole list, so each sum keeps its order.
  const std::int64_t parts =
      width < 4 ? 1 : std::min(height, ceil_div(count * width, work_per_thread));
  parallel_for(parts, work_per_thread, [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t first = begin * ceil_div(height, parts);
    const std::int64_t limit = end * ceil_div(height, parts);
    const auto lowest = std::ranges::lower_bound(crowded, first);
    const auto highest = std::ranges::lower_bound(crowded, limit);
    std::vector<double> totals((highest - lowest) * width);
    // The place in `totals` of each row from the lowest crowded one to the highest, or -1.
    const std::int64_t base = lowest == highest ? 0 : *lowest;
    std::vector<std::int32_t> slots(lowest == highest ? 0 : highest[-1] - base + 1, -1);
    for (auto row = lowest; row != highest; ++row) {
      slots[*row - base] = static_cast<std::int32_t>(row - lowest);
    }

    const auto add = [width](auto* sums, const auto* terms) {
      if (width == 1) return void(*sums += *terms);
#pragma omp simd
      for (std::int64_t j = 0; j < width; ++j) sums[j] += terms[j];
    };
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t row = target(i);
      if (row < first || row >= limit) continue;
      if (row >= base && row - base < std::ssize(slots) && slots[row - base] >= 0) {
        add(totals.data() + slots[row - base] * width, values + i * width);
      } else {
        add(out + row * width, values + i * width);
      }
    }
    for (auto row = lowest; row != highest; ++row) {
      add(out + *row * width, totals.data() + (row - lowest) * width);
    }
  });
  return true;
}

}  // namespace spool::detail::cpu
