// A Hermitian pattern on the host, and as an undirected graph.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <spool/ops/sparse/pattern.h>

namespace spool::detail {

using Indices = std::vector<std::int32_t>;

Indices identity_permutation(std::int32_t size);
Indices inverse_permutation(const Indices& permutation);

/// The stored members of a square pattern, as one block-diagonal matrix on the stacked rows.
struct HostPattern {
  /// Throws if an entry above the diagonal has no mirror image.
  HostPattern(std::string_view op, const CsrPattern& pattern);

  std::int32_t rows() const { return members * size; }
  /// The number of an entry, or -1 if it is not stored.
  std::int64_t find(std::int32_t row, std::int32_t column) const;

  /// Calls `visit(entry, row, column)` for those with column <= row in some rows, in order.
  template <class Visit>
  void for_each_lower(std::int32_t first_row, std::int32_t end_row, const Visit& visit) const {
    for (std::int32_t row = first_row; row < end_row; ++row) {
      for (auto e = offsets[row]; e < offsets[row + 1] && columns[e] <= row; ++e) {
        visit(e, row, columns[e]);
      }
    }
  }

  std::int32_t members;
  std::int32_t size;
  std::vector<std::int64_t> offsets;
  Indices columns;
};

/// An edge joins i and j if an entry off the diagonal does. Both ends list it.
struct Graph {
  std::vector<std::int64_t> starts;
  Indices neighbours;

  std::int32_t size() const { return static_cast<std::int32_t>(starts.size()) - 1; }
  std::span<const std::int32_t> of(std::int32_t vertex) const {
    return {neighbours.data() + starts[vertex], neighbours.data() + starts[vertex + 1]};
  }
};

/// That of some consecutive members. Each vertex lists its neighbours in order.
Graph graph_of(const HostPattern& pattern, std::int32_t first_member, std::int32_t end_member);
inline Graph graph_of(const HostPattern& pattern) { return graph_of(pattern, 0, pattern.members); }

/// The graph whose vertex i is vertex permutation[i] of this one.
Graph permuted(const Graph& graph, const Indices& permutation);

}  // namespace spool::detail
