// Checks that need no finite differences: two ways to compute one thing must agree.
#pragma once

#include <optional>
#include <string>

#include <spool/transforms/detail/checker/baseline.h>
#include <spool/transforms/detail/checker/report.h>

namespace spool::detail {

/// Each returns what is wrong, if anything.
class Consistency {
 public:
  using Problem = std::optional<std::string>;

  Consistency(const Baseline& baseline, const Names& names) : baseline_(baseline), names_(names) {}

  /// A second backward pass gives the same bits.
  Problem check_repetition() const;
  /// Strides change neither the outputs nor the gradients. The function's exceptions pass through.
  Problem check_strided_inputs() const;
  Problem check_strided_gradients() const;
  /// Backward is linear in its seed.
  Problem check_linearity() const;
  /// A pass with create_graph gives the same gradients.
  Problem check_recorded_pass() const;

 private:
  /// One way to compute the gradients of an output.
  struct Variant {
    Strided strided = Strided::nothing;
    double seed_factor = 1;
    bool create_graph = false;

    std::vector<Coordinates> pull_back(const Subject& subject, std::size_t y,
                                       Coordinates seed) const;
  };

  /// `subject` was recorded with the variant's strides.
  Problem compare_gradients(const Subject& subject, const Variant& variant, const char* what) const;
  std::string describe_gradient(std::size_t y, std::size_t x, std::size_t column, const char* what,
                                double other) const;
  /// For results of which `largest` is the largest, and whose rounding is about `noise`.
  double allowed(double largest, double noise) const;

  const Baseline& baseline_;
  const Names& names_;
};

}  // namespace spool::detail
