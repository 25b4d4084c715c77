#pragma once

#include <algorithm>

#include <spool/cuda/common/collective.h>
#include <spool/cuda/common/launch.h>
#include <spool/ops/ctc/detail/kernels.h>

namespace spool::detail::cuda {

/// Whole warps for `count` items, up to a block.
inline unsigned block_size_for(std::int64_t count) {
  return static_cast<unsigned>(
      std::min<std::int64_t>(ceil_div(count, warp_size) * warp_size, block_size));
}

/// The kernels of the loss, which have files of their own.
struct CtcLossKernels : CtcKernels {
  void loss(const CtcSolution& solution, const CtcProblem& problem) const override;
  void loss_backward(const Tensor& dx, const Tensor& dlosses, const CtcSolution& solution,
                     const CtcProblem& problem) const override;
  void posterior_derivative(const Tensor& result, const CtcMomentProblem& problem) const override;
  Tensor try_cudnn_loss(const Tensor& losses, const CtcProblem& problem) const override;
};

}  // namespace spool::detail::cuda
