// Turns views of any strides into the matrices that a back end multiplies. Nothing is recorded.
#pragma once

#include <spool/core/tensor.h>

namespace spool::detail {

/// A tensor of rank 2 or more, seen as matrices or as their conjugate transposes.
struct Matrices {
  const Tensor& tensor;
  bool adjoint;

  std::int64_t rows() const { return tensor.shape()[tensor.rank() - (adjoint ? 1 : 2)]; }
  std::int64_t columns() const { return tensor.shape()[tensor.rank() - (adjoint ? 2 : 1)]; }
};

/// a b + bias, of the given shape, which is the broadcast batch and then a's rows and b's columns.
/// The arguments have been checked, and `bias` may be unset.
Tensor compute_product(const Shape& shape, Matrices a, Matrices b, const Tensor& bias);

}  // namespace spool::detail
