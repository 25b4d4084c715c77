// Telling a singular matrix whose pivots all came out positive from one that is positive definite.
//
// Where a pivot should be 0, it holds the rounding errors of the whole elimination, which grow with
// the size of the matrix. So no bound on the pivots separates the two. A small pivot only triggers
// the real test: an estimate of the smallest eigenvalue of the matrix scaled to a unit diagonal.
#pragma once

#include <spool/core/function_ref.h>
#include <spool/core/tensor.h>
#include <spool/core/transform.h>

namespace spool::detail {

/// Whether no pivot has failed or is small enough to need that test. `ratios` are the kernels', as
/// [..., N]. Returns false if the answer needs a wait for the device and `may_wait` is false.
bool has_safe_pivots(const Tensor& ratios, bool may_wait);

/// A batch of Hermitian matrices A and their factors. Vectors are [..., N, 1].
struct FactoredMatrices {
  DType dtype;
  /// float64 [..., N]
  Tensor diagonal;
  /// Multiplies by the strict lower triangle of A after the transform, in the wide_dtype.
  FunctionRef<Tensor(Transform, const Tensor&)> times_lower;
  /// Multiplies by the inverse of the factors' product, in `dtype`.
  FunctionRef<Tensor(const Tensor&)> solve;
};

/// Returns whether each member is singular to working precision, as [..., 1], and makes the
/// smallest of its `ratios` NaN if so. Call it with recording off. It does not wait.
Tensor mark_singular(const Tensor& ratios, const FactoredMatrices& a);

}  // namespace spool::detail
