#pragma once

#include <spool/core/layout.h>
#include <spool/core/tensor.h>

namespace spool::detail::cuda {

/// ReduceKernels::cumsum. Does not wait for the device.
void running_sums(const Tensor& out, const Tensor& x, const AxisSplit& split, bool exclusive,
                  bool reverse);

}  // namespace spool::detail::cuda
