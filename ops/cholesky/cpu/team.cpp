// Chooses between spool's narrow kernels and OpenBLAS.
#include <spool/ops/cholesky/cpu/team.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include <spool/core/cpu/gemm/library_gemm.h>
#include <spool/core/cpu/openblas.h>
#include <spool/core/layout.h>

namespace spool::detail::cpu {
namespace {

/// The most columns of a triangle, or terms of a product, that the narrow kernels take.
constexpr std::int64_t narrow_width = 48;
/// The most elements of an operand that they read again for every tile, and so want in the cache.
constexpr std::int64_t narrow_size = 1 << 13;
/// The largest triangle that one thread factors while the others wait.
constexpr std::int64_t serial_width = 128;

/// Calls `body(begin, end)` on one strip of [0, size) for each thread that `products` keep busy.
/// `share(x)` is the share of the size that holds the share x of the work.
template <class T, class Share = std::identity>
void for_each_strip(std::int64_t size, std::int64_t products, const auto& body, Share share = {}) {
  const std::int64_t strips = threads_for(cost_of_products<T>(products));
  if (strips == 1) return body(0, size);
  const auto start_of = [&](std::int64_t strip) {
    constexpr std::int64_t unit = 8;
    const double start = share(static_cast<double>(strip) / strips) * size;
    return strip == strips ? size : std::min(size, std::lround(start / unit) * unit);
  };
  parallel_for(strips, work_per_thread, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t strip = begin; strip < end; ++strip) {
      if (start_of(strip) < start_of(strip + 1)) body(start_of(strip), start_of(strip + 1));
    }
  });
}

/// gemm: c -= a b, with either factor adjoint. Read by rows, the blocks are their transposes.
template <class T>
void blas_subtract(Block<T> c, Block<T> a, bool adjoint_a, Block<T> b, bool adjoint_b) {
  if (c.empty() || a.empty()) return;
  const auto input = [](Block<T> x, bool adjoint) {
    return GemmInput<T>{x.data, x.pitch, adjoint ? Transform::adjoint : Transform::none};
  };
  library_subtract<T>({c.columns, c.rows, adjoint_a ? a.rows : a.columns, input(b, adjoint_b),
                       input(a, adjoint_a), c.data, c.pitch});
}

/// trsm. The columns of b are independent if l is on its left, and the rows if l is on its right.
template <class T>
void blas_divide(CBLAS_SIDE side, Block<T> l, Block<T> b, bool adjoint) {
  const std::int64_t count = side == CblasLeft ? b.columns : b.rows;
  for_each_strip<T>(count, l.rows * l.rows / 2 * count, [&](std::int64_t begin, std::int64_t end) {
    const Block<T> part = side == CblasLeft ? b.column_range(begin, end) : b.row_range(begin, end);
    BlasCall<T>()->trsm(CblasColMajor, side, CblasLower, adjoint ? CblasConjTrans : CblasNoTrans,
                        CblasNonUnit, part.rows, part.columns, blas_factor<T, 1>(), l.data, l.pitch,
                        part.data, part.pitch);
  });
}

template <class T>
void substitute(Block<T> l, T* x, bool adjoint) {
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

}  // namespace

template <class T>
ThreadTeam<T>::ThreadTeam() {
  if constexpr (!ComplexNumber<T>) narrow_ = narrow_kernels<T>();
}

template <class T>
void ThreadTeam<T>::factor(Block<T> a) const {
  if (a.empty()) return;
  if (!ComplexNumber<T> && a.rows <= narrow_width) return narrow_.factor(a);
  if (a.rows > serial_width && threads_for(cost_of_products<T>(a.rows * a.rows * a.rows / 8)) > 1) {
    // Halving leaves nearly all the work to the two steps that threads can share.
    const std::int64_t half = a.rows / 32 * 16;
    const Block<T> corner = a.row_range(half, a.rows).column_range(0, half);
    factor(a.square(0, half));
    trsm_right(corner, a.square(0, half), true);
    subtract_herk(a.square(half, a.rows), corner);
    return factor(a.square(half, a.rows));
  }
  char triangle = 'L';
  blasint size = a.rows;
  blasint pitch = a.pitch;
  blasint failed = 0;
  BlasCall<T>()->potrf(&triangle, &size, reinterpret_cast<RealOf<T>*>(a.data), &pitch, &failed);
  if (failed > 0) a(failed - 1, failed - 1) = T(NAN);
}

template <class T>
void ThreadTeam<T>::trsm_left(Block<T> l, Block<T> b, bool adjoint) const {
  if (b.empty()) return;
  if (l.rows * b.columns > narrow_width) return blas_divide(CblasLeft, l, b, adjoint);
  for (std::int64_t j = 0; j < b.columns; ++j) substitute(l, &b(0, j), adjoint);
}

template <class T>
void ThreadTeam<T>::trsm_right(Block<T> b, Block<T> l, bool adjoint) const {
  if (b.empty()) return;
  if (ComplexNumber<T>) return blas_divide(CblasRight, l, b, adjoint);
  constexpr std::int64_t unit = 32;
  parallel_for(ceil_div(b.rows, unit), l.rows * l.rows, [&](std::int64_t begin, std::int64_t end) {
    trsm_rows(b.row_range(begin * unit, std::min(end * unit, b.rows)), l, adjoint);
  });
}

/// Halving the triangle leaves nearly all the work to products, which BLAS does twice as fast.
template <class T>
void ThreadTeam<T>::trsm_rows(Block<T> b, Block<T> l, bool adjoint) const {
  const std::int64_t n = l.rows;
  if (n <= narrow_width) return narrow_.trsm_right(b, l, adjoint);
  const std::int64_t half = n / 16 * 8;
  const Block<T> left = b.column_range(0, half);
  const Block<T> right = b.column_range(half, n);
  const Block<T> corner = l.row_range(half, n).column_range(0, half);
  if (adjoint) {
    trsm_rows(left, l.square(0, half), true);
    blas_subtract(right, left, false, corner, true);
    trsm_rows(right, l.square(half, n), true);
  } else {
    trsm_rows(right, l.square(half, n), false);
    blas_subtract(left, right, false, corner, false);
    trsm_rows(left, l.square(0, half), false);
  }
}

template <class T>
void ThreadTeam<T>::subtract_gemm(Block<T> c, Block<T> a, Block<T> b, bool adjoint) const {
  if (c.empty() || a.empty()) return;
  if (!ComplexNumber<T> && !adjoint && a.rows * a.columns <= narrow_size) {
    return narrow_.subtract_gemm(c, a, b);
  }
  blas_subtract(c, a, adjoint, b, false);
}

template <class T>
void ThreadTeam<T>::subtract_herk(Block<T> c, Block<T> a) const {
  if (a.empty()) return;
  if (!ComplexNumber<T> && a.rows * a.columns <= narrow_size) {
    return narrow_.subtract_lower(c, a, a);
  }
  const std::int64_t n = a.rows;
  const auto subtract_columns = [&](std::int64_t begin, std::int64_t end) {
    const Block<T> own = a.row_range(begin, end);
    BlasCall<T>()->herk(CblasColMajor, CblasLower, CblasNoTrans, own.rows, own.columns, -1,
                        own.data, own.pitch, 1, &c(begin, begin), c.pitch);
    blas_subtract(c.row_range(end, n).column_range(begin, end), a.row_range(end, n), false, own,
                  true);
  };
  // The first columns of a triangle are the longest.
  for_each_strip<T>(n, n * n / 2 * a.columns, subtract_columns,
                    [](double work) { return 1 - std::sqrt(1 - work); });
}

template <class T>
void ThreadTeam<T>::subtract_hemm(Block<T> c, Block<T> s, Block<T> b) const {
  if (c.empty()) return;
  if (!ComplexNumber<T> && s.rows * s.rows <= narrow_size) {
    each_lower(s.rows, s.rows, Mirror<T>{s});
    return narrow_.subtract_gemm(c, s, b);
  }
  const std::int64_t n = s.rows;
  for_each_strip<T>(n, n * n * c.columns, [&](std::int64_t begin, std::int64_t end) {
    const Block<T> own = c.row_range(begin, end);
    BlasCall<T>()->hemm(CblasColMajor, CblasLeft, CblasLower, own.rows, own.columns,
                        blas_factor<T, -1>(), &s(begin, begin), s.pitch, &b(begin, 0), b.pitch,
                        blas_factor<T, 1>(), own.data, own.pitch);
    // These rows of s lie left of that square, and as adjoints below it.
    blas_subtract(own, s.row_range(begin, end).column_range(0, begin), false, b.row_range(0, begin),
                  false);
    blas_subtract(own, s.row_range(end, n).column_range(begin, end), true, b.row_range(end, n),
                  false);
  });
}

template class ThreadTeam<float>;
template class ThreadTeam<double>;
template class ThreadTeam<Complex<float>>;
template class ThreadTeam<Complex<double>>;

}  // namespace spool::detail::cpu
