// Fits a spatial model to counts on a grid by Laplace's approximation, as one would with TMB, and
// maps their log-mean with its uncertainty. model.h is the whole model.
#include <spool/spool.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "../gaussian_field/drawn_grid.h"
#include "../gaussian_field/files.h"
#include "../gaussian_field/grid.h"
#include "../gaussian_field/picture.h"
#include "fit.h"
#include "model.h"

using namespace spool;

namespace {

struct Settings {
  std::string device = "best";
  GridFiles files{.picture = "spatial_counts.png"};
  std::string family = "poisson";
  DrawnGrid drawn{.size = 100, .observed = 0.7};
};

/// Returns how many cells hold a count.
std::int64_t check_counts(const Tensor& grid) {
  const Tensor is_seen = isfinite(grid);
  const Tensor is_wrong = logical_and(is_seen, logical_or(grid < 0, grid != floor(grid)));
  if (any(is_wrong).item<bool>()) {
    const auto cell = argmax(is_wrong).item<std::int64_t>();
    char value[32];
    std::snprintf(value, sizeof value, "%g", select(flatten(grid), 0, cell).item<double>());
    throw std::runtime_error("the grid has " + std::string(value) + " at " +
                             to_string(Shape{cell / grid.size(1), cell % grid.size(1)}) +
                             ", but a count is a whole number of at least 0; if that marks missing "
                             "cells, pass --missing " +
                             value);
  }
  if (!any(grid > 0).item<bool>()) throw std::runtime_error("the grid has no count above 0");
  return sum(is_seen).item<std::int64_t>();
}

/// Errors are carried from the logarithms by the delta method.
void print_estimates(const Tensor& theta, const Tensor& covariance, const Tensor& known) {
  constexpr const char* names[] = {"range", "scale", "level", "size"};
  std::printf("\n%-8s%12s%12s%s\n", "", "estimate", "std. error",
              known.defined() ? "        true" : "");
  for (std::int64_t i = 0; i < theta.numel(); ++i) {
    const auto natural = [&](const Tensor& x) {
      return (i == level ? select(x, 0, i) : exp(select(x, 0, i))).item<double>();
    };
    const double error =
        covariance.defined() ? sqrt(select(diagonal(covariance), 0, i)).item<double>() : NAN;
    std::printf("%-8s%12.5g%12.3g", names[i], natural(theta),
                error * (i == level ? 1 : natural(theta)));
    if (known.defined()) std::printf("%12.5g", natural(known));
    std::printf("\n");
  }
}

/// Each cell's log-mean and its standard deviation, which includes theta's uncertainty if known.
std::pair<Tensor, Tensor> posterior_of(const Laplace& marginal, const Tensor& theta,
                                       const Tensor& covariance) {
  const auto log_mean = [&](const std::vector<Tensor>& in) {
    return select(in[0], 0, level) + marginal.mode(in[0]);
  };
  const Tensor slopes = jacobian(log_mean, {theta})[0];
  Tensor variances = marginal.variances();
  if (covariance.defined())
    variances = variances + sum(matmul(slopes, covariance) * slopes, {.axes = -1});
  return {log_mean({theta}), sqrt(variances)};
}

void write_results(const GridFiles& files, const Tensor& counts, const Tensor& log_mean,
                   const Tensor& deviation) {
  if (files.posterior) save_npy(*files.posterior, stack({log_mean, deviation}));
  const double low = min(log_mean).item<double>();
  const double high = max(log_mean).item<double>();
  write_picture(files.picture, {{"Counts", counts, 0, std::ceil(std::exp(high))},
                                {"Logarithm of the mean count", log_mean, low, high},
                                deviation_panel("Its standard deviation", deviation)});
  std::printf("\nwrote %s\n", files.picture.c_str());
}

void run(const Settings& settings) {
  const GridFiles& files = settings.files;
  files.check_outputs();
  const Device device = Device::parse(settings.device);
  const bool is_overdispersed = settings.family != "poisson";
  Tensor known;
  Simulation data;
  if (files.data) {
    data.counts = to(read_grid(*files.data, files.missing), device);
  } else {
    known = to(tensor({std::log(12), std::log(0.8), 1.5, std::log(5)}), device);
    if (!is_overdispersed) known = slice(known, 0, 0, log_size);
    data = simulate({settings.drawn.size, settings.drawn.size}, known, settings.drawn.observed,
                    settings.drawn.seed);
  }
  const std::int64_t count = check_counts(data.counts);
  std::printf("fitting on %s (%s)\n%" PRId64 " counts on a grid of %s\n", to_string(device).c_str(),
              device_name(device).c_str(), count, to_string(data.counts.shape()).c_str());

  const auto start = std::chrono::steady_clock::now();
  const auto report = [&](int evaluation, double objective) {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::printf("evaluation %d  objective %.6f  %.1f s\n", evaluation, objective, elapsed.count());
    std::fflush(stdout);
  };
  const Laplace marginal(count_model(data.counts), zeros_like(data.counts));
  const Fit found = fit(marginal, starting_point(data.counts, is_overdispersed), report);
  std::printf("%s: %s\n", found.has_converged ? "converged" : "warning: not converged",
              std::string(to_string(found.stop)).c_str());

  const Tensor covariance = covariance_at(marginal, found.theta);
  if (!covariance.defined()) {
    std::printf(
        "warning: the counts do not determine every parameter, so there are no standard errors\n");
  }
  print_estimates(found.theta, covariance, known);
  const auto [log_mean, deviation] = posterior_of(marginal, found.theta, covariance);
  if (known.defined()) {
    std::printf("\ncells within their 95%% interval: %.1f%%\n",
                100 * mean(abs(log_mean - data.log_mean) < 1.96 * deviation).item<double>());
  }
  write_results(files, data.counts, log_mean, deviation);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app(
      "Fits a Poisson or negative binomial model with a Matern field to counts on a grid.");
  app.option_defaults()->always_capture_default();
  CLI::Option* data = settings.files.add_options(app);
  app.add_option("--family", settings.family, "The counts' distribution, given the field")
      ->check(CLI::IsMember({"poisson", "negative-binomial"}));
  app.add_option("--device", settings.device, "cpu, cuda, cuda:N or best");
  settings.drawn.add_options(app, data, "counts");
  CLI11_PARSE(app, argc, argv);
  run(settings);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
