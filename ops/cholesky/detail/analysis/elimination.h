// The shape of a factor, found in little more time than it takes to read the graph.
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

/// The size of each subtree of a forest in which parents have higher numbers than their children.
Indices subtree_sizes(const Indices& parent);

/// The place of each node of such a forest in a postorder, which takes the roots in their order.
Indices postorder_ranks(const Indices& parent, const Indices& sizes);

}  // namespace spool::detail
