// Vectors run down the columns. A tile of four columns stays in registers while it is updated, and
// the operands are read in place.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cmath>

#include <spool/ops/cholesky/cpu/narrow.h>

#define HWY_TARGET_INCLUDE "spool/ops/cholesky/cpu/narrow.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;

constexpr int tile_columns = 4;
constexpr int tallest_tile = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

/// A matrix with any strides, whose elements multiply whole vectors.
template <class T>
struct Multipliers {
  const T* data;
  std::int64_t row_stride;
  std::int64_t column_stride;

  T operator()(std::int64_t i, std::int64_t j) const {
    return data[i * row_stride + j * column_stride];
  }
  Multipliers from_column(std::int64_t j) const {
    return {data + j * column_stride, row_stride, column_stride};
  }
};

/// c -= a b, for a c of up to `Vectors` vectors by tile_columns. If `solves`, a trsm follows, with
/// the upper triangle that continues b downwards, whose diagonal has the given reciprocals.
template <int Vectors, bool solves, class T>
HWY_INLINE void update_tile(Block<T> c, Block<T> a, Multipliers<T> b, const T* reciprocals) {
  if constexpr (Vectors > 1) {
    if (c.rows <= (Vectors - 1) * full_lanes<T>) {
      return update_tile<Vectors - 1, solves>(c, a, b, reciprocals);
    }
  }
  const Full<T> d;
  constexpr std::int64_t whole = (Vectors - 1) * full_lanes<T>;
  const PartialPortion<Full<T>> last{whole, c.rows - whole};
  const auto load = [&](const T* column, int v) HWY_ATTR __attribute__((always_inline)) {
    return v + 1 < Vectors ? hn::LoadU(d, column + v * full_lanes<T>) : last.load(column);
  };

  // Columns past the last one repeat it, and are not stored.
  std::int64_t column[tile_columns];
  hn::Vec<Full<T>> tile[tile_columns][Vectors];
#pragma GCC unroll 4
  for (int j = 0; j < tile_columns; ++j) {
    column[j] = std::min<std::int64_t>(j, c.columns - 1);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) tile[j][v] = hn::Zero(d);
  }
  for (std::int64_t p = 0; p < a.columns; ++p) {
    hn::Vec<Full<T>> term[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) term[v] = load(&a(0, p), v);
#pragma GCC unroll 4
    for (int j = 0; j < tile_columns; ++j) {
      const auto factor = hn::Set(d, b(p, column[j]));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) tile[j][v] = hn::MulAdd(factor, term[v], tile[j][v]);
    }
  }
  // All loads come before any store: a masked load waits for a store that its vector overlaps.
#pragma GCC unroll 16
  for (int i = 0; i < tile_columns * Vectors; ++i) {
    auto& sum = tile[i / Vectors][i % Vectors];
    sum = hn::Sub(load(&c(0, column[i / Vectors]), i % Vectors), sum);
  }
#pragma GCC unroll 4
  for (int j = 0; j < tile_columns; ++j) {
    if (j >= c.columns) break;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      if constexpr (solves) {
#pragma GCC unroll 4
        for (int p = 0; p < j; ++p) {
          tile[j][v] = hn::NegMulAdd(hn::Set(d, b(a.columns + p, j)), tile[p][v], tile[j][v]);
        }
        tile[j][v] = hn::Mul(tile[j][v], hn::Set(d, reciprocals[j]));
      }
      if (v + 1 < Vectors) {
        hn::StoreU(tile[j][v], d, &c(v * full_lanes<T>, j));
      } else {
        last.store(tile[j][v], &c(0, j));
      }
    }
  }
}

/// The same for a c of any height.
template <bool solves, class T>
HWY_NOINLINE void update_columns(const Block<T> c, const Block<T> a, const Multipliers<T> b) {
  T reciprocals[tile_columns] = {};
  if constexpr (solves) {
    for (std::int64_t j = 0; j < c.columns; ++j) reciprocals[j] = 1 / b(a.columns + j, j);
  }
  for (std::int64_t row = 0; row < c.rows; row += tallest_tile * full_lanes<T>) {
    const std::int64_t end = std::min(c.rows, row + tallest_tile * full_lanes<T>);
    update_tile<tallest_tile, solves>(c.row_range(row, end), a.row_range(row, end), b, reciprocals);
  }
}

template <class T>
Block<T> tile_columns_from(Block<T> c, std::int64_t j) {
  return c.column_range(j, std::min(j + tile_columns, c.columns));
}

template <class T>
void subtract_gemm(Block<T> c, Block<T> a, Block<T> b) {
  for (std::int64_t j = 0; j < c.columns; j += tile_columns) {
    update_columns<false>(tile_columns_from(c, j), a, Multipliers<T>{&b(0, j), 1, b.pitch});
  }
}

template <class T>
void subtract_outer(Block<T> c, Block<T> a, Block<T> b, Part part) {
  for (std::int64_t j = 0; j < c.columns; j += tile_columns) {
    const std::int64_t top = part == Part::lower ? j : 0;
    update_columns<false>(tile_columns_from(c, j).row_range(top, c.rows), a.row_range(top, c.rows),
                          Multipliers<T>{&b(j, 0), b.pitch, 1});
  }
}

/// y -= a x, or a^T x, for an `a` of that many columns. Each is read once, in order.
template <int Columns, class T>
void subtract_columns(T* y, Block<T> a, const T* x, bool transposed) {
  const Full<T> d;
  hn::Vec<Full<T>> held[Columns];
  for (int j = 0; j < Columns; ++j) held[j] = transposed ? hn::Zero(d) : hn::Set(d, x[j]);
  for_each_portion(d, a.rows, [&](auto portion) HWY_ATTR {
    auto along = portion.load(transposed ? x : y);
    for (int j = 0; j < Columns; ++j) {
      const auto column = portion.load(&a(0, j));
      if (transposed) {
        held[j] = hn::MulAdd(column, along, held[j]);
      } else {
        along = hn::NegMulAdd(column, held[j], along);
      }
    }
    if (!transposed) portion.store(along, y);
  });
  for (int j = 0; transposed && j < Columns; ++j) y[j] -= hn::GetLane(hn::SumOfLanes(d, held[j]));
}

template <class T>
void subtract_gemv(T* y, Block<T> a, const T* x, bool transposed) {
  for (std::int64_t j = 0; j < a.columns;) {
    const int count = a.columns - j >= tile_columns ? tile_columns : 1;
    const auto subtract = count == 1 ? subtract_columns<1, T> : subtract_columns<tile_columns, T>;
    subtract(transposed ? y + j : y, a.column_range(j, j + count), transposed ? x : x + j,
             transposed);
    j += count;
  }
}

template <class T>
void trsm_right(Block<T> b, Block<T> l, bool adjoint) {
  Multipliers<T> upper{l.data, l.pitch, 1};
  if (!adjoint) {
    // Read backwards, a lower triangle is an upper one.
    const std::int64_t last = l.rows - 1;
    upper = {&l(last, last), -1, -l.pitch};
    b = {&b(0, last), b.rows, b.columns, -b.pitch};
  }
  for (std::int64_t j = 0; j < b.columns; j += tile_columns) {
    update_columns<true>(tile_columns_from(b, j), b.column_range(0, j), upper.from_column(j));
  }
}

template <class T>
void potrf(Block<T> a) {
  for (std::int64_t first = 0; first < a.rows; first += tile_columns) {
    const std::int64_t end = std::min(first + tile_columns, a.rows);
    for (std::int64_t j = first; j < end; ++j) {
      for (std::int64_t i = j; i < end; ++i) {
        T rest = a(i, j);
        for (std::int64_t p = 0; p < j; ++p) rest -= a(i, p) * a(j, p);
        a(i, j) = i == j ? std::sqrt(rest) : rest / a(j, j);
      }
    }
    if (end == a.rows) break;
    const Block<T> below = a.row_range(end, a.rows);
    update_columns<true>(below.column_range(first, end), below.column_range(0, first),
                         Multipliers<T>{&a(first, 0), a.pitch, 1});
  }
}

template <class T>
constexpr cpu::NarrowKernels<T> all_kernels{potrf<T>, trsm_right<T>, subtract_outer<T>,
                                            subtract_gemm<T>, subtract_gemv<T>};
cpu::AllNarrowKernels narrow_kernels() { return {all_kernels<float>, all_kernels<double>}; }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(narrow_kernels)
#endif
