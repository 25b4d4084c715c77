#include <spool/ops/cholesky/detail/analysis/dissection/weighted_graph.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <numeric>

#include <spool/core/cpu/parallel.h>

namespace spool::detail {
namespace {

/// Spreads a vertex over 64 bits, so that sums over different sets differ.
std::uint64_t scrambled(std::uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  return (x ^ x >> 32) * x;
}

float edge_weight(const WeightedGraph& graph, std::int64_t edge) {
  return graph.edge_weights.empty() ? 1 : graph.edge_weights[edge];
}

}  // namespace

ClusterMembers::ClusterMembers(const Clustering& clustering)
    : starts(std::size_t{1} + clustering.count, 0), vertices(clustering.cluster_of.size()) {
  for (const std::int32_t cluster : clustering.cluster_of) ++starts[cluster];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (auto vertex = static_cast<std::int32_t>(vertices.size()) - 1; vertex >= 0; --vertex) {
    vertices[--starts[clustering.cluster_of[vertex]]] = vertex;
  }
}

Clustering indistinguishable_vertices(const AdjacencyLists& graph) {
  // Equal hashes are taken for equal sets. A collision could only cost a little fill.
  Scratch<std::uint64_t> hashes(graph.size());
  parallel_for_each(graph.size(), graph.cost_of_vertex(), [&](std::int32_t vertex) {
    std::uint64_t hash = scrambled(vertex);
    for (const std::int32_t other : graph.of(vertex)) hash += scrambled(other);
    hashes[vertex] = hash;
  });

  Clustering result{Scratch<std::int32_t>(graph.size())};
  parallel_for_each(graph.size(), graph.cost_of_vertex(), [&](std::int32_t vertex) {
    std::int32_t first = vertex;
    for (const std::int32_t other : graph.of(vertex)) {
      if (hashes[other] == hashes[vertex]) first = std::min(first, other);
    }
    result.cluster_of[vertex] = first;
  });
  for (std::int32_t vertex = 0; vertex < graph.size(); ++vertex) {
    const std::int32_t first = result.cluster_of[vertex];
    result.cluster_of[vertex] = first == vertex ? result.count++ : result.cluster_of[first];
  }
  return result;
}

Clustering heavy_edge_clusters(const WeightedGraph& graph, std::int64_t most_weight,
                               bool from_last) {
  Clustering result{Scratch<std::int32_t>(graph.size(), -1)};
  Scratch<std::int32_t>& cluster_of = result.cluster_of;
  // A cluster's weight is kept at the vertex that was first chosen as a partner.
  Scratch<std::int32_t> leader(graph.size());
  std::iota(leader.begin(), leader.end(), 0);
  Scratch<std::int32_t> weights = graph.weights;

  for (std::int32_t turn = 0; turn < graph.size(); ++turn) {
    const std::int32_t vertex = from_last ? graph.size() - 1 - turn : turn;
    if (cluster_of[vertex] >= 0) continue;
    const std::int64_t room = most_weight - weights[vertex];
    // Ratings compare as their bits do. With the edge in the low bits, one maximum finds the first
    // of the best.
    const std::int64_t end = graph.starts[vertex + 1];
    std::uint64_t best_key = 0;
    for (std::int64_t e = graph.starts[vertex]; e < end; ++e) {
      const std::int32_t weight = weights[leader[graph.neighbours[e]]];
      const std::uint64_t rating = std::bit_cast<std::uint32_t>(edge_weight(graph, e) / weight);
      const std::uint64_t fits = weight <= room ? 1 : 0;
      best_key = std::max(best_key, (rating << 32 | (end - e)) * fits);
    }
    const std::int32_t best =
        best_key == 0 ? vertex : leader[graph.neighbours[end - (best_key & UINT32_MAX)]];
    if (cluster_of[best] < 0) cluster_of[best] = result.count++;
    if (best == vertex) continue;
    cluster_of[vertex] = cluster_of[best];
    leader[vertex] = best;
    weights[best] += weights[vertex];
  }
  return result;
}

WeightedGraph contract(const WeightedGraph& graph, const Clustering& clustering) {
  const ClusterMembers members(clustering);
  // The slot past the edges absorbs those inside a cluster.
  const std::int64_t inside = graph.total_degree();
  WeightedGraph result{
      {Scratch<std::int64_t>(std::size_t{1} + clustering.count), Scratch<std::int32_t>(inside + 1)},
      Scratch<std::int32_t>(clustering.count),
      graph.total_weight,
      Scratch<float>(inside + 1)};
  result.edge_weights[inside] = 0;
  // Where each cluster was last listed as a neighbour.
  Scratch<std::int64_t> slot_of(clustering.count, -1);
  std::int64_t count = 0;
  for (std::int32_t cluster = 0; cluster < clustering.count; ++cluster) {
    const std::int64_t start = result.starts[cluster] = count;
    std::int32_t weight = 0;
    slot_of[cluster] = inside;
    for (const std::int32_t vertex : members.of(cluster)) {
      weight += graph.weights[vertex];
      for (auto e = graph.starts[vertex], end = graph.starts[vertex + 1]; e < end; ++e) {
        // Whether a neighbour is new is unpredictable, so this has no branch.
        const std::int32_t other = clustering.cluster_of[graph.neighbours[e]];
        const std::int64_t is_new = slot_of[other] < start ? 1 : 0;
        const std::int64_t slot = slot_of[other] += (count - slot_of[other]) & -is_new;
        result.neighbours[count] = other;
        result.edge_weights[count] = 0;
        result.edge_weights[slot] += edge_weight(graph, e);
        count += is_new;
      }
    }
    slot_of[cluster] = -1;
    result.weights[cluster] = weight;
  }
  result.starts.back() = count;
  result.neighbours.resize(count);
  result.edge_weights.resize(count);
  return result;
}

}  // namespace spool::detail
