#pragma once

#include <spool/core/layout.h>
#include <spool/core/tensor.h>
#include <spool/ops/reduce/detail/kernels.h>

namespace spool::detail::cpu {

using LogSumExpKernel = void (*)(const LogSumExpResults& out, const Tensor& x,
                                 const AxisSplit& split);

/// ReduceKernels::log_sum_exp, compiled for this processor's vectors.
LogSumExpKernel log_sum_exp_kernel();

}  // namespace spool::detail::cpu
