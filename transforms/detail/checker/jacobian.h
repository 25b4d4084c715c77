// Compares the tape's Jacobian with finite differences. A block of the Jacobian holds the
// derivatives of one output by one variable.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <spool/transforms/detail/checker/baseline.h>

namespace spool::detail {

/// One derivative: of a coordinate of an output, by a coordinate of a variable.
struct Entry {
  std::size_t variable = 0;
  std::size_t column = 0;
  std::size_t output = 0;
  std::size_t row = 0;
};

/// A block is wrong.
struct Fault {
  /// The entry to show. The error may be too thinly spread for any one entry to prove it.
  Entry entry;
  Comparison at_entry;
  /// The comparison along a direction that proved it, if no entry was needed.
  std::optional<Comparison> along_direction;
  /// All that is known of the block, apart from entries that are 0 on both sides.
  std::vector<Comparison> known;
};

/// How well a block that was not found wrong has been tested.
struct Evidence {
  /// The smallest errors that would have shown: in its scale, and in one entry.
  double scale_resolution = INFINITY;
  double entry_resolution = INFINITY;
  /// A gradient with the wrong scale, or with much of it missing, would have been found.
  bool is_conclusive = false;
  /// The output changed by no more than its rounding error.
  bool is_flat = false;
  /// The comparison that best explains an inconclusive result.
  Comparison limit;
};

struct DirectionalFindings {
  std::optional<Fault> fault;
  std::vector<Evidence> evidence;  ///< For each output.
};

/// Compares directional derivatives of every output by variable x.
DirectionalFindings compare_directions(const Baseline& baseline, std::size_t x);

/// By output, row and variable.
using Jacobian = std::vector<std::vector<std::vector<Coordinates>>>;

/// The tape's whole Jacobian, at the cost of a backward pass for each coordinate of each output.
Jacobian analytic_jacobian(const Baseline& baseline);
/// Compares each derivative by variable x. Unless one is wrong, updates `evidence`, which has an
/// element for each output.
std::optional<Fault> compare_entries(const Baseline& baseline, const Jacobian& jacobian,
                                     std::size_t x, std::vector<Evidence>& evidence);
Comparison compare_entry(const Baseline& baseline, const Entry& entry);

}  // namespace spool::detail
