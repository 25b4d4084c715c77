// Approximate minimum degree orderings, from SuiteSparse's AMD and CAMD.
#pragma once

#include <cstdint>

#include <spool/ops/cholesky/detail/analysis/graph.h>

namespace spool::detail {

Indices minimum_degree(const AdjacencyLists& graph);

/// A permutation of the first `count` vertices. The others are their halo: they are eliminated
/// later, but count in the degrees.
Indices halo_minimum_degree(const AdjacencyLists& graph, std::int32_t count);

}  // namespace spool::detail
