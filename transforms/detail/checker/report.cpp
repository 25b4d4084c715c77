#include <algorithm>

#include <spool/core/check.h>
#include <spool/transforms/detail/checker/report.h>

namespace spool::detail {
namespace {

using Comparisons = std::vector<Comparison>;

/// Most comparisons behind a guess are single differences, whose error leaves out truncation.
double margin(const Comparison& entry) { return 4 * entry.allowed(); }

bool is_repeatable(const Subject& subject) { return subject.evaluate() == subject.values(); }

template <class Adjust>
bool agree_after(const Comparisons& known, Adjust adjust) {
  return std::ranges::all_of(known, [&](const Comparison& entry) {
    return std::abs(adjust(entry.analytic, entry.numeric) - entry.numeric) <= margin(entry);
  });
}

bool is_scaled_by(const Comparisons& known, double factor) {
  return agree_after(known, [&](double analytic, double /*numeric*/) { return analytic / factor; });
}

/// The ratio of analytic to numeric where it is known best.
double likeliest_factor(const Comparisons& known) {
  const Comparison best = std::ranges::max(known, {}, [](const Comparison& entry) {
    return std::isfinite(entry.error) ? std::abs(entry.numeric) / entry.allowed() : 0;
  });
  return best.analytic / best.numeric;
}

bool is_permuted(Comparisons known) {
  const auto is_known = [](const Comparison& entry) { return std::isfinite(entry.gap()); };
  if (!std::ranges::all_of(known, is_known)) return false;
  Comparisons by_analytic = known;
  std::ranges::sort(by_analytic, {}, &Comparison::analytic);
  std::ranges::sort(known, {}, &Comparison::numeric);
  return std::ranges::equal(by_analytic, known, [](const Comparison& a, const Comparison& n) {
    return std::abs(a.analytic - n.numeric) <= margin(n);
  });
}

/// Enough digits to tell the factor from 1.
std::string describe_factor(double factor) {
  const double digits = std::clamp(2 - std::floor(std::log10(std::abs(factor - 1))), 4.0, 9.0);
  return fmt::format("{:.{}g}", factor, static_cast<int>(digits));
}

std::string likely_cause(const Subject& subject, const Fault& fault) {
  const Comparison& proof = fault.along_direction.value_or(fault.at_entry);
  const Comparisons& known = fault.known;
  if (!std::isfinite(proof.analytic)) {
    return "backward gives NaN or infinity; look for 0 / 0 or 0 * inf";
  }
  if (!is_repeatable(subject)) {
    return "the function gives different results for the same inputs and random state";
  }
  if (proof.gap() <= proof.error) {
    return proof.is_smooth ? "rounding: the tolerance is below the error of a finite difference"
                           : "the function is not smooth here";
  }
  if (std::ranges::all_of(known, [](const Comparison& entry) { return entry.analytic == 0; })) {
    return "no gradient reaches this input; a term is missing, or the graph is cut";
  }
  if (is_scaled_by(known, -1)) return "the sign is wrong";
  const bool has_complex = is_complex(subject.variables()[fault.entry.variable].dtype()) ||
                           is_complex(subject.outputs()[fault.entry.output].dtype());
  const auto with_right_sign = [](double a, double n) { return std::copysign(a, n); };
  if (has_complex &&
      agree_after(fault.along_direction ? Comparisons{fault.at_entry} : known, with_right_sign) &&
      fault.at_entry.is_wrong) {
    return "only signs differ; a conjugate is missing, or one too many";
  }
  if (const double factor = likeliest_factor(known); is_scaled_by(known, factor)) {
    return fmt::format("the gradient is {} times what it should be", describe_factor(factor));
  }
  if (!fault.along_direction && is_permuted(known)) {
    return "the right values are in the wrong places; look for a transpose or an index";
  }
  return "the backward formula does not match the forward one";
}

std::string describe_values(const Comparison& values, double allowed) {
  return fmt::format(
      "  analytic: {:.9g}\n  numeric:  {:.9g} (step {:.3g}; they may differ by {:.3g})",
      values.analytic, values.numeric, values.step, allowed);
}

}  // namespace

std::string describe_fault(const Baseline& baseline, const Names& names, const Fault& fault) {
  const Subject& subject = baseline.subject;
  const auto [x, column, y, row] = fault.entry;
  const Comparison& at_entry = fault.at_entry;
  const std::string entry =
      fmt::format("{}, element {}, by {}, element {}", names.outputs[y],
                  describe_coordinate(subject.outputs()[y], row), names.variables[x],
                  describe_coordinate(subject.variables()[x], column));
  const std::string cause = likely_cause(subject, fault);

  if (!at_entry.is_wrong) {
    return fmt::format(
        "the derivative of {} by {} is wrong along a direction\n{}\n"
        "  no one entry shows it; the likeliest is {}: {:.6g} for {:.6g}\n  likely cause: {}",
        names.outputs[y], names.variables[x],
        describe_values(*fault.along_direction, fault.along_direction->allowed()), entry,
        at_entry.analytic, at_entry.numeric, cause);
  }
  const auto wrong = std::ranges::count_if(fault.known, [](const Comparison& other) {
    return other.is_wrong || other.gap() > margin(other);
  });
  const std::string extent =
      fault.along_direction
          ? "found along a direction; other entries may be wrong too"
          : fmt::format("{} of the {} derivatives of this output by this input are wrong", wrong,
                        subject.point()[x].size() * subject.values()[y].size());
  const bool is_total = baseline.options.atol && baseline.options.rtol;
  return fmt::format("the derivative of {}, is wrong\n{}\n  {}\n  likely cause: {}", entry,
                     describe_values(at_entry, is_total ? at_entry.tolerance : at_entry.allowed()),
                     extent, cause);
}

std::string describe_inconclusive(const Baseline& baseline, const Names& names, std::size_t x,
                                  std::size_t y, const Evidence& evidence) {
  const Comparison& limit = evidence.limit;
  std::string cause;
  if (!std::isfinite(limit.error)) {
    cause =
        "the function is not finite one step away, or the step is too small to change this input; "
        "move the input, or set another step";
  } else if (!is_repeatable(baseline.subject)) {
    cause = "the function gives different results for the same inputs and random state";
  } else if (!limit.is_smooth) {
    cause = "the function is not smooth here; move the input off the kink";
  } else {
    cause = fmt::format(
        "rounding in {}: the output reaches {:.3g} and is off by up to {:.2g}, which hides its "
        "change; use a wider dtype, or leave out constants and larger terms",
        baseline.precision.dtype, largest_magnitude(baseline.subject.values()[y]),
        largest_magnitude(baseline.noise[y]));
  }
  return fmt::format(
      "finite differences are too coarse to test the derivative of {} by {}; along a "
      "direction\n{}\n  likely cause: {}",
      names.outputs[y], names.variables[x], describe_values(limit, limit.allowed()), cause);
}

std::string describe_resolution(const GradcheckResolution& resolution) {
  std::string text = fmt::format(
      "the smallest error that it could have seen is {:.2g} in one derivative", resolution.entry);
  if (resolution.scale == 0 || !std::isfinite(resolution.scale)) return text;
  return text + fmt::format(", or {:.2g} of a whole gradient", resolution.scale);
}

}  // namespace spool::detail
