// Undirected graphs as adjacency lists, and permutations of their vertices.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <spool/ops/cholesky/detail/analysis/scratch.h>

namespace spool::detail {

using Indices = std::vector<std::int32_t>;
using IndexSpan = std::span<const std::int32_t>;

Indices identity_permutation(std::int32_t size);
Scratch<std::int32_t> inverse_permutation(IndexSpan permutation);

/// Both ends of an edge list it, once each. No vertex is its own neighbour.
struct AdjacencyLists {
  Scratch<std::int64_t> starts;
  Scratch<std::int32_t> neighbours;

  std::int32_t size() const { return static_cast<std::int32_t>(starts.size()) - 1; }
  /// Twice the number of edges.
  std::int64_t total_degree() const { return starts.back(); }
  /// That of visiting a vertex's neighbours, for parallel_for.
  std::int64_t cost_of_vertex() const { return 4 + total_degree() / std::ssize(starts); }
  std::int64_t degree(std::int32_t vertex) const { return starts[vertex + 1] - starts[vertex]; }
  /// The neighbours of `order[i]`, in a loop over i. It prefetches for the turns to come.
  IndexSpan of(IndexSpan order, std::size_t i) const {
    constexpr std::size_t ahead = 8;
    __builtin_prefetch(starts.data() + order[std::min(i + 2 * ahead, order.size() - 1)]);
    __builtin_prefetch(neighbours.data() + starts[order[std::min(i + ahead, order.size() - 1)]]);
    return of(order[i]);
  }
  IndexSpan of(std::int32_t vertex) const {
    return {neighbours.data() + starts[vertex], neighbours.data() + starts[vertex + 1]};
  }
};

/// The subgraph whose vertex i is `vertices[i]`. `labels` has that i for each of them, and -1 for
/// their other neighbours.
AdjacencyLists induced_subgraph(const AdjacencyLists& graph, IndexSpan vertices, IndexSpan labels);

}  // namespace spool::detail
