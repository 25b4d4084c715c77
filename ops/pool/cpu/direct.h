// Pooling of small windows with the channels last, in one pass. Each window is reduced in
// registers, in the same order as a sweep's passes and so to the same bits, and memory is never
// left idle.
#pragma once

#include <cstdint>

#include <spool/ops/pool/cpu/sweep.h>
#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cpu {

/// A sweep sums longer runs pairwise.
inline constexpr std::int64_t most_direct_taps = 64;

/// Whether the channels fill vectors, and the windows overlap so little that a sweep saves nothing.
bool suits_direct(Sweep kind, bool gives_taps, const PoolGeometry& pool, DType dtype);

/// `sweep` for max and average.
void pool_directly(Sweep kind, const Tensor& out, const Tensor& taps, const Tensor& in,
                   const PoolGeometry& pool);

}  // namespace spool::detail::cpu
