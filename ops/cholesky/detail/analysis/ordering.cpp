#include <suitesparse/amd.h>

#include <spool/core/check.h>
#include <spool/core/cpu/parallel.h>
#include <spool/ops/cholesky/detail/analysis/analysis.h>
#include <spool/ops/cholesky/detail/analysis/metis_ordering.h>

namespace spool::detail {
namespace {

Indices amd_ordering(const Graph& graph) {
  const std::vector<std::int64_t> neighbours(graph.neighbours.begin(), graph.neighbours.end());
  std::vector<std::int64_t> permutation(graph.size());
  const auto status = amd_l_order(graph.size(), graph.starts.data(), neighbours.data(),
                                  permutation.data(), nullptr, nullptr);
  if (status == AMD_OUT_OF_MEMORY) fail<OutOfMemory>("cholesky: AMD ran out of memory");
  if (status != AMD_OK) fail<Error>("cholesky: AMD failed with status {}", status);
  return {permutation.begin(), permutation.end()};
}

Indices cheapest_ordering(const Graph& graph) {
  // For each entry, METIS takes as long as some 40,000 of a factorisation's operations.
  constexpr double least_flops_for_metis = 1e4;
  Elimination best = eliminate(graph, identity_permutation(graph.size()));
  const auto consider = [&](Indices permutation) {
    Elimination other = eliminate(graph, std::move(permutation));
    if (other.flops() < best.flops()) best = std::move(other);
  };
  consider(amd_ordering(graph));
  if (best.flops() > least_flops_for_metis * graph.starts.back() && fits_metis(graph)) {
    consider(metis_ordering(graph));
  }
  return std::move(best.permutation);
}

Indices order_graph(const Graph& graph, Ordering ordering) {
  if (graph.neighbours.empty()) return identity_permutation(graph.size());
  if (ordering == Ordering::amd) return amd_ordering(graph);
  return ordering == Ordering::metis ? metis_ordering(graph) : cheapest_ordering(graph);
}

}  // namespace

Indices order_members(const HostPattern& pattern, Ordering ordering) {
  Indices stacked = identity_permutation(pattern.rows());
  if (ordering == Ordering::natural) return stacked;
  parallel_for(pattern.members, std::int64_t{256} * pattern.size, [&](auto begin, auto end) {
    for (auto member = static_cast<std::int32_t>(begin); member < end; ++member) {
      const Indices own = order_graph(graph_of(pattern, member, member + 1), ordering);
      const std::int32_t first = member * pattern.size;
      for (std::int32_t i = 0; i < pattern.size; ++i) stacked[first + i] = first + own[i];
    }
  });
  return stacked;
}

}  // namespace spool::detail
