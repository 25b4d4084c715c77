#include <spool/transforms/detail/sparse/coloring.h>

#include <algorithm>
#include <numeric>

namespace spool::detail {
namespace {

using std::int32_t;

/// The numbers of the lists, longest first.
std::vector<int32_t> by_length(const IndexLists& lists) {
  std::vector<int32_t> order(lists.rows());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t i) { return lists[i].size(); });
  return order;
}

/// Gives each colour in turn to as many of the `pending` lists as have no open index in common. In
/// a symmetric pattern a list also holds its own number, which closes once the list has a colour.
Coloring color_greedily(const IndexLists& lists, std::vector<int32_t> pending,
                        std::vector<bool> is_open, bool is_symmetric) {
  Coloring coloring{std::vector(lists.rows(), Coloring::none)};
  std::erase_if(pending, [&](int32_t list) {
    return std::ranges::none_of(lists[list], [&](int32_t i) { return is_open[i]; });
  });
  std::vector<int32_t> taken_by(lists.columns, Coloring::none);
  for (; !pending.empty(); ++coloring.count) {
    const int32_t color = coloring.count;
    const auto is_taken = [&](int32_t i) { return taken_by[i] == color; };
    std::size_t left = 0;
    for (const int32_t list : pending) {
      if ((is_symmetric && is_taken(list)) || std::ranges::any_of(lists[list], is_taken)) {
        pending[left++] = list;
        continue;
      }
      for (const int32_t i : lists[list]) {
        if (is_open[i]) taken_by[i] = color;
      }
      coloring.colors[list] = color;
      if (is_symmetric) is_open[list] = false;
    }
    pending.resize(left);
  }
  return coloring;
}

}  // namespace

Coloring color_symmetric(const IndexLists& pattern) {
  return color_greedily(pattern, by_length(pattern), std::vector(pattern.columns, true), true);
}

Bicoloring color_unsymmetric(const IndexLists& pattern, bool can_go_forward) {
  const IndexLists columns = transposed(pattern);
  const std::vector<int32_t> column_order = by_length(columns);
  std::vector<int32_t> backward_rows = by_length(pattern);

  // Forward passes are at least as many as the entries of the longest row left to them.
  std::size_t count = backward_rows.size();
  std::size_t passes = column_order.empty() ? 0 : columns[column_order[0]].size();
  for (std::size_t first = 0; can_go_forward && first < backward_rows.size(); ++first) {
    if (first + pattern[backward_rows[first]].size() >= passes) continue;
    passes = first + pattern[backward_rows[first]].size();
    count = first;
  }
  backward_rows.resize(count);

  std::vector<bool> goes_forward(pattern.rows(), true);
  for (const int32_t row : backward_rows) goes_forward[row] = false;
  return {color_greedily(pattern, backward_rows, std::vector(pattern.columns, true), false),
          color_greedily(columns, column_order, goes_forward, false)};
}

}  // namespace spool::detail
