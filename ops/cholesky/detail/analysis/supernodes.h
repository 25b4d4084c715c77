// Gathers the columns of a factor into supernodes, and finds the rows of their fronts.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <spool/ops/cholesky/detail/analysis/elimination.h>
#include <spool/ops/cholesky/detail/schedule.h>

namespace spool::detail {

/// The schedule has its own order of the columns, in which each supernode's are consecutive. Every
/// column still follows its descendants, so the factor is L with its rows and columns renamed.
struct Fronts {
  Indices positions;           ///< For each column, its position in the permutation.
  Indices node_of;             ///< For each column.
  Scratch<std::int32_t> rows;  ///< Those below each supernode, ascending from its first_row.

  /// Which of the front's rows a row is, given that the front has it.
  std::int32_t row_in(const Supernode& node, std::int32_t row) const {
    if (row < node.first_column + node.width) return row - node.first_column;
    // A binary search, whose branches would be unpredictable.
    const std::int32_t* const below = rows.data() + node.first_row;
    std::int32_t at = 0;
    for (std::int32_t count = node.below; count > 1; count -= count / 2) {
      at += below[at + count / 2] <= row ? count / 2 : 0;
    }
    return node.width + at;
  }
};

/// Gives the schedule its nodes, with their sizes, panels, rows and children, and its factor_size.
/// The result's `rows` are left for find_front_rows.
Fronts find_supernodes(const Elimination& elimination, Schedule& schedule);

/// Fills in the fronts' `rows`, and Schedule::rows_in_parent beside them. `graph` is numbered as
/// the matrix is, and `vertices` has its vertex for each column.
void find_front_rows(const AdjacencyLists& graph, IndexSpan vertices,
                     const std::vector<Supernode>& nodes, Fronts& fronts,
                     std::span<std::int32_t> rows_in_parent);

/// The height of the tree of supernodes that find_supernodes would make.
std::int32_t supernode_levels(const Elimination& elimination);

}  // namespace spool::detail
