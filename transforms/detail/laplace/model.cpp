#include <spool/transforms/detail/laplace/model.h>

#include <spool/autograd/convert.h>
#include <spool/core/check.h>
#include <spool/core/layout.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/sparse.h>

namespace spool::detail {

LatentModel::LatentModel(JointFunction joint, const Tensor& theta, const Tensor& start,
                         const LaplaceOptions& options)
    : joint_(std::move(joint)),
      shape_(start.shape()),
      // The pattern must hold for every theta too, and a tensor that needs a gradient varies.
      compression_(
          op, [&](const Tensor& u) { return at(clone(detach(theta).set_requires_grad(true)))(u); },
          flatten(start), Derivative::hessian, {.max_entries = options.max_entries}) {
  const CsrPattern& pattern = compression_.pattern();
  const Tensor is_stored =
      diagonal(CsrMatrix(pattern, ones({pattern.nnz()}, {.device = start.device()}))) != 0;
  if (!all(is_stored).item<bool>()) {
    fail<NotConverged>(
        "{}: the joint's second derivative by element {} of u is 0 everywhere, so no Gaussian fits "
        "it; give that element a smooth prior",
        op, unravel_index(argmin(is_stored).item<std::int64_t>(), shape_));
  }
  plan_ = analyze_cholesky(pattern);
}

VectorFunction LatentModel::at(const Tensor& theta) const {
  return [this, &theta](const Tensor& u) {
    const Tensor value = joint_(theta, shape_.rank() == 1 ? u : reshape(u, shape_));
    check_same_type(op, "the joint's result", value, "u", u);
    return value;
  };
}

SparseCholesky LatentModel::factor(const CsrMatrix& matrix) const {
  const auto [factor, failed_pivot] = try_cholesky(matrix, plan_);
  return failed_pivot.item<std::int64_t>() < 0 ? factor : SparseCholesky();
}

}  // namespace spool::detail
