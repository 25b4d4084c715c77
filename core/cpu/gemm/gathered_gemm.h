// A matrix product whose left factor is scattered through memory, as a convolution's patches are.
#pragma once

#include <cstdint>
#include <span>

namespace spool::detail::cpu {

/// out = a b + addend, where a(i, j) is a[rows[i] + columns[j]]. `b` and `out` are row-major, with
/// n columns.
struct GatheredGemm {
  /// n must be a multiple of this.
  static constexpr std::int64_t column_unit = 8;
  /// Rows cost the same as the next multiple of this.
  static constexpr std::int64_t row_unit = 6;

  const float* a;
  std::span<const std::int64_t> rows;
  std::span<const std::int64_t> columns;
  const float* b;
  std::int64_t n;
  float* out;
  /// As in Gemm.
  const float* addend = nullptr;
  std::int64_t addend_pitch = 0;
};

/// Runs on the calling thread.
void gathered_gemm(const GatheredGemm& problem);

}  // namespace spool::detail::cpu
