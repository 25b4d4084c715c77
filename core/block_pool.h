// Divides segments of memory among tensors. It keeps no records in the memory itself.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <unordered_map>

namespace spool::detail {

/// A segregated-fit allocator. A segment is one allocation from the system, and is cut into blocks.
/// A free block is split to serve a smaller request, and merges with its free neighbours again.
/// The pages of a free block can be discarded. It then merges only with others that were, so the
/// count of resident bytes stays exact. Only one thread may use a pool at a time.
class BlockPool {
 public:
  struct Block;
  struct Links {
    Block* previous = nullptr;
    Block* next = nullptr;
  };
  struct Block {
    std::byte* data = nullptr;
    std::int64_t size = 0;
    bool is_free = false;
    /// False for a free block whose pages have gone back to the system.
    bool is_resident = true;
    std::uint64_t freed_at = 0;
    Links in_segment = {};  ///< By address.
    Links in_bin = {};      ///< Of a free block; the newest comes first.
    Links in_idle = {};     ///< Of a free block that is a whole segment; the oldest comes first.

    bool is_segment() const { return in_segment.previous == nullptr && in_segment.next == nullptr; }
  };

  /// The size of block to ask for: a multiple of 512, and at most an eighth more beyond that.
  static std::int64_t round_up(std::int64_t bytes);

  /// Adds a segment as one block in use.
  void add_segment(void* data, std::int64_t size);
  /// A resident free block of at least that size from the smallest bin that has one, or null.
  Block* best_fit(std::int64_t size) const { return resident_.best_fit(size); }
  /// The same among the discarded blocks, whose addresses can be used again.
  Block* best_discarded_fit(std::int64_t size) const { return discarded_.best_fit(size); }
  /// A resident free block from the largest bin that has one, or null.
  Block* largest_free() const { return resident_.largest(); }
  /// Puts a free block to use, and leaves its end free if that is worth having.
  void take(Block& block, std::int64_t size);
  /// Frees the block that starts at `data`, and returns what it has merged into.
  Block& give_back(void* data, std::uint64_t time) noexcept;

  /// The first of the segments that are wholly free, or null.
  Block* oldest_idle() const { return oldest_idle_; }
  /// Forgets such a segment.
  void remove_segment(Block& segment) noexcept;
  /// Gives the pages of a resident free block back to the system, and returns what it has merged
  /// into. For the host's memory.
  Block& discard(Block& block) noexcept;

  /// In all blocks but the discarded.
  std::int64_t held_bytes() const { return segment_bytes_ - discarded_.bytes(); }
  /// In the free blocks that are resident.
  std::int64_t cached_bytes() const { return resident_.bytes(); }

 private:
  /// Free blocks by size, in eight bins for each power of two.
  class Bins {
   public:
    void add(Block& block) noexcept;
    void remove(const Block& block) noexcept;
    Block* best_fit(std::int64_t size) const;
    Block* largest() const;
    std::int64_t bytes() const { return bytes_; }

   private:
    static constexpr int count = 512;
    static int bin_of(std::int64_t size);

    std::array<Block*, count> newest_{};
    std::array<std::uint64_t, count / 64> filled_{};
    std::int64_t bytes_ = 0;
  };

  void list(Block& block) noexcept;
  void unlist(Block& block) noexcept;
  /// Lists a block as free, merged with the free neighbours that are as resident as it is.
  Block& merge_and_list(Block& block) noexcept;
  void merge_with_next(Block& block) noexcept;

  std::unordered_map<void*, Block> blocks_;
  Bins resident_;
  Bins discarded_;
  Block* oldest_idle_ = nullptr;
  Block* newest_idle_ = nullptr;
  std::int64_t segment_bytes_ = 0;
};

}  // namespace spool::detail
