// The two directions of pooling, which PoolKernels describes.
#pragma once

#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cuda {

void launch_max(const Tensor& windows, const Tensor& taps, const Tensor& cells,
                const PoolGeometry& pool);
void launch_average(const Tensor& windows, const Tensor& cells, const PoolGeometry& pool);

void launch_add_at_taps(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                        const PoolGeometry& pool);
void launch_spread(const Tensor& cells, const Tensor& windows, const PoolGeometry& pool);

}  // namespace spool::detail::cuda
