// Counts on a grid, whose log-mean is a level plus a Matérn field. The field u solves
// K u = white noise, where K is kappa^2 plus the grid's Laplacian.
#pragma once

#include <spool/spool.h>

#include <numbers>
#include <tuple>

#include "../gaussian_field/laplacian.h"

/// The elements of theta. With no fourth the counts are Poisson, and with one negative binomial.
enum Parameter : std::uint8_t {
  log_range,  ///< The distance in cells at which the correlation falls to 0.14.
  log_scale,  ///< The field's standard deviation, away from the edges.
  level,
  log_size,  ///< A count of mean m has variance m + m^2 / size.
};

/// K, and the variance of the white noise.
inline auto matern(const spool::CsrMatrix& laplacian, const spool::Tensor& theta) {
  const spool::Tensor kappa_squared = 8 * exp(-2 * select(theta, 0, log_range));
  return std::tuple(add_diagonal(laplacian, kappa_squared),
                    4 * std::numbers::pi * kappa_squared * exp(2 * select(theta, 0, log_scale)));
}

/// Minus the log joint density of the field and a float64 grid, with NaN where nothing was counted.
inline spool::JointFunction count_model(const spool::Tensor& grid) {
  using spool::Tensor;
  const spool::CsrMatrix laplacian = grid_laplacian(grid.shape(), grid.device());
  const Tensor is_seen = isfinite(grid);
  const Tensor y = where(is_seen, grid, 0);
  const Tensor log_factorials = lgamma(y + 1);
  return [=](const Tensor& theta, const Tensor& u) {
    const auto [k, variance] = matern(laplacian, theta);
    const Tensor prior = sum(square(matmul(k, flatten(u)))) / (2 * variance) - logdet(cholesky(k)) +
                         log(2 * std::numbers::pi * variance) * u.numel() / 2;
    const Tensor log_mean = select(theta, 0, level) + u;
    if (theta.numel() == log_size) {
      return prior + sum(is_seen * (exp(log_mean) - y * log_mean + log_factorials));
    }
    const Tensor size = exp(select(theta, 0, log_size));
    const Tensor odds = log_mean - log(size);
    return prior + sum(is_seen * ((y + size) * softplus(odds) - y * odds + log_factorials +
                                  lgamma(size) - lgamma(y + size)));
  };
}
