// What the ops on batches of matrices, dense or sparse, have in common.
#pragma once

#include <string_view>

#include <spool/core/check.h>

namespace spool::detail {

/// The axes before the last two.
inline Shape batch_of(const Shape& matrices) { return matrices.sub(0, matrices.rank() - 2); }
inline Shape batch_of(const Tensor& matrices) { return batch_of(matrices.shape()); }

/// x is set, and is float32, float64 or one of their complex forms.
inline void check_computable(std::string_view op, std::string_view name, const Tensor& x) {
  check_defined(op, name, x);
  if (x.dtype() < DType::float32) {
    fail("{}: {} is {}, but must be float32, float64, complex64 or complex128; use astype", op,
         name, x.dtype());
  }
}

}  // namespace spool::detail
