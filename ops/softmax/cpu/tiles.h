// Running a loop over slices on copies of one tile at a time. That widens 16-bit floats in the
// cache, and packs columns whose stride would make them evict each other from it.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/prefetch.h>
#include <spool/core/layout.h>
#include <spool/core/numbers.h>
#include <spool/core/raw.h>

namespace spool::detail::cpu {

/// A tile holds whole slices: `depth` whole matrices, or else `width` columns of one.
struct Tiling {
  /// Small tiles let the copies overlap the arithmetic, but strided rows are slow unless long.
  static constexpr std::int64_t contiguous_size = 1 << 10;
  static constexpr std::int64_t strided_size = 1 << 13;
  static constexpr std::int64_t line = 32;  ///< The 16-bit elements in a cache line.

  AxisSplit split;
  /// An odd number of lines spreads a tile's rows over the sets of the cache.
  std::int64_t width =
      std::min(split.inner, std::max<std::int64_t>(strided_size / split.size / line | 1, 2) * line);
  /// The last tile across also takes the columns that are left over.
  std::int64_t across = split.inner / width;
  std::int64_t depth =
      std::clamp<std::int64_t>(contiguous_size / (split.size * split.inner), 1, split.outer);
  std::int64_t count = ceil_div(split.outer, depth) * across;
  std::int64_t largest = depth * split.size * (width + split.inner % width);
};

/// Whether so many elements of a slice fall in one set of the L1 cache that tiles repay the copies.
template <class T>
bool has_conflict_misses(const AxisSplit& split) {
  constexpr std::int64_t way_bytes = 4096;
  constexpr std::int64_t least_per_set = 16;
  constexpr std::int64_t longest_cached_slice = 4096;
  const std::int64_t sets = way_bytes / std::gcd(split.inner * std::int64_t{sizeof(T)}, way_bytes);
  return sets <= 4 && split.size >= sets * least_per_set && split.size <= longest_cached_slice;
}

/// With too few tiles for the threads, it is better that they share each slice. The copy of a very
/// long row would not stay in the cache.
template <class S>
bool wants_tiles(const AxisSplit& split) {
  constexpr std::int64_t longest_copied_row = 1 << 18;
  if (split.inner == 1 && split.size > longest_copied_row) return false;
  return (HalfPrecision<S> || has_conflict_misses<S>(split)) &&
         2 * Tiling{split}.count > threads_for(split.outer * split.size * split.inner);
}

/// Calls `loop(copies, tile)` in parallel, with an array of pointers to contiguous copies of a tile
/// of each input, in their compute type. What it leaves in the first copy goes to `out`.
template <class S, std::size_t N, class Loop>
void map_tiles(const AxisSplit& split, S* out, const std::array<const S*, N>& inputs,
               const Loop& loop) {
  using T = Compute<S>;
  const auto move = [](auto* to, const auto* from, std::int64_t count) {
    if constexpr (std::same_as<S, T>) {
      std::copy_n(from, count, to);
    } else {
      convert_run(to, from, count);
    }
  };
  const Tiling tiling{split};
  parallel_for(tiling.count, 4 * tiling.largest, [&](std::int64_t begin, std::int64_t end) {
    std::array<Tensor, N> memory;
    std::array<T*, N> copies;
    for (std::size_t k = 0; k < N; ++k) {
      memory[k] = allocate({tiling.largest}, dtype_of<T>, Device::cpu());
      copies[k] = data_or_null<T>(memory[k]);
    }
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int64_t outer = i / tiling.across * tiling.depth;
      const std::int64_t column = i % tiling.across * tiling.width;
      const bool is_last = (i + 1) % tiling.across == 0;
      const AxisSplit tile{std::min(tiling.depth, split.outer - outer), split.size,
                           is_last ? split.inner - column : tiling.width};
      const std::int64_t start = outer * split.size * split.inner + column;
      // Whole matrices are a single run.
      const std::int64_t rows = tile.outer * tile.size;
      const std::int64_t runs = tiling.across == 1 ? 1 : rows;
      const std::int64_t length = rows / runs * tile.inner;
      for (std::size_t k = 0; k < N; ++k) {
        for (std::int64_t run = 0; run < runs; ++run) {
          const S* const from = inputs[k] + start + run * split.inner;
          if (run + 2 < runs) prefetch_row(from + 2 * split.inner, length);
          move(copies[k] + run * length, from, length);
        }
      }
      loop(copies, tile);
      for (std::int64_t run = 0; run < runs; ++run) {
        move(out + start + run * split.inner, copies[0] + run * length, length);
      }
    }
  });
}

}  // namespace spool::detail::cpu
