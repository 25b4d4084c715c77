// The CPU's CTC loss, in the best SIMD that the machine has. See CtcKernels.
#pragma once

#include <spool/ops/ctc/detail/kernels.h>

namespace spool::detail::cpu {

void ctc_loss(const CtcSolution& solution, const CtcProblem& problem);
void ctc_loss_backward(const Tensor& dx, const Tensor& dlosses, const CtcSolution& solution,
                       const CtcProblem& problem);

}  // namespace spool::detail::cpu
