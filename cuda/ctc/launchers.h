// The parts of CtcKernels that have files of their own.
#pragma once

#include <spool/ops/ctc/detail/kernels.h>

namespace spool::detail::cuda {

void ctc_loss(const CtcSolution& solution, const CtcProblem& problem);
void ctc_loss_backward(const Tensor& dx, const Tensor& dlosses, const CtcSolution& solution,
                       const CtcProblem& problem);
Tensor try_cudnn_ctc_loss(const Tensor& losses, const CtcProblem& problem);

}  // namespace spool::detail::cuda
