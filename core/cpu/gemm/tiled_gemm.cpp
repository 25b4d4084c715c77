// Matrix products in which a tile of the result stays in registers while it sums elements of a,
// read in place, times the rows of a narrow panel of b.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/gemm/methods.h>

#define HWY_TARGET_INCLUDE "spool/core/cpu/gemm/tiled_gemm.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/core/cpu/simd_transpose-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using cpu::Gemm;

/// The width of a tile in vectors. With six rows, it fills three quarters of the registers.
constexpr int widest_tile = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr std::int64_t panel_bytes = 32 << 10;

/// Computes `Rows` rows of `g`, whose b is row-major and readable for `Vectors` vectors across.
template <int Rows, int Vectors, class D, class T, class Left>
HWY_INLINE void multiply_tile(const Gemm<T, Left>& g, std::int64_t first_row) {
  const D d;
  hn::Vec<D> sums[Rows][Vectors];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = hn::Zero(d);

  Left a = g.a;
  a.skip_rows(first_row);
  const T* b = g.b.data;
#pragma GCC unroll 2
  for (std::int64_t step = 0; step < g.k; ++step, a.skip_columns(1), b += g.b.pitch) {
    hn::Vec<D> b_row[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) b_row[v] = hn::LoadU(d, b + v * lanes_of<D>);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const auto factor = hn::Set(d, a.column(0)[a.row(row)]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] = hn::MulAdd(factor, b_row[v], sums[row][v]);
    }
  }

  const auto finish = [&](auto at, int v) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      auto sum = sums[row][v];
      if (g.addend != nullptr) {
        sum = hn::Add(sum, at.load(g.addend + (first_row + row) * g.addend_pitch));
      }
      at.store(sum, g.out + (first_row + row) * g.out_pitch);
    }
  };
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    const std::int64_t column = v * lanes_of<D>;
    if (v + 1 < Vectors || column + lanes_of<D> == g.n) {
      finish(WholePortion<D>{column}, v);
    } else if (Vectors == 1 && g.addend == nullptr && g.out_pitch == g.n &&
               (g.m - first_row - Rows) * g.n >= lanes_of<D>) {
      // A masked store is slow, and later rows will overwrite what a whole one spoils.
      finish(WholePortion<D>{column}, v);
    } else {
      finish(PartialPortion<D>{column, g.n - column}, v);
    }
  }
}

/// The rows of `problem` from `row` on, with the row-major `b` in place of its own.
template <int Rows, int Vectors, class D, class T, class Left>
HWY_NOINLINE void multiply_rows(const Gemm<T, Left>& problem, const T* b, std::int64_t b_pitch,
                                std::int64_t row) {
  Gemm<T, Left> g = problem;  // So that the compiler knows that no store changes it.
  g.b = {b, b_pitch};
  for (; row + Rows <= g.m; row += Rows) multiply_tile<Rows, Vectors, D>(g, row);
  if constexpr (Rows > 1) {
    // A narrow tile of few rows waits on its sums, and so takes as long as one of four.
    constexpr int fewer = Rows > 4 ? 4 : (Vectors == 1 ? Rows - 1 : Rows / 2);
    if (row < g.m) multiply_rows<fewer, Vectors, D>(problem, b, b_pitch, row);
  }
}

/// to[j][i] = from[i][j], for a block of up to one vector's lanes each way. It writes whole
/// vectors.
template <class T>
HWY_INLINE void transpose_block(const T* from, std::int64_t from_pitch, std::int64_t rows,
                                std::int64_t columns, T* to, std::int64_t to_pitch) {
  constexpr int size = full_lanes<T>;
  const Full<T> d;
  HWY_ALIGN T padded[size * size];
  if (rows < size || columns < size) {
    const PartialPortion<Full<T>> at{0, columns};
    for (int i = 0; i < size; ++i) {
      hn::Store(i < rows ? at.load(from + i * from_pitch) : hn::Zero(d), d, padded + i * size);
    }
    from = padded;
    from_pitch = size;
  }
  hn::Vec<Full<T>> block[size];
  load_transposed(d, [=](int i) { return from + i * from_pitch; }, block);
#pragma GCC unroll 16
  for (int j = 0; j < size; ++j) {
    if (j < columns) hn::StoreU(block[j], d, to + j * to_pitch);
  }
}

/// Copies g's b to `panel` as row-major, with each row padded by zeros to `width`.
template <class T, class Left>
void pack_panel(const Gemm<T, Left>& g, T* panel, std::int64_t width) {
  const Full<T> d;
  if (g.b.transform == Transform::none) {
    for (std::int64_t step = 0; step < g.k; ++step) {
      for_each_portion(d, g.n, [&](auto at) HWY_ATTR {
        hn::StoreU(at.load(g.b.data + step * g.b.pitch), d, panel + step * width + at.offset);
      });
    }
    return;
  }
  for (std::int64_t column = 0; column < g.n; column += full_lanes<T>) {
    for (std::int64_t step = 0; step < g.k; step += full_lanes<T>) {
      transpose_block(g.b.data + column * g.b.pitch + step, g.b.pitch,
                      std::min(full_lanes<T>, g.n - column), std::min(full_lanes<T>, g.k - step),
                      panel + step * width + column, width);
    }
  }
}

/// Computes a product that is at most `Vectors` vectors of D wide, in the narrowest tiles that hold
/// it. `panel` has room for b. The `slack` elements after each row of b may be read.
template <int Vectors, class D, class T, class Left>
HWY_INLINE void multiply_panel(const Gemm<T, Left>& g, T* panel, std::int64_t slack) {
  constexpr std::int64_t width = Vectors * lanes_of<D>;
  constexpr int tile_rows = Vectors == 1 ? 8 : 6;
  if constexpr (Vectors > 1) {
    if (g.n <= width - lanes_of<D>) return multiply_panel<Vectors - 1, D>(g, panel, slack);
  } else if constexpr (width * sizeof(T) > 16) {
    if (g.n <= width / 2) return multiply_panel<1, hn::Half<D>>(g, panel, slack);
  }
  // Rows that are far apart compete for a few cache sets, which matters if they are read often.
  const bool stays_cached = g.b.pitch * g.k * std::int64_t{sizeof(T)} <= panel_bytes;
  const bool is_seldom_read = g.m <= 4 * tile_rows;
  const bool is_usable = is_seldom_read ? g.n + slack >= width : g.n == width && stays_cached;
  if (g.b.transform == Transform::none && is_usable) {
    return multiply_rows<tile_rows, Vectors, D>(g, g.b.data, g.b.pitch, 0);
  }
  constexpr std::int64_t pitch = Vectors * full_lanes<T>;
  pack_panel(g, panel, pitch);
  multiply_rows<tile_rows, Vectors, D>(g, panel, pitch, 0);
}

/// One panel at a time, which stays in the first-level cache while all of a passes by.
template <class T, class Left>
void multiply(const Gemm<T, Left>& g) {
  constexpr std::int64_t width = widest_tile * full_lanes<T>;
  constexpr std::int64_t depth = std::min<std::int64_t>(panel_bytes / (width * sizeof(T)), 256);
  HWY_ALIGN T panel[panel_bytes / sizeof(T)];
  for (std::int64_t step = 0; step < g.k; step += depth) {
    // If b has no gaps, a vector may run on into its later rows. Those lanes are discarded.
    const std::int64_t later_rows = std::max<std::int64_t>(g.k - step - depth, 0);
    const std::int64_t slack = g.b.pitch == g.n ? later_rows * g.n : 0;
    for (std::int64_t column = 0; column < g.n; column += width) {
      multiply_panel<widest_tile, Full<T>>(g.columns(column, width).terms(step, depth), panel,
                                           slack);
    }
  }
}

/// Several deep panels at a time, which stay in the second-level cache while a passes by once.
template <class T>
void multiply_block(const Gemm<T>& g, T* panels) {
  constexpr std::int64_t width = widest_tile * full_lanes<T>;
  constexpr int tile_rows = 6;
  const std::int64_t whole = g.n - g.n % width;
  // This reads b in memory order.
  const std::int64_t strip = g.b.transform == Transform::none ? 8 : g.k;
  for (std::int64_t step = 0; step < g.k; step += strip) {
    for (std::int64_t column = 0; column < whole; column += width) {
      pack_panel(g.columns(column, width).terms(step, strip), panels + column * g.k + step * width,
                 width);
    }
  }
  for (std::int64_t row = 0; row < g.m; row += tile_rows) {
    for (std::int64_t column = 0; column < whole; column += width) {
      multiply_rows<tile_rows, widest_tile, Full<T>>(g.rows(row, tile_rows).columns(column, width),
                                                     panels + column * g.k, width, 0);
    }
  }
  if (whole < g.n) multiply(g.columns(whole, width));
}

const cpu::TiledGemms& tiled_gemms() {
  static constexpr cpu::TiledGemms methods{
      .any = {multiply<float, cpu::GemmInput<float>>, multiply<double, cpu::GemmInput<double>>,
              multiply<float, cpu::GatheredInput<float>>},
      .blocked = {multiply_block<float>, multiply_block<double>},
      .instructions = HWY_TARGET == HWY_AVX2   ? cpu::InstructionSet::avx2
                      : HWY_TARGET == HWY_AVX3 ? cpu::InstructionSet::avx512
                                               : cpu::InstructionSet::other,
      .row_bytes = widest_tile * full_lanes<float> * sizeof(float)};
  return methods;
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(tiled_gemms)
#endif
