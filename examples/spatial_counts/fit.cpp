#include "fit.h"

#include <cmath>
#include <random>

#include "model.h"

using namespace spool;

Simulation simulate(const Shape& shape, const Tensor& theta, double observed, std::uint64_t seed) {
  const RandomScope draws({.seed = seed});
  const auto [k, variance] = matern(grid_laplacian(shape, theta.device()), theta);
  const Tensor noise = randn({shape.numel()}, {.dtype = theta.dtype(), .device = theta.device()});
  const Tensor log_mean = select(theta, 0, level) + solve(cholesky(k), noise * sqrt(variance));

  std::mt19937_64 bits(seed);
  const double size = theta.numel() > log_size ? std::exp(theta.to_vector<double>()[log_size]) : 0;
  std::vector<double> counts = exp(log_mean).to_vector<double>();
  for (double& count : counts) {
    const double mean = size > 0 ? std::gamma_distribution(size, count / size)(bits) : count;
    count = std::poisson_distribution(mean)(bits);
    if (!std::bernoulli_distribution(observed)(bits)) count = NAN;
  }
  return {tensor(counts, shape, {.device = theta.device()}), reshape(log_mean, shape)};
}

Tensor starting_point(const Tensor& counts, bool is_overdispersed) {
  const Tensor is_seen = isfinite(counts);
  const double average = (sum(where(is_seen, counts, 0)) / sum(is_seen)).item<double>();
  std::vector<double> theta{std::log(8), std::log(0.5), std::log(average)};
  if (is_overdispersed) theta.push_back(std::log(2));
  return tensor(theta, {theta.size()}, {.device = counts.device()});
}

Fit fit(const Laplace& marginal, const Tensor& start,
        const std::function<void(int, double)>& report) {
  const Tensor theta = clone(start).set_requires_grad(true);
  optim::Lbfgs lbfgs({theta}, {.max_iterations = 200,
                               .gradient_tolerance = 1e-4,
                               .change_tolerance = 1e-8,
                               .line_search = optim::LineSearch::strong_wolfe});
  int evaluations = 0;
  double lowest = HUGE_VAL;
  lbfgs.step([&] {
    ++evaluations;
    const Tensor objective = marginal(theta);
    backward(objective);
    if (objective.item<double>() < lowest) report(evaluations, lowest = objective.item<double>());
    return objective;
  });
  return {detach(theta), lowest, lbfgs.stop_reason(), lbfgs.converged()};
}

Tensor covariance_at(const Laplace& marginal, const Tensor& theta) {
  const Tensor curvature = hessian([&](const auto& in) { return marginal(in[0]); }, {theta})[0][0];
  const auto [l, failed_pivot] = try_cholesky(curvature);
  if (failed_pivot.item<std::int64_t>() >= 0) return {};
  return cholesky_solve(l, eye(theta.numel(), {.dtype = theta.dtype(), .device = theta.device()}));
}
