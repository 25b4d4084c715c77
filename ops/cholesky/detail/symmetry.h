// Whether a sparse matrix that stores both triangles is Hermitian. The factorisation reads only the
// lower one, and would otherwise silently solve another system.
#pragma once

#include <cmath>
#include <cstdint>

#include <spool/ops/cholesky/detail/block.h>
#include <spool/ops/cholesky/detail/schedule.h>
#include <spool/ops/sparse/detail/kernels.h>
#include <spool/ops/sparse/pattern.h>

namespace spool::detail {

/// Entries (i, j) and (j, i) may differ by about sqrt(epsilon A[i, i] A[j, j]). That admits the
/// rounding error of a product such as adjoint(B) W B, even in entries that cancel.
template <class T>
struct SymmetryCheck {
  using Real = RealOf<T>;
  static constexpr Real tolerance = sizeof(Real) == 4 ? 0x1p-12 : 0x1p-26;

  CsrView pattern;
  const T* values;  ///< Of one copy.

  /// The conjugate of what the matrix holds at the entry's mirror image.
  SPOOL_HOST_DEVICE T reflection(const FrontEntry& entry) const {
    if (entry.row == entry.column) return conjugate(values[entry.source]);
    return entry.mirror >= 0 ? conjugate(values[entry.mirror]) : T(0);
  }

  /// A value of the lower triangle that is not finite passes, and is left to fail as a pivot.
  SPOOL_HOST_DEVICE bool passes(const FrontEntry& entry) const {
    if (entry.mirror == FrontEntry::lower_only) return true;
    const T value = values[entry.source];
    const Real gap = magnitude(value - reflection(entry));
    // In a positive definite matrix this implies the full test, and so spares finding the diagonal.
    return gap <= tolerance * magnitude(value) || is_negligible(gap, entry.source);
  }

 private:
  SPOOL_HOST_DEVICE bool is_negligible(Real gap, std::int64_t position) const {
    const std::int64_t row = pattern.segment_of(position);
    const std::int64_t column = row - row % pattern.rows + pattern.indices[position];
    const Real limit = tolerance * std::sqrt(diagonal(row)) * std::sqrt(diagonal(column));
    return gap <= limit || !std::isfinite(limit + magnitude(values[position]));
  }

  SPOOL_HOST_DEVICE static Real magnitude(T x) {
    if constexpr (ComplexNumber<T>) {
      return std::abs(x.re) + std::abs(x.im);
    } else {
      return std::abs(x);
    }
  }

  SPOOL_HOST_DEVICE Real diagonal(std::int64_t row) const {
    const std::int64_t at = pattern.find(row, static_cast<std::int32_t>(row % pattern.rows));
    return at >= 0 ? std::abs(real_part(values[at])) : 0;
  }
};

/// Throws InvalidArgument for the first entry that fails the SymmetryCheck. Runs on the host.
void check_symmetry(const char* op, const CsrPattern& pattern, const Schedule& schedule,
                    const Tensor& values);

}  // namespace spool::detail
