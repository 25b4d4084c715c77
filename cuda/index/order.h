#pragma once

#include <spool/core/tensor.h>

namespace spool::detail::cuda {

/// IndexKernels::order.
void order_rows(const Tensor& positions, const Tensor& x, bool descending);

}  // namespace spool::detail::cuda
