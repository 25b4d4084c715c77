#include <spool/transforms/detail/checker/tangents.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include <spool/autograd/rule.h>
#include <spool/core/check.h>
#include <spool/transforms/detail/checker/consistency.h>

namespace spool::detail {
namespace {

double dot(const Coordinates& a, const Coordinates& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

std::optional<std::string> check_variable(const Baseline& baseline, const Names& names,
                                          std::size_t x,
                                          FunctionRef<void(const std::string&)> note) {
  const Subject& subject = baseline.subject;
  Coordinates direction = random_weights(subject.point()[x].size(), 4 * x + 3);
  for (double& weight : direction) weight = rounded_to(subject.variables()[x].dtype(), weight);
  const std::vector<Coordinates> tangents = subject.push_forward(x, direction);

  for (const std::size_t y : baseline.outputs) {
    const Coordinates& gradient = baseline.gradients[y][x];
    const double forward = dot(baseline.seeds[y], tangents[y]);
    const double reverse = dot(direction, gradient);
    if (!std::isfinite(forward)) {
      note(fmt::format("tangents were not checked for {}: that of {} is not finite",
                       names.variables[x], names.outputs[y]));
      continue;
    }
    const double size = std::max(norm_of(tangents[y]), norm_of(gradient));
    const double noise = norm_of(baseline.noise[y]) / std::max(baseline.sizes[x], 1.0);
    if (std::abs(forward - reverse) <= allowed_difference(baseline, size, noise)) continue;
    const auto is_there = [&](const Subject& near, const std::vector<Coordinates>& seeds) {
      return recurs(forward - reverse, dot(seeds[y], near.push_forward(x, direction)[y]) -
                                           dot(direction, near.pull_back(y, seeds[y])[x]));
    };
    if (!baseline.holds_despite_rounding(is_there)) continue;
    return fmt::format(
        "along a random direction of {}, the tangent of {} gives {}, but its gradient, which is "
        "right, gives {}\n  likely cause: a wrong tangent rule",
        names.variables[x], names.outputs[y], forward, reverse);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> find_wrong_tangent(const Baseline& baseline, const Names& names,
                                              FunctionRef<void(const std::string&)> note) {
  for (const std::size_t x : baseline.variables) {
    try {
      if (auto problem = check_variable(baseline, names, x, note)) return problem;
    } catch (const NoDerivative& error) {
      note(fmt::format("tangents were not checked: {}", error.what()));
    }
  }
  return std::nullopt;
}

}  // namespace spool::detail
