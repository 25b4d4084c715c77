// Max pooling's adjoint where no two windows share a cell. Each cell is then its window's value or
// 0, and is written just once, in order, where the general kernel must clear it and then scatter.
#pragma once

#include <cstdint>

#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cpu {

/// The fewest windows in a row, or channels, that fill a narrow vector.
inline constexpr std::int64_t shortest_unpooled_run = 8;

/// Whether the windows lie side by side without padding, and a row of them fills vectors.
bool can_unpool(const PoolGeometry& pool);

/// PoolKernels::add_at_taps.
void unpool(const Tensor& cells, const Tensor& windows, const Tensor& taps,
            const PoolGeometry& pool);

}  // namespace spool::detail::cpu
