#include <spool/ops/concat/detail/row_sparse.h>

#include <algorithm>
#include <numeric>

#include <spool/core/raw.h>
#include <spool/ops/create/create.h>
#include <spool/ops/index/index.h>

namespace spool::detail {
namespace {

using std::int64_t;

/// Where each part starts, and then where the last one ends.
std::vector<int64_t> boundaries(std::span<const int64_t> sizes) {
  std::vector<int64_t> starts(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
  return starts;
}

/// Every part has all of the rows, and its own slice of their blocks.
void share_blocks(std::span<RowSparse> parts, const RowSparse& whole,
                  std::span<const int64_t> starts, int64_t axis) {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i].rows = whole.rows;
    parts[i].values = narrow_view(whole.values, axis, starts[i], parts[i].shape[axis]);
  }
}

/// Every part has the rows in its own range, in their order. One counting sort serves all parts.
void share_rows(std::span<RowSparse> parts, const RowSparse& whole,
                std::span<const int64_t> starts) {
  const std::vector<int64_t> rows = whole.rows.to_vector<int64_t>();
  const auto owner_of = [&](int64_t row) {
    return std::upper_bound(starts.begin(), starts.end(), row) - starts.begin() - 1;
  };
  std::vector<int64_t> counts(parts.size());
  for (const int64_t row : rows) ++counts[owner_of(row)];

  std::vector<int64_t> next = boundaries(counts);
  std::vector<int64_t> order(rows.size());
  std::vector<int64_t> own_rows(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const int64_t owner = owner_of(rows[i]);
    const int64_t place = next[owner]++;
    order[place] = i;
    own_rows[place] = rows[i] - starts[owner];
  }

  const TensorOptions beside_values{.device = whole.values.device()};
  const Tensor sorted_rows = tensor(own_rows, {rows.size()}, beside_values);
  const Tensor sorted_values = gather(whole.values, tensor(order, {rows.size()}, beside_values));
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i].rows = narrow_view(sorted_rows, 0, next[i] - counts[i], counts[i]);
    parts[i].values = narrow_view(sorted_values, 0, next[i] - counts[i], counts[i]);
  }
}

}  // namespace

std::vector<RowSparse> split_row_sparse(const RowSparse& whole, std::span<const int64_t> sizes,
                                        int64_t axis) {
  std::vector<RowSparse> parts(sizes.size(), {.rows = {}, .values = {}, .shape = whole.shape});
  for (std::size_t i = 0; i < parts.size(); ++i) parts[i].shape[axis] = sizes[i];
  if (axis == 0) {
    share_rows(parts, whole, boundaries(sizes));
  } else {
    share_blocks(parts, whole, boundaries(sizes), axis);
  }
  return parts;
}

}  // namespace spool::detail
