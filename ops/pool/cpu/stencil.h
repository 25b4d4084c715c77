// The usual windows on float32 planes, channels first, in one pass: 2x2 or 3x3 with a stride of 1
// or 2, and up to 3 deep. A vector of neighbouring results moves down a band of rows, and what it
// shares with the next row stays in registers. Meanwhile the next band's input is prefetched and
// the last band's result is streamed out, so memory is never left idle.
//
// Terms are combined in the order of the general kernels, which gives the same bits. Each function
// returns false if it leaves the work to those.
#pragma once

#include <spool/ops/pool/cpu/sweep.h>
#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cpu {

/// `sweep` for max and average. Max gives up if it meets a NaN.
bool try_stencil(Sweep kind, const Tensor& windows, const Tensor& taps, const Tensor& cells,
                 const PoolGeometry& pool);

/// PoolKernels::add_at_taps, or PoolKernels::spread if `taps` is unset.
bool try_adjoint_stencil(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                         const PoolGeometry& pool);

}  // namespace spool::detail::cpu
