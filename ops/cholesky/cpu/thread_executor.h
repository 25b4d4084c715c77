#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include <spool/core/cpu/gemm/library_gemm.h>
#include <spool/core/cpu/openblas.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>
#include <spool/ops/cholesky/cpu/narrow.h>
#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cpu {

/// The Executor of block.h that is all threads, or inside a parallel_for just the caller. It
/// chooses between spool's narrow kernels and OpenBLAS.
template <class T>
class ThreadExecutor {
 public:
  ThreadExecutor() {
    if constexpr (!ComplexNumber<T>) narrow_ = std::get<NarrowKernels<T>>(narrow_kernels());
  }

  template <class F>
  void each(std::int64_t rows, std::int64_t columns, const F& f) const {
    if (columns == 1) {
      return parallel_for(rows, 1, [f](std::int64_t begin, std::int64_t end) {
        for (std::int64_t i = begin; i < end; ++i) f(i, 0);
      });
    }
    parallel_for(columns, rows, [f, rows](std::int64_t begin, std::int64_t end) {
      for (std::int64_t j = begin; j < end; ++j) {
        for (std::int64_t i = 0; i < rows; ++i) f(i, j);
      }
    });
  }

  template <class F>
  void each_lower(std::int64_t rows, std::int64_t columns, const F& f) const {
    // Taking columns from the two ends in turn gives every thread as many elements.
    const bool alternates = columns * (rows / 2) > work_per_thread;
    parallel_for(columns, rows / 2, [=](std::int64_t begin, std::int64_t end) {
      for (std::int64_t turn = begin; turn < end; ++turn) {
        std::int64_t j = turn;
        if (alternates) j = turn % 2 == 0 ? turn / 2 : columns - 1 - turn / 2;
#pragma GCC unroll 2
        for (std::int64_t i = j; i < rows; ++i) f(i, j);
      }
    });
  }

  void potrf(Block<T> a) const {
    if (a.empty()) return;
    if (!ComplexNumber<T> && a.rows <= narrow_width) return narrow_.potrf(a);
    if (a.rows > serial_width &&
        threads_for(cost_of_products<T>(a.rows * a.rows * a.rows / 8)) > 1) {
      // Halving leaves nearly all the work to the two steps that threads can share.
      const std::int64_t half = a.rows / 32 * 16;
      const Block<T> corner = a.row_range(half, a.rows).column_range(0, half);
      potrf(a.square(0, half));
      trsm_right(corner, a.square(0, half), true);
      subtract_herk(a.square(half, a.rows), corner);
      return potrf(a.square(half, a.rows));
    }
    char triangle = 'L';
    blasint size = a.rows;
    blasint pitch = a.pitch;
    blasint failed = 0;
    BlasCall<T>()->potrf(&triangle, &size, reinterpret_cast<RealOf<T>*>(a.data), &pitch, &failed);
    if (failed > 0) a(failed - 1, failed - 1) = T(NAN);
  }

  void trsm_left(Block<T> l, Block<T> b, bool adjoint) const {
    if (b.empty()) return;
    if (!ComplexNumber<T> && b.columns == 1) return trsv_in_strips(l, b.data, adjoint);
    if (l.rows * b.columns > narrow_width) return blas_trsm(CblasLeft, l, b, adjoint);
    for (std::int64_t j = 0; j < b.columns; ++j) trsv(l, &b(0, j), adjoint);
  }

  void trsm_right(Block<T> b, Block<T> l, bool adjoint) const {
    if (b.empty()) return;
    if (ComplexNumber<T>) return blas_trsm(CblasRight, l, b, adjoint);
    constexpr std::int64_t unit = 32;
    parallel_for(ceil_div(b.rows, unit), l.rows * l.rows,
                 [&](std::int64_t begin, std::int64_t end) {
                   trsm_rows(b.row_range(begin * unit, std::min(end * unit, b.rows)), l, adjoint);
                 });
  }

  void subtract_gemm(Block<T> c, Block<T> a, Block<T> b, bool adjoint) const {
    if (c.empty() || a.empty()) return;
    if (!ComplexNumber<T> && c.columns == 1) return subtract_gemv(c.data, a, b.data, adjoint);
    if (!ComplexNumber<T> && !adjoint && a.rows * a.columns <= narrow_size) {
      return narrow_.subtract_gemm(c, a, b);
    }
    if (!ComplexNumber<T> && adjoint && a.rows * a.columns <= narrow_size / 2) {
      return subtract_transposed(c, a, b);
    }
    blas_gemm(c, a, adjoint, b, false);
  }

  void subtract_herk(Block<T> c, Block<T> a) const {
    if (a.empty()) return;
    if (!ComplexNumber<T> && a.rows * a.columns <= narrow_size) {
      return narrow_.subtract_outer(c, a, a, Part::lower);
    }
    const std::int64_t n = a.rows;
    const auto subtract_columns = [&](std::int64_t begin, std::int64_t end) {
      const Block<T> own = a.row_range(begin, end);
      BlasCall<T>()->herk(CblasColMajor, CblasLower, CblasNoTrans, own.rows, own.columns, -1,
                          own.data, own.pitch, 1, &c(begin, begin), c.pitch);
      blas_gemm(c.row_range(end, n).column_range(begin, end), a.row_range(end, n), false, own,
                true);
    };
    // The first columns of a triangle are the longest.
    for_each_strip(n, n * n / 2 * a.columns, subtract_columns,
                   [](double work) { return 1 - std::sqrt(1 - work); });
  }

  void subtract_outer(Block<T> c, Block<T> a, Block<T> b, Part part) const {
    if (c.empty() || a.empty()) return;
    if (!ComplexNumber<T> && a.rows * a.columns <= narrow_size) {
      return narrow_.subtract_outer(c, a, b, part);
    }
    if (part == Part::all || c.columns <= serial_width) return blas_gemm(c, a, false, b, true);
    // Halving leaves most of a triangle in large rectangles.
    const std::int64_t half = c.columns / 32 * 16;
    const Block<T> lower_rows = c.row_range(half, c.rows);
    const Block<T> a_below = a.row_range(half, c.rows);
    subtract_outer(c.square(0, half), a.row_range(0, half), b.row_range(0, half), part);
    blas_gemm(lower_rows.column_range(0, half), a_below, false, b.row_range(0, half), true);
    subtract_outer(lower_rows.column_range(half, c.columns), a_below, b.row_range(half, c.columns),
                   part);
  }

  void subtract_hemm(Block<T> c, Block<T> s, Block<T> b) const {
    if (c.empty()) return;
    if (!ComplexNumber<T> && s.rows * s.rows <= narrow_size) {
      each_lower(s.rows, s.rows, Mirror<T>{s});
      return narrow_.subtract_gemm(c, s, b);
    }
    const std::int64_t n = s.rows;
    for_each_strip(n, n * n * c.columns, [&](std::int64_t begin, std::int64_t end) {
      const Block<T> own = c.row_range(begin, end);
      BlasCall<T>()->hemm(CblasColMajor, CblasLeft, CblasLower, own.rows, own.columns,
                          blas_factor<T, -1>(), &s(begin, begin), s.pitch, &b(begin, 0), b.pitch,
                          blas_factor<T, 1>(), own.data, own.pitch);
      // These rows of s lie left of that square, and as adjoints below it.
      blas_gemm(own, s.row_range(begin, end).column_range(0, begin), false, b.row_range(0, begin),
                false);
      blas_gemm(own, s.row_range(end, n).column_range(begin, end), true, b.row_range(end, n),
                false);
    });
  }

 private:
  /// The most columns of a triangle, or terms of a product, that the narrow kernels take.
  static constexpr std::int64_t narrow_width = 48;
  /// The most elements of an operand that they reread for every tile, and so must fit the cache.
  static constexpr std::int64_t narrow_size = 1 << 13;
  /// The largest triangle that one thread factors while the others wait.
  static constexpr std::int64_t serial_width = 128;

  /// Calls `body(begin, end)` on one strip of [0, size) for each thread that `products` keep busy.
  /// `share(x)` is the fraction of the size that holds the fraction x of the work.
  template <class Share = std::identity>
  static void for_each_strip(std::int64_t size, std::int64_t products, const auto& body,
                             Share share = {}) {
    const std::int64_t strips = threads_for(cost_of_products<T>(products));
    if (strips == 1) return body(0, size);
    const auto start_of = [&](std::int64_t strip) {
      constexpr std::int64_t unit = 8;
      const double start = share(static_cast<double>(strip) / strips) * size;
      return strip == strips ? size : std::min(size, std::lround(start / unit) * unit);
    };
    parallel_for_each(strips, work_per_thread, [&](std::int64_t strip) {
      if (start_of(strip) < start_of(strip + 1)) body(start_of(strip), start_of(strip + 1));
    });
  }

  /// c -= a b, with either factor adjoint. Read by rows, the blocks are their transposes.
  static void blas_gemm(Block<T> c, Block<T> a, bool adjoint_a, Block<T> b, bool adjoint_b) {
    if (c.empty() || a.empty()) return;
    const auto input = [](Block<T> x, bool adjoint) {
      return GemmInput<T>{x.data, x.pitch, adjoint ? Transform::adjoint : Transform::none};
    };
    library_subtract<T>({c.columns, c.rows, adjoint_a ? a.rows : a.columns, input(b, adjoint_b),
                         input(a, adjoint_a), c.data, c.pitch});
  }

  /// The columns of b are independent if l is on its left, and the rows if l is on its right.
  static void blas_trsm(CBLAS_SIDE side, Block<T> l, Block<T> b, bool adjoint) {
    const std::int64_t count = side == CblasLeft ? b.columns : b.rows;
    for_each_strip(count, l.rows * l.rows / 2 * count, [&](std::int64_t begin, std::int64_t end) {
      const Block<T> part =
          side == CblasLeft ? b.column_range(begin, end) : b.row_range(begin, end);
      BlasCall<T>()->trsm(CblasColMajor, side, CblasLower, adjoint ? CblasConjTrans : CblasNoTrans,
                          CblasNonUnit, part.rows, part.columns, blas_factor<T, 1>(), l.data,
                          l.pitch, part.data, part.pitch);
    });
  }

  static void trsv(Block<T> l, T* x, bool adjoint) {
    const std::int64_t n = l.rows;
    if (adjoint) {
      for (std::int64_t j = n - 1; j >= 0; --j) {
        T rest = x[j];
        for (std::int64_t i = j + 1; i < n; ++i) rest = rest - conjugate(l(i, j)) * x[i];
        x[j] = rest / conjugate(l(j, j));
      }
      return;
    }
    for (std::int64_t j = 0; j < n; ++j) {
      const T known = x[j] = x[j] / l(j, j);
      for (std::int64_t i = j + 1; i < n; ++i) x[i] = x[i] - l(i, j) * known;
    }
  }

  /// c -= a^T b, through a copy of a^T on the stack.
  [[gnu::noinline]] void subtract_transposed(Block<T> c, Block<T> a, Block<T> b) const {
    RealOf<T> room[narrow_size / 2];
    const Block<T> flipped = packed_block(reinterpret_cast<T*>(room), a.columns, a.rows);
    for (std::int64_t i = 0; i < a.rows; ++i) {
      for (std::int64_t j = 0; j < a.columns; ++j) flipped(j, i) = a(i, j);
    }
    narrow_.subtract_gemm(c, flipped, b);
  }

  /// BLAS would first copy `a`, which takes longer than the product.
  void subtract_gemv(T* y, Block<T> a, const T* x, bool adjoint) const {
    constexpr std::int64_t unit = 64;
    const std::int64_t size = adjoint ? a.columns : a.rows;
    parallel_for(ceil_div(size, unit), unit * (adjoint ? a.rows : a.columns),
                 [&](std::int64_t first, std::int64_t last) {
                   const std::int64_t begin = first * unit;
                   const std::int64_t end = std::min(last * unit, size);
                   narrow_.subtract_gemv(
                       y + begin, adjoint ? a.column_range(begin, end) : a.row_range(begin, end), x,
                       adjoint);
                 });
  }

  void trsv_in_strips(Block<T> l, T* x, bool adjoint) const {
    constexpr std::int64_t strip = 8;
    const std::int64_t strips = ceil_div(l.rows, strip);
    for (std::int64_t i = 0; i < strips; ++i) {
      const std::int64_t begin = (adjoint ? strips - 1 - i : i) * strip;
      const std::int64_t end = std::min(begin + strip, l.rows);
      const Block<T> below = l.row_range(end, l.rows).column_range(begin, end);
      if (adjoint && !below.empty()) narrow_.subtract_gemv(x + begin, below, x + end, true);
      trsv(l.square(begin, end), x + begin, adjoint);
      if (!adjoint && !below.empty()) narrow_.subtract_gemv(x + end, below, x + begin, false);
    }
  }

  /// Halving the triangle leaves nearly all the work to products, which BLAS does twice as fast.
  void trsm_rows(Block<T> b, Block<T> l, bool adjoint) const {
    const std::int64_t n = l.rows;
    if (n <= narrow_width) return narrow_.trsm_right(b, l, adjoint);
    const std::int64_t half = n / 16 * 8;
    const Block<T> left = b.column_range(0, half);
    const Block<T> right = b.column_range(half, n);
    const Block<T> corner = l.row_range(half, n).column_range(0, half);
    if (adjoint) {
      trsm_rows(left, l.square(0, half), true);
      blas_gemm(right, left, false, corner, true);
      trsm_rows(right, l.square(half, n), true);
    } else {
      trsm_rows(right, l.square(half, n), false);
      blas_gemm(left, right, false, corner, false);
      trsm_rows(left, l.square(0, half), false);
    }
  }

  NarrowKernels<T> narrow_{};  ///< Null for a complex T.
};

}  // namespace spool::detail::cpu
