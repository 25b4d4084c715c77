// As in tiled_gemm, a tile of the result stays in registers while it sums single elements of a
// times rows of a panel of b. That is why a may lie anywhere.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/gemm/gathered_gemm.h>

#define HWY_TARGET_INCLUDE "spool/core/cpu/gemm/gathered_gemm.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using cpu::GatheredGemm;
using std::int64_t;

constexpr hn::CappedTag<float, GatheredGemm::column_unit> d;
constexpr int64_t lanes = hn::MaxLanes(d);
constexpr int64_t tile_rows = GatheredGemm::row_unit;
/// A panel this deep stays in the first-level cache.
constexpr int64_t most_depth = 320;

/// Computes the first `Vectors` vectors of each row of `g`, which is a copy so that the compiler
/// knows that no store changes it.
template <int Vectors>
HWY_NOINLINE void multiply_panel(const GatheredGemm g) {
  HWY_ALIGN float panel[most_depth][Vectors][lanes];
  const int64_t depth = std::ssize(g.columns);
  for (int64_t step = 0; step < depth; ++step) {
    for (int v = 0; v < Vectors; ++v) {
      hn::Store(hn::LoadU(d, g.b + step * g.n + v * lanes), d, panel[step][v]);
    }
  }

  const int64_t height = std::ssize(g.rows);
  for (int64_t first = 0; first < height; first += tile_rows) {
    const float* a[tile_rows];
    hn::Vec<decltype(d)> sums[tile_rows][Vectors];
#pragma GCC unroll 8
    for (int i = 0; i < tile_rows; ++i) {
      a[i] = g.a + g.rows[std::min(first + i, height - 1)];
      for (int v = 0; v < Vectors; ++v) sums[i][v] = hn::Zero(d);
    }
    for (int64_t step = 0; step < depth; ++step) {
      const int64_t column = g.columns[step];
#pragma GCC unroll 8
      for (int i = 0; i < tile_rows; ++i) {
        const auto factor = hn::Set(d, a[i][column]);
        for (int v = 0; v < Vectors; ++v) {
          sums[i][v] = hn::MulAdd(factor, hn::Load(d, panel[step][v]), sums[i][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < tile_rows; ++i) {
      const int64_t row = first + i;
      if (row >= height) break;
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) {
        auto sum = sums[i][v];
        if (g.addend != nullptr) {
          sum = hn::Add(sum, hn::LoadU(d, g.addend + row * g.addend_pitch + v * lanes));
        }
        hn::StoreU(sum, d, g.out + row * g.n + v * lanes);
      }
    }
  }
}

void multiply_gathered(const GatheredGemm& g) {
  const int64_t k = std::ssize(g.columns);
  for (int64_t step = 0; step < k; step += most_depth) {
    for (int64_t column = 0; column < g.n; column += 2 * lanes) {
      GatheredGemm panel = g;
      panel.columns = g.columns.subspan(step, std::min(most_depth, k - step));
      panel.b += step * g.n + column;
      panel.out += column;
      if (g.addend != nullptr) panel.addend += column;
      if (step > 0) {
        panel.addend = panel.out;
        panel.addend_pitch = g.n;
      }
      column + lanes < g.n ? multiply_panel<2>(panel) : multiply_panel<1>(panel);
    }
  }
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(multiply_gathered);

void cpu::gathered_gemm(const GatheredGemm& problem) {
  HWY_DYNAMIC_DISPATCH(multiply_gathered)(problem);
}

}  // namespace spool::detail
#endif
