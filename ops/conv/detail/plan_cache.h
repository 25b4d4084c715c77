#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <tuple>

#include <spool/core/fork.h>
#include <spool/core/function_ref.h>
#include <spool/ops/conv/detail/kernels.h>

namespace spool::detail {

/// A thread-safe LRU cache of oneDNN's or cuDNN's plans. All the threads of a convolution come here
/// at once, so one waits for another only if both want a plan that is not made yet.
template <class Plan>
class ConvPlanCache {
 public:
  /// The rest of the cache key: whatever else a back end's plans depend on.
  using Variant = std::array<std::int64_t, 3>;

  /// Calls `make` if there is no such plan yet. A plan outlives its eviction while it is in use.
  std::shared_ptr<const Plan> find(ConvPass pass, const Convolution& conv, const Variant& variant,
                                   FunctionRef<std::shared_ptr<const Plan>()> make) {
    const ForkGuard fork_guard;
    const std::shared_ptr<Entry> entry = entry_for({pass, conv, variant});
    if (!entry->is_made) {
      const std::lock_guard lock(entry->making);
      if (!entry->is_made) entry->plan = make();
      entry->is_made = true;
    }
    return entry->plan;
  }

 private:
  static constexpr std::size_t capacity = 1024;
  using Key = std::tuple<ConvPass, Convolution, Variant>;
  struct Entry {
    std::mutex making;
    std::atomic<bool> is_made = false;
    std::shared_ptr<const Plan> plan;
    /// In insertions, so that a hit seldom has to write it.
    std::atomic<std::uint64_t> last_use = 0;
  };

  std::shared_ptr<Entry> entry_for(const Key& key) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = entries_.find(key); found != entries_.end()) {
        if (found->second->last_use != insertions_) found->second->last_use = insertions_;
        return found->second;
      }
    }
    const std::lock_guard lock(mutex_);
    const std::shared_ptr<Entry>& entry =
        entries_.try_emplace(key, std::make_shared<Entry>()).first->second;
    entry->last_use = ++insertions_;
    if (entries_.size() > capacity) evict_oldest();
    return entry;
  }

  void evict_oldest() {
    entries_.erase(std::min_element(entries_.begin(), entries_.end(), [](auto& a, auto& b) {
      return a.second->last_use < b.second->last_use;
    }));
  }

  std::shared_mutex mutex_;
  std::map<Key, std::shared_ptr<Entry>> entries_;
  std::uint64_t insertions_ = 0;
};

}  // namespace spool::detail
