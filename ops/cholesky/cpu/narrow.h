// SIMD kernels for real blocks with few columns, where a call of BLAS would take longer than the
// arithmetic. They do what a Team's functions of the same names do, on the calling thread.
#pragma once

#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cpu {

template <class T>
struct NarrowKernels {
  void (*factor)(Block<T> a);
  void (*trsm_right)(Block<T> b, Block<T> l, bool adjoint);
  /// c -= a b^T, on and below the diagonal of c.
  void (*subtract_lower)(Block<T> c, Block<T> a, Block<T> b);
  void (*subtract_gemm)(Block<T> c, Block<T> a, Block<T> b);
};

/// For float and double.
template <class T>
NarrowKernels<T> narrow_kernels();

}  // namespace spool::detail::cpu
