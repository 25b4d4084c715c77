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

Elimination eliminate(const Graph& graph, Indices permutation);

/// The place of each node of a forest in a postorder, which takes the roots in their order. Parents
/// must have higher numbers than their children.
Indices postorder_ranks(const Indices& parent);

}  // namespace spool::detail
