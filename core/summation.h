// How long sums keep their digits.
#pragma once

#include <cstdint>

#include <spool/core/dtype.h>

namespace spool::detail {

/// The rounding error of a running sum grows with its length: in float32, by up to 4e-6 of the
/// total over this many terms, and by 1% over a few million. So kernels add no more than about this
/// many in their own precision, and total such partial sums in double precision.
inline constexpr std::int64_t longest_serial_sum = 256;

constexpr bool is_single_precision(DType dtype) { return real_dtype(dtype) == DType::float32; }

/// The dtype in which sums of a differentiable `dtype` are totalled.
constexpr DType wide_dtype(DType dtype) {
  return is_complex(dtype) ? DType::complex128 : DType::float64;
}

}  // namespace spool::detail
