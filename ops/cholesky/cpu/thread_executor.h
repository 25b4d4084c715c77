#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>

#include <spool/core/cpu/gemm/library_gemm.h>
#include <spool/core/cpu/jobs.h>
#include <spool/core/cpu/openblas.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/processor.h>
#include <spool/core/layout.h>
#include <spool/ops/cholesky/cpu/dense.h>
#include <spool/ops/cholesky/cpu/moves.h>
#include <spool/ops/cholesky/cpu/one_vector.h>
#include <spool/ops/cholesky/detail/block.h>
#include <spool/ops/cholesky/detail/elements.h>

namespace spool::detail::cpu {

/// The Executor of block.h that is all threads, or inside a parallel_for just the caller. It halves
/// panels until they are narrow, which leaves nearly all the work to products. Real blocks go to
/// spool's kernels and complex ones to OpenBLAS, which on most processors takes large products too.
template <class T>
class ThreadExecutor {
 public:
  ThreadExecutor() {
    if constexpr (is_real) {
      dense_ = std::get<DenseKernels<T>>(dense_kernels());
      one_vector_ = std::get<OneVectorKernels<T>>(one_vector_kernels());
      rivals_blas_ = dense_.has_wide_vectors && processor() == Processor::zen5;
    }
  }

  template <class F>
  void each(std::int64_t rows, std::int64_t columns, const F& f) const {
    if (columns == 1) {
      return parallel_for(rows, 1, [&](std::int64_t begin, std::int64_t end) {
        const F own = f;  // So that no store can change it.
        for (std::int64_t i = begin; i < end; ++i) own(i, 0);
      });
    }
    parallel_for(columns, rows, [&](std::int64_t begin, std::int64_t end) {
      const F own = f;
      if (rows == 1) {
        for (std::int64_t j = begin; j < end; ++j) own(0, j);
      } else if constexpr (has_move_loop<F>) {
        std::get<ElementLoop<F>>(moves_)(f, rows, begin, end);
      } else {
        for (std::int64_t j = begin; j < end; ++j) {
          for (std::int64_t i = 0; i < rows; ++i) own(i, j);
        }
      }
    });
  }

  void each(std::int64_t rows, std::int64_t columns, const element::Clear<T>& f) const {
    parallel_for(columns, rows / 4, [&](std::int64_t begin, std::int64_t end) {
      if (f.a.pitch == rows) return clear(&f.a(0, begin), rows * (end - begin));
      for (std::int64_t j = begin; j < end; ++j) clear(&f.a(0, j), rows);
    });
  }

  template <class F>
  void each_lower(std::int64_t rows, std::int64_t columns, const F& f) const {
    constexpr bool clears = std::same_as<F, element::Clear<T>>;
    if (clears && columns <= 32) return each(rows, columns, f);
    in_strips(columns, rows * columns / 2, [&](const auto& /*worker*/, auto begin, auto end) {
      if constexpr (has_move_loop<F>) {
        std::get<ElementLoop<F>>(moves_)(f, rows, begin, end);
      } else if constexpr (clears) {
        for (std::int64_t j = begin; j < end; ++j) clear(&f.a(j, j), rows - j);
      } else {
        const F own = f;
        for (std::int64_t j = begin; j < end; ++j) {
          for (std::int64_t i = j; i < rows; ++i) own(i, j);
        }
      }
    });
  }

  template <class F>
  void in_strips(std::int64_t count, std::int64_t cost, const F& f) const {
    if (count == 0) return;
    const std::int64_t threads = threads_for(cost);
    if (threads == 1) return f(*this, std::int64_t{0}, count);
    const std::int64_t strip = ceil_div(count, 4 * threads * 8) * 8;
    for_each_job(ceil_div(count, strip), threads, [&](std::int64_t i, std::int64_t /*thread*/) {
      f(*this, i * strip, std::min((i + 1) * strip, count));
    });
  }

  void subtract(const Product<T>& product) const {
    const Block<T> c = product.c;
    if (c.empty()) return;
    const std::int64_t products = c.rows * c.columns * product.depth();
    const bool is_gemv =
        is_real && is_vector(c) && !product.a.is_adjoint && product.a.stored.pitch == 1;
    const bool is_thin = std::min({c.rows, c.columns, product.depth()}) <= narrow_width;
    const bool is_own = is_real && (rivals_blas_ || is_thin || products <= small_product);
    if (products > 0 && is_own && !is_gemv) {
      return products <= small_product ? dense_.subtract(product) : subtract_in_tiles(product);
    }
    if (product.from == From::zero) each(c.rows, c.columns, element::Clear<T>{c});
    if (products == 0) return;
    is_gemv ? subtract_gemv(product) : subtract_by_blas(product);
  }

  void potrf(const Block<T>& a) const {
    if (a.empty()) return;
    if (a.columns > narrow_width) {
      const std::int64_t half = half_of(a.columns);
      const Block<T> below = a.row_range(half, a.rows).column_range(0, half);
      const Block<T> rest = a.panel(half, a.columns);
      const Block<T> above = a.row_range(0, half).column_range(half, a.columns);
      potrf(a.column_range(0, half));
      subtract({rest, below, adjoint_of(below.row_range(0, rest.columns)), Part::lower});
      potrf(rest);
      return each(above.rows, above.columns, element::Clear<T>{above});
    }
    if (is_real && a.rows * a.columns <= cached_size) return dense_.potrf(a);
    is_real ? dense_.potrf(a.top()) : lapack_potrf(a.top());
    trsm(a.bottom(), a.top(), true);
  }

  /// `l` may also be the adjoint of a stored upper triangle.
  void trsm(const Block<T>& b, const Multiplicand<T>& l, bool adjoint) const {
    if (b.empty() || l.stored.empty()) return;
    const std::int64_t rows = l.rows();
    const std::int64_t columns = l.columns();
    const bool is_trsv = is_real && is_vector(b) && !l.is_adjoint;
    if (is_trsv && (threads_for(rows * columns) == 1 || rows <= widest_trsv)) {
      return one_vector_.trsv(b.data, l.stored, adjoint);
    }
    if (!is_real && b.rows * rows * columns <= 512) return substitute(b, l, adjoint);

    // Threads that have rows of their own never wait for each other. With too few rows for all of
    // them, they share the products below.
    const bool is_whole = rows == columns && (!is_real || rows <= narrow_width);
    constexpr std::int64_t unit = 128 / sizeof(T);
    const std::int64_t units = ceil_div(b.rows, unit);
    const std::int64_t cost = unit * rows * columns / 16;
    const std::int64_t threads = threads_for(units * cost);
    if (threads > 1 && (is_whole ? units > 1 : b.rows >= threads * least_own_rows)) {
      return parallel_for(units, cost, [&](std::int64_t begin, std::int64_t end) {
        trsm(b.row_range(begin * unit, std::min(end * unit, b.rows)), l, adjoint);
      });
    }
    if (is_whole) return trsm_square(b, l, adjoint);

    const std::int64_t cut = rows > columns ? columns : half_of(columns);
    const Block<T> left = b.column_range(0, cut);
    const Block<T> right = b.column_range(cut, rows);
    const Multiplicand<T> top = l.row_range(0, cut).column_range(0, cut);
    const Multiplicand<T> corner = l.row_range(cut, rows).column_range(0, cut);
    const Multiplicand<T> rest = l.row_range(cut, rows).column_range(cut, columns);
    if (adjoint) {
      trsm(left, top, true);
      subtract({right, left, corner.adjoint()});
      trsm(right, rest, true);
    } else {
      trsm(right, rest, false);
      subtract({left, right, corner});
      trsm(left, top, false);
    }
  }

 private:
  static constexpr bool is_real = !ComplexNumber<T>;
  /// The most columns of a panel that is not halved.
  static constexpr std::int64_t narrow_width = 48;
  /// The most multiplications of a product that is not worth cutting up.
  static constexpr std::int64_t small_product = 1 << 19;
  /// The most elements of a panel that the first-level cache holds.
  static constexpr std::int64_t cached_size = (32 << 10) / sizeof(T);
  /// The fewest rows of a solve that repay a thread for reading the whole triangle.
  static constexpr std::int64_t least_own_rows = 32;
  /// The largest triangle through which one thread takes a vector while the others wait.
  static constexpr std::int64_t widest_trsv = 256;

  static void clear(T* first, std::int64_t count) { std::fill_n(first, count, T(0)); }
  static bool is_vector(Block<T> x) { return x.rows == 1 && x.pitch == 1; }
  static std::int64_t half_of(std::int64_t count) { return (count + 16) / 32 * 16; }

  /// No sum is cut, so the tiles change no bits.
  void subtract_in_tiles(const Product<T>& product) const {
    constexpr std::int64_t row_unit = 96;
    constexpr std::int64_t column_unit = 24;
    constexpr std::int64_t widest = 16 * column_unit;
    const Block<T> c = product.c;
    const std::int64_t threads =
        threads_for(cost_of_products<T>(c.rows * c.columns * product.depth()));
    const auto cut = [](std::int64_t size, std::int64_t parts, std::int64_t unit) {
      return ceil_div(size, parts * unit) * unit;
    };
    // Each cut through the columns packs `a` once more, so the rows are cut first.
    const std::int64_t wanted = threads == 1 ? 1 : 6 * threads;
    const std::int64_t least_across = ceil_div(c.columns, widest);
    const std::int64_t height = cut(c.rows, ceil_div(wanted, least_across), row_unit);
    const std::int64_t down = ceil_div(c.rows, height);
    const std::int64_t width =
        cut(c.columns, std::max(least_across, wanted / 2 / down), column_unit);
    for_each_job(down * ceil_div(c.columns, width), threads, [&](std::int64_t i, auto /*thread*/) {
      const Product<T> tile =
          product.tile((down - 1 - i % down) * height, i / down * width, height, width);
      if (tile.wants_any()) dense_.subtract(tile);
    });
  }

  void subtract_gemv(const Product<T>& product) const {
    constexpr std::int64_t unit = 16;
    const std::int64_t columns = product.c.columns;
    parallel_for(ceil_div(columns, unit), unit * product.depth(), [&](auto begin, auto end) {
      one_vector_.subtract_gemv(
          product.c.data + begin * unit, product.a.stored.data,
          product.b.column_range(begin * unit, std::min(end * unit, columns)));
    });
  }

  void subtract_by_blas(Product<T> product) const {
    const Block<T> c = product.c;
    if (product.part == Part::lower && c.columns > narrow_width) {
      // Halving leaves most of a triangle in large rectangles.
      const std::int64_t half = half_of(c.columns);
      subtract_by_blas(product.tile(0, 0, half, half));
      subtract_by_blas(product.tile(half, half, c.rows, c.columns));
      product.part = Part::all;
      return subtract_by_blas(product.tile(half, 0, c.rows, half));
    }
    // Read by rows, the blocks are their transposes.
    const auto input = [](Multiplicand<T> x) {
      return GemmInput<T>{x.stored.data, x.stored.pitch,
                          x.is_adjoint ? Transform::adjoint : Transform::none};
    };
    library_subtract<T>(
        {c.columns, c.rows, product.depth(), input(product.b), input(product.a), c.data, c.pitch});
  }

  static void lapack_potrf(Block<T> a) {
    char triangle = 'L';
    blasint size = a.rows;
    blasint pitch = a.pitch;
    blasint failed = 0;
    BlasCall<T>()->potrf(&triangle, &size, reinterpret_cast<RealOf<T>*>(a.data), &pitch, &failed);
    if (failed > 0) a(failed - 1, failed - 1) = T(NAN);
    for (std::int64_t j = 1; j < a.columns; ++j) clear(&a(0, j), j);
  }

  /// A call of BLAS would take longer than this.
  static void substitute(Block<T> b, Multiplicand<T> l, bool adjoint) {
    for (std::int64_t i = 0; i < b.rows; ++i) {
      for (std::int64_t j = 0; adjoint && j < l.columns(); ++j) {
        const T known = b(i, j) = b(i, j) / conjugate(l(j, j));
        for (auto k = j + 1; k < b.columns; ++k) b(i, k) = b(i, k) - known * conjugate(l(k, j));
      }
      for (std::int64_t j = l.columns() - 1; !adjoint && j >= 0; --j) {
        T rest = b(i, j);
        for (auto k = j + 1; k < b.columns; ++k) rest = rest - b(i, k) * l(k, j);
        b(i, j) = rest / l(j, j);
      }
    }
  }

  /// For a narrow square, or a complex one.
  void trsm_square(const Block<T>& b, const Multiplicand<T>& l, bool adjoint) const {
    if (is_real) return dense_.trsm(b, l, adjoint);
    BlasCall<T>()->trsm(CblasColMajor, CblasRight, l.is_adjoint ? CblasUpper : CblasLower,
                        adjoint != l.is_adjoint ? CblasConjTrans : CblasNoTrans, CblasNonUnit,
                        b.rows, b.columns, blas_factor<T, 1>(), l.stored.data, l.stored.pitch,
                        b.data, b.pitch);
  }

  // Null for a complex T.
  DenseKernels<T> dense_{};
  OneVectorKernels<T> one_vector_{};
  /// Whether `dense_` has been measured to suit large products too, on this processor.
  bool rivals_blas_ = false;
  const MoveLoops& moves_ = move_loops();
};

}  // namespace spool::detail::cpu
