// An op on 16-bit floats computes in float32 and rounds once, in its derivative too. One that takes
// several kernels does so by widening its inputs and converting its result back.
#pragma once

#include <spool/autograd/convert.h>

namespace spool::detail {

constexpr bool is_half(DType dtype) { return compute_dtype(dtype) != dtype; }

/// x in its compute_dtype, on the tape. An unset tensor stays unset.
inline Tensor widened(const Tensor& x) {
  return x.defined() && is_half(x.dtype()) ? astype(x, DType::float32) : x;
}

}  // namespace spool::detail
