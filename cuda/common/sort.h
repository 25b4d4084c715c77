// A stable sort on the device, which gives scatter-adds a fixed order.
#pragma once

#include <cstdint>

#include <spool/core/tensor.h>

namespace spool::detail::cuda {

/// The positions of `keys` from the least key to the greatest, with equal keys in their own order.
/// `keys` is contiguous int64, each in [0, key_limit); the result is int64 [keys.numel()]. The time
/// grows with the number of bits in `key_limit`. Does not wait for the device.
Tensor sorted_order(const Tensor& keys, std::int64_t key_limit);

}  // namespace spool::detail::cuda
