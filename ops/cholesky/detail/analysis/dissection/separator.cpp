// Two searches complement each other. A level of a breadth-first search is cheap to find, and on a
// regular grid it runs along a diagonal, which has fewer vertices than a plane between the axes.
// The multilevel search costs several times as much, and is better on irregular graphs.
#include <spool/ops/cholesky/detail/analysis/dissection/separator.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <spool/core/cpu/parallel.h>

namespace spool::detail {
namespace {

using Candidates = std::vector<Bisection>;

/// Keeps the cheapest, in order. Those of equal cost are taken for duplicates.
void keep_best(Candidates& candidates, std::size_t count) {
  std::ranges::stable_sort(candidates, {}, &Bisection::cost);
  candidates.erase(std::ranges::unique(candidates, {}, &Bisection::cost).begin(), candidates.end());
  candidates.resize(std::min(count, candidates.size()));
}

Bisection best_of(Candidates candidates) {
  return std::move(*std::ranges::min_element(candidates, {}, &Bisection::cost));
}

Bisection projected(const Bisection& coarse, const WeightedGraph& fine,
                    const Clustering& clusters) {
  Scratch<Bisection::Part> parts(fine.size());
  for (std::int32_t v = 0; v < fine.size(); ++v) parts[v] = coarse.part_of[clusters.cluster_of[v]];
  return {fine, std::move(parts)};
}

/// Contracts the graph again and again, bisects the coarsest from several roots, and refines the
/// results on the way back. The finer a graph is, the fewer of them stay in the running.
Bisection multilevel_bisection(const WeightedGraph& graph, std::int32_t roots, bool from_last) {
  constexpr std::int32_t coarsest_size = 100;
  const std::int64_t most_weight = 3 * graph.total_weight / coarsest_size;
  std::vector<WeightedGraph> coarser;
  std::vector<Clustering> clusterings;
  const auto coarsest = [&]() -> const WeightedGraph& {
    return coarser.empty() ? graph : coarser.back();
  };
  while (coarsest().size() > coarsest_size) {
    Clustering clusters = heavy_edge_clusters(coarsest(), most_weight, from_last);
    if (clusters.count > 0.85 * coarsest().size()) break;
    coarser.push_back(contract(coarsest(), clusters));
    clusterings.push_back(std::move(clusters));
  }

  Candidates candidates;
  for (std::int64_t i = 0; i < roots; ++i) {
    const LevelStructure levels(coarsest(), i * (coarsest().size() - 1) / (roots - 1));
    refine(coarsest(), candidates.emplace_back(bisect_at_level(coarsest(), levels)));
  }
  for (; !clusterings.empty(); clusterings.pop_back()) {
    coarser.pop_back();
    keep_best(candidates, std::min(graph.size() / coarsest().size(), roots / 2));
    for (Bisection& candidate : candidates) {
      candidate = projected(candidate, coarsest(), clusterings.back());
      refine(coarsest(), candidate);
    }
  }
  return best_of(std::move(candidates));
}

/// What there is to gain, for each edge that a search must visit: the separator becomes a dense
/// block, whose factorisation takes time in proportion to the cube of its size.
double stakes_of(const Bisection& bisection, const AdjacencyLists& graph) {
  const double size = bisection.weights[Bisection::separator];
  return size * size * size / graph.total_degree();
}

/// Whether no vertex has over twice the mean degree, as on a grid.
bool is_regular(const AdjacencyLists& graph) {
  const std::int64_t most = 2 * graph.total_degree() / graph.size();
  for (std::int32_t vertex = 0; vertex < graph.size(); ++vertex) {
    if (graph.degree(vertex) > most) return false;
  }
  return true;
}

}  // namespace

Bisection find_separator(const WeightedGraph& graph, const LevelStructure& levels) {
  // The stakes from which each further effort pays, as measured on meshes in two and three
  // dimensions.
  constexpr double for_second_root = 0.05;
  constexpr double for_multilevel = 2;
  constexpr double for_multilevel_if_regular = 16;
  constexpr double for_two_multilevels = 1000;

  Bisection level = bisect_at_level(graph, levels);
  if (stakes_of(level, graph) > for_second_root) {
    Bisection other = bisect_at_level(graph, LevelStructure(graph, levels.farthest()));
    if (other.cost() < level.cost()) level = std::move(other);
  }
  refine(graph, level);
  const double stakes = stakes_of(level, graph);
  if (stakes <= for_multilevel || (stakes <= for_multilevel_if_regular && is_regular(graph))) {
    return level;
  }

  const bool is_thorough = stakes > for_two_multilevels;
  Candidates candidates(is_thorough ? 2 : 1);
  parallel_for_each(std::ssize(candidates), 16 * graph.total_degree(), [&](std::int64_t i) {
    candidates[i] = multilevel_bisection(graph, is_thorough ? 8 : 3, /*from_last=*/i == 1);
  });
  candidates.push_back(std::move(level));
  return best_of(std::move(candidates));
}

}  // namespace spool::detail
