// Compares single entries of the Jacobian with finite differences.
#pragma once

#include <spool/transforms/detail/checker/baseline.h>
#include <spool/transforms/detail/checker/findings.h>

namespace spool::detail {

/// The tape's whole Jacobian, at the cost of a backward pass for each coordinate of each output.
class FullComparison {
 public:
  explicit FullComparison(const Baseline& baseline);

  /// Compares each derivative by one variable. Unless one is wrong, adds what that showed to the
  /// evidence, which has an element for each output.
  std::optional<Fault> compare_entries(std::size_t x, std::vector<Evidence>& evidence) const;

 private:
  const Baseline& baseline_;
  /// By output, row and variable.
  std::vector<std::vector<std::vector<Coordinates>>> rows_;
};

Comparison compare_entry(const Baseline& baseline, const Entry& entry);

}  // namespace spool::detail
