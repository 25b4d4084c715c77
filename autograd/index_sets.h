// Sets of a function's unknowns, from which its sparsity pattern is built.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spool::detail {

/// A growing table of sets of the integers in [0, unknowns). A set is named by its number, so that
/// a tensor can hold one in each element, and many elements can share one. Set 0 is empty, and set
/// i + 1 holds just i.
class IndexSets {
 public:
  using Set = std::int64_t;

  explicit IndexSets(std::int32_t unknowns);

  /// In no particular order. A later union invalidates them.
  std::span<const std::int32_t> members(Set set) const {
    return {members_.data() + starts_[set], members_.data() + starts_[set + 1]};
  }
  std::int64_t size(Set set) const { return starts_[set + 1] - starts_[set]; }
  /// The members of all the sets in the table.
  std::int64_t stored() const { return starts_.back(); }
  /// The size of the largest set that a union has made.
  std::int64_t largest() const { return largest_; }

  /// The union. It is one of `sets` if that holds all the others.
  Set unite(std::span<const Set> sets);

 private:
  std::vector<std::int32_t> members_;
  std::vector<std::int64_t> starts_;
  /// For each unknown, the last union that it was found in.
  std::vector<std::int64_t> last_seen_;
  std::int64_t unions_ = 0;
  std::int64_t largest_ = 0;
};

}  // namespace spool::detail
