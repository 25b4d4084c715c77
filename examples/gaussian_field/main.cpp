// Learns the smoothness, scale and noise of a spatial field from scattered noisy observations, by
// gradient ascent on their exact marginal likelihood, and then fills in the rest of the field.
#include <spool/spool.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "drawn_grid.h"
#include "files.h"
#include "grid.h"
#include "model.h"
#include "picture.h"

using namespace spool;

namespace {

struct Settings {
  std::string device = "best";
  GridFiles files{.picture = "gaussian_field.png"};
  DrawnGrid drawn{.size = 200, .observed = 0.3};
  int steps = 40;
};

Parameters known_parameters(Device device) {
  const Tensor one = ones({}, {.dtype = DType::float64, .device = device});
  return {.smoothness = 16 * one, .scale = 2 * one, .noise = 0.5 * one, .mean = 10 * one};
}

/// Of the observations.
struct Summary {
  explicit Summary(const Tensor& grid) {
    std::vector<double> seen = grid.to_vector<double>();
    std::erase_if(seen, [](double value) { return std::isnan(value); });
    const Tensor values = tensor(seen);
    if (seen.empty() || all(values == seen[0]).item<bool>()) {
      throw std::runtime_error("the grid needs at least two observations that differ, but has " +
                               std::to_string(seen.size()) + " and none do");
    }
    count = values.numel();
    mean = spool::mean(values).item<double>();
    deviation = stddev(values).item<double>();
    low = min(values).item<double>();
    high = max(values).item<double>();
  }

  std::int64_t count;
  double mean, deviation, low, high;
};

/// The optimiser moves four numbers that start at 0 and have no units. Data fix the ratio of scale
/// to smoothness far better than either, so one number is that ratio and another moves both.
Parameters parameters_at(const Tensor& point, const Summary& data) {
  const Tensor stretch = exp(select(point, 0, 0));
  return {.smoothness = 8 * stretch,
          .scale = data.deviation * stretch * exp(select(point, 0, 1)),
          .noise = data.deviation / 2 * exp(select(point, 0, 2)),
          .mean = data.mean + data.deviation * select(point, 0, 3)};
}

Parameters fit(const GaussianField& field, const Tensor& observations, const Summary& data,
               int steps) {
  const Tensor point =
      zeros({4}, {.dtype = DType::float64, .device = observations.device(), .requires_grad = true});
  // The gradient is exact and shrinks fast, so Adam is given a short memory.
  optim::Adam adam({point},
                   {.learning_rate = optim::cosine_decay(0.3, steps), .beta1 = 0.5, .beta2 = 0.9});
  const auto start = std::chrono::steady_clock::now();
  std::vector<double> history;
  for (int step = 1; step <= steps; ++step) {
    adam.zero_grad();
    const Tensor log_likelihood = field.log_likelihood(parameters_at(point, data), observations);
    backward(-log_likelihood);
    adam.step();
    const double value = history.emplace_back(log_likelihood.item<double>());
    if (step == 1 || step % 10 == 0 || step == steps) {
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      std::printf("step %d/%d  log-likelihood %.3f  %.1f s\n", step, steps, value, elapsed.count());
      std::fflush(stdout);
    }
    // Data with no noise, or no variation about a plane, would push a number on for ever.
    const NoGrad unrecorded;
    assign(point, clamp(point, -7, 7));
  }
  if (history.back() > history[(history.size() - 1) * 3 / 4] + 1) {
    std::fprintf(stderr, "warning: the likelihood was still rising; try more --steps\n");
  }
  return parameters_at(detach(point), data);
}

void print_parameters(const Parameters& found, const std::optional<Parameters>& known) {
  std::printf("\n%-12s%12s%s\n", "", "recovered", known ? "        true" : "");
  for (const auto& [name, member] : {std::pair{"smoothness", &Parameters::smoothness},
                                     {"scale", &Parameters::scale},
                                     {"noise", &Parameters::noise},
                                     {"mean", &Parameters::mean}}) {
    std::printf("%-12s%12.5g", name, (found.*member).item<double>());
    if (known) std::printf("%12.5g", (*known.*member).item<double>());
    std::printf("\n");
  }
}

void print_errors(const Posterior& posterior, const Tensor& truth) {
  const Tensor error = abs(posterior.mean - truth);
  std::printf("\nposterior mean: root-mean-square error %.3f\n",
              sqrt(mean(square(error))).item<double>());
  std::printf("cells within their 95%% interval: %.1f%%\n",
              100 * mean(error < 1.96 * posterior.deviation).item<double>());
}

void write_results(const GridFiles& files, const Tensor& observations, const Summary& data,
                   const Posterior& posterior) {
  if (files.posterior) save_npy(*files.posterior, stack({posterior.mean, posterior.deviation}));
  write_picture(files.picture,
                {{"Observations", observations, data.low, data.high},
                 {"Posterior mean", posterior.mean, data.low, data.high},
                 deviation_panel("Posterior standard deviation", posterior.deviation)});
  std::printf("\nwrote %s\n", files.picture.c_str());
}

void run(const Settings& settings) {
  const GridFiles& files = settings.files;
  files.check_outputs();
  const Device device = Device::parse(settings.device);
  Tensor observations = files.data ? to(read_grid(*files.data, files.missing), device) : Tensor();
  const Shape shape =
      files.data ? observations.shape() : Shape{settings.drawn.size, settings.drawn.size};
  const GaussianField field(shape, device);

  std::optional<Parameters> known;
  Tensor truth;
  if (!files.data) {
    manual_seed(settings.drawn.seed);
    known = known_parameters(device);
    truth = field.draw(*known);
    const Tensor noisy = truth + known->noise * randn_like(truth);
    observations = where(rand_like(truth) < settings.drawn.observed, noisy, NAN);
  }
  const Summary data(observations);
  std::printf("fitting on %s (%s)\n%" PRId64
              " observations on a grid of %s, whose factor has %" PRId64 " entries\n",
              to_string(device).c_str(), device_name(device).c_str(), data.count,
              to_string(shape).c_str(), field.plan().nnz());

  const Parameters found = fit(field, observations, data, settings.steps);
  print_parameters(found, known);
  const Posterior posterior = field.posterior(found, observations);
  if (known) print_errors(posterior, truth);
  write_results(files, observations, data, posterior);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Fits a Gaussian random field to scattered noisy observations.");
  app.option_defaults()->always_capture_default();
  CLI::Option* data = settings.files.add_options(app);
  app.add_option("--device", settings.device, "cpu, cuda, cuda:N or best");
  app.add_option("--steps", settings.steps, "Steps of Adam")->check(CLI::Range(1, 100000));
  settings.drawn.add_options(app, data, "observations");
  CLI11_PARSE(app, argc, argv);
  run(settings);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
