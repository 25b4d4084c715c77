// A matrix product as dot products, with its vectors along k. They stay full however few rows or
// columns the result has, and nothing is copied.
#include <spool/core/cpu/simd.h>

#include <cstdint>

#include <spool/core/cpu/gemm/methods.h>

#define HWY_TARGET_INCLUDE "spool/core/cpu/gemm/dot_gemm.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using cpu::Gemm;

constexpr int tile_rows = 4;
constexpr int tile_columns = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

/// Computes the first `Rows` by `Columns` of `g`.
template <int Rows, int Columns, class T>
HWY_NOINLINE void multiply_tile(const Gemm<T>& g) {
  const hn::ScalableTag<T> d;
  hn::Vec<decltype(d)> sums[Rows * Columns];
#pragma GCC unroll 16
  for (auto& sum : sums) sum = hn::Zero(d);
  const std::int64_t a_step = g.a.row_stride();
  const std::int64_t b_step = g.b.column_stride();
  simd::for_each_portion(d, g.k, [&](auto at) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int i = 0; i < Rows * Columns; ++i) {
      sums[i] = hn::MulAdd(at.load(g.a.data + i / Columns * a_step),
                           at.load(g.b.data + i % Columns * b_step), sums[i]);
    }
  });
  T totals[Rows * Columns];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Columns; ++i) totals[i] = hn::GetLane(hn::SumOfLanes(d, sums[i]));
  for (int row = 0; row < Rows; ++row) {
    for (int column = 0; column < Columns; ++column) {
      const T addend = g.addend != nullptr ? g.addend[row * g.addend_pitch + column] : 0;
      g.out[row * g.out_pitch + column] = totals[row * Columns + column] + addend;
    }
  }
}

template <int Rows, class T>
void multiply_rows(const Gemm<T>& g) {
  std::int64_t column = 0;
  for (; column + tile_columns <= g.n; column += tile_columns) {
    multiply_tile<Rows, tile_columns>(g.columns(column, tile_columns));
  }
  for (; column < g.n; ++column) multiply_tile<Rows, 1>(g.columns(column, 1));
}

template <class T>
void multiply(const Gemm<T>& g) {
  // A panel of b stays in the second-level cache while the rows of a pass by.
  constexpr std::int64_t depth = (8 << 10) / sizeof(T);
  constexpr std::int64_t width = 32;
  for (std::int64_t column = 0; column < g.n; column += width) {
    for (std::int64_t step = 0; step < g.k; step += depth) {
      const Gemm<T> panel = g.columns(column, width).terms(step, depth);
      std::int64_t row = 0;
      for (; row + tile_rows <= g.m; row += tile_rows) {
        multiply_rows<tile_rows>(panel.rows(row, tile_rows));
      }
      for (; row < g.m; ++row) multiply_rows<1>(panel.rows(row, 1));
    }
  }
}

void multiply_floats(const Gemm<float>& g) { multiply(g); }
void multiply_doubles(const Gemm<double>& g) { multiply(g); }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(multiply_floats);
HWY_EXPORT(multiply_doubles);

void cpu::dot_gemm(const Gemm<float>& problem) { HWY_DYNAMIC_DISPATCH(multiply_floats)(problem); }
void cpu::dot_gemm(const Gemm<double>& problem) { HWY_DYNAMIC_DISPATCH(multiply_doubles)(problem); }

}  // namespace spool::detail
#endif
