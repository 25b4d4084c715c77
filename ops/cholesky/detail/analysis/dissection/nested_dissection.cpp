#include <spool/ops/cholesky/detail/analysis/dissection/nested_dissection.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <utility>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/ops/cholesky/detail/analysis/dissection/leaf.h>
#include <spool/ops/cholesky/detail/analysis/dissection/separator.h>
#include <spool/ops/cholesky/detail/analysis/dissection/work_list.h>

namespace spool::detail {
namespace {

/// Larger leaves have no more fill, but make the elimination tree taller.
constexpr std::int32_t small_leaf = 64;
/// Pieces above this size are shared among the threads.
constexpr std::int32_t small_piece = 2048;

/// A range of the permutation that holds the right vertices, but not yet in the right order.
struct Piece {
  std::span<std::int32_t> vertices;
  /// The subgraph on them, numbered as they now lie. A leaf has none.
  WeightedGraph graph = {};

  std::int64_t size() const { return std::ssize(vertices); }
  bool is_leaf() const { return graph.starts.empty(); }
};

using Pieces = std::vector<Piece>;

/// Puts `vertices[order[i]]` at i.
void rearrange(std::span<std::int32_t> vertices, IndexSpan order) {
  const Scratch<std::int32_t> before(vertices.begin(), vertices.end());
  for (std::size_t i = 0; i < order.size(); ++i) vertices[i] = before[order[i]];
}

WeightedGraph weighted_subgraph(const WeightedGraph& graph, IndexSpan vertices, IndexSpan labels) {
  WeightedGraph result{induced_subgraph(graph, vertices, labels),
                       Scratch<std::int32_t>(vertices.size())};
  for (std::size_t i = 0; i < vertices.size(); ++i) {
    result.total_weight += result.weights[i] = graph.weights[vertices[i]];
  }
  return result;
}

/// Pieces write only to their own ranges, so the order in which they are done changes nothing.
class Dissector {
 public:
  explicit Dissector(const WeightedGraph& whole) : whole_(whole) {}

  Indices run() const {
    Indices permutation = identity_permutation(whole_.size());
    Pieces pieces = without_dense_rows(permutation);
    // While there is one piece, the threads are free for the loops inside its step.
    while (pieces.size() == 1) pieces = step(pieces.front());
    const std::int64_t threads = threads_for(32 * (whole_.size() + whole_.total_degree()));
    run_work_list(std::move(pieces), threads, [&](Piece piece) {
      return piece.size() > small_piece ? step(piece) : finish(std::move(piece));
    });
    return permutation;
  }

 private:
  /// A dense row would be in the first separator anyway, and it hides the distances in the rest.
  Pieces without_dense_rows(std::span<std::int32_t> vertices) const {
    const double size = whole_.size();
    const double most_degree = 10 * std::max(std::sqrt(size), whole_.total_degree() / size);
    Scratch<std::int32_t> order(vertices.begin(), vertices.end());
    const auto dense = std::ranges::stable_partition(
        order, [&](std::int32_t vertex) { return whole_.degree(vertex) <= most_degree; });
    return split(whole_, vertices, order,
                 {0, static_cast<std::int32_t>(dense.begin() - order.begin())});
  }

  /// A small piece stays on one thread, and in its cache.
  Pieces finish(Piece piece) const {
    for (Pieces stack = step(piece); !stack.empty();) {
      piece = std::move(stack.back());
      stack.pop_back();
      std::ranges::move(step(piece), std::back_inserter(stack));
    }
    return {};
  }

  /// Orders some or all of a piece, and returns what is left.
  Pieces step(const Piece& piece) const {
    if (!piece.is_leaf()) {
      const LevelStructure levels(piece.graph, 0);
      if (std::ssize(levels.order) < piece.size()) return split_components(piece);
      const Bisection bisection = find_separator(piece.graph, levels);
      // Every step must take off a fixed share, or the time could be quadratic.
      const auto [left, right, separator] = bisection.weights;
      if (std::min(left, right) > 0 && std::max(left, right) <= 0.95 * piece.graph.total_weight) {
        return split_sides(piece, bisection, levels.order);
      }
    }
    rearrange(piece.vertices, order_leaf(whole_, piece.vertices));
    return {};
  }

  /// Small components share a leaf.
  Pieces split_components(const Piece& piece) const {
    const ClusterMembers components(connected_components(piece.graph));
    Indices bounds = {0};
    for (std::size_t c = 1; c + 1 < components.starts.size(); ++c) {
      if (components.starts[c + 1] - bounds.back() > small_leaf) {
        bounds.push_back(components.starts[c]);
      }
    }
    bounds.push_back(piece.graph.size());
    return split(piece.graph, piece.vertices, components.vertices, bounds);
  }

  /// Each side keeps the order of a breadth-first search, which puts neighbours close in memory.
  Pieces split_sides(const Piece& piece, const Bisection& bisection, IndexSpan search_order) const {
    const auto on_left =
        static_cast<std::int32_t>(std::ranges::count(bisection.part_of, Bisection::left));
    const auto on_sides =
        static_cast<std::int32_t>(piece.size() - std::ssize(bisection.separator_vertices));
    const Indices bounds = {0, on_left, on_sides};
    Indices next = bounds;
    Scratch<std::int32_t> order(piece.size());
    for (const std::int32_t vertex : search_order) {
      order[next[bisection.part_of[vertex]]++] = vertex;
    }
    return split(piece.graph, piece.vertices, order, bounds);
  }

  /// Rearranges the vertices by `order`, and makes a piece of each range between two bounds. No
  /// edge may join two of those. The vertices after the last bound are in their final places.
  Pieces split(const WeightedGraph& graph, std::span<std::int32_t> vertices, IndexSpan order,
               const Indices& bounds) const {
    rearrange(vertices, order);
    Pieces pieces(bounds.size() - 1);
    Scratch<std::int32_t> labels(order.size());
    for (const std::int32_t vertex : order.subspan(bounds.back())) labels[vertex] = -1;
    const std::int64_t cost = graph.total_degree() / std::ssize(pieces);
    parallel_for_each(std::ssize(pieces), cost, [&](std::int64_t p) {
      const std::int32_t size = bounds[p + 1] - bounds[p];
      pieces[p].vertices = vertices.subspan(bounds[p], size);
      if (size <= small_leaf) return;
      const IndexSpan own = order.subspan(bounds[p], size);
      for (std::int32_t i = 0; i < size; ++i) labels[own[i]] = i;
      pieces[p].graph = weighted_subgraph(graph, own, labels);
    });
    return pieces;
  }

  const WeightedGraph& whole_;
};

}  // namespace

Indices nested_dissection(const AdjacencyLists& graph) {
  WeightedGraph compressed{graph, Scratch<std::int32_t>(graph.size(), 1), graph.size()};
  const Clustering clusters = indistinguishable_vertices(graph);
  if (clusters.count > 0.95 * graph.size()) return Dissector(compressed).run();

  compressed = contract(compressed, clusters);
  const ClusterMembers members(clusters);
  Indices permutation;
  permutation.reserve(graph.size());
  for (const std::int32_t cluster : Dissector(compressed).run()) {
    std::ranges::copy(members.of(cluster), std::back_inserter(permutation));
  }
  return permutation;
}

}  // namespace spool::detail
