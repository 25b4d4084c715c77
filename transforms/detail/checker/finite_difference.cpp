#include <array>
#include <deque>
#include <limits>

#include <spool/transforms/detail/checker/finite_difference.h>

namespace spool::detail {
namespace {

/// The central difference at one step.
struct Stencil {
  Stencil(const Claim& claim, double step) {
    const Sample above = claim.sample_at(step);
    const Sample below = claim.sample_at(-step);
    const double noise = std::max(above.noise, below.noise);
    slope = (above.change - below.change) / (2 * step);
    bend = (above.change + below.change) / step;
    rounding = noise / step;
    is_flat = std::abs(above.change) <= 3 * noise && std::abs(below.change) <= 3 * noise;
  }

  double slope;
  double bend;  ///< The slope on the right less that on the left.
  double rounding;
  bool is_flat;
};

Comparison estimate(const Claim& claim, double step, double slope, double error, bool is_flat) {
  const bool is_known = std::isfinite(slope) && std::isfinite(error);
  return {.analytic = claim.derivative,
          .numeric = slope,
          .error = is_known ? error : INFINITY,
          .tolerance = claim.tolerance.at(is_known ? slope : 0),
          .step = step,
          .is_flat = is_flat,
          .is_smooth = is_known};
}

bool agrees(const Claim& claim, const Comparison& found) {
  return std::isfinite(found.error) &&
         found.gap() <= (claim.tolerance.is_total ? found.tolerance : found.allowed());
}

/// Richardson extrapolation: a fourth-order estimate from the samples at 1, 2 and 4 steps.
struct Extrapolation {
  Extrapolation(const Claim& claim, double step) {
    const Stencil near(claim, step);
    const Stencil middle(claim, 2 * step);
    const Stencil far(claim, 4 * step);
    const double slope = (4 * near.slope - middle.slope) / 3;
    // Both parts vanish for a polynomial of degree 4. A kink close to the point shifts all central
    // differences alike, so only the even part shows it.
    const double odd = slope - (4 * middle.slope - far.slope) / 3;
    const double even = (near.bend - middle.bend / 2) - (middle.bend - far.bend / 2) / 8;
    truncation = 2 * std::abs(odd) + 1.5 * std::abs(even);
    rounding = 1.5 * near.rounding;
    result = estimate(claim, step, slope, std::max(truncation, rounding),
                      near.is_flat && middle.is_flat && far.is_flat);
  }

  double truncation;
  double rounding;
  Comparison result;
};

/// The estimate with the least error, among those that agree with all at smaller steps (Lepski's
/// rule). Far enough away, any bounded function seems to have a slope of exactly 0.
Comparison most_accurate(const std::deque<Extrapolation>& ladder) {
  Comparison best = ladder.front().result;
  double low = -std::numeric_limits<double>::infinity();
  double high = -low;
  for (const Extrapolation& rung : ladder) {
    if (!std::isfinite(rung.result.error)) break;
    low = std::max(low, rung.result.numeric - 2 * rung.result.error);
    high = std::min(high, rung.result.numeric + 2 * rung.result.error);
    if (low > high) break;
    if (rung.result.error < best.error) best = rung.result;
  }
  for (const Extrapolation& rung : ladder) {
    if (rung.truncation > 8 * rung.rounding && rung.truncation < 1.5 * best.error) {
      best.is_smooth = false;
    }
  }
  return best;
}

/// Halves the step until rounding would hide both the error and any disagreement with the claim,
/// and then doubles it for as long as rounding is what limits the accuracy.
Comparison search(const Claim& claim, double first_step) {
  std::deque<Extrapolation> ladder{{claim, first_step}};
  for (;;) {
    const Comparison best = most_accurate(ladder);
    const bool is_agreed = agrees(claim, best);
    if (is_agreed && best.error <= claim.goal) return best;
    const Extrapolation& bottom = ladder.front();
    const Extrapolation& top = ladder.back();
    if (bottom.result.step / 2 >= claim.steps.least &&
        2 * bottom.rounding < std::max(best.error, is_agreed ? 0 : best.gap())) {
      ladder.emplace_front(claim, bottom.result.step / 2);
    } else if (8 * top.result.step <= claim.steps.most && best.error > claim.goal &&
               (top.truncation <= 3 * top.rounding || top.result.step == best.step)) {
      ladder.emplace_back(claim, 2 * top.result.step);
    } else {
      return best;
    }
  }
}

/// The largest fourth difference of the claimed derivative around the point. It shows that
/// derivative's own rounding error, and each kink that a finite difference may have crossed. The
/// point itself is left out, so that a value which is wrong only there cannot hide its error.
double roughness(const Claim& claim, double step) {
  std::array<double, 8> slopes{};
  for (std::size_t i = 0; i < slopes.size(); ++i) {
    slopes[i] = claim.derivative_at((static_cast<double>(i) - 3.5) * step / 2);
  }
  double largest = 0;
  for (std::size_t i = 0; i + 4 < slopes.size(); ++i) {
    const double difference = fourth_difference(&slopes[i]);
    if (std::isfinite(difference)) largest = std::max(largest, std::abs(difference));
  }
  return largest;
}

/// `found` disagrees with the claim. The disagreement counts if the claim's roughness does not
/// explain it, and if a search over other steps finds the same.
Comparison confirm(const Claim& claim, Comparison found) {
  found.error += roughness(claim, found.step);
  if (agrees(claim, found)) return found;
  Comparison second = search(claim, 0.7 * found.step);
  if (agrees(claim, second)) return second;
  second.error += roughness(claim, second.step);
  found.error = std::max({found.error, second.error, 2 * std::abs(found.numeric - second.numeric)});
  found.is_wrong = found.gap() > found.allowed();
  return found;
}

}  // namespace

Comparison compare_at_step(const Claim& claim, double step) {
  const Stencil stencil(claim, step);
  return estimate(claim, step, stencil.slope, stencil.rounding, stencil.is_flat);
}

Comparison compare(const Claim& claim) {
  const Steps& steps = claim.steps;
  Comparison plain = compare_at_step(claim, steps.first);
  if (!std::isfinite(claim.derivative)) {
    plain.is_wrong = true;
    return plain;
  }
  if (steps.first < steps.least) return estimate(claim, steps.first, NAN, INFINITY, false);
  const bool is_agreed = agrees(claim, plain);
  if (is_agreed && (plain.error <= claim.goal || 4 * steps.first >= steps.most)) return plain;

  Comparison found =
      search(claim, is_agreed ? steps.first : std::max(steps.first / 4, steps.least));
  if (!agrees(claim, found) && std::isfinite(found.error)) {
    if (!claim.tolerance.is_total) return confirm(claim, found);
    found.is_wrong = true;
    return found;
  }
  return is_agreed && plain.error < found.error ? plain : found;
}

}  // namespace spool::detail
