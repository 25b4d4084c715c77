#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spool::detail {

/// A pattern on the host: for each row, its columns in ascending order.
struct IndexLists {
  std::int32_t columns = 0;
  std::vector<std::int64_t> starts = {0};
  std::vector<std::int32_t> indices = {};

  std::int32_t rows() const { return static_cast<std::int32_t>(starts.size()) - 1; }
  std::span<const std::int32_t> operator[](std::int32_t row) const {
    return {indices.data() + starts[row], indices.data() + starts[row + 1]};
  }
  /// Ends the row to which indices were being added.
  void end_row() { starts.push_back(static_cast<std::int64_t>(indices.size())); }
};

IndexLists transposed(const IndexLists& pattern);
/// The entries of a square pattern whose mirror images it has too.
IndexLists symmetric_part(const IndexLists& pattern);

}  // namespace spool::detail
