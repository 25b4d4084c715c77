// One device's memory: what is live, and a cache of freed blocks.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include <spool/core/backend.h>
#include <spool/core/block_pool.h>

namespace spool::detail {

/// A freed block is reused only by the stream that owned it, whose order then makes reuse safe
/// with no waiting.
///
/// A stream's memory stays close to its peak use. When no free block is large enough,
/// free ones go back to the system to make up for the new one. Only smaller blocks go, and a larger
/// one can be split to serve their requests, so a loop soon stops asking the system.
///
/// On the host, a thread that has once had to wait for the lock keeps small blocks in a BlockStash.
class CachingAllocator {
 public:
  /// Throws DeviceError if there is no such device.
  static CachingAllocator& of(Device device) {
    CachingAllocator* const known = allocators[device.is_cpu() ? 0 : 1 + device.index()];
    return known != nullptr ? *known : make(device);
  }

  /// When the device has no room, releases the cache and tries again before throwing OutOfMemory.
  void* allocate(std::int64_t bytes, int stream);
  /// `bytes` and `stream` are those that the block was allocated with.
  void free(void* block, std::int64_t bytes, int stream) noexcept;

  /// A flag that goes up when the memory at that address returns to the driver. The same address
  /// may come back later, but a CUDA graph that knew it must not use it again.
  std::shared_ptr<const std::atomic<bool>> watch(const std::byte* address);

  /// Counts memory as live or, with negative `bytes`, as no longer so.
  void count_live(std::int64_t bytes) {
    const std::int64_t live = live_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    std::int64_t peak = peak_.load(std::memory_order_relaxed);
    while (live > peak && !peak_.compare_exchange_weak(peak, live, std::memory_order_relaxed)) {
    }
  }

  MemoryStats stats();
  void reset_peak() { peak_ = live_.load(); }
  void release_cache();
  void set_limit(std::int64_t bytes);

 private:
  /// None is ever destroyed, since a static Tensor may outlive `main`.
  static std::atomic<CachingAllocator*> allocators[1 + Device::max_gpus];
  [[gnu::cold]] static CachingAllocator& make(Device device);
  struct StreamMemory {
    BlockPool pool;
    /// The bytes that were asked for: now, and at most since the cache was last released.
    std::int64_t in_use = 0;
    std::int64_t most_in_use = 0;
    /// The requests for which gaps were discarded, as (bytes, bytes then in use / bytes).
    std::set<std::pair<std::int64_t, std::int64_t>> gap_closers;
  };

  explicit CachingAllocator(Device device);

  /// Takes the lock, and notes if this thread had to wait for it.
  std::unique_lock<std::mutex> lock_noting_contention();
  bool uses_stash(std::int64_t bytes) const;

  // All of these need the lock.
  void free_to_pool(void* block, std::int64_t bytes, int stream) noexcept;
  void drain_stashes() noexcept;
  StreamMemory& memory_of(int stream);
  bool should_split(const StreamMemory& memory, const BlockPool::Block& block,
                    std::int64_t size) const;
  void evict_for(StreamMemory& memory, std::int64_t size) noexcept;
  void close_gaps_for(StreamMemory& memory, std::int64_t size, std::int64_t bytes);
  void* add_segment(StreamMemory& memory, std::int64_t size, std::int64_t least_size);
  void free_segment(BlockPool& pool, BlockPool::Block& segment) noexcept;
  /// Gives a free block's memory back to the system. On a GPU it must be a whole segment.
  void discard(BlockPool& pool, BlockPool::Block& block) noexcept;
  std::int64_t cached_bytes() const;
  /// Frees the segments unused for longest until no more than `bytes` are cached, or none is idle.
  void trim(std::int64_t bytes) noexcept;
  /// The same, and if that is not enough the host gives back the free pages of the others.
  void release(std::int64_t bytes) noexcept;

  const Device device_;
  const Runtime& runtime_;
  /// All the memory that the process may have on the device.
  const std::int64_t device_bytes_;
  std::atomic<std::int64_t> limit_;
  /// All threads write these, so they have a cache line apart from what is only read.
  alignas(64) std::atomic<std::int64_t> live_ = 0;
  std::atomic<std::int64_t> peak_ = 0;

  std::mutex mutex_;
  /// By the stream's number, up to the highest that has allocated.
  std::vector<std::unique_ptr<StreamMemory>> streams_;
  std::map<const std::byte*, std::shared_ptr<std::atomic<bool>>> watched_;
  std::uint64_t clock_ = 0;
};

/// The host's cache, for scratch that comes and goes with each step. malloc would give large blocks
/// back to the system, and fault their pages in again. It does not count as live.
std::pmr::memory_resource& cached_scratch();

/// Whether a library can map that much of the host's memory, if need be with the cache released.
bool make_room_to_map(std::int64_t bytes);

}  // namespace spool::detail
