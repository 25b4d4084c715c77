// A per-core cache of small freed blocks, as in TCMalloc, in front of the host allocator's lock.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include <spool/core/function_ref.h>

namespace spool::detail {

/// No call waits. One that finds another thread in the stash passes it by, so the child of a fork
/// cannot hang on it either.
class alignas(64) BlockStash {
 public:
  struct Block {
    void* data = nullptr;
    std::int64_t bytes = 0;
  };

  static constexpr std::int64_t most_block_bytes = 512 << 10;

  static BlockStash& of_this_core();
  /// Hands over the blocks of all the cores.
  static void drain_all(FunctionRef<void(Block)> free);

  /// The newest block of exactly that size, or null.
  void* take(std::int64_t bytes);
  /// Returns the block for which there is no room, whose data is null if there is none.
  Block put(Block block);

 private:
  bool try_enter() { return !is_busy_.exchange(true, std::memory_order_acquire); }
  void leave() { is_busy_.store(false, std::memory_order_release); }

  std::atomic<bool> is_busy_ = false;
  int count_ = 0;
  std::array<Block, 8> blocks_ = {};  ///< The oldest comes first.
};

}  // namespace spool::detail
