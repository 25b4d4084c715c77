// One matrix product on the CPU, for the kernels of any family.
#pragma once

#include <algorithm>
#include <cstdint>

#include <spool/core/numbers.h>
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

  /// Element (i, j) of that is column(j)[row(i)].
  std::int64_t row(std::int64_t i) const { return i * row_stride(); }
  const T* column(std::int64_t j) const { return data + j * column_stride(); }
  void skip_rows(std::int64_t count) { data += row(count); }
  void skip_columns(std::int64_t count) { data = column(count); }
};

/// The same for a matrix that is scattered through memory, as a convolution's patches are.
template <class T>
struct GatheredInput {
  const T* data;
  const std::int64_t* row_offsets;
  const std::int64_t* column_offsets;

  std::int64_t row(std::int64_t i) const { return row_offsets[i]; }
  const T* column(std::int64_t j) const { return data + column_offsets[j]; }
  void skip_rows(std::int64_t count) { row_offsets += count; }
  void skip_columns(std::int64_t count) { column_offsets += count; }
};

/// out = a b + addend, for a of [m, k] and b of [k, n]. No size is 0.
template <class T, class Left = GemmInput<T>, class Right = GemmInput<T>>
struct Gemm {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  Left a;
  Right b;
  T* out;
  std::int64_t out_pitch;
  /// Null for none. It may be `out` itself, and with a pitch of 0 it is one row for all.
  const T* addend = nullptr;
  std::int64_t addend_pitch = 0;

  /// The part that computes up to `count` rows of `out`, from `first` on.
  Gemm rows(std::int64_t first, std::int64_t count) const {
    Gemm part = *this;
    part.m = std::min(count, m - first);
    part.a.skip_rows(first);
    part.out += first * out_pitch;
    if (addend != nullptr) part.addend += first * addend_pitch;
    return part;
  }

  Gemm columns(std::int64_t first, std::int64_t count) const {
    Gemm part = *this;
    part.n = std::min(count, n - first);
    part.b.skip_columns(first);
    part.out += first;
    if (addend != nullptr) part.addend += first;
    return part;
  }

  /// The part that adds some terms of every sum, to be run after the parts before it.
  Gemm terms(std::int64_t first, std::int64_t count) const {
    Gemm part = *this;
    part.k = std::min(count, k - first);
    part.a.skip_columns(first);
    part.b.skip_rows(first);
    if (first > 0) {
      part.addend = out;
      part.addend_pitch = out_pitch;
    }
    return part;
  }
};

using GatheredGemm = Gemm<float, GatheredInput<float>>;
/// b is of a 16-bit float.
template <class Half>
using HalfGemm = Gemm<float, GemmInput<float>, GemmInput<Half>>;

/// How many multiplications take the time of one of parallel_for's simple operations.
inline constexpr std::int64_t products_per_operation = 16;

/// The cost for parallel_for of a result with these sides, whose sums have k terms. With very few
/// uses of each element, moving it is what takes the time.
constexpr std::int64_t gemm_cost(std::int64_t long_side, std::int64_t short_side, std::int64_t k) {
  const std::int64_t elements = (long_side + short_side) * k + long_side * short_side;
  return std::max(long_side * short_side * k / products_per_operation, elements / 2);
}

/// For float, double and their Complex. A large product uses threads, unless it is called inside a
/// parallel_for.
template <class T>
void gemm(const Gemm<T>& problem);
/// The same, which widens b in registers or a slab at a time, and never as a whole.
template <HalfPrecision Half>
void gemm(const HalfGemm<Half>& problem);

}  // namespace spool::detail::cpu
