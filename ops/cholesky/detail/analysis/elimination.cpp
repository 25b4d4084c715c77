#include <spool/ops/cholesky/detail/analysis/elimination.h>

#include <numeric>
#include <utility>

namespace spool::detail {
namespace {

/// Liu's algorithm: each vertex becomes the parent of the root of each earlier neighbour's tree.
Indices elimination_tree(const Graph& graph) {
  Indices parent(graph.size(), -1);
  Indices shortcut(graph.size(), -1);
  for (std::int32_t i = 0; i < graph.size(); ++i) {
    for (std::int32_t j : graph.of(i)) {
      while (j >= 0 && j < i) {
        if (shortcut[j] < 0) parent[j] = i;
        j = std::exchange(shortcut[j], i);
      }
    }
  }
  return parent;
}

/// Gilbert, Ng and Peyton's algorithm. Row i of L is the union of the paths from i's neighbours up
/// to i. Put +1 at each neighbour, -1 where its path meets that of the one before it in postorder,
/// and -1 above i: then the sum over a column's subtree is 1 if the row has that column, or else 0.
Indices column_counts(const Graph& graph, const Indices& parent) {
  Indices counts(graph.size());
  Indices last_neighbour(graph.size(), -1);
  // Leads from a visited vertex to its lowest ancestor that is not finished.
  Indices link = identity_permutation(graph.size());
  const auto start_path = [&](std::int32_t row, std::int32_t from) {
    ++counts[from];
    std::int32_t meeting = std::exchange(last_neighbour[row], from);
    if (meeting < 0) return;
    while (link[meeting] != meeting) meeting = link[meeting] = link[link[meeting]];
    --counts[meeting];
  };

  for (const std::int32_t j : inverse_permutation(postorder_ranks(parent))) {
    start_path(j, j);
    for (const std::int32_t i : graph.of(j)) {
      if (i > j) start_path(i, j);
    }
    if (parent[j] < 0) continue;
    --counts[parent[j]];
    link[j] = parent[j];
  }
  for (std::int32_t j = 0; j < graph.size(); ++j) {
    if (parent[j] >= 0) counts[parent[j]] += counts[j];
  }
  return counts;
}

}  // namespace

std::int64_t Elimination::entries() const {
  return std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
}

double Elimination::flops() const {
  double total = 0;
  for (const double count : counts) total += count * count;
  return total;
}

Elimination eliminate(const Graph& graph, Indices permutation) {
  const Graph in_order = permuted(graph, permutation);
  Indices parent = elimination_tree(in_order);
  Indices counts = column_counts(in_order, parent);
  return {std::move(permutation), std::move(parent), std::move(counts)};
}

Indices postorder_ranks(const Indices& parent) {
  const auto count = static_cast<std::int32_t>(parent.size());
  Indices sizes(count, 1);
  // The largest child comes last, so that a long chain with small branches becomes one task.
  Indices largest_child(count, -1);
  for (std::int32_t node = 0; node < count; ++node) {
    if (parent[node] < 0) continue;
    sizes[parent[node]] += sizes[node];
    std::int32_t& largest = largest_child[parent[node]];
    if (largest < 0 || sizes[node] >= sizes[largest]) largest = node;
  }

  // From the top down, each node's children divide the ranks below its own.
  Indices ranks(count);
  Indices end_of_free(count);
  std::int32_t end_of_roots = count;
  for (std::int32_t node = count - 1; node >= 0; --node) {
    const std::int32_t above = parent[node];
    if (above >= 0 && largest_child[above] == node) {
      ranks[node] = ranks[above] - 1;
    } else {
      std::int32_t& end = above < 0 ? end_of_roots : end_of_free[above];
      ranks[node] = end - 1;
      end -= sizes[node];
    }
    end_of_free[node] = ranks[node] - (largest_child[node] < 0 ? 0 : sizes[largest_child[node]]);
  }
  return ranks;
}

}  // namespace spool::detail
