#pragma once

#include <cstdint>

#include <spool/core/tensor.h>

namespace spool {

/// exp(x) / sum(exp(x)) along an axis, and its logarithm, without overflow, for a real floating
/// dtype. Entries may be -inf. A slice that holds NaN or +inf, or nothing but -inf, gives NaN
/// throughout.
Tensor softmax(const Tensor& x, std::int64_t axis = -1);
Tensor log_softmax(const Tensor& x, std::int64_t axis = -1);

}  // namespace spool
