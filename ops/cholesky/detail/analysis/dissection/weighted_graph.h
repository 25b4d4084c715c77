// Graphs whose vertices stand for several rows, and their contraction into smaller ones.
#pragma once

#include <cstdint>

#include <spool/ops/cholesky/detail/analysis/graph.h>

namespace spool::detail {

struct WeightedGraph : AdjacencyLists {
  Scratch<std::int32_t> weights;  ///< How many rows each vertex stands for.
  std::int64_t total_weight = 0;
  /// Beside `neighbours`: how many edges each stands for. Empty if that is 1 throughout.
  Scratch<float> edge_weights = {};
};

/// A partition of the vertices into clusters, which are numbered from 0.
struct Clustering {
  Scratch<std::int32_t> cluster_of;
  std::int32_t count = 0;
};

/// The vertices of each cluster, as consecutive ranges of one array.
struct ClusterMembers {
  explicit ClusterMembers(const Clustering& clustering);

  IndexSpan of(std::int32_t cluster) const {
    return {vertices.data() + starts[cluster], vertices.data() + starts[cluster + 1]};
  }

  Scratch<std::int32_t> starts;
  Scratch<std::int32_t> vertices;
};

/// Joins indistinguishable vertices: neighbours that have the same other neighbours, such as the
/// unknowns at one node of a mesh. No ordering gains by parting them.
Clustering indistinguishable_vertices(const AdjacencyLists& graph);

/// Joins each vertex to a neighbour, preferring heavy edges and light clusters. No cluster grows
/// past `most_weight`. The vertices choose in turn, from the first or from the last.
Clustering heavy_edge_clusters(const WeightedGraph& graph, std::int64_t most_weight,
                               bool from_last);

/// The quotient graph, which has a vertex for each cluster.
WeightedGraph contract(const WeightedGraph& graph, const Clustering& clustering);

}  // namespace spool::detail
