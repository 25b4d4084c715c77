// What the checker measures at a point before it compares anything: the size of each variable, the
// rounding noise of each output, and the tape's gradients under random seeds.
#pragma once

#include <deque>
#include <optional>

#include <spool/core/dtype.h>
#include <spool/core/function_ref.h>
#include <spool/transforms/detail/checker/finite_difference.h>
#include <spool/transforms/detail/checker/subject.h>
#include <spool/transforms/gradcheck.h>

namespace spool::detail {

/// What the checker assumes of a floating dtype.
struct Precision {
  DType dtype;
  double epsilon;   ///< The gap between 1 and the next number.
  double smallest;  ///< The smallest positive number.
  /// A relative change in the inputs that changes how everything rounds, and little else.
  double jitter;
  /// The relative error that a right gradient is allowed beyond the rounding that was measured.
  double rtol;
  /// A check is inconclusive unless it knows a gradient's scale to within this relative error.
  double max_scale_error;
};

/// Random signs and sizes in [1/2, 1], so that no coordinate is given too little weight.
Coordinates random_weights(std::size_t count, std::uint64_t draw);
/// Both leave out the values that are not finite.
double largest_magnitude(const Coordinates& values);
double norm_of(const Coordinates& values);

/// The outputs at some distance from the point.
struct Evaluation {
  std::vector<Coordinates> values;  ///< Empty if the function threw.
  Direction rounding;               ///< As in Perturbation.
};

/// In what follows, x is the position of a variable and y that of an output.
class Baseline {
 public:
  Baseline(const Subject& checked, const GradcheckOptions& settings);

  /// Whether `test` holds at each of several points that differ from this one by little more than
  /// rounding. It is given the subject there, and seeds that differ as little.
  using Test = FunctionRef<bool(const Subject&, const std::vector<Coordinates>& seeds)>;
  bool holds_despite_rounding(Test test) const;

  /// The steps along a direction in which the function has about this `slope` and this `noise`.
  Steps steps_along(const Direction& direction, double slope, double noise) const;
  /// For a derivative that is the sum of `terms` entries of the Jacobian.
  Tolerance tolerance(std::size_t x, double terms) const;

  /// A step may leave the function's domain, so these two catch its exceptions.
  Evaluation evaluate(const Direction& direction, double distance) const;
  double derivative_at(const Direction& direction, double distance, std::size_t y,
                       const Coordinates& seed) const;
  /// A bound on the rounding error of a coordinate of an output, where it has this value.
  double noise_at(std::size_t y, std::size_t row, double value) const;

  const Subject& subject;
  const GradcheckOptions& options;
  /// Of the least precise dtype among the variables and outputs.
  const Precision& precision;
  /// The positions of the variables and outputs that have coordinates.
  std::vector<std::size_t> variables;
  std::vector<std::size_t> outputs;
  /// The median magnitude of each variable's nonzero coordinates, or 1.
  std::vector<double> sizes;
  /// By variable: a random direction that moves each coordinate by about its own size, so that a
  /// short step changes no sign.
  std::vector<Direction> relative_directions;
  std::vector<Coordinates> seeds;                   ///< By output.
  std::vector<std::vector<Coordinates>> gradients;  ///< By output, and then by variable.
  std::vector<Coordinates> noise;                   ///< By output.

 private:
  /// Moves every variable along its relative direction, until the result is destroyed.
  std::deque<Perturbation> jitter_by(double amount) const;
  void measure_noise();
  double jitter_within_step(double jitter) const;
};

}  // namespace spool::detail
