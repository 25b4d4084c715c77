// The two passes of AttentionKernels.
#pragma once

#include <spool/ops/attention/detail/problem.h>

namespace spool::detail::cuda::flash {

void forward(const attention::Solution& out, const attention::Problem& problem);
void backward(const attention::Gradients& out, const Tensor& output_grad,
              const attention::Solution& solution, const attention::Problem& problem);

}  // namespace spool::detail::cuda::flash
