// The ordering of a piece that is dissected no further.
#pragma once

#include <spool/ops/cholesky/detail/analysis/graph.h>

namespace spool::detail {

/// Orders some vertices of a graph by minimum degree, given that their other neighbours come later.
/// Returns a permutation of the indices into `vertices`. Its cost does not depend on the rest of
/// the graph.
Indices order_leaf(const AdjacencyLists& graph, IndexSpan vertices);

}  // namespace spool::detail
