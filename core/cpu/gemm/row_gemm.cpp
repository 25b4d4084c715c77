// A matrix product as sums of scaled rows of b. It reads b and writes the result in the order of
// memory, which is all that matters when the result has one row or each sum has few terms.
#include <spool/core/cpu/simd.h>

#include <cstdint>

#include <spool/core/cpu/gemm/methods.h>

#define HWY_TARGET_INCLUDE "spool/core/cpu/gemm/row_gemm.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using cpu::Gemm;

/// Computes the first row of `g`, whose sums have `Terms` terms.
template <int Terms, class T>
HWY_INLINE void add_terms(const Gemm<T> g) {
  const hn::ScalableTag<T> d;
  hn::Vec<decltype(d)> factors[Terms];
  for (int i = 0; i < Terms; ++i) factors[i] = hn::Set(d, g.a.data[i * g.a.column_stride()]);
  const std::int64_t pitch = g.b.row_stride();
  simd::for_each_portion(d, g.n, [&](auto at) HWY_ATTR __attribute__((always_inline)) {
    auto sum = hn::Zero(d);
#pragma GCC unroll 8
    for (int i = 0; i < Terms; ++i)
      sum = hn::MulAdd(factors[i], at.load(g.b.data + i * pitch), sum);
    at.store(g.addend != nullptr ? hn::Add(sum, at.load(g.addend)) : sum, g.out);
  });
}

template <class T>
void multiply(const Gemm<T>& g) {
  // This much of a row of the result stays in the first-level cache.
  constexpr std::int64_t width = (8 << 10) / sizeof(T);
  constexpr int at_once = 8;
  for (std::int64_t row = 0; row < g.m; ++row) {
    for (std::int64_t column = 0; column < g.n; column += width) {
      const Gemm<T> part = g.rows(row, 1).columns(column, width);
      std::int64_t step = 0;
      for (; step + at_once <= g.k; step += at_once) add_terms<at_once>(part.terms(step, at_once));
      for (; step + 2 <= g.k; step += 2) add_terms<2>(part.terms(step, 2));
      if (step < g.k) add_terms<1>(part.terms(step, 1));
    }
  }
}

void add_float_rows(const Gemm<float>& g) { multiply(g); }
void add_double_rows(const Gemm<double>& g) { multiply(g); }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(add_float_rows);
HWY_EXPORT(add_double_rows);

void cpu::row_gemm(const Gemm<float>& problem) { HWY_DYNAMIC_DISPATCH(add_float_rows)(problem); }
void cpu::row_gemm(const Gemm<double>& problem) { HWY_DYNAMIC_DISPATCH(add_double_rows)(problem); }

}  // namespace spool::detail
#endif
