// The function under a gradient check, seen as a map between lists of real numbers. The checker's
// arithmetic is done on the host in double, so it trusts none of the ops that it may be checking.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <spool/autograd/layout_trial.h>
#include <spool/core/tensor.h>
#include <spool/ops/create/random.h>

namespace spool::detail {

/// A tensor's elements in row-major order; a complex one gives its two parts in turn.
using Coordinates = std::vector<double>;

/// None for an unset tensor, or one that cannot have a gradient.
std::size_t coordinate_count(const Tensor& x);
/// The index of the element that holds a coordinate.
Shape element_index(const Tensor& x, std::size_t coordinate);
/// Such as "[1, 2]", or "[1, 2] (imaginary part)".
std::string describe_coordinate(const Tensor& x, std::size_t coordinate);
/// The nearest number that a coordinate of this dtype can hold.
double rounded_to(DType dtype, double value);

/// For each element of a Hermitian variable, its mirror image, or -1 if that is not stored.
using Mirrors = std::vector<std::int64_t>;

/// A change in one variable: `weights` for the coordinates from `first` on, and 0 for the rest.
struct Direction {
  std::size_t variable = 0;
  std::size_t first = 0;
  Coordinates weights;

  /// The dot product with a gradient for the whole variable.
  double dot(const Coordinates& gradient) const;
};

class Subject {
 public:
  struct Definition {
    std::function<std::vector<Tensor>(const std::vector<Tensor>&)> function;
    /// The function's arguments, of which the floating and complex ones are leaves.
    std::vector<Tensor> variables;
    /// Whether the function reaches the variables by itself, so that no others can stand in.
    bool is_captured = false;
    /// Every call starts from this.
    RandomState state;
    /// A variable that has mirrors is moved only by the Hermitian part of a direction.
    std::vector<Mirrors> mirrors;
  };

  /// Calls the function once, at the variables' present values, to record its graph.
  explicit Subject(Definition definition, Strided strided = Strided::nothing);

  const std::vector<Tensor>& variables() const { return definition_.variables; }
  const std::vector<Tensor>& outputs() const { return outputs_; }
  /// The coordinates of each variable and each output when the graph was recorded.
  const std::vector<Coordinates>& point() const { return point_; }
  const std::vector<Coordinates>& values() const { return values_; }

  /// The outputs of a new call, at the variables' present values.
  std::vector<Coordinates> evaluate() const;
  /// The tape's gradient for each variable, given one output's; zeros where none arrives.
  std::vector<Coordinates> pull_back(std::size_t output, const Coordinates& seed,
                                     bool create_graph = false) const;
  /// Forward mode's tangent of each output, from a new call. Throws NoDerivative if there is none.
  std::vector<Coordinates> push_forward(std::size_t variable, const Coordinates& tangent) const;

  /// The same function, recorded at the variables' present values.
  Subject recorded_again(Strided strided = Strided::nothing) const {
    return Subject(definition_, strided);
  }
  /// The function that maps the variables, and then one seed for each output, to the gradients.
  Subject gradient(const std::vector<Coordinates>& seeds) const;

 private:
  friend class Perturbation;

  std::vector<Tensor> call() const;

  Definition definition_;
  Strided strided_;
  std::vector<Tensor> outputs_;
  std::vector<Coordinates> point_;
  std::vector<Coordinates> values_;
};

/// Holds a variable at `distance` along a direction from the subject's point, until the end of the
/// scope. The tape is not told. A coordinate that is not finite stays as it is.
class Perturbation {
 public:
  Perturbation(const Subject& subject, const Direction& direction, double distance);
  Perturbation(const Perturbation&) = delete;
  Perturbation& operator=(const Perturbation&) = delete;
  ~Perturbation() noexcept(false);

  /// How much further the variable moved, by being rounded to its dtype.
  const Direction& rounding() const { return rounding_; }

 private:
  const Subject& subject_;
  Direction rounding_;
};

}  // namespace spool::detail
