// SIMD kernels for one real right-hand side, on the calling thread. Vectors are contiguous rows.
#pragma once

#include <tuple>

#include <spool/ops/cholesky/detail/steps.h>

namespace spool::detail::cpu {

template <class Step>
using TaskKernel = void (*)(const Step& step, const Visit<typename Step::Element>& visit,
                            const Task& task);

template <class T>
struct OneVectorKernels {
  /// An Executor's trsm.
  void (*trsv)(T* x, const Block<T>& l, bool adjoint);
  /// y -= x b
  void (*subtract_gemv)(T* y, const T* x, Multiplicand<T> b);
  /// A whole task as one function, since the calls of a step would take longer than most
  /// supernodes.
  std::tuple<TaskKernel<SolveStep<T, false>>, TaskKernel<SolveStep<T, true>>> solve;
};

using AllOneVectorKernels = std::tuple<OneVectorKernels<float>, OneVectorKernels<double>>;

/// The kernels for the best instruction set that this processor has.
const AllOneVectorKernels& one_vector_kernels();

}  // namespace spool::detail::cpu
