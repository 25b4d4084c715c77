#include <spool/core/block_pool.h>

#include <algorithm>
#include <bit>

#include <spool/core/cpu/system_memory.h>

namespace spool::detail {
namespace {

using Block = BlockPool::Block;
using Member = BlockPool::Links Block::*;

constexpr std::int64_t finest_step = 512;

/// Puts a block between two neighbours in one of its lists. Either may be null.
void link(Member list, Block* previous, Block& block, Block* next) {
  block.*list = {previous, next};
  if (previous != nullptr) (previous->*list).next = &block;
  if (next != nullptr) (next->*list).previous = &block;
}

void unlink(Member list, const Block& block) {
  const auto [previous, next] = block.*list;
  if (previous != nullptr) (previous->*list).next = next;
  if (next != nullptr) (next->*list).previous = previous;
}

}  // namespace

std::int64_t BlockPool::round_up(std::int64_t bytes) {
  constexpr std::int64_t coarsest_step = std::int64_t{32} << 20;
  const auto eighth =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(bytes)) / 8);
  const std::int64_t step = std::clamp(eighth, finest_step, coarsest_step);
  return bytes > INT64_MAX - step ? bytes : (bytes + step - 1) & -step;
}

int BlockPool::Bins::bin_of(std::int64_t size) {
  const int shift = std::bit_width(static_cast<std::uint64_t>(size) | 8) - 4;
  return 8 * shift + static_cast<int>(size >> shift);
}

void BlockPool::Bins::add(Block& block) noexcept {
  const int bin = bin_of(block.size);
  link(&Block::in_bin, nullptr, block, newest_[bin]);
  newest_[bin] = &block;
  filled_[bin / 64] |= std::uint64_t{1} << bin % 64;
  bytes_ += block.size;
}

void BlockPool::Bins::remove(const Block& block) noexcept {
  const int bin = bin_of(block.size);
  unlink(&Block::in_bin, block);
  if (newest_[bin] == &block) newest_[bin] = block.in_bin.next;
  if (newest_[bin] == nullptr) filled_[bin / 64] &= ~(std::uint64_t{1} << bin % 64);
  bytes_ -= block.size;
}

Block* BlockPool::Bins::best_fit(std::int64_t size) const {
  const int own_bin = bin_of(size);
  // The first one fits, unless the size is so large that it is rounded more finely than the bins.
  for (Block* block = newest_[own_bin]; block != nullptr; block = block->in_bin.next) {
    if (block->size >= size) return block;
  }
  for (int bin = own_bin + 1; bin < count; bin += 64 - bin % 64) {
    const std::uint64_t filled = filled_[bin / 64] >> bin % 64;
    if (filled != 0) return newest_[bin + std::countr_zero(filled)];
  }
  return nullptr;
}

Block* BlockPool::Bins::largest() const {
  for (int word = count / 64 - 1; word >= 0; --word) {
    if (filled_[word] != 0) return newest_[64 * word + 63 - std::countl_zero(filled_[word])];
  }
  return nullptr;
}

void BlockPool::add_segment(void* data, std::int64_t size) {
  blocks_[data] = {.data = static_cast<std::byte*>(data), .size = size};
  segment_bytes_ += size;
}

void BlockPool::take(Block& block, std::int64_t size) {
  const std::int64_t spare = block.size - size;
  // This may throw, so it comes before any change.
  Block* rest = spare > (block.is_resident ? size / 8 : 0) ? &blocks_[block.data + size] : nullptr;
  unlist(block);
  if (rest != nullptr) {
    *rest = {.data = block.data + size, .size = spare, .is_resident = block.is_resident};
    link(&Block::in_segment, &block, *rest, block.in_segment.next);
    block.size = size;
    list(*rest);
  }
  block.is_resident = true;
}

Block& BlockPool::give_back(void* data, std::uint64_t time) noexcept {
  Block& merged = merge_and_list(blocks_.find(data)->second);
  merged.freed_at = time;
  return merged;
}

void BlockPool::remove_segment(Block& segment) noexcept {
  unlist(segment);
  segment_bytes_ -= segment.size;
  blocks_.erase(static_cast<void*>(segment.data));
}

Block& BlockPool::discard(Block& block) noexcept {
  cpu::discard_pages(block.data, block.size);
  unlist(block);
  block.is_resident = false;
  return merge_and_list(block);
}

void BlockPool::list(Block& block) noexcept {
  (block.is_resident ? resident_ : discarded_).add(block);
  if (block.is_segment()) {
    link(&Block::in_idle, newest_idle_, block, nullptr);
    newest_idle_ = &block;
    if (oldest_idle_ == nullptr) oldest_idle_ = &block;
  }
  block.is_free = true;
}

void BlockPool::unlist(Block& block) noexcept {
  (block.is_resident ? resident_ : discarded_).remove(block);
  if (block.is_segment()) {
    unlink(&Block::in_idle, block);
    if (oldest_idle_ == &block) oldest_idle_ = block.in_idle.next;
    if (newest_idle_ == &block) newest_idle_ = block.in_idle.previous;
  }
  block.is_free = false;
}

Block& BlockPool::merge_and_list(Block& block) noexcept {
  const auto merges = [&](const Block* other) {
    return other != nullptr && other->is_free && other->is_resident == block.is_resident;
  };
  const auto [previous, next] = block.in_segment;
  Block* merged = &block;
  if (merges(next)) {
    unlist(*next);
    merge_with_next(block);
  }
  if (merges(previous)) {
    unlist(*previous);
    merge_with_next(*previous);
    merged = previous;
  }
  list(*merged);
  return *merged;
}

void BlockPool::merge_with_next(Block& block) noexcept {
  const Block& next = *block.in_segment.next;
  block.size += next.size;
  unlink(&Block::in_segment, next);
  blocks_.erase(static_cast<void*>(next.data));
}

}  // namespace spool::detail
