#include <algorithm>

#include <spool/autograd/convert.h>
#include <spool/core/raw.h>
#include <spool/ops/cholesky/detail/analysis/analysis.h>
#include <spool/ops/cholesky/detail/analysis/host_pattern.h>
#include <spool/ops/sparse/detail/structure.h>

namespace spool::detail {
namespace {

/// Finds the columns of a row of L, in order: those on the paths from its entries in A up the
/// elimination tree. `last_row` holds the last row that each column was found in.
void find_columns(const AdjacencyLists& graph, const Indices& parent, std::int32_t row,
                  Indices& last_row, Indices& columns) {
  columns = {row};
  for (std::int32_t j : graph.of(row)) {
    for (; j < row && last_row[j] != row; j = parent[j]) {
      last_row[j] = row;
      columns.push_back(j);
    }
  }
  // They come as a few ascending runs, which suits a merge sort.
  std::ranges::stable_sort(columns);
}

FactorPattern find_pattern(const CsrPattern& of_a, const CholeskyAnalysis& analysis) {
  const Elimination& elimination = analysis.elimination;
  const Fronts& fronts = analysis.fronts;
  const HostPattern host("cholesky", of_a);
  const AdjacencyLists graph = induced_subgraph(host.graph, elimination.permutation,
                                                inverse_permutation(elimination.permutation));
  const auto column_at = inverse_permutation(fronts.positions);

  const Tensor offsets = allocate({std::int64_t{1} + graph.size()}, DType::int64, Device::cpu());
  const Tensor indices = allocate({elimination.entries()}, DType::int32, Device::cpu());
  const Tensor places = allocate(indices.shape(), offsets);
  std::int64_t* const offset = offsets.data<std::int64_t>();
  std::int32_t* index = indices.data<std::int32_t>();
  std::int64_t* place = places.data<std::int64_t>();
  Indices last_row(graph.size(), -1);
  Indices columns;
  offset[0] = 0;
  for (std::int32_t row = 0; row < graph.size(); ++row) {
    find_columns(graph, elimination.parent, row, last_row, columns);
    offset[row + 1] = offset[row] + std::ssize(columns);
    const std::int32_t first_of_member = row - row % host.size;
    const Supernode* last_node = nullptr;
    std::int64_t start_of_row = 0;
    for (const std::int32_t j : columns) {
      const Supernode& node = analysis.schedule.nodes[fronts.node_of[column_at[j]]];
      if (&node != last_node) start_of_row = node.panel + fronts.row_in(node, column_at[row]);
      last_node = &node;
      *index++ = j - first_of_member;
      *place++ =
          start_of_row + std::int64_t{node.width + node.below} * (column_at[j] - node.first_column);
    }
  }

  const Device device = of_a.device();
  const CompressedRows rows{to(offsets, device), to(indices, device)};
  return {CsrPattern(make_structure(structure_of(of_a).extent, rows), of_a.shape()),
          to(places, device)};
}

}  // namespace

FactorPattern factor_pattern(const CholeskyPlan& plan) {
  const CholeskyAnalysis& analysis = analysis_of(plan);
  const CacheOwner* const sources[] = {&analysis};
  // The rank is in the cache key, since one analysis serves both a matrix and a batch of one.
  return CacheOwner::get(sources, plan.pattern().device(), plan.pattern().rank(),
                         [&] { return find_pattern(plan.pattern(), analysis); });
}

}  // namespace spool::detail
