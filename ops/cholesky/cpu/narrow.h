// SIMD kernels for real blocks with few columns, where a call of BLAS would take longer than the
// arithmetic. They are the Executor operations of block.h, on the calling thread.
#pragma once

#include <tuple>

#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cpu {

template <class T>
struct NarrowKernels {
  void (*potrf)(Block<T> a);
  void (*trsm_right)(Block<T> b, Block<T> l, bool adjoint);
  void (*subtract_outer)(Block<T> c, Block<T> a, Block<T> b, Part part);
  void (*subtract_gemm)(Block<T> c, Block<T> a, Block<T> b);
  /// y -= a x, or a^T x. This one suits an `a` of any width.
  void (*subtract_gemv)(T* y, Block<T> a, const T* x, bool transposed);
};

using AllNarrowKernels = std::tuple<NarrowKernels<float>, NarrowKernels<double>>;

/// The kernels for the best instruction set that this processor has.
AllNarrowKernels narrow_kernels();

}  // namespace spool::detail::cpu
