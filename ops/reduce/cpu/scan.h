#pragma once

#include <spool/core/layout.h>
#include <spool/core/tensor.h>

namespace spool::detail::cpu {

/// ReduceKernels::cumsum.
void running_sums(const Tensor& out, const Tensor& x, const AxisSplit& split, bool exclusive,
                  bool reverse);

}  // namespace spool::detail::cpu
