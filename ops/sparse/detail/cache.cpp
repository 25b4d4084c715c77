#include <spool/ops/sparse/detail/cache.h>

#include <algorithm>
#include <mutex>

#include <spool/core/backend.h>
#include <spool/core/error.h>
#include <spool/core/fork.h>

namespace spool::detail {
namespace {

/// One lock serves all patterns: it is held only to search short lists, never to compute.
struct Ledger {
  ForkSafeMutex mutex;
  std::uint64_t clock = 0;
};

Ledger& ledger() { return immortal<Ledger>(); }

}  // namespace

StreamSharing::StreamSharing(Device device) : home_(Stream::current(device)) {
  if (device.is_cuda()) complete_.emplace(home_);
}

StreamSharing::~StreamSharing() {
  try {
    // The memory goes back to the home stream, which must not reuse it while a guest reads.
    for (const Stream guest : guests_) home_.wait(guest);
  } catch (const Error&) {
    return;  // The device has failed or is shutting down, and will run nothing more.
  }
}

void StreamSharing::admit_current_stream() const {
  const Stream current = Stream::current(home_.device());
  if (current == home_) return;
  const std::lock_guard lock(ledger().mutex);
  if (std::find(guests_.begin(), guests_.end(), current) != guests_.end()) return;
  current.wait(*complete_);
  guests_.push_back(current);
}

struct CacheOwner::Result {
  Result(std::any made, Device device) : value(std::move(made)), sharing(device) {}

  std::any value;
  StreamSharing sharing;
};

/// Every source lists it. `result` is null once it is forgotten, and `sources` may then dangle.
struct CacheOwner::Memo {
  std::vector<const CacheOwner*> sources;
  CacheKey key;
  std::uint64_t last_used;
  std::shared_ptr<const Result> result;
};

CacheOwner::~CacheOwner() {
  for (const auto& memo : memos_) {
    std::shared_ptr<const Result> forgotten;
    const std::lock_guard lock(ledger().mutex);
    forgotten = std::move(memo->result);
  }
}

CacheOwner::Memo* CacheOwner::find(Sources sources, const CacheKey& key) {
  for (const auto& memo : sources.front()->memos_) {
    if (memo->result && memo->key.parameter == key.parameter && *memo->key.kind == *key.kind &&
        std::ranges::equal(memo->sources, sources)) {
      memo->last_used = ++ledger().clock;
      return memo.get();
    }
  }
  return nullptr;
}

std::shared_ptr<const CacheOwner::Result> CacheOwner::make_room(const CacheKey& key) const {
  std::erase_if(memos_, [](const auto& memo) { return !memo->result; });
  Memo* stalest = nullptr;
  std::int64_t kept = 0;
  for (const auto& memo : memos_) {
    if (*memo->key.kind != *key.kind) continue;
    if (kept++ == 0 || memo->last_used < stalest->last_used) stalest = memo.get();
  }
  return stalest != nullptr && kept >= key.capacity ? std::move(stalest->result) : nullptr;
}

std::any CacheOwner::find_or_make(Sources sources, Device device, const CacheKey& key,
                                  FunctionRef<std::any()> make) {
  std::shared_ptr<const Result> result;
  {
    const std::lock_guard lock(ledger().mutex);
    if (const Memo* memo = find(sources, key)) result = memo->result;
  }
  if (!result) {
    const auto made = std::make_shared<const Result>(make(), device);
    std::vector<std::shared_ptr<const Result>> forgotten;
    const std::lock_guard lock(ledger().mutex);
    if (const Memo* memo = find(sources, key)) {
      result = memo->result;
    } else {
      result = made;
      const auto added = std::make_shared<Memo>(
          Memo{{sources.begin(), sources.end()}, key, ++ledger().clock, made});
      for (const CacheOwner* source : sources) {
        if (!source->memos_.empty() && source->memos_.back() == added) continue;
        forgotten.push_back(source->make_room(key));
        source->memos_.push_back(added);
      }
    }
  }
  result->sharing.admit_current_stream();
  return result->value;
}

}  // namespace spool::detail
