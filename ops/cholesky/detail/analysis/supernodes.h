// Gathers the columns of a factor into supernodes, and finds the rows of their fronts.
#pragma once

#include <cstdint>
#include <vector>

#include <spool/ops/cholesky/detail/analysis/elimination.h>
#include <spool/ops/cholesky/detail/schedule.h>

namespace spool::detail {

/// The schedule has its own order of the columns, in which each supernode's are consecutive. Every
/// column still follows its descendants, so the factor is L with its rows and columns renamed.
struct Fronts {
  Indices positions;  ///< For each column, its position in the permutation.
  Indices node_of;    ///< For each column.
  Indices rows;       ///< Those below each supernode, ascending from its first_row.

  /// Which of the front's rows a row is, given that the front has it.
  std::int32_t row_in(const Supernode& node, std::int32_t row) const;
};

/// Gives the schedule its nodes, with their sizes, panels, rows and children, and its factor_size.
/// `graph` is numbered as the matrix is.
Fronts find_supernodes(const Graph& graph, const Elimination& elimination, Schedule& schedule);

}  // namespace spool::detail
