#include <spool/ops/cholesky/detail/analysis/ordering.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include <spool/core/cpu/parallel.h>
#include <spool/ops/cholesky/detail/analysis/dissection/nested_dissection.h>
#include <spool/ops/cholesky/detail/analysis/minimum_degree.h>
#include <spool/ops/cholesky/detail/analysis/parallel_invoke.h>
#include <spool/ops/cholesky/detail/analysis/rotation.h>
#include <spool/ops/cholesky/detail/analysis/supernodes.h>

namespace spool::detail {
namespace {

Elimination natural_elimination(const AdjacencyLists& graph) {
  return eliminate(graph, identity_permutation(graph.size()));
}

/// The better of the two orderings that are quick to find.
Elimination natural_or_minimum_degree(const AdjacencyLists& graph) {
  if (is_naturally_perfect(graph)) {
    return eliminate_perfectly(graph, identity_permutation(graph.size()));
  }
  Indices by_degree;
  Elimination natural;
  parallel_invoke(
      8 * graph.total_degree(), [&] { by_degree = minimum_degree(graph); },
      [&] { natural = natural_elimination(graph); });
  Elimination other = eliminate(graph, std::move(by_degree));
  return std::move(other.flops() < natural.flops() ? other : natural);
}

bool has_fill(const AdjacencyLists& graph, const Elimination& elimination) {
  return elimination.entries() > graph.size() + graph.total_degree() / 2;
}

/// For each entry, nested dissection takes as long as some 10,000 of a factorisation's operations.
/// It tends to save a third of them or more, so from here on some 30 factorisations repay it.
///
/// The largest dense block does not count. Where that has nearly all the work, as with crossed
/// effects or a social network, the graph has no small separator.
bool has_work_to_save(const AdjacencyLists& graph, const Elimination& elimination) {
  const double block = std::ranges::max(elimination.counts);
  return elimination.flops() - block * block * block / 3 > 700.0 * graph.total_degree();
}

Elimination best_for_cpu(const AdjacencyLists& graph) {
  Elimination quick = natural_or_minimum_degree(graph);
  if (has_work_to_save(graph, quick)) {
    Elimination dissected = eliminate(graph, nested_dissection(graph));
    return std::move(dissected.flops() < quick.flops() ? dissected : quick);
  }

  // A long chain leaves nothing to do in parallel. From both ends two threads share it for free,
  // while more cuts would add half to its entries.
  constexpr std::int32_t long_chain = 20'000;
  if (graph.size() < long_chain) return quick;
  const std::int32_t height = forest_height(quick.parent);
  if (height < 0.75 * graph.size()) return quick;
  const auto analyze = has_fill(graph, quick) ? eliminate : eliminate_perfectly;
  Elimination twisted = analyze(graph, from_both_ends(graph, quick));
  return std::move(forest_height(twisted.parent) <= 0.75 * height ? twisted : quick);
}

/// A GPU takes the levels of supernodes one after another, with a few launches for each.
Elimination best_for_gpu(const AdjacencyLists& graph) {
  // An estimate: 20 microseconds, at a teraflop a second.
  constexpr double flops_per_level = 2e7;
  // Up to here a matrix is too small to spread over a GPU, whatever its tree.
  constexpr std::int32_t small_size = 1000;

  Elimination quick = natural_or_minimum_degree(graph);
  const bool has_work = has_work_to_save(graph, quick);
  if (!has_work && graph.size() <= small_size) return quick;
  const std::int32_t levels = supernode_levels(quick);
  if (!has_work && levels <= 2 * std::log2(graph.size())) return quick;
  Elimination dissected = eliminate(graph, nested_dissection(graph));
  const bool is_better = dissected.flops() + flops_per_level * supernode_levels(dissected) <
                         quick.flops() + flops_per_level * levels;
  return std::move(is_better ? dissected : quick);
}

Elimination order_graph(const AdjacencyLists& graph, Ordering ordering, Device device) {
  if (ordering == Ordering::natural || graph.neighbours.empty()) return natural_elimination(graph);
  if (ordering == Ordering::amd) return eliminate(graph, minimum_degree(graph));
  if (ordering == Ordering::metis) return eliminate(graph, nested_dissection(graph));
  return device.is_cpu() ? best_for_cpu(graph) : best_for_gpu(graph);
}

}  // namespace

Elimination order_members(const HostPattern& pattern, Ordering ordering, Device device) {
  if (pattern.members == 1) return order_graph(pattern.graph, ordering, device);

  Elimination stacked{Indices(pattern.rows()), Indices(pattern.rows()), Indices(pattern.rows())};
  const auto order_member = [&](std::int32_t member) {
    const Elimination own = order_graph(pattern.graph_of(member), ordering, device);
    const std::int32_t first = member * pattern.size;
    for (std::int32_t i = 0; i < pattern.size; ++i) {
      stacked.permutation[first + i] = first + own.permutation[i];
      stacked.parent[first + i] = own.parent[i] < 0 ? -1 : first + own.parent[i];
      stacked.counts[first + i] = own.counts[i];
    }
  };
  // A few dissections keep more threads busy in turn than side by side.
  if (ordering == Ordering::metis && pattern.members < available_threads() / 4) {
    for (std::int32_t member = 0; member < pattern.members; ++member) order_member(member);
  } else {
    parallel_for_each(pattern.members, std::int64_t{256} * pattern.size, order_member);
  }
  return stacked;
}

}  // namespace spool::detail
