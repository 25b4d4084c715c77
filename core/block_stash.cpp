#include <spool/core/block_stash.h>

#include <sched.h>

#include <algorithm>

namespace spool::detail {
namespace {

constinit std::array<BlockStash, 256> stashes;
/// Most programs never use a stash, and need not look through them.
constinit std::atomic<bool> is_any_used = false;

}  // namespace

BlockStash& BlockStash::of_this_core() {
  if (!is_any_used) is_any_used = true;
  return stashes[static_cast<unsigned>(sched_getcpu()) % stashes.size()];
}

void BlockStash::drain_all(FunctionRef<void(Block)> free) {
  if (!is_any_used) return;
  for (BlockStash& stash : stashes) {
    if (!stash.try_enter()) continue;
    while (stash.count_ > 0) free(stash.blocks_[--stash.count_]);
    stash.leave();
  }
}

void* BlockStash::take(std::int64_t bytes) {
  if (!try_enter()) return nullptr;
  int place = count_ - 1;
  while (place >= 0 && blocks_[place].bytes != bytes) --place;
  void* const data = place >= 0 ? blocks_[place].data : nullptr;
  if (data != nullptr) std::shift_left(blocks_.begin() + place, blocks_.begin() + count_--, 1);
  leave();
  return data;
}

BlockStash::Block BlockStash::put(Block block) {
  if (!try_enter()) return block;
  Block oldest;
  if (count_ == std::ssize(blocks_)) {
    oldest = blocks_.front();
    std::shift_left(blocks_.begin(), blocks_.begin() + count_--, 1);
  }
  blocks_[count_++] = block;
  leave();
  return oldest;
}

}  // namespace spool::detail
