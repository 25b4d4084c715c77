#pragma once

#include <spool/core/tensor.h>
#include <spool/ops/index/detail/kernels.h>

namespace spool::detail::cpu {

/// IndexKernels::spmm.
void resample(const Tensor& values, const Tensor& table, const CsrMap& map, const Lookup& lookup);

}  // namespace spool::detail::cpu
