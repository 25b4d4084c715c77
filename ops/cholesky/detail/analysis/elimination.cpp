#include <spool/ops/cholesky/detail/analysis/elimination.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include <spool/core/cpu/parallel.h>
#include <spool/ops/cholesky/detail/analysis/parallel_invoke.h>

namespace spool::detail {
namespace {

/// The graph in the order of elimination, with each vertex's earlier neighbours listed first.
class OrderedGraph {
 public:
  OrderedGraph(const AdjacencyLists& graph, IndexSpan permutation)
      : bounds_(2 * permutation.size() + 1), neighbours_(graph.total_degree()) {
    Scratch<std::int32_t> position;
    const auto find_bounds = [&] {
      bounds_[0] = 0;
      for (std::int64_t i = 0; i < graph.size(); ++i) {
        bounds_[2 * i + 2] = bounds_[2 * i] + graph.degree(permutation[i]);
      }
    };
    parallel_invoke(graph.size(), find_bounds,
                    [&] { position = inverse_permutation(permutation); });
    parallel_for_each(graph.size(), graph.cost_of_vertex(), [&](std::int64_t i) {
      std::int64_t front = bounds_[2 * i];
      std::int64_t back = bounds_[2 * i + 2] - 1;
      for (const std::int32_t other : graph.of(permutation, i)) {
        const std::int32_t j = neighbours_[front] = neighbours_[back] = position[other];
        const std::int64_t is_earlier = j < i ? 1 : 0;
        front += is_earlier;
        back -= 1 - is_earlier;
      }
      bounds_[2 * i + 1] = front;
    });
  }

  std::int32_t size() const { return static_cast<std::int32_t>(bounds_.size() / 2); }
  IndexSpan earlier(std::int64_t i) const { return list(2 * i); }
  IndexSpan later(std::int64_t i) const { return list(2 * i + 1); }

 private:
  IndexSpan list(std::int64_t at) const {
    return {neighbours_.data() + bounds_[at], neighbours_.data() + bounds_[at + 1]};
  }

  Scratch<std::int64_t> bounds_;
  Scratch<std::int32_t> neighbours_;
};

/// Liu's algorithm: each vertex becomes the parent of the root of each earlier neighbour's tree.
Indices elimination_tree(const OrderedGraph& graph) {
  Indices parent(graph.size(), -1);
  Scratch<std::int32_t> shortcut(graph.size());
  for (std::int32_t i = 0; i < graph.size(); ++i) {
    shortcut[i] = i;
    for (std::int32_t j : graph.earlier(i)) {
      for (std::int32_t next; (next = std::exchange(shortcut[j], i)) != i; j = next) {
        if (next == j) parent[j] = i;
      }
    }
  }
  return parent;
}

/// The nodes in a postorder that keeps siblings in their order.
Scratch<std::int32_t> postorder(IndexSpan parent) {
  const auto count = static_cast<std::int32_t>(parent.size());
  // First the size of each subtree, and then the end of the places that are left for its children.
  Scratch<std::int32_t> room(count, 1);
  for (std::int32_t node = 0; node < count; ++node) {
    if (parent[node] >= 0) room[parent[node]] += room[node];
  }
  Scratch<std::int32_t> order(count);
  std::int32_t room_for_roots = count;
  for (std::int32_t node = count - 1; node >= 0; --node) {
    std::int32_t& end = parent[node] < 0 ? room_for_roots : room[parent[node]];
    const std::int32_t place = end - 1;
    end -= std::exchange(room[node], place);
    order[place] = node;
  }
  return order;
}

/// Gilbert, Ng and Peyton's algorithm. Row i of L is the union of the paths from i's neighbours up
/// to i. Put +1 at each neighbour, -1 where its path meets that of the one before it in postorder,
/// and -1 above i: then the sum over a column's subtree is 1 if the row has that column, or else 0.
Indices column_counts(const OrderedGraph& graph, const Indices& parent) {
  Indices counts(graph.size());
  Scratch<std::int32_t> last_neighbour(graph.size(), -1);
  // Leads from a visited vertex to its lowest ancestor that is not finished.
  Scratch<std::int32_t> link(graph.size());
  std::iota(link.begin(), link.end(), 0);
  const auto start_path = [&](std::int32_t row, std::int32_t from) {
    ++counts[from];
    std::int32_t meeting = std::exchange(last_neighbour[row], from);
    if (meeting < 0) return;
    while (link[meeting] != meeting) meeting = link[meeting] = link[link[meeting]];
    --counts[meeting];
  };

  for (const std::int32_t j : postorder(parent)) {
    // The diagonal starts a path only at a leaf; elsewhere the row's other paths end there.
    counts[j] += last_neighbour[j] < 0 ? 1 : 0;
    for (const std::int32_t i : graph.later(j)) start_path(i, j);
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

Elimination eliminate(const AdjacencyLists& graph, Indices permutation) {
  const OrderedGraph in_order(graph, permutation);
  Indices parent = elimination_tree(in_order);
  Indices counts = column_counts(in_order, parent);
  return {std::move(permutation), std::move(parent), std::move(counts)};
}

// Rose, Tarjan and Lueker's test: the first of a vertex's later neighbours has all the others too.
bool is_naturally_perfect(const AdjacencyLists& graph) {
  std::atomic<bool> is_perfect = true;
  parallel_for(graph.size(), 4 * graph.cost_of_vertex(), [&](std::int32_t begin, std::int32_t end) {
    for (std::int32_t vertex = begin; vertex < end && is_perfect; ++vertex) {
      const IndexSpan neighbours = graph.of(vertex);
      const auto parent = std::ranges::upper_bound(neighbours, vertex);
      if (parent == neighbours.end()) continue;
      const auto is_shared = [of_parent = graph.of(*parent)](std::int32_t other) {
        return std::ranges::binary_search(of_parent, other);
      };
      if (!std::all_of(parent + 1, neighbours.end(), is_shared)) is_perfect = false;
    }
  });
  return is_perfect;
}

Elimination eliminate_perfectly(const AdjacencyLists& graph, Indices permutation) {
  const Scratch<std::int32_t> position = inverse_permutation(permutation);
  Elimination result{std::move(permutation), Indices(graph.size()), Indices(graph.size())};
  parallel_for_each(graph.size(), graph.cost_of_vertex(), [&](std::int32_t vertex) {
    const std::int32_t j = position[vertex];
    std::int32_t parent = INT32_MAX;
    std::int32_t count = 1;
    for (const std::int32_t other : graph.of(vertex)) {
      const std::int32_t i = position[other];
      parent = std::min(parent, i > j ? i : INT32_MAX);
      count += i > j ? 1 : 0;
    }
    result.parent[j] = count > 1 ? parent : -1;
    result.counts[j] = count;
  });
  return result;
}

Scratch<std::int32_t> node_depths(IndexSpan parent) {
  Scratch<std::int32_t> depths(parent.size());
  for (auto node = std::ssize(parent) - 1; node >= 0; --node) {
    depths[node] = parent[node] < 0 ? 1 : depths[parent[node]] + 1;
  }
  return depths;
}

std::int32_t forest_height(IndexSpan parent) {
  return parent.empty() ? 0 : std::ranges::max(node_depths(parent));
}

}  // namespace spool::detail
