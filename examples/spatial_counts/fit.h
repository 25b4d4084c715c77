// Drawing counts from the model, and fitting it to them.
#pragma once

#include <spool/spool.h>

#include <functional>

struct Simulation {
  spool::Tensor counts;  ///< With NaN where nothing was counted.
  spool::Tensor log_mean;
};

/// On theta's device. Each cell is observed with that probability.
Simulation simulate(const spool::Shape& shape, const spool::Tensor& theta, double observed,
                    std::uint64_t seed);

/// A first guess at theta.
spool::Tensor starting_point(const spool::Tensor& counts, bool is_overdispersed);

struct Fit {
  spool::Tensor theta;
  double objective;  ///< Minus the log marginal likelihood.
  spool::optim::LbfgsStop stop;
  bool has_converged;
};

/// Maximum likelihood by L-BFGS. `report` is told of each evaluation that lowers the objective.
Fit fit(const spool::Laplace& marginal, const spool::Tensor& start,
        const std::function<void(int evaluation, double objective)>& report);

/// The estimate's covariance, which is the inverse Hessian of the objective. Unset if that Hessian
/// is not positive definite.
spool::Tensor covariance_at(const spool::Laplace& marginal, const spool::Tensor& theta);
