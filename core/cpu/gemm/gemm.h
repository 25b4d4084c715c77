// One matrix product on the CPU, for the kernels of any family.
#pragma once

#include <algorithm>
#include <cstdint>

#include <spool/core/transform.h>

namespace spool::detail::cpu {

/// A row-major matrix in memory, which enters a product after `transform`.
template <class T>
struct GemmInput {
  const T* data;
  /// From one stored row to the next; at least the length of a row.
  std::int64_t pitch;
  Transform transform = Transform::none;

  /// The steps between the rows and the columns of the transformed matrix.
  std::int64_t row_stride() const { return transform == Transform::none ? pitch : 1; }
  std::int64_t column_stride() const { return transform == Transform::none ? 1 : pitch; }
};

/// out = a b + addend, for a of [m, k] and b of [k, n]. No size is 0.
template <class T>
struct Gemm {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  GemmInput<T> a;
  GemmInput<T> b;
  T* out;
  std::int64_t out_pitch;
  /// Null for none. It may be `out` itself, and with a pitch of 0 it is one row for all.
  const T* addend = nullptr;
  std::int64_t addend_pitch = 0;

  /// The part that computes up to `count` rows of `out`, from `first` on.
  Gemm rows(std::int64_t first, std::int64_t count) const {
    Gemm part = *this;
    part.m = std::min(count, m - first);
    part.a.data += first * a.row_stride();
    part.out += first * out_pitch;
    if (addend != nullptr) part.addend += first * addend_pitch;
    return part;
  }

  Gemm columns(std::int64_t first, std::int64_t count) const {
    Gemm part = *this;
    part.n = std::min(count, n - first);
    part.b.data += first * b.column_stride();
    part.out += first;
    if (addend != nullptr) part.addend += first;
    return part;
  }

  /// The part that adds some terms of every sum, to be run after the parts before it.
  Gemm terms(std::int64_t first, std::int64_t count) const {
    Gemm part = *this;
    part.k = std::min(count, k - first);
    part.a.data += first * a.column_stride();
    part.b.data += first * b.row_stride();
    if (first > 0) {
      part.addend = out;
      part.addend_pitch = out_pitch;
    }
    return part;
  }
};

/// How many multiplications take the time of one of parallel_for's simple operations.
inline constexpr std::int64_t products_per_operation = 16;

/// For float, double and their Complex. Uses threads if it is large and not already among them.
template <class T>
void gemm(const Gemm<T>& problem);

}  // namespace spool::detail::cpu
