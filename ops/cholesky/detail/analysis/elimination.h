// The elimination tree and the column counts of a factor, in nearly linear time.
#pragma once

#include <cstdint>

#include <spool/ops/cholesky/detail/analysis/graph.h>

namespace spool::detail {

/// All is indexed by position in the permutation, which is to say by column of L.
struct Elimination {
  Indices permutation;
  Indices parent;  ///< The elimination tree. A root has -1.
  Indices counts;  ///< With the diagonal.

  std::int64_t entries() const;
  double flops() const;
};

Elimination eliminate(const AdjacencyLists& graph, Indices permutation);

/// Whether the natural order causes no fill, as on a band. Each vertex must list its neighbours in
/// order. It stops at the first fill that it finds.
bool is_naturally_perfect(const AdjacencyLists& graph);

/// A quicker `eliminate`, for a permutation that is known to cause no fill.
Elimination eliminate_perfectly(const AdjacencyLists& graph, Indices permutation);

/// The number of nodes on the path from each node to its root. Parents must have higher numbers
/// than their children.
Scratch<std::int32_t> node_depths(IndexSpan parent);

/// The greatest of those.
std::int32_t forest_height(IndexSpan parent);

}  // namespace spool::detail
