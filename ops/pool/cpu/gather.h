// Max pooling's adjoint for small windows that overlap, with the channels last. Each cell gathers
// from the windows over it a vector of channels at a time, and is written once. The terms come in
// the order in which the general kernel scatters them, which gives the same bits.
#pragma once

#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cpu {

/// PoolKernels::add_at_taps. Returns false, having done nothing, where a scatter is faster.
bool try_gather_at_taps(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                        const PoolGeometry& pool);

}  // namespace spool::detail::cpu
