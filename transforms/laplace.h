// Laplace's approximation to a marginal likelihood, as in TMB.
//
// With f(theta, u) for minus the log of the joint density of the data and n latent variables u,
// u* for its minimum at theta, and H for its Hessian by u there,
//
//   -log p(data | theta)  ~  f(theta, u*) + log det(H) / 2 - n log(2 pi) / 2.
//
// That is exact if f is quadratic in u. H is found as sparse_derivatives.h describes.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include <spool/core/error.h>
#include <spool/core/options.h>
#include <spool/ops/sparse/csr.h>

namespace spool {

/// Newton's method found no mode with a positive definite Hessian.
struct NotConverged : Error {
  using Error::Error;
};

/// Gives one number, in u's dtype. It must be the same function on every call.
using JointFunction = std::function<Tensor(const Tensor& theta, const Tensor& u)>;

struct LaplaceOptions {
  ByName by_name = ByName();
  /// Of Newton's method, from one starting point.
  std::int64_t max_iterations = 200;
  /// As in SparsityOptions.
  std::optional<std::int64_t> max_entries = std::nullopt;
};

namespace detail {
struct LaplaceState;
}

/// A cheap handle: copies share the analysis and the last mode. Use it from one thread at a time.
class Laplace {
 public:
  /// `start` is the first guess at the mode, which gives u its shape, its device and its dtype:
  /// float32 or float64. The joint is not called yet.
  Laplace(JointFunction joint, const Tensor& start, const LaplaceOptions& options = {});

  /// Minus the log marginal likelihood, []. It has derivatives of every order, in both modes, by
  /// theta and by any tensor that the joint captures. All but a first gradient call the joint
  /// again.
  ///
  /// The first call analyses H. Each finds the mode by a damped Newton's method, from the last one
  /// or, if that fails, from `start`, and waits for the device. If it throws, as with NotConverged,
  /// the last mode is kept.
  Tensor operator()(const Tensor& theta) const;
  /// The mode at theta, which is as differentiable.
  Tensor mode(const Tensor& theta) const;

  // These are for the last theta, have no graph, and throw before the first call.

  Tensor mode() const;
  /// The diagonal of inverse(H), shaped like u: the variances of u given the data and theta.
  Tensor variances() const;
  /// H, for the elements of u in row-major order.
  CsrMatrix precision() const;

 private:
  std::shared_ptr<detail::LaplaceState> state_;
};

}  // namespace spool
