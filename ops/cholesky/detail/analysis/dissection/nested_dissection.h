// Nested dissection: a small set of vertices that separates the graph is ordered last, and the
// sides before it, each in the same way. Small pieces are left to minimum degree.
#pragma once

#include <spool/ops/cholesky/detail/analysis/graph.h>

namespace spool::detail {

/// Uses all the available threads, and gives a permutation that does not depend on how many there
/// are.
Indices nested_dissection(const AdjacencyLists& graph);

}  // namespace spool::detail
