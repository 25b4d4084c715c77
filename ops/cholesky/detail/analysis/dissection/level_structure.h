// Breadth-first search, whose levels are separators.
#pragma once

#include <cstdint>

#include <spool/ops/cholesky/detail/analysis/dissection/bisection.h>

namespace spool::detail {

/// The vertices that can be reached from a root, by their distance from it.
struct LevelStructure {
  LevelStructure(const AdjacencyLists& graph, std::int32_t root);

  std::int32_t farthest() const { return order.back(); }
  std::int32_t depth() const { return distances[farthest()]; }

  Scratch<std::int32_t> order;
  Scratch<std::int32_t> distances;  ///< For each vertex of the graph, or -1.
};

Clustering connected_components(const AdjacencyLists& graph);

/// The best of the levels of a connected graph, unrefined.
Bisection bisect_at_level(const WeightedGraph& graph, const LevelStructure& levels);

}  // namespace spool::detail
