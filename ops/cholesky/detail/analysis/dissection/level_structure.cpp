#include <spool/ops/cholesky/detail/analysis/dissection/level_structure.h>

#include <algorithm>
#include <cstddef>
#include <limits>
#include <utility>

namespace spool::detail {
namespace {

/// Lists the root's component in `queue`, which needs a spare element, and returns its size.
/// `distances` must be -1 throughout that component.
std::int32_t search(const AdjacencyLists& graph, std::int32_t root, std::int32_t* queue,
                    std::int32_t* distances) {
  queue[0] = root;
  distances[root] = 0;
  std::int32_t end = 1;
  for (std::int32_t i = 0; i < end; ++i) {
    const std::uint32_t next = distances[queue[i]] + 1;
    for (const std::int32_t other : graph.of(queue[i])) {
      // Whether a vertex is new is unpredictable, so this has no branch.
      const std::uint32_t known = distances[other];
      distances[other] = std::min(known, next);
      queue[end] = other;
      end += known >> 31;
    }
  }
  return end;
}

}  // namespace

LevelStructure::LevelStructure(const AdjacencyLists& graph, std::int32_t root)
    : order(std::size_t{1} + graph.size()), distances(graph.size(), -1) {
  order.resize(search(graph, root, order.data(), distances.data()));
}

Clustering connected_components(const AdjacencyLists& graph) {
  Scratch<std::int32_t> queue(std::size_t{1} + graph.size());
  Scratch<std::int32_t> distances(graph.size(), -1);
  Clustering components{Scratch<std::int32_t>(graph.size())};
  for (std::int32_t root = 0; root < graph.size(); ++root) {
    if (distances[root] >= 0) continue;
    const std::int32_t size = search(graph, root, queue.data(), distances.data());
    for (std::int32_t i = 0; i < size; ++i) components.cluster_of[queue[i]] = components.count;
    ++components.count;
  }
  return components;
}

Bisection bisect_at_level(const WeightedGraph& graph, const LevelStructure& levels) {
  Scratch<std::int32_t> level_weights(std::size_t{1} + levels.depth(), 0);
  for (std::int32_t v = 0; v < graph.size(); ++v) {
    level_weights[levels.distances[v]] += graph.weights[v];
  }

  std::int32_t best = levels.depth();
  double best_cost = std::numeric_limits<double>::infinity();
  std::int64_t before = 0;
  for (std::int32_t level = 0; level < levels.depth(); ++level) {
    const std::int64_t own = level_weights[level];
    const double cost = Bisection::cost_of({before, graph.total_weight - before - own, own});
    if (cost < best_cost) {
      best = level;
      best_cost = cost;
    }
    before += own;
  }

  Scratch<Bisection::Part> parts(graph.size());
  std::ranges::transform(levels.distances, parts.begin(), [best](std::int32_t level) {
    if (level == best) return Bisection::separator;
    return level < best ? Bisection::left : Bisection::right;
  });
  return {graph, std::move(parts)};
}

}  // namespace spool::detail
