#include <spool/ops/cholesky/detail/analysis/graph.h>

#include <algorithm>
#include <numeric>

#include <spool/core/check.h>
#include <spool/ops/sparse/detail/structure.h>

namespace spool::detail {

Indices identity_permutation(std::int32_t size) {
  Indices permutation(size);
  std::iota(permutation.begin(), permutation.end(), 0);
  return permutation;
}

Indices inverse_permutation(const Indices& permutation) {
  Indices inverse(permutation.size());
  for (std::int32_t i = 0; i < std::ssize(permutation); ++i) inverse[permutation[i]] = i;
  return inverse;
}

HostPattern::HostPattern(std::string_view op, const CsrPattern& pattern)
    : members(static_cast<std::int32_t>(structure_of(pattern).extent.members)),
      size(static_cast<std::int32_t>(pattern.size(-1))),
      offsets(structure_of(pattern).offsets.to_vector<std::int64_t>()),
      columns(structure_of(pattern).indices.to_vector<std::int32_t>()) {
  // From the last row up, so that the row of a mirror image already has its stacked columns.
  for (std::int32_t row = rows() - 1; row >= 0; --row) {
    const std::int32_t first_row = row - row % size;
    for (std::int64_t e = offsets[row]; e < offsets[row + 1]; ++e) {
      const std::int32_t column = columns[e] += first_row;
      if (column <= row || find(column, row) >= 0) continue;
      fail(
          "{0}: entry ({1}, {2}){3} is stored, but ({2}, {1}) is not, and only the lower triangle "
          "is read; store both triangles or the lower one",
          op, row - first_row, column - first_row,
          pattern.rank() == 3 ? fmt::format(" of batch member {}", row / size) : "");
    }
  }
}

std::int64_t HostPattern::find(std::int32_t row, std::int32_t column) const {
  const auto end = columns.begin() + offsets[row + 1];
  const auto found = std::lower_bound(columns.begin() + offsets[row], end, column);
  return found != end && *found == column ? found - columns.begin() : -1;
}

Graph graph_of(const HostPattern& pattern, std::int32_t first_member, std::int32_t end_member) {
  const std::int32_t first = first_member * pattern.size;
  const std::int32_t end = end_member * pattern.size;
  const auto for_each_edge_end = [&](const auto& visit) {
    pattern.for_each_lower(first, end, [&](std::int64_t /*e*/, std::int32_t i, std::int32_t j) {
      if (i == j) return;
      visit(i - first, j - first);
      visit(j - first, i - first);
    });
  };

  Graph graph{std::vector<std::int64_t>(std::size_t{1} + (end - first)), {}};
  for_each_edge_end([&](std::int32_t from, std::int32_t /*to*/) { ++graph.starts[from + 1]; });
  std::partial_sum(graph.starts.begin(), graph.starts.end(), graph.starts.begin());
  graph.neighbours.resize(graph.starts.back());
  std::vector<std::int64_t> next = graph.starts;
  for_each_edge_end(
      [&](std::int32_t from, std::int32_t to) { graph.neighbours[next[from]++] = to; });
  return graph;
}

Graph permuted(const Graph& graph, const Indices& permutation) {
  const Indices label = inverse_permutation(permutation);
  Graph result{{0}, {}};
  result.starts.reserve(graph.starts.size());
  result.neighbours.reserve(graph.neighbours.size());
  for (const std::int32_t vertex : permutation) {
    for (const std::int32_t other : graph.of(vertex)) result.neighbours.push_back(label[other]);
    result.starts.push_back(std::ssize(result.neighbours));
  }
  return result;
}

}  // namespace spool::detail
