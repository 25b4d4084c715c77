// Runs the checks of each order, and decides between passed, failed and inconclusive.
#include <exception>

#include <spool/core/check.h>
#include <spool/transforms/detail/checker/checker.h>
#include <spool/transforms/detail/checker/consistency.h>
#include <spool/transforms/detail/checker/jacobian.h>
#include <spool/transforms/detail/checker/report.h>
#include <spool/transforms/detail/checker/tangents.h>

namespace spool::detail {
namespace {

using Verdict = GradcheckResult::Verdict;
/// A failed or inconclusive result. Unset means that the check has passed so far.
using Rejection = std::optional<GradcheckResult>;

/// A full check that has found a fault along a direction still compares this many columns, since
/// the whole block explains it better.
constexpr std::size_t most_columns_to_explain = 1024;

/// The resolution and notes that a passing check reports, over all orders.
struct Summary {
  void add(const Evidence& evidence) {
    resolution.entry = std::max(resolution.entry, evidence.entry_resolution);
    // A gradient of zero has no scale.
    if (evidence.is_conclusive && std::isfinite(evidence.scale_resolution)) {
      resolution.scale = std::max(resolution.scale, evidence.scale_resolution);
    }
  }
  void note(const std::string& remark) {
    if (notes.find(remark) == std::string::npos) notes += "\n  " + remark;
  }

  GradcheckResolution resolution;
  std::string notes;
};

GradcheckResult failure(int order, std::string_view reason,
                        std::optional<GradientMismatch> entry = std::nullopt) {
  return {Verdict::failed, fmt::format("gradcheck failed at order {}: {}", order, reason),
          std::move(entry)};
}

std::optional<std::string> find_non_finite(const Subject& subject, const Names& names) {
  for (std::size_t y = 0; y < subject.values().size(); ++y) {
    const Coordinates& values = subject.values()[y];
    for (std::size_t row = 0; row < values.size(); ++row) {
      if (std::isfinite(values[row])) continue;
      return fmt::format("{} is not finite: element {} is {}", names.outputs[y],
                         describe_coordinate(subject.outputs()[y], row), values[row]);
    }
  }
  return std::nullopt;
}

/// Whether the tape gives 0 for a block, up to rounding noise.
bool is_zero_gradient(const Baseline& baseline, std::size_t x, std::size_t y) {
  const Coordinates& gradient = baseline.gradients[y][x];
  const double size = norm_of(gradient);
  const auto is_stable = [&](const Subject& near, const std::vector<Coordinates>& seeds) {
    Coordinates change = near.pull_back(y, seeds[y])[x];
    for (std::size_t i = 0; i < change.size(); ++i) change[i] -= gradient[i];
    return norm_of(change) < size / 4;
  };
  return size == 0 || !baseline.holds_despite_rounding(is_stable);
}

/// The checks of one order.
class Checker {
 public:
  Checker(const Baseline& baseline, int order, const Names& names, Summary& summary)
      : baseline_(baseline),
        options_(baseline.options),
        order_(order),
        names_(names),
        summary_(summary),
        evidence_(names.variables.size()) {}

  Rejection run() {
    if (order_ == 1 && (baseline_.variables.empty() || baseline_.outputs.empty())) {
      return failure(1, fmt::format("nothing to check: no {} holds floating or complex elements",
                                    baseline_.variables.empty() ? "input" : "output"));
    }
    const auto note = [&](const std::string& remark) { summary_.note(remark); };
    if (const auto problem = find_inconsistency(baseline_, names_, order_, note)) {
      return failure(order_, *problem);
    }
    for (const std::size_t x : baseline_.variables) {
      if (const std::optional<Fault> fault = compare(x)) return mismatch(baseline_, *fault, "");
    }
    Rejection undecided;
    for (const std::size_t x : baseline_.variables) {
      for (const std::size_t y : baseline_.outputs) {
        Rejection found = check_conclusive(x, y);
        if (found && !found->inconclusive()) return found;
        if (!undecided) undecided = std::move(found);
      }
    }
    if (undecided) return undecided;
    const auto problem = find_wrong_tangent(baseline_, names_, note);
    return problem ? Rejection(failure(order_, *problem)) : std::nullopt;
  }

 private:
  /// Compares the derivatives by one variable, and keeps the evidence.
  std::optional<Fault> compare(std::size_t x) {
    DirectionalFindings found = compare_directions(baseline_, x);
    evidence_[x] = std::move(found.evidence);
    if (options_.fast) return found.fault;
    // The user's `atol` applies to single entries, so only their comparison can fail the check.
    if (options_.atol) found.fault.reset();
    if (found.fault && baseline_.subject.point()[x].size() > most_columns_to_explain) {
      return found.fault;
    }
    if (!jacobian_) jacobian_ = analytic_jacobian(baseline_);
    const std::optional<Fault> entry = compare_entries(baseline_, *jacobian_, x, evidence_[x]);
    return entry ? entry : found.fault;
  }

  /// Decides whether a block in which nothing was found wrong has been tested well enough.
  Rejection check_conclusive(std::size_t x, std::size_t y) {
    const Evidence& evidence = evidence_[x][y];
    if (evidence.is_conclusive || is_constant(baseline_, evidence, x, y)) {
      summary_.add(evidence);
      return std::nullopt;
    }
    return check_nearby(x, y);
  }

  /// Whether the slope jumps at the point by an amount that matters for a gradient of that size.
  bool is_on_kink(std::size_t x, std::size_t y, double gradient_size) const {
    const Comparison& limit = evidence_[x][y].limit;
    return !limit.is_smooth && !(limit.error < gradient_size / 100) &&
           !(2 * limit.error < std::fmax(std::abs(limit.analytic), std::abs(limit.numeric)));
  }

  /// Whether the tape and the differences agree that an output does not depend on a variable.
  bool is_constant(const Baseline& baseline, const Evidence& evidence, std::size_t x,
                   std::size_t y) const {
    if (!evidence.is_flat || !is_zero_gradient(baseline, x, y)) return false;
    // If no derivative gives the output a scale, it may be a large constant plus a term that is
    // lost to rounding. It counts as constant only if a slope of 1 would have been plain to see.
    return order_ > 1 || evidence.limit.error < baseline.precision.max_scale_error / 10 ||
           std::ranges::any_of(
               baseline_.variables,
               [&](std::size_t other) { return evidence_[other][y].is_conclusive; });
  }

  /// At a minimum, a gradient is near 0 whatever its scale, and a kink close by blurs it. A point a
  /// little way off tests the same backward without those troubles.
  Rejection check_nearby(std::size_t x, std::size_t y) {
    const Direction& direction = baseline_.relative_directions[x];
    std::vector<double> distances{0.125};
    if (baseline_.sizes[x] < 0.5) distances.push_back(0.125 / baseline_.sizes[x]);
    if (options_.step) distances = {*options_.step / largest_magnitude(direction.weights)};

    for (const double distance : distances) {
      const Perturbation moved(baseline_.subject, direction, distance);
      try {
        const Subject subject = baseline_.subject.recorded_again();
        if (subject.values().size() != names_.outputs.size() || subject.values()[y].empty() ||
            find_non_finite(subject, names_)) {
          continue;
        }
        const Baseline nearby(subject, options_);
        const DirectionalFindings found = compare_directions(nearby, x);
        if (found.fault) return mismatch(nearby, *found.fault, "at a nearby point, ");
        const Evidence& evidence = found.evidence[y];
        if (!evidence.is_conclusive && !is_constant(nearby, evidence, x, y)) continue;
        if (is_on_kink(x, y, norm_of(nearby.gradients[y][x]))) break;
        summary_.add(evidence);
        summary_.note(fmt::format(
            "the gradient of {} is too small or too near a kink to test well here, so it was "
            "tested at a nearby point too",
            names_.variables[x]));
        return std::nullopt;
      } catch (const std::exception&) {
        break;  // The point is outside the function's domain.
      }
    }
    return inconclusive(x, y);
  }

  GradcheckResult inconclusive(std::size_t x, std::size_t y) const {
    const Evidence& evidence = evidence_[x][y];
    const GradcheckResolution resolution{evidence.entry_resolution, evidence.scale_resolution};
    return {Verdict::inconclusive,
            fmt::format("gradcheck cannot tell at order {}: {}\n  {}", order_,
                        describe_inconclusive(baseline_, names_, x, y, evidence),
                        describe_resolution(resolution)),
            std::nullopt, resolution};
  }

  GradcheckResult mismatch(const Baseline& baseline, const Fault& fault, const char* where) const {
    const auto [x, column, y, row] = fault.entry;
    return failure(
        order_, where + describe_fault(baseline, names_, fault),
        GradientMismatch{.order = order_,
                         .input = x,
                         .input_index = element_index(baseline.subject.variables()[x], column),
                         .output = y,
                         .output_index = element_index(baseline.subject.outputs()[y], row),
                         .analytic = fault.at_entry.analytic,
                         .numeric = fault.at_entry.numeric});
  }

  const Baseline& baseline_;
  const GradcheckOptions& options_;
  int order_;
  const Names& names_;
  Summary& summary_;
  std::optional<Jacobian> jacobian_;
  std::vector<std::vector<Evidence>> evidence_;  ///< By variable, and then by output.
};

std::vector<std::string> numbered(std::string_view noun, std::size_t count) {
  std::vector<std::string> names(count);
  for (std::size_t i = 0; i < count; ++i) names[i] = fmt::format("{} {}", noun, i);
  return names;
}

/// The names for Subject::gradient.
Names of_next_order(const Names& names) {
  Names next{names.variables, {}};
  for (const std::string& name : names.variables) next.outputs.push_back("the gradient of " + name);
  for (const std::string& name : names.outputs) next.variables.push_back("the seed of " + name);
  return next;
}

}  // namespace

GradcheckResult check_orders(Subject subject, const GradcheckOptions& options) {
  Names names{numbered("input", subject.variables().size()),
              numbered("output", subject.outputs().size())};
  Summary summary;
  for (int order = 1;; ++order) {
    if (const auto problem = find_non_finite(subject, names)) return failure(order, *problem);
    const Baseline baseline(subject, options);
    if (Rejection found = Checker(baseline, order, names, summary).run()) return *found;
    if (order == options.order) break;
    subject = subject.gradient(baseline.seeds);
    names = of_next_order(names);
  }
  return {Verdict::passed,
          fmt::format("gradcheck passed to order {}, {}\n  {}{}", options.order,
                      options.fast ? "along random directions" : "in full",
                      describe_resolution(summary.resolution), summary.notes),
          std::nullopt, summary.resolution};
}

}  // namespace spool::detail
