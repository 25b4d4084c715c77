#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include <spool/core/fork.h>
#include <spool/core/function_ref.h>
#include <spool/ops/conv/detail/kernels.h>

namespace spool::detail {

/// A thread-safe LRU cache of oneDNN's or cuDNN's plans.
template <class Plan>
class PlanCache {
 public:
  /// The rest of the cache key: whatever else a back end's plans depend on.
  using Variant = std::array<std::int64_t, 3>;

  /// Calls `make` if there is no such plan yet. A plan outlives its eviction while it is in use.
  std::shared_ptr<const Plan> find(ConvPass pass, const Convolution& conv, const Variant& variant,
                                   FunctionRef<std::shared_ptr<const Plan>()> make) {
    const Key key{pass, conv, variant};
    const std::lock_guard lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      if (entries_.size() == capacity) evict_oldest();
      found = entries_.emplace(key, Entry{make(), 0}).first;
    }
    found->second.last_use = ++clock_;
    return found->second.plan;
  }

 private:
  static constexpr std::size_t capacity = 1024;
  using Key = std::tuple<ConvPass, Convolution, Variant>;
  struct Entry {
    std::shared_ptr<const Plan> plan;
    std::uint64_t last_use;
  };

  void evict_oldest() {
    entries_.erase(std::min_element(entries_.begin(), entries_.end(), [](auto& a, auto& b) {
      return a.second.last_use < b.second.last_use;
    }));
  }

  ForkSafeMutex mutex_;
  std::map<Key, Entry> entries_;
  std::uint64_t clock_ = 0;
};

}  // namespace spool::detail
