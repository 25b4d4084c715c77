#include <spool/ops/cholesky/detail/analysis/host_pattern.h>

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <numeric>

#include <spool/core/check.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/raw.h>
#include <spool/ops/cholesky/detail/analysis/parallel_invoke.h>
#include <spool/ops/sparse/detail/structure.h>

namespace spool::detail {
namespace {

Tensor on_host(const Tensor& x) {
  return x.device().is_cpu() ? packed(x) : copy_of(x, x.dtype(), Device::cpu());
}

}  // namespace

HostPattern::HostPattern(std::string_view op, const CsrPattern& pattern)
    : members(static_cast<std::int32_t>(structure_of(pattern).extent.members)),
      size(static_cast<std::int32_t>(pattern.size(-1))),
      offset_storage_(on_host(structure_of(pattern).offsets)),
      column_storage_(on_host(structure_of(pattern).indices)),
      offsets_(data_or_null<std::int64_t>(offset_storage_)),
      columns_(data_or_null<std::int32_t>(column_storage_)),
      upper_starts_(rows()) {
  parallel_for_each(rows(), 4 + entries() / (rows() + 1.0), [&](std::int32_t row) {
    const std::int32_t diagonal = row % size;
    upper_starts_[row] =
        offsets_[row] + std::count_if(columns_ + offsets_[row], columns_ + offsets_[row + 1],
                                      [&](std::int32_t column) { return column <= diagonal; });
  });
  for (std::int32_t row = 0; row < rows(); ++row) {
    lower_entries += upper_starts_[row] - offsets_[row];
  }
  parallel_invoke(
      entries(), [&] { build_graph(); }, [&] { check_mirrors(op, pattern.rank() == 3); });
}

void HostPattern::build_graph() {
  const auto for_each_edge = [&](const auto& visit) {
    for (std::int32_t member = 0; member < members; ++member) {
      for_each_lower(member, [&](std::int64_t /*e*/, std::int32_t row, std::int32_t column) {
        if (row != column) visit(row, column);
      });
    }
  };
  // The start of each list is kept one place late, and so ends up as the start of the next.
  graph.starts.assign(std::size_t{2} + rows(), 0);
  std::int64_t* const degrees = graph.starts.data() + 2;
  std::int64_t* const next = graph.starts.data() + 1;
  for_each_edge([&](std::int32_t row, std::int32_t column) {
    ++degrees[row];
    ++degrees[column];
  });
  std::partial_sum(graph.starts.begin(), graph.starts.end(), graph.starts.begin());
  graph.neighbours.resize(graph.starts.back());
  for_each_edge([&](std::int32_t row, std::int32_t column) {
    graph.neighbours[next[row]++] = column;
    graph.neighbours[next[column]++] = row;
  });
  graph.starts.pop_back();
}

void HostPattern::check_mirrors(std::string_view op, bool is_batch) const {
  if (lower_entries == entries()) return;
  Mirrors mirrors(*this);
  for (std::int32_t member = members - 1; member >= 0; --member) {
    for_each_lower(member, [&](std::int64_t /*e*/, std::int32_t row, std::int32_t column) {
      mirrors.take(member, row, column);
    });
    for (std::int32_t i = size - 1; i >= 0; --i) {
      const std::int32_t row = member * size + i;
      if (mirrors.first_left(row) == offsets_[row + 1]) continue;
      fail(
          "{0}: entry ({1}, {2}){3} is stored, but ({2}, {1}) is not, and only the lower triangle "
          "is read; store both triangles or the lower one",
          op, i, columns_[mirrors.first_left(row)],
          is_batch ? fmt::format(" of batch member {}", member) : "");
    }
  }
}

bool HostPattern::has_upper(std::int32_t member) const {
  for (std::int32_t row = member * size; row < (member + 1) * size; ++row) {
    if (upper_starts_[row] < offsets_[row + 1]) return true;
  }
  return false;
}

AdjacencyLists HostPattern::graph_of(std::int32_t member) const {
  const std::int32_t first = member * size;
  const std::int64_t* const starts = graph.starts.data() + first;
  AdjacencyLists own{
      {starts, starts + size + 1},
      {graph.neighbours.begin() + starts[0], graph.neighbours.begin() + starts[size]}};
  for (std::int64_t& start : own.starts) start -= starts[0];
  for (std::int32_t& vertex : own.neighbours) vertex -= first;
  return own;
}

}  // namespace spool::detail
