// Matrix products by oneDNN and OpenBLAS. They use threads, unless they are called inside a
// parallel_for.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <limits>

#include <spool/core/cpu/gemm/gemm.h>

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

/// out -= a b. The addend is not read.
template <class T>
void library_subtract(const Gemm<T>& problem);

/// The cost for parallel_for of that many multiplications of Ts.
template <class T>
std::int64_t cost_of_products(std::int64_t count) {
  return count / (std::floating_point<T> ? products_per_operation : products_per_operation / 4);
}

}  // namespace spool::detail::cpu
