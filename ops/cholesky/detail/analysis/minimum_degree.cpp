// amd_2 and camd_2 take a graph as it is, where amd_order and camd_order would check it and form
// A + A^T first. They also allocate nothing, and so cannot fail.
#include <spool/ops/cholesky/detail/analysis/minimum_degree.h>

#include <suitesparse/amd.h>
#include <suitesparse/camd.h>

#include <algorithm>
#include <vector>

namespace spool::detail {
namespace {

/// The lists of the quotient graph need room to grow, or time goes into compacting them.
std::int64_t room_for_lists(const AdjacencyLists& graph) {
  return graph.total_degree() + graph.total_degree() / 2 + std::int64_t{2} * graph.size();
}

/// 32-bit indices are faster. The margin is for the sums that the libraries form of them.
bool fits_int32(const AdjacencyLists& graph) { return room_for_lists(graph) < INT32_MAX / 2; }

/// Calls amd_2, or camd_2 with `more` arguments, and returns the permutation.
template <class Int, class Routine, class... More>
Indices run(Routine routine, const AdjacencyLists& graph, More... more) {
  // The routines use all these arrays at the same index, so a stride of an odd number of cache
  // lines keeps them out of each other's cache sets. The names are those in amd.h.
  enum Array : std::uint8_t { pe, len, nv, next, last, head, elen, degree, w, iw };
  const std::int64_t stride = ((graph.size() / 16 + 1) | 1) * std::int64_t{16};
  Scratch<Int> workspace(iw * stride + room_for_lists(graph));
  const auto at = [&](Array array) { return workspace.data() + array * stride; };
  for (std::int32_t i = 0; i < graph.size(); ++i) {
    at(pe)[i] = graph.starts[i];
    at(len)[i] = graph.degree(i);
  }
  std::ranges::copy(graph.neighbours, at(iw));
  routine(graph.size(), at(pe), at(iw), at(len), room_for_lists(graph), graph.total_degree(),
          at(nv), at(next), at(last), at(head), at(elen), at(degree), at(w), /*Control=*/nullptr,
          /*Info=*/nullptr, more...);
  return Indices(at(last), at(last) + graph.size());
}

template <class Int, class Routine>
Indices run_camd(Routine routine, const AdjacencyLists& graph, std::int32_t count) {
  Scratch<Int> constraints(graph.size(), 1);
  std::fill_n(constraints.begin(), count, 0);
  Scratch<Int> buckets(graph.size());
  // CAMD puts dense rows after the halo, whatever their constraint.
  Indices order = run<Int>(routine, graph, constraints.data(), buckets.data());
  std::erase_if(order, [&](std::int32_t vertex) { return vertex >= count; });
  return order;
}

}  // namespace

Indices minimum_degree(const AdjacencyLists& graph) {
  if (fits_int32(graph)) return run<std::int32_t>(amd_2, graph);
  return run<std::int64_t>(amd_l2, graph);
}

Indices halo_minimum_degree(const AdjacencyLists& graph, std::int32_t count) {
  if (count == graph.size()) return minimum_degree(graph);
  if (fits_int32(graph)) return run_camd<std::int32_t>(camd_2, graph, count);
  return run_camd<std::int64_t>(camd_l2, graph, count);
}

}  // namespace spool::detail
