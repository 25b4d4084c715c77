#include <spool/ops/cholesky/detail/analysis/dissection/leaf.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include <spool/ops/cholesky/detail/analysis/minimum_degree.h>

namespace spool::detail {
namespace {

/// Numbers vertices in the order in which they are first seen. It is a hash table, since an array
/// over the whole graph would be needed once for each thread.
class Numbering {
 public:
  explicit Numbering(std::uint64_t most) : slots_(std::bit_ceil(2 * most), Slot{-1, -1}) {}

  std::int32_t size() const { return size_; }

  std::int32_t operator()(std::int32_t vertex) {
    const std::size_t mask = slots_.size() - 1;
    for (std::size_t at = vertex * std::uint64_t{0x9e3779b97f4a7c15} >> 32;; ++at) {
      Slot& slot = slots_[at & mask];
      if (slot.vertex < 0) slot = {vertex, size_++};
      if (slot.vertex == vertex) return slot.number;
    }
  }

 private:
  struct Slot {
    std::int32_t vertex;
    std::int32_t number;
  };

  Scratch<Slot> slots_;
  std::int32_t size_ = 0;
};

/// The vertices and then their halo, without the edges inside the halo.
AdjacencyLists with_halo(const AdjacencyLists& graph, IndexSpan vertices) {
  const auto count = static_cast<std::int32_t>(vertices.size());
  AdjacencyLists result{Scratch<std::int64_t>(vertices.size() + 1), {}};
  result.starts[0] = 0;
  for (std::int32_t i = 0; i < count; ++i) {
    result.starts[i + 1] = result.starts[i] + graph.degree(vertices[i]);
  }
  const std::int64_t own_degree = result.total_degree();
  Numbering number_of(std::min<std::int64_t>(count + own_degree, graph.size()));
  for (const std::int32_t vertex : vertices) number_of(vertex);
  result.neighbours.resize(2 * own_degree);
  auto next = result.neighbours.begin();
  for (const std::int32_t vertex : vertices) {
    for (const std::int32_t other : graph.of(vertex)) *next++ = number_of(other);
  }

  // The halo's lists are the transpose of the edges that lead to it.
  Scratch<std::int64_t> ends(number_of.size(), 0);
  for (std::int64_t e = 0; e < own_degree; ++e) ++ends[result.neighbours[e]];
  for (std::int32_t i = count; i < number_of.size(); ++i) {
    result.starts.push_back(result.starts[i] + ends[i]);
    ends[i] = result.starts[i];
  }
  for (std::int32_t i = 0; i < count; ++i) {
    for (const std::int32_t other : result.of(i)) {
      if (other >= count) result.neighbours[ends[other]++] = i;
    }
  }
  result.neighbours.resize(result.total_degree());
  return result;
}

}  // namespace

Indices order_leaf(const AdjacencyLists& graph, IndexSpan vertices) {
  return halo_minimum_degree(with_halo(graph, vertices), vertices.size());
}

}  // namespace spool::detail
