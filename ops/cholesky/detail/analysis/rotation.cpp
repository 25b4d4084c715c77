// Call the longest path the trunk. Once its branches are eliminated, each row of L that is left has
// entries in one interval of the trunk's columns, which ends at its diagonal. Such rows can be
// eliminated with no fill in the order in which their intervals end, and just as well in the
// reverse of that in which they start. The first half takes the one order, and the rest the other.
#include <spool/ops/cholesky/detail/analysis/rotation.h>

#include <algorithm>
#include <cstdint>
#include <numeric>

#include <spool/core/cpu/parallel.h>

namespace spool::detail {

Indices from_both_ends(const AdjacencyLists& graph, const Elimination& elimination) {
  const Indices& parent = elimination.parent;
  const Indices& vertex_at = elimination.permutation;
  const Scratch<std::int32_t> depths = node_depths(parent);
  const auto deepest = std::ranges::max_element(depths);
  const std::int32_t length = *deepest;

  // For each vertex, the place along the trunk at which its branch joins it. Other trees are
  // given the place past the root.
  Scratch<std::int32_t> trunk(length);
  Scratch<std::int32_t> joint(graph.size(), -1);
  for (std::int32_t place = 0, j = deepest - depths.begin(); j >= 0; j = parent[j], ++place) {
    joint[trunk[place] = vertex_at[j]] = place;
  }
  Indices permutation(graph.size());
  for (std::int32_t j = graph.size() - 1, end = graph.size() - length; j >= 0; --j) {
    if (joint[vertex_at[j]] >= 0) continue;
    joint[permutation[--end] = vertex_at[j]] = parent[j] < 0 ? length : joint[vertex_at[parent[j]]];
  }
  const std::int32_t half = length / 2;
  const auto rest = std::copy_n(trunk.begin(), half, permutation.end() - length);

  // A counting sort of the rest, by how far from the root their intervals start.
  const IndexSpan upper = IndexSpan(trunk).subspan(half);
  Scratch<std::int32_t> keys(upper.size());
  parallel_for_each(std::ssize(upper), graph.cost_of_vertex(), [&](std::int64_t i) {
    std::int32_t start = joint[upper[i]];
    for (const std::int32_t other : graph.of(upper, i)) start = std::min(start, joint[other]);
    keys[i] = length - 1 - start;
  });
  Scratch<std::int32_t> next(length, 0);
  for (const std::int32_t key : keys) ++next[key];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (auto i = std::ssize(upper) - 1; i >= 0; --i) rest[next[keys[i]]++] = upper[i];
  return permutation;
}

}  // namespace spool::detail
