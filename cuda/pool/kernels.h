#pragma once

#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cuda {

/// The kernels that forward.cu and adjoint.cu define.
struct WindowKernels : PoolKernels {
  void max(const Tensor& windows, const Tensor& taps, const Tensor& cells,
           const PoolGeometry& pool) const override;
  void average(const Tensor& windows, const Tensor& cells, const PoolGeometry& pool) const override;

  void add_at_taps(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                   const PoolGeometry& pool) const override;
  void spread(const Tensor& cells, const Tensor& windows, const PoolGeometry& pool) const override;
};

}  // namespace spool::detail::cuda
