// The vectorised inner loops of the CPU's reductions.
#pragma once

#include <cstdint>

#include <spool/core/dtype.h>
#include <spool/ops/reduce/detail/kernels.h>

namespace spool::detail::cpu {

/// The most totals that a tile has. They stay in the first-level cache.
inline constexpr std::int64_t widest_tile = 1024;

/// A piece of a slab that one thread reduces to `width` totals.
struct Tile {
  const void* data;
  std::int64_t size;
  std::int64_t size_stride;
  std::int64_t width;
  std::int64_t width_stride;
  std::int64_t first_position;  ///< Where along the slab's reduced axis the tile starts.
  const double* centers;        ///< One for each total, or null.
};

/// Whether the elements of one result lie closer together than those of neighbouring results.
constexpr bool reduces_along_rows(std::int64_t size_stride, std::int64_t width_stride) {
  return size_stride == 1 || size_stride < width_stride;
}

/// Writes the totals of the fold's reducer for elements of `dtype`. Returns false, having
/// done nothing, if there is no vector loop for this fold, dtype and strides. `totals` has room for
/// widest_tile of them.
bool fold_with_simd(Fold fold, DType dtype, const Tile& tile, void* totals);

}  // namespace spool::detail::cpu
