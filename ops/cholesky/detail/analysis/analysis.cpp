#include <spool/ops/cholesky/detail/analysis/analysis.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/raw.h>
#include <spool/ops/cholesky/detail/analysis/host_pattern.h>
#include <spool/ops/cholesky/detail/analysis/parallel_invoke.h>
#include <spool/ops/cholesky/detail/shared.h>
#include <spool/ops/create/create.h>

namespace spool::detail {
namespace {

/// An array that is filled in on the host, in memory that a plan for the CPU keeps with no copy.
/// Structs are stored as bytes.
template <class T>
class Staged : public std::span<T> {
 public:
  Staged(std::int64_t count, DType dtype)
      : tensor_(allocate({count * sizeof(T) / size_of(dtype)}, dtype, Device::cpu())) {
    std::span<T>::operator=(std::span<T>(data_or_null<T>(tensor_), count));
  }

  Tensor upload(Device device) const {
    return device.is_cpu() ? tensor_ : copy_of(tensor_, tensor_.dtype(), device);
  }

 private:
  Tensor tensor_;
};

/// `value(column)` for each of the schedule's columns, as int64.
template <class Value>
Tensor for_each_column(const Schedule& schedule, Device device, const Value& value) {
  const Staged<std::int64_t> values(schedule.columns, DType::int64);
  parallel_for_each(schedule.columns, 1,
                    [&](std::int64_t column) { values[column] = value(column); });
  return values.upload(device);
}

/// How many entries each column takes in, by its position in the permutation. An entry goes to the
/// earlier of its row and its column.
Scratch<std::int32_t> count_entries(const HostPattern& pattern, IndexSpan permutation) {
  const Scratch<std::int32_t> position = inverse_permutation(permutation);
  Scratch<std::int32_t> counts(permutation.size(), 0);
  for (std::int32_t member = 0; member < pattern.members; ++member) {
    pattern.for_each_lower(member, [&](std::int64_t /*e*/, auto i, auto j) {
      ++counts[std::min(position[i], position[j])];
    });
  }
  return counts;
}

/// Sorts the entries by front, given count_entries, and returns where each front's end. Their rows
/// and columns are left in the schedule's numbering.
Scratch<std::int64_t> sort_entries(const HostPattern& pattern, IndexSpan rows, const Fronts& fronts,
                                   IndexSpan counts, std::size_t nodes,
                                   std::span<FrontEntry> entries) {
  struct Place {
    std::int32_t column;
    std::int32_t node;
  };
  Scratch<Place> place_of(rows.size());
  Scratch<std::int64_t> next(nodes, 0);
  for (std::int32_t j = 0; j < std::ssize(rows); ++j) {
    place_of[rows[j]] = {j, fronts.node_of[j]};
    next[fronts.node_of[j]] += counts[fronts.positions[j]];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), std::int64_t{0});

  HostPattern::Mirrors mirrors(pattern);
  for (std::int32_t member = 0; member < pattern.members; ++member) {
    const auto no_mirror =
        pattern.has_upper(member) ? FrontEntry::unpaired : FrontEntry::lower_only;
    pattern.for_each_lower(member, [&](std::int64_t e, auto i, auto j) {
      const std::int64_t mirror = mirrors.take(member, i, j);
      const std::int32_t node = std::min(place_of[i].node, place_of[j].node);
      FrontEntry* const place = entries.data() + next[node]++;
      // Too many fronts fill at once for the hardware to prefetch.
      if (entries.data() + entries.size() - place > 6) __builtin_prefetch(place + 6, 1);
      *place = {e, mirror >= 0 ? mirror : no_mirror, place_of[i].column, place_of[j].column};
    });
  }
  return next;
}

/// Gives the nodes their entries, and renumbers the entries' rows and columns as their fronts do.
void place_entries(std::span<const std::int64_t> ends, const Fronts& fronts,
                   std::vector<Supernode>& nodes, std::span<FrontEntry> entries) {
  const std::int64_t cost = 8 * std::ssize(entries) / (std::ssize(nodes) + 1);
  parallel_for_each(std::ssize(nodes), cost, [&](std::int64_t s) {
    Supernode& node = nodes[s];
    node.first_entry = s == 0 ? 0 : ends[s - 1];
    node.entries = ends[s] - node.first_entry;
    for (FrontEntry& entry : entries.subspan(node.first_entry, node.entries)) {
      entry.row = fronts.row_in(node, entry.row);
      entry.column = fronts.row_in(node, entry.column);
    }
  });
}

/// Empty if every weight is 1.
std::optional<Staged<std::uint8_t>> gradient_weights(const HostPattern& pattern,
                                                     bool mirrors_share) {
  const std::int64_t shared = mirrors_share ? pattern.entries() - pattern.lower_entries : 0;
  if (shared == pattern.graph.total_degree() / 2) return {};
  Staged<std::uint8_t> staged(pattern.entries(), DType::uint8);
  std::uint8_t* const weights = staged.data();
  std::fill_n(weights, staged.size(), shared > 0 ? 1 : 0);
  std::optional<HostPattern::Mirrors> mirrors;
  if (shared > 0) mirrors.emplace(pattern);
  for (std::int32_t member = 0; member < pattern.members; ++member) {
    pattern.for_each_lower(member, [&](std::int64_t e, auto i, auto j) {
      weights[e] = i == j || (mirrors && mirrors->take(member, i, j) >= 0) ? 1 : 2;
    });
  }
  return staged;
}

}  // namespace

std::shared_ptr<const CholeskyAnalysis> analyze(const CsrPattern& pattern, const HostPattern& host,
                                                Elimination elimination) {
  const Device device = pattern.device();
  auto analysis = std::make_shared<CholeskyAnalysis>();
  Schedule& schedule = analysis->schedule;
  std::vector<Supernode>& nodes = schedule.nodes;
  schedule.copies = copies_of(pattern);
  schedule.columns = host.rows();
  schedule.values = host.entries();

  Fronts& fronts = analysis->fronts;
  Scratch<std::int32_t> counts;
  std::optional<Staged<std::uint8_t>> hermitian_weights;
  std::optional<Staged<std::uint8_t>> lower_weights;
  parallel_invoke(
      4 * host.lower_entries, [&] { fronts = find_supernodes(elimination, schedule); },
      [&] {
        counts = count_entries(host, elimination.permutation);
        hermitian_weights = gradient_weights(host, true);
        lower_weights = gradient_weights(host, false);
      });
  Scratch<std::int32_t> rows(schedule.columns);
  std::ranges::transform(fronts.positions, rows.begin(),
                         [&](std::int32_t position) { return elimination.permutation[position]; });
  analysis->elimination = std::move(elimination);

  // A root has no rows below it, and the last node is one.
  const Staged<std::int32_t> rows_in_parent(nodes.empty() ? 0 : nodes.back().first_row,
                                            DType::int32);
  const Staged<FrontEntry> entries(host.lower_entries, DType::uint8);
  Scratch<std::int64_t> ends;
  parallel_invoke(
      4 * host.lower_entries,
      [&] { find_front_rows(host.graph, rows, nodes, fronts, rows_in_parent); },
      [&] { ends = sort_entries(host, rows, fronts, counts, nodes.size(), entries); });
  place_entries(ends, fronts, nodes, entries);

  plan_traversals(schedule, device);

  schedule.entries = entries.upload(device);
  schedule.rows_in_parent = rows_in_parent.upload(device);
  analysis->rows = for_each_column(schedule, device, [&](auto j) { return rows[j]; });
  analysis->positions =
      for_each_column(schedule, device, [&](auto j) { return fronts.positions[j]; });
  analysis->pivot_places = for_each_column(schedule, device, [&](auto j) {
    const Supernode& node = nodes[fronts.node_of[j]];
    return node.panel + (j - node.first_column) * (node.width + node.below + 1);
  });
  if (hermitian_weights) analysis->hermitian_weights = hermitian_weights->upload(device);
  if (lower_weights) analysis->lower_weights = lower_weights->upload(device);
  analysis->sharing.emplace(device);
  return analysis;
}

}  // namespace spool::detail
