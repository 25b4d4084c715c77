// Dense blocks, and the executors that run BLAS and LAPACK operations on them.
//
// An Executor is a set of CPU threads, one CUDA thread block, or a whole GPU. Each call sees the
// results of the calls before it. Any size may be 0.
//
//   each(rows, columns, f)           calls f(i, j) for every element, in any order
//   each_lower(rows, columns, f)     the same for i >= j
//   potrf(a)                         a = L, where L L^H = a; a failed pivot is left not positive
//   trsm_left(l, b, adjoint)         b = L^-1 b, or L^-H b
//   trsm_right(b, l, adjoint)        b = b L^-1, or b L^-H
//   subtract_gemm(c, a, b, adj)      c -= a b, or a^H b
//   subtract_herk(c, a)              c -= a a^H; syrk for a real a
//   subtract_outer(c, a, b, part)    c -= a b^H; gemmt if only the lower part is wanted
//   subtract_hemm(c, s, b)           c -= s b, for a Hermitian s; symm for a real s
//
// Only the lower triangle of a Hermitian block is read, and the upper may be overwritten.
#pragma once

#include <cstdint>
#include <type_traits>

#include <spool/core/numbers.h>

/// For a function that runs wherever its Executor does: on the host, or on the device.
#ifdef __CUDACC__
#define SPOOL_FOR_ANY_EXECUTOR _Pragma("nv_exec_check_disable")
#else
#define SPOOL_FOR_ANY_EXECUTOR
#endif

namespace spool::detail {

template <class T>
SPOOL_HOST_DEVICE T conjugate(T x) {
  if constexpr (ComplexNumber<T>) x.im = -x.im;
  return x;
}

template <class T>
SPOOL_HOST_DEVICE auto real_part(T x) {
  if constexpr (ComplexNumber<T>) {
    return x.re;
  } else {
    return x;
  }
}

template <class T>
using RealOf = decltype(real_part(T()));

/// Which elements of a result are wanted. The others may be overwritten.
enum class Part : std::uint8_t { all, lower };

/// A view of a column-major matrix.
template <class T>
struct Block {
  T* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t pitch;  ///< From one column to the next.

  SPOOL_HOST_DEVICE T& operator()(std::int64_t i, std::int64_t j) const {
    return data[i + j * pitch];
  }
  SPOOL_HOST_DEVICE bool empty() const { return rows == 0 || columns == 0; }
  SPOOL_HOST_DEVICE Block row_range(std::int64_t begin, std::int64_t end) const {
    return {data + begin, end - begin, columns, pitch};
  }
  SPOOL_HOST_DEVICE Block column_range(std::int64_t begin, std::int64_t end) const {
    return {data + begin * pitch, rows, end - begin, pitch};
  }
  SPOOL_HOST_DEVICE Block square(std::int64_t begin, std::int64_t end) const {
    return row_range(begin, end).column_range(begin, end);
  }
};

template <class T>
SPOOL_HOST_DEVICE Block<T> packed_block(T* data, std::int64_t rows, std::int64_t columns) {
  return {data, rows, columns, rows};
}

/// With each_lower, completes a Hermitian block from its lower triangle.
template <class T>
struct Mirror {
  Block<T> a;
  SPOOL_HOST_DEVICE void operator()(std::int64_t i, std::int64_t j) const {
    a(j, i) = i == j ? T(real_part(a(i, j))) : conjugate(a(i, j));
  }
};

}  // namespace spool::detail
