#pragma once

#include <spool/cuda/common/launch.h>
#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cuda {

/// The Executor of ops/cholesky/detail/block.h that is one thread block. Every thread makes every
/// call. The blocks are small enough to stay in the cache, and to be indexed in 32 bits.
struct BlockExecutor {
  static constexpr int threads = 128;

  template <class F>
  __device__ void each(int rows, int columns, const F& f) const {
    if (rows == 0 || columns == 0) return;
    const int thread = static_cast<int>(threadIdx.x);
    for (int at = thread; at < rows * columns; at += threads) f(at % rows, at / rows);
    __syncthreads();
  }

  template <class F>
  __device__ void each_lower(int rows, int columns, const F& f) const {
    each(rows, columns, [&](int i, int j) {
      if (i >= j) f(i, j);
    });
  }

  template <class T>
  __device__ void potrf(Block<T> a) const {
    // A column is scaled only at the end, so that each step needs a single barrier.
    const int n = a.rows;
    for (int p = 0; p + 1 < n; ++p) {
      const T scale(1 / sqrt(real_part(a(p, p))));
      const Block<T> column = a.row_range(p + 1, n).column_range(p, p + 1);
      const Block<T> rest = a.square(p + 1, n);
      each_lower(rest.rows, rest.rows, [&](int i, int j) {
        rest(i, j) += -(column(i, 0) * scale * conjugate(column(j, 0) * scale));
      });
    }
    each(n, 1, [&](int i, int /*j*/) { a(i, i) = T(sqrt(real_part(a(i, i)))); });
    each(n, n, [&](int i, int j) {
      if (i > j) a(i, j) = a(i, j) * T(1 / real_part(a(j, j)));
    });
  }

  template <class T>
  __device__ void trsm_left(Block<T> l, Block<T> b, bool adjoint) const {
    // Likewise, a row is divided by its pivot only at the end.
    const int n = l.rows;
    const auto entry = [&](int i, int j) { return adjoint ? conjugate(l(j, i)) : l(i, j); };
    for (int step = 0; step + 1 < n; ++step) {
      const int p = adjoint ? n - 1 - step : step;
      const int first = adjoint ? 0 : p + 1;
      each(n - 1 - step, b.columns, [&](int i, int j) {
        b(first + i, j) += -(entry(first + i, p) * (b(p, j) / entry(p, p)));
      });
    }
    each(n, b.columns, [&](int i, int j) { b(i, j) = b(i, j) / entry(i, i); });
  }

  template <class T>
  __device__ void trsm_right(Block<T> b, Block<T> l, bool adjoint) const {
    const int n = l.rows;
    const auto entry = [&](int i, int j) { return adjoint ? conjugate(l(j, i)) : l(i, j); };
    each(b.rows, 1, [&](int i, int /*j*/) {
      for (int step = 0; step < n; ++step) {
        const int j = adjoint ? step : n - 1 - step;
        const int first = adjoint ? 0 : j + 1;
        T known(0);
        for (int p = first; p < first + step; ++p) known += b(i, p) * entry(p, j);
        b(i, j) = (b(i, j) - known) / entry(j, j);
      }
    });
  }

  template <class T>
  __device__ void subtract_gemm(Block<T> c, Block<T> a, Block<T> b, bool adjoint) const {
    each(c.rows, c.columns, [&](int i, int j) {
      T sum(0);
      for (int p = 0; p < b.rows; ++p) sum += (adjoint ? conjugate(a(p, i)) : a(i, p)) * b(p, j);
      c(i, j) += -sum;
    });
  }

  template <class T>
  __device__ void subtract_outer(Block<T> c, Block<T> a, Block<T> b, Part part) const {
    each(c.rows, c.columns, [&](int i, int j) {
      if (part == Part::lower && i < j) return;
      T sum(0);
      for (int p = 0; p < a.columns; ++p) sum += a(i, p) * conjugate(b(j, p));
      c(i, j) += -sum;
    });
  }

  template <class T>
  __device__ void subtract_herk(Block<T> c, Block<T> a) const {
    subtract_outer(c, a, a, Part::lower);
  }

  template <class T>
  __device__ void subtract_hemm(Block<T> c, Block<T> s, Block<T> b) const {
    each_lower(s.rows, s.rows, Mirror<T>{s});
    subtract_gemm(c, s, b, false);
  }
};

}  // namespace spool::detail::cuda
