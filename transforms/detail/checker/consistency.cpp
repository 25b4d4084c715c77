#include <exception>

#include <spool/core/check.h>
#include <spool/transforms/detail/checker/consistency.h>

namespace spool::detail {
namespace {

using Problem = std::optional<std::string>;

/// Where `other` is furthest from `first`, if that is more than `allowed`. A first value that is
/// not finite is left for the comparison with finite differences to report.
std::optional<std::size_t> worst_difference(const Coordinates& first, const Coordinates& other,
                                            double allowed) {
  std::optional<std::size_t> worst;
  for (std::size_t i = 0; i < first.size(); ++i) {
    const double gap = Comparison{.analytic = first[i], .numeric = other.at(i)}.gap();
    if (!std::isfinite(first[i]) || gap <= allowed) continue;
    allowed = gap;
    worst = i;
  }
  return worst;
}

std::string describe_gradient(const Baseline& baseline, const Names& names, std::size_t y,
                              std::size_t x, std::size_t column, const char* what, double other) {
  return fmt::format("the gradient of {} for {}, element {}, is {}, but {} {}", names.outputs[y],
                     names.variables[x],
                     describe_coordinate(baseline.subject.variables()[x], column),
                     baseline.gradients[y][x][column], what, other);
}

/// Another way to compute the gradients of an output.
struct Variant {
  const char* description;
  const char* likely_cause = nullptr;
  Strided strided = Strided::nothing;
  double seed_factor = 1;
  bool create_graph = false;

  std::vector<Coordinates> pull_back(const Subject& subject, std::size_t y,
                                     Coordinates seed) const {
    for (double& value : seed) value *= seed_factor;
    std::vector<Coordinates> gradients = subject.pull_back(y, seed, create_graph);
    for (Coordinates& gradient : gradients) {
      for (double& value : gradient) value /= seed_factor;
    }
    return gradients;
  }
};

/// `subject` was recorded with the variant's strides.
Problem compare_gradients(const Baseline& baseline, const Names& names, const Subject& subject,
                          const Variant& variant) {
  for (const std::size_t y : baseline.outputs) {
    const std::vector<Coordinates> other = variant.pull_back(subject, y, baseline.seeds[y]);
    for (const std::size_t x : baseline.variables) {
      const Coordinates& first = baseline.gradients[y][x];
      const double noise = largest_magnitude(baseline.noise[y]) / std::max(baseline.sizes[x], 1.0);
      const auto worst = worst_difference(
          first, other[x], allowed_difference(baseline, largest_magnitude(first), noise));
      if (!worst) continue;
      const auto is_there = [&](const Subject& near, const std::vector<Coordinates>& seeds) {
        const Subject varied = near.recorded_again(variant.strided);
        return recurs(other[x][*worst] - first[*worst],
                      variant.pull_back(varied, y, seeds[y])[x][*worst] -
                          near.pull_back(y, seeds[y])[x][*worst]);
      };
      if (!baseline.holds_despite_rounding(is_there)) continue;
      std::string text =
          describe_gradient(baseline, names, y, x, *worst, variant.description, other[x][*worst]);
      if (variant.likely_cause == nullptr) return text;
      return text + "\n  likely cause: " + variant.likely_cause;
    }
  }
  return std::nullopt;
}

/// A second backward pass must give the same bits.
Problem check_repetition(const Baseline& baseline, const Names& names) {
  for (const std::size_t y : baseline.outputs) {
    const std::vector<Coordinates> again = baseline.subject.pull_back(y, baseline.seeds[y]);
    for (const std::size_t x : baseline.variables) {
      if (const auto worst = worst_difference(baseline.gradients[y][x], again[x],
                                              baseline.options.repeat_tolerance)) {
        return describe_gradient(baseline, names, y, x, *worst, "a second backward pass gives",
                                 again[x][*worst]);
      }
    }
  }
  return std::nullopt;
}

/// The inputs' strides must change neither the outputs nor the gradients.
Problem check_strided_inputs(const Baseline& baseline, const Names& names) {
  const Subject strided = baseline.subject.recorded_again(Strided::inputs);
  for (const std::size_t y : baseline.outputs) {
    const Coordinates& first = baseline.subject.values()[y];
    const Coordinates& other = strided.values().at(y);
    const auto worst = worst_difference(first, other,
                                        allowed_difference(baseline, largest_magnitude(first),
                                                           largest_magnitude(baseline.noise[y])));
    if (!worst) continue;
    const auto is_there = [&](const Subject& near, const std::vector<Coordinates>& /*seeds*/) {
      return recurs(other[*worst] - first[*worst],
                    near.recorded_again(Strided::inputs).values().at(y).at(*worst) -
                        near.values().at(y).at(*worst));
    };
    if (!baseline.holds_despite_rounding(is_there)) continue;
    return fmt::format(
        "{}, element {}, is {}, but inputs with the same values and other strides give {}\n"
        "  likely cause: a forward ignores the strides of its input; read contiguous(x)",
        names.outputs[y], describe_coordinate(baseline.subject.outputs()[y], *worst), first[*worst],
        other[*worst]);
  }
  return compare_gradients(
      baseline, names, strided,
      {.description = "inputs with the same values and other strides give",
       .likely_cause = "a backward ignores the strides of a saved input; read contiguous(x)",
       .strided = Strided::inputs});
}

Problem check_strided_gradients(const Baseline& baseline, const Names& names) try {
  return compare_gradients(
      baseline, names, baseline.subject.recorded_again(Strided::gradients),
      {.description = "a seed with other strides gives",
       .likely_cause = "a backward ignores the strides of its gradient; read contiguous(g)",
       .strided = Strided::gradients});
} catch (const std::exception& error) {
  return fmt::format("a backward throws if its gradient has strides, as that of a sum has: {}",
                     error.what());
}

}  // namespace

bool recurs(double difference, double again) {
  if (!std::isfinite(difference)) return !std::isfinite(again);
  return std::abs(again - difference) <= std::abs(difference) / 2;
}

double allowed_difference(const Baseline& baseline, double largest, double noise) {
  const GradcheckOptions& options = baseline.options;
  const double rtol =
      std::max(options.rtol.value_or(0), std::min(16 * baseline.precision.rtol, 0.1));
  return options.atol.value_or(0) + options.repeat_tolerance + rtol * largest + 8 * noise;
}

Problem find_inconsistency(const Baseline& baseline, const Names& names, int order,
                           FunctionRef<void(const std::string&)> note) {
  if (Problem problem = check_repetition(baseline, names)) return problem;
  try {
    if (Problem problem = check_strided_inputs(baseline, names)) return problem;
  } catch (const std::exception& error) {
    note(fmt::format("the function refuses strided inputs: {}", error.what()));
  }
  if (Problem problem = check_strided_gradients(baseline, names)) return problem;
  const Variant scaled{
      .description =
          "backward is not linear in its seed: scaling that and dividing the result gives",
      .seed_factor = -2};
  Problem problem = compare_gradients(baseline, names, baseline.subject, scaled);
  if (problem || order == baseline.options.order) return problem;
  return compare_gradients(baseline, names, baseline.subject,
                           {.description = "a pass with create_graph gives", .create_graph = true});
}

}  // namespace spool::detail
