// A Hermitian pattern on the host.
#pragma once

#include <cstdint>
#include <string_view>

#include <spool/core/tensor.h>
#include <spool/ops/cholesky/detail/analysis/graph.h>
#include <spool/ops/sparse/pattern.h>

namespace spool::detail {

/// The stored members of a square pattern, as one block-diagonal matrix on the stacked rows.
struct HostPattern {
  /// Throws if an entry above the diagonal has no mirror image.
  HostPattern(std::string_view op, const CsrPattern& pattern);

  std::int32_t rows() const { return members * size; }
  std::int64_t entries() const { return offsets_[rows()]; }

  /// Calls `visit(entry, row, column)` for the entries of a member that have column <= row, in
  /// order.
  template <class Visit>
  void for_each_lower(std::int32_t member, const Visit& visit) const {
    const std::int32_t first = member * size;
    for (std::int32_t row = first; row < first + size; ++row) {
      for (std::int64_t e = offsets_[row], end = upper_starts_[row]; e < end; ++e) {
        visit(e, row, first + columns_[e]);
      }
    }
  }

  /// Finds the mirror images of the entries below the diagonal with no search, since those of one
  /// column come in the order of the row that holds their images.
  class Mirrors {
   public:
    explicit Mirrors(const HostPattern& pattern)
        : pattern_(pattern), next_(pattern.upper_starts_) {}

    /// The entry at (column, row), or -1 if it is not stored or is on the diagonal. Rows must not
    /// fall from call to call.
    std::int64_t take(std::int32_t member, std::int32_t row, std::int32_t column) {
      std::int64_t& next = next_[column];
      const bool is_stored = next < pattern_.offsets_[column + 1] &&
                             pattern_.columns_[next] == row - member * pattern_.size;
      return is_stored ? next++ : -1;
    }
    /// The first entry of a row that is above the diagonal and was not taken, or the row's end.
    std::int64_t first_left(std::int32_t row) const { return next_[row]; }

   private:
    const HostPattern& pattern_;
    Scratch<std::int64_t> next_;
  };

  /// Whether a member stores anything above its diagonal.
  bool has_upper(std::int32_t member) const;

  /// The part of `graph` that is one member's, numbered from 0.
  AdjacencyLists graph_of(std::int32_t member) const;

  std::int32_t members;
  std::int32_t size;
  /// An edge joins i and j if an entry does. Each vertex lists its neighbours in order.
  AdjacencyLists graph;
  std::int64_t lower_entries = 0;  ///< With the diagonal.

 private:
  void build_graph();
  void check_mirrors(std::string_view op, bool is_batch) const;

  Tensor offset_storage_;
  Tensor column_storage_;
  const std::int64_t* offsets_;
  const std::int32_t* columns_;         ///< Within the member.
  Scratch<std::int64_t> upper_starts_;  ///< Where each row passes the diagonal.
};

}  // namespace spool::detail
