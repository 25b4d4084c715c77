// Vectors run down the columns. A tile of a few columns stays in registers while it is updated.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cmath>

#include <spool/core/layout.h>
#include <spool/ops/cholesky/cpu/dense.h>

#define HWY_TARGET_INCLUDE "spool/ops/cholesky/cpu/dense.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/core/cpu/simd_transpose-inl.h>
#include <spool/ops/cholesky/cpu/constant-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;

// A product's tile fills three quarters of the registers.
constexpr bool has_32_registers = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;
constexpr int tile_vectors = has_32_registers ? 4 : 3;
constexpr int product_columns = has_32_registers ? 6 : 4;
constexpr int solve_columns = 4;
template <class T>
constexpr std::int64_t tile_rows = tile_vectors * full_lanes<T>;

/// A matrix with any strides, whose elements multiply whole vectors.
template <class T>
struct Multipliers {
  const T* data;
  std::int64_t row_stride;
  std::int64_t column_stride;

  const T& operator()(std::int64_t i, std::int64_t j) const {
    return data[i * row_stride + j * column_stride];
  }
  Multipliers from(std::int64_t i, std::int64_t j) const {
    return {&(*this)(i, j), row_stride, column_stride};
  }
};

template <class T>
Multipliers<T> multipliers_of(Multiplicand<T> b) {
  const Block<T> x = b.stored;
  return b.is_adjoint ? Multipliers<T>{x.data, x.pitch, 1} : Multipliers<T>{x.data, 1, x.pitch};
}

/// What a tile makes of c and a b.
enum class Update : std::uint8_t {
  subtract,
  overwrite,  ///< Subtracts from zero.
  solve,      ///< Subtracts, and then divides by the upper triangle that continues b downwards.
};

/// Updates a c of up to `Vectors` vectors by `Columns`.
template <Update update, int Columns, int Vectors = tile_vectors, bool is_whole = false, class T>
HWY_INLINE void update_tile(Block<T> c, Block<T> a, Multipliers<T> b) {
  if constexpr (Vectors > 1) {
    if (c.rows <= (Vectors - 1) * full_lanes<T>) {
      return update_tile<update, Columns, Vectors - 1>(c, a, b);
    }
  }
  if constexpr (HWY_TARGET != HWY_AVX3 && Vectors == tile_vectors && !is_whole) {
    // Elsewhere a mask is slow, or takes a register that the tile needs.
    if (c.rows == tile_rows<T>) return update_tile<update, Columns, Vectors, true>(c, a, b);
  }
  const Full<T> d;
  constexpr std::int64_t whole = (Vectors - 1) * full_lanes<T>;
  const PartialPortion<Full<T>> last{whole, c.rows - whole};
  const auto load = [&](const T* column, int v) HWY_ATTR __attribute__((always_inline)) {
    return is_whole || v + 1 < Vectors ? hn::LoadU(d, column + v * full_lanes<T>)
                                       : last.load(column);
  };

  // Columns past the last one repeat it, and are not stored.
  std::int64_t column[Columns];
  hn::Vec<Full<T>> tile[Columns][Vectors];
#pragma GCC unroll 6
  for (int j = 0; j < Columns; ++j) {
    column[j] = std::min<std::int64_t>(j, c.columns - 1);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      tile[j][v] = hn::Zero(d);
      if (update != Update::solve && a.columns > 8)
        __builtin_prefetch(&c(v * full_lanes<T>, column[j]), 1);
    }
  }
  for (std::int64_t p = 0; p < a.columns; ++p, b.data += b.row_stride) {
    hn::Vec<Full<T>> term[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) term[v] = load(&a(0, p), v);
    // The column varies so that all of a later tile's are fetched, however b is stored.
    if (update != Update::solve) __builtin_prefetch(&b(0, (p & 7) + std::int64_t{2} * Columns));
#pragma GCC unroll 6
    for (int j = 0; j < Columns; ++j) {
      const auto factor = hn::Set(d, b(0, column[j]));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) tile[j][v] = hn::NegMulAdd(factor, term[v], tile[j][v]);
    }
  }
  // All loads come before any store: a masked load waits for a store that its vector overlaps.
  if constexpr (update != Update::overwrite) {
#pragma GCC unroll 24
    for (int i = 0; i < Columns * Vectors; ++i) {
      auto& sum = tile[i / Vectors][i % Vectors];
      sum = hn::Add(load(&c(0, column[i / Vectors]), i % Vectors), sum);
    }
  }
#pragma GCC unroll 6
  for (int j = 0; j < Columns; ++j) {
    if (j >= c.columns) break;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      if constexpr (update == Update::solve) {
#pragma GCC unroll 4
        for (int p = 0; p < j; ++p) {
          tile[j][v] = hn::NegMulAdd(hn::Set(d, b(p, j)), tile[p][v], tile[j][v]);
        }
        tile[j][v] = hn::Mul(tile[j][v], hn::Set(d, 1 / b(j, j)));
      }
      const std::int64_t count = v + 1 < Vectors ? full_lanes<T> : last.count;
      store_first(tile[j][v], d, &c(v * full_lanes<T>, j), count);
    }
  }
}

// Products.

/// For a c of up to tile_rows, and an `a` that is not adjoint.
template <Update update, class T>
HWY_INLINE void multiply_strip(const Product<T> strip) {
  const Block<T> c = strip.c;
  const Multipliers<T> b = multipliers_of(strip.b);
  const std::int64_t diagonal = strip.part == Part::lower ? strip.diagonal : c.columns;
  const std::int64_t columns = std::min(c.columns, diagonal + c.rows);
  for (std::int64_t j = 0; j < columns; j += product_columns) {
    const std::int64_t top = std::max<std::int64_t>(j - diagonal, 0) & -full_lanes<T>;
    update_tile<update, product_columns>(
        c.row_range(top, c.rows).column_range(j, std::min(j + product_columns, columns)),
        strip.a.stored.row_range(top, c.rows), b.from(0, j));
  }
}

/// Copies up to tile_rows of `a` to `room`.
template <class T>
HWY_INLINE Block<T> pack(Multiplicand<T> a, T* room) {
  constexpr int lanes = full_lanes<T>;
  const Full<T> d;
  const Block<T> from = a.stored;
  const Block<T> to{room, a.rows(), a.columns(), tile_rows<T>};
  if (!a.is_adjoint) {
    for (std::int64_t p = 0; p < to.columns; ++p) {
      for_each_portion(d, to.rows, [&](auto at) HWY_ATTR {
        hn::Store(at.load(&from(0, p)), d, &to(at.offset, p));
      });
    }
    return to;
  }
  const std::int64_t whole = to.columns - to.columns % lanes;
  for (std::int64_t i = 0; i < to.rows; i += lanes) {
    for (std::int64_t p = 0; p < whole; p += lanes) {
      hn::Vec<Full<T>> columns[lanes];
      load_transposed(d, [&](int k) { return &from(p, std::min(i + k, to.rows - 1)); }, columns);
      for (int k = 0; k < lanes; ++k) hn::Store(columns[k], d, &to(i, p + k));
    }
  }
  for (std::int64_t p = whole; p < to.columns; ++p) {
    for (std::int64_t i = 0; i < to.rows; ++i) to(i, p) = from(p, i);
  }
  return to;
}

/// A strip of `a` stays in the first-level cache while b passes by.
template <class T>
void subtract(const Product<T>& product) {
  constexpr std::int64_t deepest =
      std::min<std::int64_t>(256, (32 << 10) / sizeof(T) / tile_rows<T>);
  HWY_ALIGN T room[deepest * tile_rows<T>];
  const std::int64_t depth = product.depth();
  const std::int64_t step = depth <= deepest ? depth : ceil_div(depth, ceil_div(depth, deepest));
  const Block<T> a = product.a.stored;
  const bool packs = product.a.is_adjoint || (a.pitch > 32 && product.c.columns > 24);
  for (std::int64_t p = 0; p < depth; p += step) {
    Product<T> terms = product;
    terms.a = product.a.column_range(p, std::min(p + step, depth));
    terms.b = product.b.row_range(p, std::min(p + step, depth));
    for (std::int64_t i = 0; i < product.c.rows; i += tile_rows<T>) {
      Product<T> strip = terms.tile(i, 0, tile_rows<T>, product.c.columns);
      if (!strip.wants_any()) continue;
      if (packs) strip.a = pack(strip.a, room);
      if (p == 0 && product.from == From::zero) {
        multiply_strip<Update::overwrite>(strip);
      } else {
        multiply_strip<Update::subtract>(strip);
      }
    }
  }
}

// Triangles.

/// Solves for the columns of b from `first` to `last`, given those before them.
template <class T>
HWY_NOINLINE void solve_columns_of(const Block<T>& given, std::int64_t first, std::int64_t last,
                                   const Multipliers<T>& triangle) {
  const Block<T> b = given;
  const Multipliers<T> upper = triangle;
  for (std::int64_t i = 0; i < b.rows; i += tile_rows<T>) {
    const Block<T> strip = b.row_range(i, std::min(b.rows, i + tile_rows<T>));
    for (std::int64_t j = first; j < last; j += solve_columns) {
      update_tile<Update::solve, solve_columns>(
          strip.column_range(j, std::min(j + solve_columns, last)), strip.column_range(0, j),
          upper.from(0, j));
    }
  }
}

template <class T>
void trsm(const Block<T>& given, const Multiplicand<T>& l, bool adjoint) {
  Block<T> b = given;
  Multipliers<T> upper = multipliers_of(l.adjoint());
  if (!adjoint) {
    // Read backwards, a lower triangle is an upper one.
    const std::int64_t last = b.columns - 1;
    upper = {&upper(last, last), -upper.column_stride, -upper.row_stride};
    b = {&b(0, last), b.rows, b.columns, -b.pitch};
  }
  solve_columns_of(b, 0, b.columns, upper);
}

/// The square roots are taken last, so that no column waits for one.
template <int Size, class T>
HWY_INLINE void factor_square(Block<T> a) {
  T x[Size][Size];
#pragma GCC unroll 4
  for (int j = 0; j < Size; ++j) {
#pragma GCC unroll 4
    for (int i = j; i < Size; ++i) x[i][j] = a(i, j);
  }
#pragma GCC unroll 4
  for (int p = 0; p < Size; ++p) {
#pragma GCC unroll 4
    for (int j = p + 1; j < Size; ++j) {
      const T multiplier = x[j][p] / x[p][p];
#pragma GCC unroll 4
      for (int i = j; i < Size; ++i) x[i][j] -= x[i][p] * multiplier;
    }
  }
#pragma GCC unroll 4
  for (int j = 0; j < Size; ++j) {
    const T pivot = hn::GetLane(hn::Sqrt(hn::Set(hn::CappedTag<T, 1>(), x[j][j])));
#pragma GCC unroll 4
    for (int i = 0; i < Size; ++i) a(i, j) = i < j ? 0 : i == j ? pivot : x[i][j] * (1 / pivot);
  }
}

template <class T>
void potrf(const Block<T>& panel) {
  const Block<T> a = panel;
  const Multipliers<T> upper{a.data, a.pitch, 1};
  for (std::int64_t first = 0; first < a.columns; first += solve_columns) {
    const std::int64_t end = std::min(first + solve_columns, a.columns);
    const Block<T> square = a.square(first, end);
    if (first > 0) {
      constexpr int vectors = std::max<int>(1, solve_columns / full_lanes<T>);
      update_tile<Update::subtract, solve_columns, vectors>(
          square, a.row_range(first, end).column_range(0, first), upper.from(0, first));
    }
    with_constant<solve_columns>(end - first,
                                 [&]<int Size>() HWY_ATTR { factor_square<Size>(square); });
    solve_columns_of(a.row_range(end, a.rows), first, end, upper);
  }
  const Full<T> d;
  for (std::int64_t j = solve_columns; j < a.columns; ++j) {
    for_each_portion(d, j & -solve_columns,
                     [&](auto at) HWY_ATTR { at.store(hn::Zero(d), &a(0, j)); });
  }
}

template <class T>
constexpr cpu::DenseKernels<T> all_kernels{
    .potrf = potrf<T>,
    .trsm = trsm<T>,
    .subtract = subtract<T>,
    .has_wide_vectors = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2};

const cpu::AllDenseKernels& dense_kernels() {
  static constexpr cpu::AllDenseKernels kernels{all_kernels<float>, all_kernels<double>};
  return kernels;
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(dense_kernels)
#endif
