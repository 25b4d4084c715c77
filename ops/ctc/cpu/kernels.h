#pragma once

#include <spool/ops/ctc/detail/kernels.h>

namespace spool::detail::cpu {

/// The kernels of the loss, which have files of their own.
struct CtcLossKernels : CtcKernels {
  void loss(const CtcSolution& solution, const CtcProblem& problem) const override;
  void loss_backward(const Tensor& dx, const Tensor& dlosses, const CtcSolution& solution,
                     const CtcProblem& problem) const override;
  void posterior_derivative(const Tensor& result, const CtcMomentProblem& problem) const override;
};

}  // namespace spool::detail::cpu
