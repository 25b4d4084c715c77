#include <algorithm>
#include <array>
#include <utility>

#include <spool/core/allocator.h>
#include <spool/core/block_stash.h>
#include <spool/core/check.h>
#include <spool/core/cpu/system_memory.h>
#include <spool/core/fork.h>

namespace spool {
namespace detail {
namespace {

/// A stream may hold this much however little it uses.
constexpr std::int64_t small_pool_bytes = std::int64_t{1} << 20;

/// Freeing a GPU's memory waits for the whole device, which is not worth it to get under this.
constexpr std::int64_t least_evicted_gpu_pool = std::int64_t{32} << 20;

/// A smaller gap is not worth a system call, and page faults when it is used again.
constexpr std::int64_t least_discarded_bytes = std::int64_t{64} << 10;
constexpr std::size_t remembered_requests = 1024;

/// The stashes hold a few megabytes for each core, which a lower limit on the cache would notice.
constexpr std::int64_t least_limit_with_stashes = std::int64_t{256} << 20;

[[gnu::tls_model("initial-exec")]] constinit thread_local bool has_waited_for_lock = false;

/// Whether adding a segment would leave too little under an address-space limit for what does not
/// go through this allocator, and so cannot ask it for the cache.
bool crowds_address_space(std::int64_t size) {
  const auto limit = cpu::address_space_limit();
  return limit && (size > *limit || !cpu::can_map(size + *limit / 8));
}

}  // namespace

CachingAllocator::CachingAllocator(Device device)
    : device_(device),
      runtime_(backend(device).runtime),
      device_bytes_(device.is_cpu() ? cpu::usable_memory() : runtime_.default_cache_limit(device)),
      limit_(runtime_.default_cache_limit(device)) {
  lock_during_fork(mutex_);
}

constinit std::atomic<CachingAllocator*> CachingAllocator::allocators[] = {};

CachingAllocator& CachingAllocator::make(Device device) {
  static constinit ForkSafeMutex making;
  const std::lock_guard lock(making);
  std::atomic<CachingAllocator*>& slot = allocators[device.is_cpu() ? 0 : 1 + device.index()];
  if (slot == nullptr) slot = new CachingAllocator(device);
  return *slot;
}

std::unique_lock<std::mutex> CachingAllocator::lock_noting_contention() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    has_waited_for_lock = true;
    lock.lock();
  }
  return lock;
}

bool CachingAllocator::uses_stash(std::int64_t bytes) const {
  return has_waited_for_lock && device_.is_cpu() && bytes <= BlockStash::most_block_bytes &&
         limit_ >= least_limit_with_stashes;
}

void* CachingAllocator::allocate(std::int64_t bytes, int stream) {
  if (uses_stash(bytes)) {
    if (void* stashed = BlockStash::of_this_core().take(bytes)) return stashed;
  }
  const std::unique_lock lock = lock_noting_contention();
  StreamMemory& memory = memory_of(stream);
  // A block that cannot be cached gains nothing by rounding or sharing, which would hide overruns.
  const std::int64_t rounded = BlockPool::round_up(bytes);
  const std::int64_t size = rounded <= limit_ ? rounded : bytes;
  BlockPool::Block* fit = rounded <= limit_ ? memory.pool.best_fit(size) : nullptr;
  if (fit == nullptr) {
    evict_for(memory, size);
    if (device_.is_cpu() && rounded <= limit_) {
      close_gaps_for(memory, size, bytes);
      fit = memory.pool.best_discarded_fit(size);
    }
  }
  void* block = nullptr;
  if (fit != nullptr && should_split(memory, *fit, size)) {
    memory.pool.take(*fit, size);
    block = fit->data;
  } else {
    block = add_segment(memory, size, bytes);
  }
  memory.in_use += bytes;
  memory.most_in_use = std::max(memory.most_in_use, memory.in_use);
  return block;
}

void CachingAllocator::free(void* block, std::int64_t bytes, int stream) noexcept {
  BlockStash::Block freed{block, bytes};
  if (uses_stash(bytes)) freed = BlockStash::of_this_core().put(freed);
  if (freed.data == nullptr) return;
  const std::unique_lock lock = lock_noting_contention();
  free_to_pool(freed.data, freed.bytes, stream);
}

void CachingAllocator::drain_stashes() noexcept {
  if (!device_.is_cpu()) return;
  BlockStash::drain_all([&](BlockStash::Block block) { free_to_pool(block.data, block.bytes, 0); });
}

void CachingAllocator::free_to_pool(void* block, std::int64_t bytes, int stream) noexcept {
  StreamMemory& memory = *streams_[stream];
  memory.in_use -= bytes;
  BlockPool::Block& freed = memory.pool.give_back(block, ++clock_);
  const bool is_rounded = freed.size == BlockPool::round_up(freed.size);
  if (freed.is_segment() && (freed.size > limit_ || !is_rounded)) {
    free_segment(memory.pool, freed);
  } else if (cached_bytes() > limit_) {
    const bool is_pinned = !freed.is_segment();
    trim(limit_);
    if (is_pinned && device_.is_cpu() && cached_bytes() > limit_) discard(memory.pool, freed);
  }
}

CachingAllocator::StreamMemory& CachingAllocator::memory_of(int stream) {
  while (std::ssize(streams_) <= stream) streams_.push_back(std::make_unique<StreamMemory>());
  return *streams_[stream];
}

/// A tensor that takes part of an idle segment pins all of it, for as long as the tensor lives.
bool CachingAllocator::should_split(const StreamMemory& memory, const BlockPool::Block& block,
                                    std::int64_t size) const {
  // A GPU cannot give back the gaps around a small tensor that stays, such as a loss that is kept.
  if (!device_.is_cpu() && size <= small_pool_bytes / 4 && block.size > 2 * small_pool_bytes) {
    return false;
  }
  if (!block.is_segment() || block.size - size <= size / 8) return true;
  // What is pinned cannot be released to make room, so the largest segments are kept whole. The
  // host has addresses to spare, unless they are limited.
  if (!device_.is_cpu() && block.size > device_bytes_ / 8) return false;
  if (device_.is_cpu() && block.size > 16 * small_pool_bytes &&
      block.size > cpu::address_space_limit().value_or(INT64_MAX) / 8) {
    return false;
  }
  // A small pool keeps a block of each size, which is quicker than splitting and merging.
  const std::int64_t grown = memory.pool.held_bytes() + size;
  if (grown <= small_pool_bytes) return false;
  // A much smaller tensor gets a segment of its own, while that is affordable.
  return size >= block.size / 2 || grown > memory.most_in_use + memory.most_in_use / 4;
}

/// Frees the oldest of the idle segments that are smaller than a new one of `size`, until the
/// stream will hold at most an eighth more than its peak.
void CachingAllocator::evict_for(StreamMemory& memory, std::int64_t size) noexcept {
  if (size > device_bytes_) return;
  const std::int64_t peak = std::max(memory.most_in_use, memory.in_use + size);
  std::int64_t target = std::min(peak + peak / 8, device_bytes_ - device_bytes_ / 8);
  if (!device_.is_cpu()) target = std::max(target, least_evicted_gpu_pool);
  BlockPool& pool = memory.pool;
  BlockPool::Block* next = pool.oldest_idle();
  while (next != nullptr && pool.held_bytes() > std::max(target - size, small_pool_bytes)) {
    BlockPool::Block& segment = *std::exchange(next, next->in_idle.next);
    if (segment.size < size) discard(pool, segment);
  }
}

/// Gives back the pages of the largest gaps between the host's tensors, until the stream will hold
/// at most a quarter more than its peak with `size` more.
void CachingAllocator::close_gaps_for(StreamMemory& memory, std::int64_t size, std::int64_t bytes) {
  const std::int64_t peak = std::max(memory.most_in_use, memory.in_use + size);
  const auto next_gap = [&]() -> BlockPool::Block* {
    if (memory.pool.held_bytes() + size <= peak + peak / 4) return nullptr;
    BlockPool::Block* gap = memory.pool.largest_free();
    return gap != nullptr && gap->size >= least_discarded_bytes ? gap : nullptr;
  };
  if (next_gap() == nullptr) return;
  // A repeated request is part of a loop, which would fault the pages in every step.
  if (memory.gap_closers.size() == remembered_requests) memory.gap_closers.clear();
  if (!memory.gap_closers.emplace(bytes, memory.in_use / bytes).second) return;
  while (BlockPool::Block* gap = next_gap()) discard(memory.pool, *gap);
}

void* CachingAllocator::add_segment(StreamMemory& memory, std::int64_t size,
                                    std::int64_t least_size) {
  if (device_.is_cpu() && memory.pool.cached_bytes() > 0 && crowds_address_space(size)) {
    release(0);
  }
  void* block = runtime_.allocate(device_, size);
  if (block == nullptr) {
    release(0);
    size = least_size;
    block = runtime_.allocate(device_, size);
  }
  if (block == nullptr) {
    fail<OutOfMemory>("out of memory on {}: {} bytes were asked for, and tensors hold {}", device_,
                      least_size, live_.load());
  }
  try {
    memory.pool.add_segment(block, size);
  } catch (const std::bad_alloc&) {
    runtime_.free(device_, block);
    throw;
  }
  return block;
}

std::shared_ptr<const std::atomic<bool>> CachingAllocator::watch(const std::byte* address) {
  const std::lock_guard lock(mutex_);
  return watched_.try_emplace(address, std::make_shared<std::atomic<bool>>(false)).first->second;
}

void CachingAllocator::free_segment(BlockPool& pool, BlockPool::Block& segment) noexcept {
  const auto first = watched_.lower_bound(segment.data);
  const auto last = watched_.lower_bound(segment.data + segment.size);
  std::for_each(first, last, [](const auto& entry) { *entry.second = true; });
  watched_.erase(first, last);
  runtime_.free(device_, segment.data);
  pool.remove_segment(segment);
}

void CachingAllocator::discard(BlockPool& pool, BlockPool::Block& block) noexcept {
  // Freeing a segment would not do on the host: malloc keeps the pages of its heap.
  BlockPool::Block& merged = device_.is_cpu() ? pool.discard(block) : block;
  if (merged.is_segment()) free_segment(pool, merged);
}

std::int64_t CachingAllocator::cached_bytes() const {
  std::int64_t total = 0;
  for (const auto& memory : streams_) total += memory->pool.cached_bytes();
  return total;
}

void CachingAllocator::trim(std::int64_t bytes) noexcept {
  while (cached_bytes() > bytes) {
    BlockPool* oldest = nullptr;
    for (const auto& memory : streams_) {
      const BlockPool::Block* idle = memory->pool.oldest_idle();
      if (idle != nullptr &&
          (oldest == nullptr || idle->freed_at < oldest->oldest_idle()->freed_at)) {
        oldest = &memory->pool;
      }
    }
    if (oldest == nullptr) return;
    if (bytes == 0) {
      discard(*oldest, *oldest->oldest_idle());
    } else {
      free_segment(*oldest, *oldest->oldest_idle());
    }
  }
}

void CachingAllocator::release(std::int64_t bytes) noexcept {
  drain_stashes();
  trim(bytes);
  if (!device_.is_cpu() || cached_bytes() <= bytes) return;
  for (const auto& memory : streams_) {
    while (BlockPool::Block* gap = memory->pool.largest_free()) discard(memory->pool, *gap);
  }
}

MemoryStats CachingAllocator::stats() {
  const std::lock_guard lock(mutex_);
  drain_stashes();
  return {.live_bytes = live_,
          .peak_bytes = peak_,
          .cached_bytes = cached_bytes(),
          .cache_limit = limit_};
}

void CachingAllocator::release_cache() {
  const std::lock_guard lock(mutex_);
  release(0);
  for (const auto& memory : streams_) {
    memory->most_in_use = memory->in_use;
    memory->gap_closers.clear();
  }
}

void CachingAllocator::set_limit(std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  limit_ = bytes;
  release(bytes);
}

std::pmr::memory_resource& cached_scratch() {
  struct Resource final : std::pmr::memory_resource {
    void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
      return host.allocate(static_cast<std::int64_t>(bytes), 0);
    }
    void do_deallocate(void* data, std::size_t bytes, std::size_t /*alignment*/) override {
      host.free(data, static_cast<std::int64_t>(bytes), 0);
    }
    bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }

    CachingAllocator& host = CachingAllocator::of(Device::cpu());
  };
  return immortal<Resource>();
}

bool make_room_to_map(std::int64_t bytes) {
  if (cpu::can_map(bytes)) return true;
  release_cached_memory();
  return cpu::can_map(bytes);
}

}  // namespace detail

MemoryStats memory_stats(Device device) { return detail::CachingAllocator::of(device).stats(); }

void reset_peak_memory(Device device) { detail::CachingAllocator::of(device).reset_peak(); }

void release_cached_memory(Device device) { detail::CachingAllocator::of(device).release_cache(); }

void set_cache_limit(Device device, std::int64_t bytes) {
  if (bytes < 0) detail::fail("set_cache_limit: the limit is {}, but must not be negative", bytes);
  detail::CachingAllocator::of(device).set_limit(bytes);
}

}  // namespace spool
