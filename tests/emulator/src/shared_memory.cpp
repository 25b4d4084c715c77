#include "shared_memory.h"

#include <cuda_runtime.h>
#include <emulator/ptx.h>

#include <array>
#include <vector>

#include "grid.h"
#include "launch_limits.h"

namespace emulator {
namespace {

constexpr uint4 not_numbers{~0U, ~0U, ~0U, ~0U};

struct Copy {
  uint4* to;
  uint4 value;
};

struct SharedMemory {
  std::vector<uint4> words;
  std::array<std::vector<Copy>, max_threads_per_block> copies;
};

/// Leaked, because another thread may be running a kernel when the process exits.
SharedMemory& shared() {
  static auto* const memory = new SharedMemory;
  return *memory;
}

}  // namespace

void reset_shared_memory(size_t bytes) {
  shared().words = std::vector<uint4>((bytes + sizeof(uint4) - 1) / sizeof(uint4), not_numbers);
}

void* ptx::dynamic_shared_memory() { return shared().words.data(); }

void ptx::copy_async(void* to, const void* from, bool is_read) {
  require_aligned(to, sizeof(uint4));
  require_aligned(from, sizeof(uint4));
  auto* const word = static_cast<uint4*>(to);
  *word = not_numbers;
  shared().copies[current_thread()].push_back(
      {word, is_read ? *static_cast<const uint4*>(from) : uint4{}});
}

void ptx::await_copies() {
  std::vector<Copy>& copies = shared().copies[current_thread()];
  for (const Copy& copy : copies) *copy.to = copy.value;
  copies.clear();
}

bool has_unfinished_copies() { return !shared().copies[current_thread()].empty(); }

void drop_unfinished_copies() {
  for (std::vector<Copy>& copies : shared().copies) copies.clear();
}

}  // namespace emulator
