// A Matérn field on a grid, seen through noise at some of its cells.
//
// The field x solves K x = white noise, where K is kappa^2 plus the grid's Laplacian. Its
// covariance is dense, but the inverse of that, the precision Q, goes as K^2 and has 13 entries in
// a row. So has the posterior's precision, and sparse Cholesky factors of it and of K give all that
// is needed.
#pragma once

#include <spool/spool.h>

#include <cmath>
#include <numbers>

#include "laplacian.h"

/// float64 scalars.
struct Parameters {
  spool::Tensor smoothness;  ///< The distance in cells at which the correlation falls to 0.14.
  spool::Tensor scale;       ///< The field's standard deviation, away from the edges.
  spool::Tensor noise;       ///< That of an observation's error.
  spool::Tensor mean;
};

struct Posterior {
  spool::Tensor mean;
  spool::Tensor deviation;
};

/// Fields and observations are float64 [rows, columns], with NaN where nothing was observed.
class GaussianField {
 public:
  GaussianField(const spool::Shape& shape, spool::Device device)
      : shape_(shape),
        laplacian_(grid_laplacian(shape, device)),
        root_plan_(analyze_cholesky(laplacian_.pattern())),
        plan_(analyze_cholesky(product_pattern(laplacian_.pattern(), laplacian_.pattern()))) {}

  const spool::CholeskyPlan& plan() const { return plan_; }

  spool::Tensor draw(const Parameters& p) const {
    const spool::Tensor z =
        spool::randn({shape_.numel()}, {.dtype = p.mean.dtype(), .device = p.mean.device()});
    return reshape(solve_l_adjoint(cholesky(precision(p), plan_), z) + p.mean, shape_);
  }

  /// The logarithm of the observations' density, with the field integrated out.
  spool::Tensor log_likelihood(const Parameters& p, const spool::Tensor& observations) const {
    const auto [weights, centred, factor, shift] = condition(p, observations);
    const spool::CsrMatrix k = root(p);
    const spool::Tensor logdet_q =
        2 * logdet(cholesky(k, root_plan_)) - shape_.numel() * log(driving_variance(p));
    const spool::Tensor misfit = sum(weights * square(centred - shift)) +
                                 sum(square(matmul(k, shift))) / driving_variance(p);
    const spool::Tensor count = sum(isfinite(observations));
    return -0.5 * (logdet(factor) - logdet_q + misfit +
                   count * log(2 * std::numbers::pi * square(p.noise)));
  }

  Posterior posterior(const Parameters& p, const spool::Tensor& observations) const {
    const Conditioned c = condition(p, observations);
    return {reshape(c.shift + p.mean, shape_),
            reshape(sqrt(diagonal(selected_inverse(c.factor))), shape_)};
  }

 private:
  /// The tensors have one element for each cell.
  struct Conditioned {
    spool::Tensor weights;  ///< The precision of its observation, or 0.
    spool::Tensor centred;
    spool::SparseCholesky factor;  ///< Of the posterior's precision.
    spool::Tensor shift;           ///< From the prior's mean to the posterior's.
  };

  static spool::Tensor kappa_squared(const Parameters& p) { return 8 / square(p.smoothness); }

  static spool::Tensor driving_variance(const Parameters& p) {
    return 4 * std::numbers::pi * kappa_squared(p) * square(p.scale);
  }

  spool::CsrMatrix root(const Parameters& p) const {
    return add_diagonal(laplacian_, kappa_squared(p));
  }

  spool::CsrMatrix precision(const Parameters& p) const {
    const spool::CsrMatrix k = root(p);
    return sampled_matmul(plan_.pattern(), k, k / driving_variance(p));
  }

  Conditioned condition(const Parameters& p, const spool::Tensor& observations) const {
    const spool::Tensor y = flatten(observations);
    const spool::Tensor is_seen = isfinite(y);
    const spool::Tensor weights = is_seen / square(p.noise);
    const spool::Tensor centred = where(is_seen, y, 0) - p.mean;
    const spool::SparseCholesky factor = cholesky(add_diagonal(precision(p), weights), plan_);
    return {weights, centred, factor, solve(factor, weights * centred)};
  }

  spool::Shape shape_;
  spool::CsrMatrix laplacian_;
  spool::CholeskyPlan root_plan_;
  spool::CholeskyPlan plan_;
};
