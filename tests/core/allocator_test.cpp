// The cache of freed memory, and what bounds it.
#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <thread>

#include <spool/core/cpu/system_memory.h>

#include "io/scratch.h"
#include "support/testing.h"

namespace spool::test {
namespace {

using enum DType;

constexpr std::int64_t mebibyte = 1 << 20;

Tensor bytes(std::int64_t count) { return empty({count}, {.dtype = uint8, .device = device()}); }

/// Starts from an empty cache with the given limit, and restores the limit.
class CacheLimit {
 public:
  explicit CacheLimit(std::int64_t limit) {
    release_cached_memory(device());
    set_cache_limit(device(), limit);
  }
  ~CacheLimit() { set_cache_limit(device(), previous_); }

 private:
  std::int64_t previous_ = memory_stats(device()).cache_limit;
};

/// A fixture that watches the memory that tensors and the cache hold between them.
class Footprint : CacheLimit {
 protected:
  Footprint() : CacheLimit(1024 * mebibyte) { reset_peak_memory(device()); }

  Tensor watched_bytes(std::int64_t count) {
    Tensor made = bytes(count);
    const MemoryStats now = memory_stats(device());
    most_held_ = std::max(most_held_, now.live_bytes + now.cached_bytes);
    return made;
  }

  /// Allocates as a forward and a backward pass do, through layers of these widths.
  void step(const std::vector<std::int64_t>& widths, std::int64_t length) {
    Tensors saved;
    for (const std::int64_t width : widths) {
      const Tensor scratch = watched_bytes(width * length / 2);
      saved.push_back(watched_bytes(width * length));
    }
    for (Tensor gradient; !saved.empty(); saved.pop_back()) {
      gradient = watched_bytes(saved.back().numel());
    }
  }

  double held_over_peak() const {
    return static_cast<double>(most_held_) / memory_stats(device()).peak_bytes;
  }

 private:
  std::int64_t most_held_ = 0;
};

TEST_CASE("memory is counted while it is live, and then cached") {
  const CacheLimit limit(64 * mebibyte);
  reset_peak_memory(device());
  const std::int64_t start = memory_stats(device()).live_bytes;
  const void* address = nullptr;
  {
    const Tensor block = bytes(mebibyte);
    const Tensor shared = detach(block);
    address = block.raw_data();
    CHECK(memory_stats(device()).live_bytes == start + mebibyte);
  }
  const MemoryStats after = memory_stats(device());
  CHECK(after.live_bytes == start);
  CHECK(after.peak_bytes == start + mebibyte);
  CHECK(after.cached_bytes == mebibyte);
  CHECK(bytes(mebibyte - 100).raw_data() == address);

  release_cached_memory(device());
  CHECK(memory_stats(device()).cached_bytes == 0);
}

TEST_CASE("tensors of many sizes share cached blocks") {
  const CacheLimit limit(64 * mebibyte);
  for (std::int64_t size = mebibyte; size >= mebibyte / 2; size -= mebibyte / 16) bytes(size);
  CHECK(memory_stats(device()).cached_bytes == mebibyte);
}

TEST_CASE("the cache stays within its limit as sizes change") {
  const CacheLimit limit(mebibyte);
  for (std::int64_t size = 2000; size < 3 * mebibyte; size += size / 3) {
    bytes(size);
    REQUIRE(memory_stats(device()).cached_bytes <= mebibyte);
  }
  CHECK(memory_stats(device()).cached_bytes > 0);
  CHECK_THROWS_AS(set_cache_limit(device(), -1), InvalidArgument);
}

TEST_CASE("running out of memory leaves the process usable") {
  const std::int64_t live = memory_stats(device()).live_bytes;
  CHECK_THROWS_AS(bytes(std::int64_t{1} << 50), OutOfMemory);
  CHECK(memory_stats(device()).live_bytes == live);
  CHECK(ones({1000}, {.device = device()}).to_vector<int>().back() == 1);
}

TEST_CASE("a tensor may die on another thread than made it") {
  const std::int64_t start = memory_stats(device()).live_bytes;
  Tensors made;
  std::thread([&] {
    for (std::int64_t size = 1; size < 5000; size *= 2) made.push_back(bytes(size));
  }).join();
  std::thread([&] { made.clear(); }).join();
  CHECK(memory_stats(device()).live_bytes == start);
}

TEST_CASE("threads that allocate at once get blocks of their own, which can all be released") {
  const CacheLimit limit(1024 * mebibyte);
  release_cached_memory();
  const MemoryStats start = memory_stats();
  std::atomic<int> shared = 0;
  std::vector<std::jthread> threads(8);
  for (std::size_t mark = 0; mark < threads.size(); ++mark) {
    threads[mark] = std::jthread([&, mark] {
      Tensors held(5);
      for (int i = 0; i < 20'000; ++i) {
        Tensor& x = held[i % held.size()];
        if (x.defined() && *x.data<std::uint8_t>() != mark) ++shared;
        x = empty({2000 + 1000 * (i % 11)}, {.dtype = uint8, .device = Device::cpu()});
        *x.data<std::uint8_t>() = static_cast<std::uint8_t>(mark);
      }
    });
  }
  threads.clear();
  CHECK(shared == 0);
  CHECK(memory_stats().live_bytes == start.live_bytes);
  CHECK(memory_stats().cached_bytes > start.cached_bytes);
  release_cached_memory();
  CHECK(memory_stats().cached_bytes == start.cached_bytes);
}

TEST_CASE_METHOD(Footprint, "tensors that grow leave no trail of old sizes in the cache") {
  Tensors layers(12);
  for (std::int64_t size = 16'384; size < 4 * mebibyte; size += 98'304) {
    for (Tensor& layer : layers) layer = watched_bytes(size);
  }
  CHECK(held_over_peak() < 1.3);
}

TEST_CASE_METHOD(Footprint, "batches of many lengths share their memory") {
  std::minstd_rand lengths(GENERATE(1, 2, 3));  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 40; ++i)
    step({80, 256, 256, 512, 128, 128, 30}, 4 * (500 + lengths() % 7500));
  // Only the host can give back the gaps between live tensors.
  CHECK(held_over_peak() < (device().is_cpu() ? 1.3 : 1.4));
}

TEST_CASE_METHOD(Footprint, "a loop whose phases use other sizes settles in the memory of one") {
  const auto phases = [&] {
    std::vector<void*> addresses;
    for (const std::int64_t count : {12, 1, 3}) {
      Tensors made;
      while (std::ssize(made) < count) made.push_back(watched_bytes(48 * mebibyte / count));
      for (const Tensor& x : made) addresses.push_back(x.raw_data());
    }
    std::ranges::sort(addresses);
    return addresses;
  };
  phases();
  const auto second = phases();
  CHECK(phases() == second);
  CHECK(held_over_peak() < 1.3);
}

TEST_CASE_METHOD(Footprint, "small tensors that stay do not hold on to the large ones' pages") {
  std::minstd_rand sizes(1);  // NOLINT(bugprone-random-generator-seed)
  Tensors kept;
  for (int i = 0; i < 200; ++i) {
    const std::int64_t size = mebibyte + sizes() % (40 * mebibyte);
    const Tensors large{watched_bytes(size), watched_bytes(size)};
    kept.push_back(watched_bytes(4096 + sizes() % 100'000));
  }
  CHECK(held_over_peak() < 1.3);
}

TEST_CASE_METHOD(Footprint, "a small tensor that stays does not pin a large free block") {
  bytes(16 * mebibyte);
  const Tensor kept = bytes(4096);
  release_cached_memory(device());
  CHECK(memory_stats(device()).cached_bytes == 0);
}

TEST_CASE("live blocks never overlap, and merge again when they are freed") {
  const CacheLimit limit(GENERATE(mebibyte / 4, 64 * mebibyte));
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  std::map<const char*, Tensor> live;
  for (int i = 0; i < 3000; ++i) {
    if (live.size() > random() % 64) live.erase(std::next(live.begin(), random() % live.size()));
    const Tensor x = bytes(1024 + random() % (1024 << random() % 9));
    const auto* start = static_cast<const char*>(x.raw_data());
    const auto next = live.lower_bound(start);
    if (next != live.end()) REQUIRE(next->first - start >= x.numel());
    if (next != live.begin()) {
      REQUIRE(start - std::prev(next)->first >= std::prev(next)->second.numel());
    }
    live[start] = x;
  }
  live.clear();
  release_cached_memory(device());
  CHECK(memory_stats(device()).cached_bytes == 0);
}

TEST_CASE("a full cache keeps the blocks that were freed last") {
  constexpr std::int64_t room = std::int64_t{100} * 2048;
  const CacheLimit limit(room);
  Tensors blocks;
  for (int i = 0; i < 1000; ++i) blocks.push_back(bytes(2048));
  const void* last = blocks.back().raw_data();
  for (Tensor& block : blocks) block = {};
  CHECK(memory_stats(device()).cached_bytes == room);
  CHECK(bytes(2048).raw_data() == last);
}

TEST_CASE("a container's memory limit is the lowest on the way to its control group") {
  const Scratch scratch;
  const auto write = [&](const std::string& name, const std::string& text) {
    const std::filesystem::path path = scratch.path(name);
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  const auto limit = [&] {
    return detail::cpu::cgroup_memory_limit(scratch.path("")).value_or(-1);
  };
  CHECK(limit() == -1);

  write("proc/self/cgroup", "0::/pod/job");
  write("sys/fs/cgroup/pod/job/memory.max", "max");
  CHECK(limit() == -1);
  write("sys/fs/cgroup/pod/memory.max", "3000");
  CHECK(limit() == 3000);

  // In version 1, a container sees its own group at the top, but its path on the host.
  write("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/f00d");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000");
  CHECK(limit() == 2000);
}

}  // namespace
}  // namespace spool::test
