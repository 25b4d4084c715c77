// Cholesky factorisations and triangular solves of dense matrices, in float32, float64, complex64
// and complex128. All are differentiable to any order.
//
// A matrix is [..., N, N]. A right-hand side is a vector [N] or has K columns, [..., N, K]; it has
// the matrix's dtype, and the batch axes of the two broadcast. Results may be transposed views.
#pragma once

#include <cstdint>
#include <string>

#include <spool/core/error.h>
#include <spool/core/options.h>
#include <spool/core/tensor.h>

namespace spool {

/// A pivot was negative or not finite, or the matrix is singular to working precision.
class NotPositiveDefinite : public Error {
 public:
  NotPositiveDefinite(const std::string& message, std::int64_t member, std::int64_t pivot)
      : Error(message), member_(member), pivot_(pivot) {}

  /// The first matrix that failed, counted through the batch in row-major order.
  std::int64_t member() const { return member_; }
  /// The pivot's row in that matrix, as the caller numbers them. For a singular matrix, the pivot
  /// is the one whose square is smallest relative to its diagonal entry.
  std::int64_t pivot() const { return pivot_; }

 private:
  std::int64_t member_;
  std::int64_t pivot_;
};

/// Only the lower triangle is read, so there are two ways to state a gradient.
enum class CholeskyGradient : std::uint8_t {
  /// An entry and its stored mirror image share it, so that a step keeps the matrix Hermitian.
  /// A sparse matrix that stores anything above its diagonal must be Hermitian, up to rounding.
  hermitian,
  /// The derivative by what is read, which is 0 above the diagonal. Anything may be stored there.
  lower,
};

struct CholeskyOptions {
  ByName by_name = ByName();
  CholeskyGradient gradient = CholeskyGradient::hermitian;
};

/// potrf: the lower triangular L, with a positive real diagonal, for which L adjoint(L) is the
/// Hermitian matrix with a's lower triangle. Waits for the device, and throws NotPositiveDefinite
/// if there is no such L.
Tensor cholesky(const Tensor& a, const CholeskyOptions& options = {});

template <class Factor>
struct CholeskyAttempt {
  /// A member that failed holds NaN, and has no effect on the others.
  Factor factor;
  /// int64, with the batch's shape: NotPositiveDefinite::pivot, or -1 for a member that succeeded.
  Tensor failed_pivot;
};

/// As cholesky, but with a status for each member. It does not wait for the device.
CholeskyAttempt<Tensor> try_cholesky(const Tensor& a, const CholeskyOptions& options = {});

/// The real log-determinant, [...], of the matrix that `cholesky` factors. It fails as that does.
Tensor logdet(const Tensor& a, const CholeskyOptions& options = {});

struct TriangularSolveOptions {
  ByName by_name = ByName();
  /// Which triangle is read.
  bool lower = true;
  /// Solves with the conjugate transpose of that triangle.
  bool adjoint = false;
  /// Takes the diagonal to be 1, and does not read it.
  bool unit_diagonal = false;
};

/// trsm: the x for which a x = b. A zero on the diagonal gives infinities or NaN.
Tensor triangular_solve(const Tensor& a, const Tensor& b,
                        const TriangularSolveOptions& options = {});

/// potrs: the x for which L adjoint(L) x = b, where L is the lower triangle of `l`.
Tensor cholesky_solve(const Tensor& l, const Tensor& b);

}  // namespace spool
