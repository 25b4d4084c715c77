#include <algorithm>
#include <array>
#include <bit>

#include <spool/core/allocator.h>
#include <spool/core/check.h>

namespace spool {
namespace detail {
namespace {

std::int64_t round_up(std::int64_t bytes) {
  constexpr std::int64_t finest = 512;
  constexpr std::int64_t coarsest = std::int64_t{32} << 20;
  const auto eighth =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(bytes)) / 8);
  const std::int64_t step = std::clamp(eighth, finest, coarsest);
  return bytes > INT64_MAX - step ? bytes : (bytes + step - 1) & -step;
}

std::uint64_t bin_key(std::int64_t capacity, int stream) {
  return static_cast<std::uint64_t>(capacity) * Stream::per_device + stream;
}

}  // namespace

CachingAllocator::CachingAllocator(Device device)
    : device_(device),
      runtime_(backend(device).runtime),
      limit_(runtime_.default_cache_limit(device)) {}

CachingAllocator& CachingAllocator::of(Device device) {
  // None is ever destroyed, since a static Tensor may outlive `main`.
  if (device.is_cpu()) {
    static CachingAllocator& host = *new CachingAllocator(device);
    return host;
  }
  static std::array<std::atomic<CachingAllocator*>, Device::max_gpus> gpus;
  std::atomic<CachingAllocator*>& slot = gpus[device.index()];
  if (slot == nullptr) {
    auto* created = new CachingAllocator(device);
    CachingAllocator* none = nullptr;
    if (!slot.compare_exchange_strong(none, created)) delete created;
  }
  return *slot;
}

CachingAllocator::Block CachingAllocator::allocate(std::int64_t bytes, int stream) {
  const std::lock_guard lock(mutex_);
  // A block that cannot be cached gains nothing by rounding, which would hide overruns.
  const std::int64_t rounded = round_up(bytes);
  const std::int64_t capacity = rounded <= limit_ ? rounded : bytes;
  // Without borrowing, batches of many lengths would each leave a step's worth of their own sizes.
  // A large borrower would waste too much. On a GPU, a loop would take more steps to stop
  // allocating, and each allocation there is a wait.
  const bool may_borrow = device_.is_cpu() && capacity <= (8 << 20);
  const std::int64_t most = may_borrow ? 2 * capacity : capacity;
  for (std::int64_t size = capacity;; size = round_up(size + 1)) {
    const auto bin = bins_.find(bin_key(size, stream));
    if (bin != bins_.end() && !bin->second.empty()) {
      const Block block = bin->second.back().block;
      bin->second.pop_back();
      cached_ -= block.capacity;
      return block;
    }
    if (size >= most) break;
  }
  if (void* data = runtime_.allocate(device_, capacity)) return {data, capacity};
  trim(0);
  if (void* data = runtime_.allocate(device_, bytes)) return {data, bytes};
  fail<OutOfMemory>("out of memory on {}: {} bytes were asked for, and tensors hold {}", device_,
                    bytes, live_.load());
}

void CachingAllocator::free(Block block, int stream) noexcept {
  const std::lock_guard lock(mutex_);
  if (block.capacity <= limit_ && block.capacity == round_up(block.capacity)) {
    try {
      bins_[bin_key(block.capacity, stream)].push_back({block, ++clock_});
      cached_ += block.capacity;
      trim(limit_);
      return;
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the block is freed below.
    }
  }
  runtime_.free(device_, block.data);
}

void CachingAllocator::trim(std::int64_t bytes) noexcept {
  while (cached_ > bytes) {
    std::erase_if(bins_, [](const auto& bin) { return bin.second.empty(); });
    std::vector<Cached>& oldest =
        std::min_element(bins_.begin(), bins_.end(), [](const auto& a, const auto& b) {
          return a.second.front().freed_at < b.second.front().freed_at;
        })->second;
    auto next = oldest.begin();
    // When everything must go, the order does not matter, and a whole bin goes at once.
    do {
      runtime_.free(device_, next->block.data);
      cached_ -= next->block.capacity;
    } while (++next != oldest.end() && bytes == 0);
    oldest.erase(oldest.begin(), next);
  }
}

MemoryStats CachingAllocator::stats() {
  const std::lock_guard lock(mutex_);
  return {.live_bytes = live_, .peak_bytes = peak_, .cached_bytes = cached_, .cache_limit = limit_};
}

void CachingAllocator::release_cache() {
  const std::lock_guard lock(mutex_);
  trim(0);
}

void CachingAllocator::set_limit(std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  limit_ = bytes;
  trim(bytes);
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
