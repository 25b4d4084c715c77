#include <exception>

#include <spool/core/check.h>
#include <spool/transforms/detail/checker/consistency.h>

namespace spool::detail {
namespace {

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

/// A fault gives the same difference again when everything rounds another way. Rounding does not.
bool recurs(double difference, double again) {
  if (!std::isfinite(difference)) return !std::isfinite(again);
  return std::abs(again - difference) <= std::abs(difference) / 2;
}

}  // namespace

std::vector<Coordinates> Consistency::Variant::pull_back(const Subject& subject, std::size_t y,
                                                         Coordinates seed) const {
  for (double& value : seed) value *= seed_factor;
  std::vector<Coordinates> gradients = subject.pull_back(y, seed, create_graph);
  for (Coordinates& gradient : gradients) {
    for (double& value : gradient) value /= seed_factor;
  }
  return gradients;
}

double Consistency::allowed(double largest, double noise) const {
  const GradcheckOptions& options = baseline_.options;
  const double rtol =
      std::max(options.rtol.value_or(0), std::min(16 * baseline_.precision.rtol, 0.1));
  return options.atol.value_or(0) + options.repeat_tolerance + rtol * largest + 8 * noise;
}

std::string Consistency::describe_gradient(std::size_t y, std::size_t x, std::size_t column,
                                           const char* what, double other) const {
  return fmt::format("the gradient of {} for {}, element {}, is {}, but {} {}", names_.outputs[y],
                     names_.variables[x],
                     describe_coordinate(baseline_.subject.variables()[x], column),
                     baseline_.gradients[y][x][column], what, other);
}

Consistency::Problem Consistency::compare_gradients(const Subject& subject, const Variant& variant,
                                                    const char* what) const {
  for (const std::size_t y : baseline_.outputs) {
    const std::vector<Coordinates> other = variant.pull_back(subject, y, baseline_.seeds[y]);
    for (const std::size_t x : baseline_.variables) {
      const Coordinates& first = baseline_.gradients[y][x];
      const double noise =
          largest_magnitude(baseline_.noise[y]) / std::max(baseline_.sizes[x], 1.0);
      const auto worst =
          worst_difference(first, other[x], allowed(largest_magnitude(first), noise));
      if (!worst) continue;
      const auto is_there = [&](const Subject& near, const std::vector<Coordinates>& seeds) {
        const Subject varied = near.recorded_again(variant.strided);
        return recurs(other[x][*worst] - first[*worst],
                      variant.pull_back(varied, y, seeds[y])[x][*worst] -
                          near.pull_back(y, seeds[y])[x][*worst]);
      };
      if (baseline_.holds_despite_rounding(is_there)) {
        return describe_gradient(y, x, *worst, what, other[x][*worst]);
      }
    }
  }
  return std::nullopt;
}

Consistency::Problem Consistency::check_repetition() const {
  for (const std::size_t y : baseline_.outputs) {
    const std::vector<Coordinates> again = baseline_.subject.pull_back(y, baseline_.seeds[y]);
    for (const std::size_t x : baseline_.variables) {
      if (const auto worst = worst_difference(baseline_.gradients[y][x], again[x],
                                              baseline_.options.repeat_tolerance)) {
        return describe_gradient(y, x, *worst, "a second backward pass gives", again[x][*worst]);
      }
    }
  }
  return std::nullopt;
}

Consistency::Problem Consistency::check_strided_inputs() const {
  const Subject strided = baseline_.subject.recorded_again(Strided::inputs);
  for (const std::size_t y : baseline_.outputs) {
    const Coordinates& first = baseline_.subject.values()[y];
    const Coordinates& other = strided.values().at(y);
    const auto worst = worst_difference(
        first, other, allowed(largest_magnitude(first), largest_magnitude(baseline_.noise[y])));
    if (!worst) continue;
    const auto is_there = [&](const Subject& near, const std::vector<Coordinates>& /*seeds*/) {
      return recurs(other[*worst] - first[*worst],
                    near.recorded_again(Strided::inputs).values().at(y).at(*worst) -
                        near.values().at(y).at(*worst));
    };
    if (!baseline_.holds_despite_rounding(is_there)) continue;
    return fmt::format(
        "{}, element {}, is {}, but inputs with the same values and other strides give {}\n"
        "  likely cause: a forward ignores the strides of its input; read contiguous(x)",
        names_.outputs[y], describe_coordinate(baseline_.subject.outputs()[y], *worst),
        first[*worst], other[*worst]);
  }
  const Problem found = compare_gradients(strided, {.strided = Strided::inputs},
                                          "inputs with the same values and other strides give");
  if (!found) return std::nullopt;
  return *found +
         "\n  likely cause: a backward ignores the strides of a saved input; read contiguous(x)";
}

Consistency::Problem Consistency::check_strided_gradients() const {
  try {
    const Problem found =
        compare_gradients(baseline_.subject.recorded_again(Strided::gradients),
                          {.strided = Strided::gradients}, "a seed with other strides gives");
    if (!found) return std::nullopt;
    return *found +
           "\n  likely cause: a backward ignores the strides of its gradient; read contiguous(g)";
  } catch (const std::exception& error) {
    return fmt::format("a backward throws if its gradient has strides, as that of a sum has: {}",
                       error.what());
  }
}

Consistency::Problem Consistency::check_linearity() const {
  return compare_gradients(
      baseline_.subject, {.seed_factor = -2},
      "backward is not linear in its seed: scaling that and dividing the result gives");
}

Consistency::Problem Consistency::check_recorded_pass() const {
  return compare_gradients(baseline_.subject, {.create_graph = true},
                           "a pass with create_graph gives");
}

}  // namespace spool::detail
