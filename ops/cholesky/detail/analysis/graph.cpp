#include <spool/ops/cholesky/detail/analysis/graph.h>

#include <numeric>

namespace spool::detail {

Indices identity_permutation(std::int32_t size) {
  Indices permutation(size);
  std::iota(permutation.begin(), permutation.end(), 0);
  return permutation;
}

Scratch<std::int32_t> inverse_permutation(IndexSpan permutation) {
  Scratch<std::int32_t> inverse(permutation.size());
  for (std::int32_t i = 0; i < std::ssize(permutation); ++i) inverse[permutation[i]] = i;
  return inverse;
}

AdjacencyLists induced_subgraph(const AdjacencyLists& graph, IndexSpan vertices, IndexSpan labels) {
  std::int64_t room = 0;
  for (const std::int32_t vertex : vertices) room += graph.degree(vertex);
  AdjacencyLists result{Scratch<std::int64_t>(vertices.size() + 1), Scratch<std::int32_t>(room)};
  std::int64_t count = 0;
  for (std::size_t i = 0; i < vertices.size(); ++i) {
    result.starts[i] = count;
    for (const std::int32_t other : graph.of(vertices[i])) {
      const std::int32_t label = result.neighbours[count] = labels[other];
      count += label >= 0 ? 1 : 0;
    }
  }
  result.starts.back() = count;
  result.neighbours.resize(count);
  return result;
}

}  // namespace spool::detail
