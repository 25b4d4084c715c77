#include <spool/transforms/laplace.h>

#include <cmath>
#include <numbers>

#include <spool/autograd/convert.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/sparse.h>
#include <spool/transforms/detail/laplace/implicit.h>

namespace spool {

using namespace detail;

namespace {

constexpr const char* op = LatentModel::op;

/// The Gaussian approximation at one theta.
struct Approximation {
  Tensor mode;
  Tensor joint;
  CsrMatrix hessian;
  SparseCholesky factor;
};

}  // namespace

struct detail::LaplaceState {
  JointFunction joint;
  Tensor start;
  LaplaceOptions options;
  std::shared_ptr<const LatentModel> model = nullptr;
  std::optional<Approximation> last = std::nullopt;  ///< With no graph.

  /// Recorded, if recording is on and anything that the joint reads needs a gradient.
  Approximation approximate(const Tensor& theta) {
    check_floating(op, "theta", theta);
    if (!model) model = std::make_shared<LatentModel>(joint, theta, start, options);
    std::optional<Approximation> found = search_from_last(theta);
    if (!found) found = search_from(theta, flatten(start), {});
    last = {detach(found->mode), detach(found->joint), detach(found->hessian),
            detach(found->factor)};
    return *found;
  }

  /// The last mode may be a bad start, or outside the joint's domain at this theta.
  std::optional<Approximation> search_from_last(const Tensor& theta) const try {
    if (!last) return std::nullopt;
    return search_from(theta, last->mode, last->factor);
  } catch (const NotConverged&) {
    return std::nullopt;
  } catch (const NotPositiveDefinite&) {
    return std::nullopt;
  }

  Approximation search_from(const Tensor& theta, const Tensor& u,
                            const SparseCholesky& nearby) const {
    ModeSearch search(*model, theta, u, nearby, options.max_iterations);
    for (;;) {
      search.run();
      const auto for_rule = std::make_shared<AtMode>();
      const Tensor mode = recorded_mode(model, theta, search, for_rule);
      const Linearization at = model->linearize(theta, mode, true, &search.memo());
      const CsrMatrix hessian = model->hessian(at);
      model->check_fit(theta, at, hessian);
      const SparseCholesky factor = model->factor(hessian);
      if (!search.confirm(factor)) continue;
      *for_rule = {clone(detach(at.value)), detach(factor)};
      const bool is_recorded = grad_enabled() && reads_variables(at);
      return {mode, is_recorded ? at.value : detach(at.value), hessian, factor};
    }
  }

  const Approximation& checked_last(const char* what) const {
    if (!last) fail<Error>("{}: there is no {} until it has been called with some theta", op, what);
    return *last;
  }

  /// Whether the joint depends on anything that needs a gradient, beside a u of its own.
  static bool reads_variables(const Linearization& at) {
    return !at.x.is_leaf() || ForwardSweep(at.x, at.value).reads_other_variables();
  }
};

Laplace::Laplace(JointFunction joint, const Tensor& start, const LaplaceOptions& options) {
  if (!joint) fail("{}: the joint is an empty function", op);
  check_defined(op, "the start", start);
  if ((start.dtype() != DType::float32 && start.dtype() != DType::float64) || start.numel() == 0) {
    fail("{}: the start is {} {}, but must be float32 or float64, and not empty", op, start.dtype(),
         start.shape());
  }
  check_at_least(op, "max_iterations", options.max_iterations, 1);
  state_ = std::make_shared<LaplaceState>(std::move(joint), clone(detach(start)), options);
}

Tensor Laplace::operator()(const Tensor& theta) const {
  const Approximation found = state_->approximate(theta);
  const double constant = std::log(2 * std::numbers::pi) * static_cast<double>(found.mode.numel());
  return reshape(found.joint, {}) + (logdet(found.factor) - constant) / 2;
}

Tensor Laplace::mode(const Tensor& theta) const {
  return clone(reshape(state_->approximate(theta).mode, state_->start.shape()));
}

Tensor Laplace::mode() const {
  return clone(reshape(state_->checked_last("mode").mode, state_->start.shape()));
}

Tensor Laplace::variances() const {
  const CsrMatrix covariance = selected_inverse(state_->checked_last("variance").factor);
  return reshape(diagonal(covariance), state_->start.shape());
}

CsrMatrix Laplace::precision() const { return clone(state_->checked_last("precision").hessian); }

}  // namespace spool
