// What a back end provides for Cholesky factorisations. steps.h has the algorithms.
#pragma once

#include <spool/core/backend.h>
#include <spool/core/dispatch.h>
#include <spool/core/tensor.h>
#include <spool/ops/cholesky/detail/schedule.h>
#include <spool/ops/sparse/detail/kernels.h>

namespace spool::detail {

using CholeskyTypes = Join<NativeFloats, Complexes>;

/// Where a matrix holds L: in its lower triangle, or as its adjoint in the upper one.
enum class Triangle : std::uint8_t { lower, upper };

/// The products on the factor's pattern that derivative_steps.h describes.
enum class PanelProduct : std::uint8_t { rank_2k, hermitian };

/// Right-hand sides or solutions.
struct PermutedRows {
  Tensor values;  ///< [copies, columns, K], with a stride of 1 along K, and any others.
  Tensor places;  ///< int64: the row that each of the schedule's columns has there.
};

/// Matrices are column-major, and right-hand sides row-major. Tensors are contiguous unless stated,
/// not empty, and of one of the CholeskyTypes. `pivots` and `ratios` are real: the diagonal of L,
/// and the square of each over the diagonal entry of A that it came from. Both are NaN for a pivot
/// that is not acceptable.
struct CholeskyKernels {
  virtual ~CholeskyKernels() = default;

  /// Replaces each matrix of [B, N, N] by its factor. `ratios` is [B, N].
  virtual void potrf(const Tensor& a, const Tensor& ratios) const = 0;
  /// Replaces x of [B, N, K] by inverse(conj(L)) x, or inverse(transpose(L)) x. `l` is [B, N, N],
  /// and may be broadcast along its first axis. Only the `stored` triangle is read, which on a
  /// GPU is always the lower.
  virtual void trsm(const Tensor& l, Triangle stored, const Tensor& x, bool transposed) const = 0;

  virtual Granularity granularity() const = 0;
  /// How many temporary elements `factor`, or any kernel for its derivatives, allocates.
  virtual std::int64_t workspace_size(const Schedule& schedule) const = 0;

  // These tensors hold one block for each of the schedule's copies.

  /// With `checks_symmetry`, an entry that fails the SymmetryCheck is read as NaN.
  virtual void factor(const Schedule& schedule, const CsrOperand& a, bool checks_symmetry,
                      const Tensor& panels, const Tensor& pivots, const Tensor& ratios) const = 0;
  /// As trsm, from `b` to `x`, which may be the same.
  virtual void solve(const Schedule& schedule, const Tensor& panels, const PermutedRows& b,
                     const PermutedRows& x, bool transposed) const = 0;
  /// Takes `seed`, a gradient for the panels, back to the Hermitian gradient at the stored entries
  /// of A. An unset seed stands for that of log det A, and so gives entries of the inverse.
  /// `whole`, if it is set, gets all of that gradient that lies on the factor's pattern.
  virtual void reverse(const Schedule& schedule, const Tensor& panels, const Tensor& seed,
                       const Tensor& at_entries, const Tensor& whole) const = 0;
  /// The adjoint of that, which is the tangent of the panels. Either input may be unset, for zeros.
  virtual void tangent(const Schedule& schedule, const Tensor& panels, const Tensor& at_entries,
                       const Tensor& whole, const Tensor& result) const = 0;
  /// All three are stored as panels.
  virtual void multiply(PanelProduct product, const Schedule& schedule, const Tensor& a,
                        const Tensor& b, const Tensor& result) const = 0;
};

}  // namespace spool::detail
