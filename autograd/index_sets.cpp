#include <spool/autograd/index_sets.h>

#include <algorithm>
#include <numeric>

namespace spool::detail {

IndexSets::IndexSets(std::int32_t unknowns)
    : members_(unknowns), starts_(unknowns + std::int64_t{2}), last_seen_(unknowns) {
  std::iota(members_.begin(), members_.end(), 0);
  std::iota(starts_.begin() + 1, starts_.end(), 0);
}

IndexSets::Set IndexSets::unite(std::span<const Set> sets) {
  Set largest = 0;
  for (const Set set : sets) {
    if (size(set) > size(largest)) largest = set;
  }
  const auto adds_nothing = [&](Set set) { return set == 0 || set == largest; };
  if (size(largest) == std::ssize(last_seen_) || std::ranges::all_of(sets, adds_nothing)) {
    return largest;
  }

  ++unions_;
  Set previous = 0;
  for (const Set set : sets) {
    if (set == previous) continue;
    previous = set;
    for (std::int64_t at = starts_[set]; at < starts_[set + 1]; ++at) {
      const std::int32_t member = members_[at];
      if (last_seen_[member] != unions_) members_.push_back(member);
      last_seen_[member] = unions_;
    }
  }
  if (std::ssize(members_) - stored() == size(largest)) {
    members_.resize(stored());
    return largest;
  }
  largest_ = std::max(largest_, std::ssize(members_) - stored());
  starts_.push_back(std::ssize(members_));
  return std::ssize(starts_) - 2;
}

}  // namespace spool::detail
