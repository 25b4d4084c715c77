#include <spool/train/optim/line_search.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace spool::detail {
namespace {

/// The minimum of the cubic through two probes, kept within [least, most], or the middle of that
/// range if there is none.
double cubic_minimum(const Probe& a, const Probe& b, double least, double most) {
  const auto [near, far] = a.distance <= b.distance ? std::pair(&a, &b) : std::pair(&b, &a);
  const double width = far->distance - near->distance;
  const double bend = near->slope + far->slope - 3 * (far->loss - near->loss) / width;
  const double root = std::sqrt(bend * bend - near->slope * far->slope);
  const double minimum =
      far->distance - width * ((far->slope + root - bend) / (far->slope - near->slope + 2 * root));
  return std::isnan(minimum) ? (least + most) / 2 : std::min(std::max(minimum, least), most);
}

class Search {
 public:
  Search(FunctionRef<Probe(double)> probe_at, const Probe& start, const SearchLimits& limits)
      : probe_at_(probe_at), start_(start), limits_(limits) {}

  /// The bracketing phase: lengthens the step until it meets both conditions, or an interval is
  /// known to hold a step that does.
  Probe bracket(double guess) {
    Probe behind = start_;
    Probe ahead = probe_at_(guess);
    while (probes_ < limits_.probes) {
      if (!meets_armijo(ahead) || (probes_ > 1 && ahead.loss >= behind.loss)) {
        return zoom(behind, ahead);
      }
      if (meets_curvature(ahead)) return ahead;
      if (ahead.slope >= 0) return zoom(behind, ahead);
      const double least = ahead.distance + 0.01 * (ahead.distance - behind.distance);
      behind =
          std::exchange(ahead, probe(cubic_minimum(behind, ahead, least, 10 * ahead.distance)));
    }
    return is_lower(ahead, start_) ? ahead : start_;
  }

 private:
  /// The zoom phase: shrinks the interval between two probes.
  Probe zoom(Probe best, Probe other) {
    if (is_lower(other, best)) std::swap(best, other);
    bool was_at_edge = false;
    while (probes_ < limits_.probes) {
      const double least = std::min(best.distance, other.distance);
      const double most = std::max(best.distance, other.distance);
      if (most - least < limits_.resolution) break;

      // Guesses close to an end shrink the interval too slowly, so two in a row are not allowed.
      const double margin = 0.1 * (most - least);
      double guess = cubic_minimum(best, other, least, most);
      const double clearance = std::min(most - guess, guess - least);
      const bool is_pushed_in = clearance < margin && (was_at_edge || clearance <= 0);
      if (is_pushed_in) guess = std::clamp(guess, least + margin, most - margin);
      was_at_edge = clearance < margin && !is_pushed_in;

      Probe inside = probe(guess);
      if (!meets_armijo(inside) || inside.loss >= best.loss) {
        other = std::move(inside);
        if (is_lower(other, best)) std::swap(best, other);
      } else if (meets_curvature(inside)) {
        return inside;
      } else {
        if (inside.slope * (other.distance - best.distance) >= 0) other = best;
        best = std::move(inside);
      }
    }
    return best;
  }

  Probe probe(double distance) {
    ++probes_;
    return probe_at_(distance);
  }

  static bool is_lower(const Probe& a, const Probe& b) {
    return std::isfinite(a.loss) && a.loss < b.loss;
  }
  bool meets_armijo(const Probe& at) const {
    return std::isfinite(at.loss) && at.loss <= start_.loss + 1e-4 * at.distance * start_.slope;
  }
  bool meets_curvature(const Probe& at) const { return std::abs(at.slope) <= -0.9 * start_.slope; }

  FunctionRef<Probe(double)> probe_at_;
  const Probe& start_;
  SearchLimits limits_;
  std::int64_t probes_ = 0;
};

}  // namespace

Probe strong_wolfe_search(FunctionRef<Probe(double)> probe_at, const Probe& start, double guess,
                          const SearchLimits& limits) {
  return Search(probe_at, start, limits).bracket(guess);
}

}  // namespace spool::detail
