// Separable pooling: three passes, along width, height and depth, over tiles that stay in the
// cache. A window of k^3 cells costs about 3k operations. Width goes first, so ties break in
// row-major order.
//
// Vectors run along the channels. Where those are not innermost, a tile takes a cache line's worth
// of planes and interleaves them, so that its speed does not depend on the window or the plane.
#pragma once

#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cpu {

enum class Sweep { max, average, spread };

/// The PoolKernels member named by `kind`, for float32 or float64. Only max takes `taps`,
/// optionally.
void sweep(Sweep kind, const Tensor& out, const Tensor& taps, const Tensor& in,
           const PoolGeometry& pool);

}  // namespace spool::detail::cpu
