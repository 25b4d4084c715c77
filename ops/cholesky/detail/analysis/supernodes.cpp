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
std::vector<bool> merge_columns(const Elimination& elimination) {
  const Indices& parent = elimination.parent;
  const auto count = static_cast<std::int32_t>(parent.size());
  std::vector<bool> joins_parent(count);
  std::vector<Group> groups(count);
  Indices first_child(count, -1);
  Indices next_sibling(count, -1);
  Indices children;
  for (std::int32_t j = 0; j < count; ++j) {
    children.clear();
    for (std::int32_t c = first_child[j]; c >= 0; c = next_sibling[c]) children.push_back(c);
    std::ranges::sort(children, std::ranges::greater(),
                      [&](std::int32_t c) { return std::pair(groups[c].below, c); });

    const double height = elimination.counts[j];
    Group& group = groups[j] = {1, height - 1, height};
    for (const std::int32_t c : children) {
      const Group& child = groups[c];
      const Group both{child.width + group.width, group.below, child.entries + group.entries};
      joins_parent[c] = is_worth_merging(child, group, both);
      if (joins_parent[c]) group = both;
    }
    if (parent[j] >= 0) next_sibling[j] = std::exchange(first_child[parent[j]], j);
  }
  return joins_parent;
}

struct Forest {
  Indices node_at;  ///< For each position in the permutation.
  Indices parent;   ///< For each supernode.
};

/// The supernodes, numbered in postorder.
Forest supernode_forest(const Elimination& elimination) {
  const std::vector<bool> joins_parent = merge_columns(elimination);
  auto count = static_cast<std::int32_t>(std::count(joins_parent.begin(), joins_parent.end(), 0));
  Indices node_at(joins_parent.size());
  Indices parent(count);
  for (auto j = std::ssize(node_at) - 1; j >= 0; --j) {
    const std::int32_t above = elimination.parent[j] < 0 ? -1 : node_at[elimination.parent[j]];
    node_at[j] = joins_parent[j] ? above : --count;
    if (!joins_parent[j]) parent[count] = above;
  }

  const Indices rank = postorder_ranks(parent);
  Forest forest{std::move(node_at), Indices(parent.size())};
  for (std::int32_t& node : forest.node_at) node = rank[node];
  for (std::size_t s = 0; s < parent.size(); ++s) {
    forest.parent[rank[s]] = parent[s] < 0 ? -1 : rank[parent[s]];
  }
  return forest;
}

/// Returns how many rows there are below all of them.
std::int64_t lay_out_nodes(const Elimination& elimination, const Forest& forest,
                           Schedule& schedule) {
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
  return rows;
}

}  // namespace

std::int32_t Fronts::row_in(const Supernode& node, std::int32_t row) const {
  if (row < node.first_column + node.width) return row - node.first_column;
  const auto below = rows.begin() + node.first_row;
  return node.width +
         static_cast<std::int32_t>(std::lower_bound(below, below + node.below, row) - below);
}

Fronts find_supernodes(const Graph& graph, const Elimination& elimination, Schedule& schedule) {
  const Forest forest = supernode_forest(elimination);
  const std::vector<Supernode>& nodes = schedule.nodes;
  Fronts fronts{Indices(graph.size()), Indices(graph.size()),
                Indices(lay_out_nodes(elimination, forest, schedule))};

  Indices filled(nodes.size());
  Indices column_of(graph.size());
  for (std::int32_t j = 0; j < graph.size(); ++j) {
    const std::int32_t s = forest.node_at[j];
    const std::int32_t column = nodes[s].first_column + filled[s]++;
    fronts.positions[column] = j;
    fronts.node_of[column] = s;
    column_of[elimination.permutation[j]] = column;
  }

  // A row is in each front on the way from one of its entries up to its own.
  std::ranges::fill(filled, 0);
  for (std::int32_t row = 0; row < graph.size(); ++row) {
    for (const std::int32_t other : graph.of(elimination.permutation[fronts.positions[row]])) {
      for (auto s = fronts.node_of[column_of[other]]; s < fronts.node_of[row];
           s = forest.parent[s]) {
        std::int32_t* const next = fronts.rows.data() + nodes[s].first_row + filled[s];
        if (filled[s] > 0 && next[-1] == row) break;
        *next = row;
        ++filled[s];
      }
    }
  }
  return fronts;
}

}  // namespace spool::detail
