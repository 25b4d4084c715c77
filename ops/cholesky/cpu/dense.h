// The arithmetic of block.h's Executor for real blocks, as SIMD kernels on the calling thread. Most
// fronts are so small that a call of BLAS would take longer than the arithmetic.
#pragma once

#include <tuple>

#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cpu {

/// Blocks go by reference, since the copy of one that was just made waits for its stores.
template <class T>
struct DenseKernels {
  // These two suit a few dozen columns at most.

  void (*potrf)(const Block<T>& a);
  /// `l` is square.
  void (*trsm)(const Block<T>& b, const Multiplicand<T>& l, bool adjoint);

  /// For a depth of 1 or more. It reads b in place, so a few hundred columns of that are enough.
  void (*subtract)(const Product<T>& product);
  /// Whether these use AVX2 or AVX-512, without which they are no match for BLAS on large blocks.
  bool has_wide_vectors;
};

using AllDenseKernels = std::tuple<DenseKernels<float>, DenseKernels<double>>;

/// The kernels for the best instruction set that this processor has.
const AllDenseKernels& dense_kernels();

}  // namespace spool::detail::cpu
