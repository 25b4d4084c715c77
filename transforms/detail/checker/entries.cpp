// Compares single entries of the Jacobian with finite differences.
#include <map>

#include <spool/transforms/detail/checker/jacobian.h>

namespace spool::detail {
namespace {

Coordinates unit_seed(const Baseline& baseline, std::size_t y, std::size_t row) {
  Coordinates seed(baseline.seeds[y].size());
  seed[row] = 1;
  return seed;
}

/// A typical entry of a variable's columns, and its noise, in the least noisy output.
struct Typical {
  Typical(const Baseline& baseline, std::size_t x) {
    for (const std::size_t y : baseline.outputs) {
      const Coordinates& gradient = baseline.gradients[y][x];
      const double own_slope = norm_of(gradient) / std::sqrt(gradient.size());
      const double own_noise = norm_of(baseline.noise[y]) / std::sqrt(baseline.noise[y].size());
      if (own_slope == 0 || own_noise / own_slope >= noise / slope) continue;
      slope = own_slope;
      noise = own_noise;
    }
    // If every gradient is 0, assume a relative noise of one machine epsilon.
    if (slope == 0) slope = noise / (baseline.precision.epsilon * baseline.sizes[x]);
  }

  double slope = 0;
  double noise = 1;
};

/// The derivatives of every output by one coordinate, which share their calls of the function.
class Column {
 public:
  Column(const Baseline& baseline, std::size_t x, std::size_t column, const Typical& typical)
      : baseline_(baseline),
        direction_{x, column, {1}},
        steps_(baseline.steps_along(direction_, typical.slope, typical.noise)),
        tolerance_(baseline.tolerance(x, 1)) {
    tolerance_.is_total = baseline.options.atol && baseline.options.rtol;
  }

  /// `gradient` is the tape's for that row. Without `is_thorough` there is no verdict.
  Comparison compare_row(std::size_t y, std::size_t row, const Coordinates& gradient,
                         bool is_thorough) {
    const auto sample_at = [&](double distance) -> Sample {
      const Evaluation& there = evaluation(distance);
      if (there.values.empty()) return {NAN, baseline_.noise[y][row]};
      const double value = there.values[y][row];
      return {value - baseline_.subject.values()[y][row] - there.rounding.dot(gradient),
              baseline_.noise_at(y, row, value)};
    };
    const auto derivative_at = [&](double distance) {
      return baseline_.derivative_at(direction_, distance, y, unit_seed(baseline_, y, row));
    };
    const double analytic = gradient[direction_.first];
    const double noise = std::max(sample_at(steps_.first).noise, sample_at(-steps_.first).noise);
    const double goal = std::max(tolerance_.at(analytic), 8 * noise / steps_.first);
    const Claim claim{analytic, sample_at, derivative_at, steps_, tolerance_, goal};
    return is_thorough ? compare(claim) : compare_at_step(claim, steps_.first);
  }

 private:
  const Evaluation& evaluation(double distance) {
    const auto [place, is_new] = evaluations_.try_emplace(distance);
    if (is_new) place->second = baseline_.evaluate(direction_, distance);
    return place->second;
  }

  const Baseline& baseline_;
  Direction direction_;
  Steps steps_;
  Tolerance tolerance_;
  std::map<double, Evaluation> evaluations_;
};

/// Sums up the comparisons of one block.
class Tally {
 public:
  void add(const Comparison& entry) {
    worst_uncertainty_ = std::max(worst_uncertainty_, entry.uncertainty());
    worst_resolution_ = std::max(worst_resolution_, entry.resolution());
    if (entry.analytic != 0 || entry.numeric != 0) known.push_back(entry);
  }

  void add_to(Evidence& evidence, const Baseline& baseline) const {
    double largest = 0;
    double total = 0;
    double total_uncertainty = 0;
    for (const Comparison& entry : known) {
      const double size = std::abs(entry.analytic);
      if (size == 0) continue;
      largest = std::max(largest, size);
      total += size;
      total_uncertainty += entry.uncertainty();
      evidence.scale_resolution = std::min(evidence.scale_resolution, entry.resolution() / size);
    }
    evidence.entry_resolution = std::min(evidence.entry_resolution, worst_resolution_);

    const GradcheckOptions& options = baseline.options;
    const bool meets_atol = options.atol && std::isfinite(worst_uncertainty_) &&
                            (options.rtol || worst_uncertainty_ <= *options.atol);
    const bool is_resolved = total_uncertainty < baseline.precision.max_scale_error * total &&
                             worst_uncertainty_ <= largest / 2;
    evidence.is_conclusive = evidence.is_conclusive || meets_atol || is_resolved;
  }

  std::vector<Comparison> known;

 private:
  double worst_uncertainty_ = 0;
  double worst_resolution_ = 0;
};

}  // namespace

Jacobian analytic_jacobian(const Baseline& baseline) {
  Jacobian jacobian(baseline.seeds.size());
  for (const std::size_t y : baseline.outputs) {
    for (std::size_t row = 0; row < baseline.seeds[y].size(); ++row) {
      jacobian[y].push_back(baseline.subject.pull_back(y, unit_seed(baseline, y, row)));
    }
  }
  return jacobian;
}

std::optional<Fault> compare_entries(const Baseline& baseline, const Jacobian& jacobian,
                                     std::size_t x, std::vector<Evidence>& evidence) {
  const Typical typical(baseline, x);
  std::vector<Tally> tallies(jacobian.size());
  std::optional<Fault> fault;
  for (std::size_t i = 0; i < baseline.subject.point()[x].size(); ++i) {
    Column column(baseline, x, i, typical);
    for (const std::size_t y : baseline.outputs) {
      for (std::size_t row = 0; row < jacobian[y].size(); ++row) {
        // Once one entry is proven wrong, the rest only help to explain it.
        const Comparison found = column.compare_row(y, row, jacobian[y][row][x], !fault);
        if (found.is_wrong) fault = Fault{{x, i, y, row}, found, std::nullopt, {}};
        tallies[y].add(found);
      }
    }
  }
  if (fault) {
    fault->known = std::move(tallies[fault->entry.output].known);
    return fault;
  }
  for (const std::size_t y : baseline.outputs) tallies[y].add_to(evidence[y], baseline);
  return std::nullopt;
}

Comparison compare_entry(const Baseline& baseline, const Entry& entry) {
  const auto [x, column, y, row] = entry;
  return Column(baseline, x, column, Typical(baseline, x))
      .compare_row(y, row, baseline.subject.pull_back(y, unit_seed(baseline, y, row))[x], true);
}

}  // namespace spool::detail
