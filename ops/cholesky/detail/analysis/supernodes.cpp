#include <spool/ops/cholesky/detail/analysis/supernodes.h>

#include <algorithm>
#include <utility>

namespace spool::detail {
namespace {

/// A connected part of the elimination tree, whose columns are all given the rows of its top one.
struct Group {
  double width;
  double below;
  double entries;  ///< Those that are not padding.

  double work() const { return front_work(width, below); }
  double padded_entries() const { return width * ((width + 1) / 2 + below); }
};

/// Relaxed supernode amalgamation. Padding costs arithmetic on zeros, but saves an extend-add. It
/// is also limited to save memory.
bool is_worth_merging(const Group& child, const Group& parent, const Group& both) {
  constexpr double free_zeros = 64;
  constexpr double most_growth = 1.25;
  const double added = both.padded_entries() - child.padded_entries() - parent.padded_entries();
  return added < 1 || (both.work() <= child.work() + parent.work() &&
                       both.padded_entries() <= most_growth * both.entries + free_zeros);
}

/// Whether each column is in the supernode of its parent. A column tries its children's groups
/// with the tallest first, since those need the least padding.
Scratch<std::uint8_t> merge_columns(const Elimination& elimination) {
  const Indices& parent = elimination.parent;
  const Indices& counts = elimination.counts;
  const auto count = static_cast<std::int32_t>(parent.size());
  Scratch<std::uint8_t> joins_parent(count, 0);
  Scratch<Group> groups(count);
  Scratch<std::int32_t> first_child(count, -1);
  Scratch<std::int32_t> next_sibling(count);
  Indices children;
  for (std::int32_t j = 0; j < count; ++j) {
    Group group{1, counts[j] - 1.0, 1.0 * counts[j]};
    const auto offer = [&](std::int32_t c) {
      const Group& child = groups[c];
      const Group both{child.width + group.width, group.below, child.entries + group.entries};
      if (!is_worth_merging(child, group, both)) return;
      joins_parent[c] = 1;
      group = both;
    };
    if (const std::int32_t first = first_child[j]; first >= 0 && next_sibling[first] < 0) {
      offer(first);
    } else if (first >= 0) {
      children.clear();
      for (std::int32_t c = first; c >= 0; c = next_sibling[c]) children.push_back(c);
      std::ranges::sort(children, std::ranges::greater(),
                        [&](std::int32_t c) { return std::int64_t{counts[c]} << 32 | c; });
      for (const std::int32_t c : children) offer(c);
    }
    groups[j] = group;
    if (parent[j] >= 0) next_sibling[j] = std::exchange(first_child[parent[j]], j);
  }
  return joins_parent;
}

/// The place of each node of a forest in a postorder, which takes the roots in their order.
Scratch<std::int32_t> postorder_ranks(IndexSpan parent) {
  const auto count = static_cast<std::int32_t>(parent.size());
  Scratch<std::int32_t> sizes(count, 1);
  // The largest child comes last, so that a long chain with small branches becomes one task.
  Scratch<std::int32_t> largest_child(count, -1);
  for (std::int32_t node = 0; node < count; ++node) {
    if (parent[node] < 0) continue;
    sizes[parent[node]] += sizes[node];
    std::int32_t& largest = largest_child[parent[node]];
    if (largest < 0 || sizes[node] >= sizes[largest]) largest = node;
  }

  // From the top down, each node's children divide the ranks below its own.
  Scratch<std::int32_t> ranks(count);
  Scratch<std::int32_t> end_of_free(count);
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

struct Forest {
  Scratch<std::int32_t> node_at;  ///< For each position in the permutation.
  Scratch<std::int32_t> parent;   ///< For each supernode.
};

/// The supernodes, numbered in postorder.
Forest supernode_forest(const Elimination& elimination) {
  const Scratch<std::uint8_t> joins_parent = merge_columns(elimination);
  auto count = static_cast<std::int32_t>(std::ranges::count(joins_parent, 0));
  Scratch<std::int32_t> node_at(joins_parent.size());
  Scratch<std::int32_t> parent(count);
  for (auto j = std::ssize(node_at) - 1; j >= 0; --j) {
    const std::int32_t above = elimination.parent[j] < 0 ? -1 : node_at[elimination.parent[j]];
    node_at[j] = joins_parent[j] ? above : --count;
    if (!joins_parent[j]) parent[count] = above;
  }

  const Scratch<std::int32_t> rank = postorder_ranks(parent);
  Forest forest{std::move(node_at), Scratch<std::int32_t>(parent.size())};
  for (std::int32_t& node : forest.node_at) node = rank[node];
  for (std::size_t s = 0; s < parent.size(); ++s) {
    forest.parent[rank[s]] = parent[s] < 0 ? -1 : rank[parent[s]];
  }
  return forest;
}

void lay_out_nodes(const Elimination& elimination, const Forest& forest, Schedule& schedule) {
  std::vector<Supernode>& nodes = schedule.nodes;
  Supernode childless{};
  childless.first_child = childless.next_sibling = -1;
  nodes.assign(forest.parent.size(), childless);
  for (std::size_t j = 0; j < forest.node_at.size(); ++j) {
    Supernode& node = nodes[forest.node_at[j]];
    ++node.width;
    node.below = elimination.counts[j] - 1;  // The top column is assigned last.
  }

  std::int32_t columns = 0;
  std::int64_t rows = 0;
  for (std::int32_t s = 0; s < std::ssize(nodes); ++s) {
    Supernode& node = nodes[s];
    node.first_column = std::exchange(columns, columns + node.width);
    node.first_row = std::exchange(rows, rows + node.below);
    node.panel = schedule.factor_size;
    schedule.factor_size += std::int64_t{node.width} * (node.width + node.below);
    const std::int32_t above = forest.parent[s];
    if (above >= 0) node.next_sibling = std::exchange(nodes[above].first_child, s);
  }
}

}  // namespace

Fronts find_supernodes(const Elimination& elimination, Schedule& schedule) {
  const Forest forest = supernode_forest(elimination);
  lay_out_nodes(elimination, forest, schedule);

  Fronts fronts{Indices(forest.node_at.size()), Indices(forest.node_at.size()), {}};
  Scratch<std::int32_t> next_column(schedule.nodes.size());
  std::ranges::transform(schedule.nodes, next_column.begin(), &Supernode::first_column);
  for (std::int32_t j = 0; j < std::ssize(forest.node_at); ++j) {
    const std::int32_t column = next_column[forest.node_at[j]]++;
    fronts.positions[column] = j;
    fronts.node_of[column] = forest.node_at[j];
  }
  return fronts;
}

void find_front_rows(const AdjacencyLists& graph, IndexSpan vertices,
                     const std::vector<Supernode>& nodes, Fronts& fronts,
                     std::span<std::int32_t> rows_in_parent) {
  struct GrowingFront {
    std::int64_t origin;  ///< Where its row 0 would lie in `rows`.
    std::int32_t size;
    std::int32_t last_row;
    std::int32_t parent;
  };
  Scratch<GrowingFront> growing(nodes.size() + 1);
  for (std::int32_t s = 0; s < std::ssize(nodes); ++s) {
    growing[s] = {nodes[s].first_row - nodes[s].width, 0, -1, -1};
    for (auto c = nodes[s].first_child; c >= 0; c = nodes[c].next_sibling) growing[c].parent = s;
  }
  fronts.rows.resize(rows_in_parent.size());

  // A row is in each front on the way from one of its entries up to its own. Taking the rows in
  // order leaves each front's sorted.
  // Vertices that are yet to come belong to an extra front that has every row, which saves a
  // branch.
  Scratch<std::int32_t> node_of_vertex(graph.size(), nodes.size());
  for (std::int32_t row = 0; row < graph.size(); ++row) {
    GrowingFront& own = growing[node_of_vertex[vertices[row]] = fronts.node_of[row]];
    ++own.size;
    own.last_row = growing.back().last_row = row;
    for (const std::int32_t other : graph.of(vertices, row)) {
      for (GrowingFront* front = &growing[node_of_vertex[other]]; front->last_row != row;) {
        const std::int64_t at = front->origin + front->size++;
        fronts.rows[at] = front->last_row = row;
        front = &growing[front->parent];
        rows_in_parent[at] = front->last_row == row ? front->size - 1 : front->size;
      }
    }
  }
}

std::int32_t supernode_levels(const Elimination& elimination) {
  return forest_height(supernode_forest(elimination).parent);
}

}  // namespace spool::detail
