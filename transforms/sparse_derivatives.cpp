#include <spool/transforms/sparse_derivatives.h>

#include <spool/core/check.h>
#include <spool/core/random_state.h>
#include <spool/transforms/detail/sparse/compression.h>

namespace spool {

using namespace detail;

namespace {

CsrMatrix filled(const char* op, const VectorFunction& function, const Tensor& x, Derivative which,
                 const Compression& plan) {
  const Linearization at(op, function, x, which, grad_enabled());
  const Shape shape{at.y.numel(), x.numel()};
  if (shape != plan.pattern().shape() || x.device() != plan.pattern().device()) {
    fail("{}: the matrix is {} on {}, but the plan is for {} on {}", op, shape, x.device(),
         plan.pattern().shape(), plan.pattern().device());
  }
  CsrMatrix matrix = plan.fill(at);
  plan.check_fit(op, function, at, matrix);
  return matrix;
}

CsrMatrix analyzed_and_filled(const char* op, const VectorFunction& function, const Tensor& x,
                              Derivative which) {
  const Compression plan = [&] {
    const RandomScope same_draws(random_state());
    return Compression(op, function, x, which, {});
  }();
  return filled(op, function, x, which, plan);
}

}  // namespace

const Compression& DerivativePlan::compression(const char* op) const {
  if (!defined()) fail("{}: the plan is unset", op);
  return *compression_;
}

const CsrPattern& DerivativePlan::pattern() const { return compression("pattern").pattern(); }

std::int64_t DerivativePlan::colors() const { return compression("colors").colors(); }

JacobianPlan analyze_jacobian(const VectorFunction& function, const Tensor& x,
                              const SparsityOptions& options) {
  return JacobianPlan(std::make_shared<Compression>("analyze_jacobian", function, x,
                                                    Derivative::jacobian, options));
}

HessianPlan analyze_hessian(const VectorFunction& function, const Tensor& x,
                            const SparsityOptions& options) {
  return HessianPlan(
      std::make_shared<Compression>("analyze_hessian", function, x, Derivative::hessian, options));
}

CsrMatrix sparse_jacobian(const VectorFunction& function, const Tensor& x,
                          const JacobianPlan& plan) {
  constexpr const char* op = "sparse_jacobian";
  return filled(op, function, x, Derivative::jacobian, plan.compression(op));
}

CsrMatrix sparse_hessian(const VectorFunction& function, const Tensor& x, const HessianPlan& plan) {
  constexpr const char* op = "sparse_hessian";
  return filled(op, function, x, Derivative::hessian, plan.compression(op));
}

CsrMatrix sparse_jacobian(const VectorFunction& function, const Tensor& x) {
  return analyzed_and_filled("sparse_jacobian", function, x, Derivative::jacobian);
}

CsrMatrix sparse_hessian(const VectorFunction& function, const Tensor& x) {
  return analyzed_and_filled("sparse_hessian", function, x, Derivative::hessian);
}

}  // namespace spool
