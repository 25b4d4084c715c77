#include <spool/transforms/detail/sparse/index_lists.h>

#include <algorithm>
#include <iterator>
#include <numeric>

namespace spool::detail {

IndexLists transposed(const IndexLists& pattern) {
  IndexLists flipped{pattern.rows(), std::vector<std::int64_t>(pattern.columns + std::size_t{1}),
                     std::vector<std::int32_t>(pattern.indices.size())};
  for (const std::int32_t column : pattern.indices) ++flipped.starts[column];
  std::inclusive_scan(flipped.starts.begin(), flipped.starts.end(), flipped.starts.begin());
  for (std::int32_t row = pattern.rows() - 1; row >= 0; --row) {
    for (const std::int32_t column : pattern[row]) flipped.indices[--flipped.starts[column]] = row;
  }
  return flipped;
}

IndexLists symmetric_part(const IndexLists& pattern) {
  const IndexLists flipped = transposed(pattern);
  IndexLists both{pattern.columns};
  both.indices.reserve(pattern.indices.size());
  for (std::int32_t row = 0; row < pattern.rows(); ++row) {
    std::ranges::set_intersection(pattern[row], flipped[row], std::back_inserter(both.indices));
    both.end_row();
  }
  return both;
}

}  // namespace spool::detail
