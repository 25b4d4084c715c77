// A joint density with its analysis, which never changes.
#pragma once

#include <cstdint>

#include <spool/ops/cholesky/detail/factor_memo.h>
#include <spool/ops/cholesky/sparse_cholesky.h>
#include <spool/transforms/detail/sparse/compression.h>
#include <spool/transforms/laplace.h>

namespace spool::detail {

/// Here u has one axis, whatever shape the joint is given.
class LatentModel {
 public:
  static constexpr const char* op = "Laplace";

  LatentModel(JointFunction joint, const Tensor& theta, const Tensor& start,
              const LaplaceOptions& options);

  /// The joint and its gradient by u, recorded. With `create_graph` they stay connected to u.
  Linearization linearize(const Tensor& theta, const Tensor& u, bool create_graph,
                          FactorMemo* memo = nullptr) const {
    const FactorMemo::Call call(memo);
    return {op, at(theta), u, Derivative::hessian, create_graph};
  }
  /// Recorded as Compression::fill is.
  CsrMatrix hessian(const Linearization& point) const { return compression_.fill(point); }
  /// As Compression::check_fit.
  void check_fit(const Tensor& theta, const Linearization& point, const CsrMatrix& hessian) const {
    compression_.check_fit(op, at(theta), point, hessian);
  }
  /// The factor of a matrix on the Hessian's pattern. Unset if that is not positive definite.
  SparseCholesky factor(const CsrMatrix& matrix) const;

 private:
  /// The joint as a function of u alone, which borrows theta.
  VectorFunction at(const Tensor& theta) const;

  JointFunction joint_;
  Shape shape_;
  Compression compression_;
  CholeskyPlan plan_;
};

}  // namespace spool::detail
