// Tests a claimed derivative of a function of one number, by finite differences that estimate their
// own error.
//
// No one step suits every function: rounding spoils a small step, and curvature and kinks spoil a
// large one. So a central difference that agrees with the claim is enough, but one that disagrees
// starts a search over steps, with Richardson extrapolation at each.
#pragma once

#include <algorithm>
#include <cmath>

#include <spool/core/function_ref.h>

namespace spool::detail {

/// The function's value at some distance from the point.
struct Sample {
  double change;  ///< From its value at the point. NaN if it has no value there.
  double noise;   ///< A bound on the rounding error of one value.
};

struct Steps {
  double least;
  double first;
  double most;  ///< No sample is further away.
};

struct Tolerance {
  double atol = 0;
  double rtol = 0;
  /// `rtol` applies to this where the derivative is smaller.
  double least_size = 0;
  /// Whether the error of the finite difference must fit inside this, instead of being added.
  bool is_total = false;

  double at(double derivative) const {
    return atol + rtol * std::max(least_size, std::abs(derivative));
  }
};

struct Claim {
  double derivative;
  /// It is called many times with the same distance, so it should cache its results.
  FunctionRef<Sample(double distance)> sample_at;
  /// What the source of the claim gives for the derivative at another point, or NaN.
  FunctionRef<double(double distance)> derivative_at;
  Steps steps;
  Tolerance tolerance;
  /// The search ends at an estimate that agrees with the claim and has no more error than this.
  double goal;
};

struct Comparison {
  double analytic = 0;
  double numeric = 0;
  /// How far rounding, curvature and kinks may have put `numeric` from a right `analytic`.
  double error = INFINITY;
  double tolerance = 0;
  double step = 0;
  /// The function changed by no more than its rounding error.
  bool is_flat = false;
  /// False if no step reduced the error to that of rounding, as at a kink.
  bool is_smooth = true;
  bool is_wrong = false;

  double gap() const {
    return std::isnan(analytic - numeric) ? INFINITY : std::abs(analytic - numeric);
  }
  double allowed() const { return error + tolerance; }
  /// How far `analytic` may be beyond the tolerance without being found wrong.
  double uncertainty() const { return error + std::max(0.0, gap() - tolerance); }
  /// The smallest change in `analytic` that would have shown, whatever its sign.
  double resolution() const { return allowed() + gap(); }
};

/// The claim is wrong only if no numerical error can explain the gap. Otherwise `error` says how
/// well it was tested.
Comparison compare(const Claim& claim);
/// One central difference, whose error counts rounding only. It gives no verdict.
Comparison compare_at_step(const Claim& claim, double step);

/// Of five values at equal distances. It cancels what is smooth, and multiplies the variance of
/// independent errors by 70.
inline double fourth_difference(const double* values) {
  return values[0] - 4 * values[1] + 6 * values[2] - 4 * values[3] + values[4];
}

}  // namespace spool::detail
