// What the checker assumes of each floating dtype.
#pragma once

#include <spool/core/dtype.h>

namespace spool::detail {

struct Precision {
  DType dtype;
  double epsilon;   ///< The gap between 1 and the next number.
  double smallest;  ///< The smallest positive number.
  /// A relative change in the inputs that changes how everything rounds, and little else.
  double jitter;
  /// The relative error that a right gradient is allowed beyond the rounding that was measured.
  double rtol;
  /// A check is inconclusive unless it knows a gradient's scale to within this relative error.
  double coarsest;
};

/// Most precise first. docs/autograd.md repeats the last two columns.
inline constexpr Precision precisions[] = {
    {DType::float64, 0x1p-52, 0x1p-1074, 0x1p-26, 1e-6, 0.09},
    {DType::float32, 0x1p-23, 0x1p-149, 0x1p-16, 4e-6, 0.09},
    {DType::float16, 0x1p-10, 0x1p-24, 0x1p-8, 4e-3, 0.09},
    {DType::bfloat16, 0x1p-7, 0x1p-133, 0x1p-6, 3e-2, 0.4},
};

/// For a floating or complex dtype.
constexpr const Precision& precision_of(DType dtype) {
  for (const Precision& precision : precisions) {
    if (precision.dtype == real_dtype(dtype)) return precision;
  }
  return precisions[0];
}

}  // namespace spool::detail
