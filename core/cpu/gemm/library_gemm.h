// Matrix products by oneDNN and OpenBLAS. They use threads, unless they are called inside a
// parallel_for.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <spool/core/cpu/gemm/gemm.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>

namespace spool::detail::cpu {

/// Whether all sizes and pitches fit the int in which the libraries count.
template <class T>
bool fits_library(const Gemm<T>& g) {
  const std::int64_t largest = std::max({g.m, g.n, g.k, g.a.pitch, g.b.pitch, g.out_pitch});
  return largest <= std::numeric_limits<int>::max();
}

/// By the faster library for T and this processor.
template <class T>
void library_gemm(const Gemm<T>& problem);

/// out -= a b, for a problem with no addend.
template <class T>
void library_subtract(const Gemm<T>& problem);

/// The cost for parallel_for of that many multiplications of Ts.
template <class T>
std::int64_t cost_of_products(std::int64_t count) {
  return count / (std::floating_point<T> ? products_per_operation : products_per_operation / 4);
}

/// Gives each thread one tile of the result. A tile packs its own rows of a and columns of b, so
/// the grid with the squarest tiles does the least copying.
template <class T, class Left, class Right>
void for_each_tile(const Gemm<T, Left, Right>& g,
                   std::type_identity_t<void (*)(const Gemm<T, Left, Right>&)> multiply) {
  const std::int64_t threads = threads_for(cost_of_products<T>(g.m * g.n * g.k));
  if (threads == 1) return multiply(g);
  constexpr std::int64_t unit = 64 / sizeof(T);  // No two tiles share a cache line.
  std::int64_t height = g.m;
  std::int64_t width = g.n;
  // Packing an element takes about as long as this many multiplications.
  constexpr std::int64_t packing = 16;
  const auto time_of = [](std::int64_t rows, std::int64_t columns) {
    return rows * columns + packing * (rows + columns);
  };
  for (std::int64_t down = threads; down >= 1; --down) {
    const std::int64_t rows = std::min(g.m, ceil_div(g.m, down * unit) * unit);
    const std::int64_t columns = std::min(g.n, ceil_div(g.n, threads / down * unit) * unit);
    if (time_of(rows, columns) < time_of(height, width)) {
      height = rows;
      width = columns;
    }
  }
  const std::int64_t across = ceil_div(g.n, width);
  parallel_for_each(ceil_div(g.m, height) * across, work_per_thread, [&](std::int64_t i) {
    multiply(g.rows(i / across * height, height).columns(i % across * width, width));
  });
}

}  // namespace spool::detail::cpu
