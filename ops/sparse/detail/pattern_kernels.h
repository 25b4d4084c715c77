// The kernels that make a pattern from others or look values up through one, and the steps of
// theirs that all devices share.
#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/philox.h>
#include <spool/core/portable.h>
#include <spool/core/random_state.h>
#include <spool/core/tensor.h>
#include <spool/ops/sparse/detail/kernels.h>

namespace spool::detail {

/// Where linear probing for `key` starts in a table of `size` slots, by Fibonacci hashing.
SPOOL_HOST_DEVICE inline std::int64_t home_slot(std::int64_t key, std::int64_t size) {
  return static_cast<std::int64_t>(
      below(size, static_cast<std::uint64_t>(key) * 0x9E3779B97F4A7C15U));
}

/// Segment i of `result` gets its entries from the stacked row rows[i] of `source`.
struct RowSelection {
  CsrView source;
  const std::int64_t* rows;
  Segments result;

  SPOOL_HOST_DEVICE std::int64_t source_begin(std::int64_t i) const {
    return source.offsets[rows[i]];
  }

  /// Up to this many entries, a sample is searched for repeats. A larger one uses a hash set.
  static constexpr std::int64_t most_searched = 32;

  /// Fills segment i of `entries` by Floyd's algorithm (Bentley and Floyd, 1987), which draws one
  /// number for each entry however long the row is. If any sample needs a hash set, `scratch` has
  /// two slots for each entry.
  SPOOL_HOST_DEVICE void sample(std::int64_t i, RandomState state, std::int64_t* entries,
                                std::int32_t* scratch) const {
    const std::int64_t begin = result.offsets[i];
    const std::int64_t count = result.offsets[i + 1] - begin;
    const std::int64_t first = source_begin(i);
    const std::int64_t length = source.offsets[rows[i] + 1] - first;
    std::int64_t* own = entries + begin;
    if (count == length) {
      for (std::int64_t k = 0; k < count; ++k) own[k] = first + k;
      return;
    }
    // Draw k is from the first length - count + k + 1 entries. If it repeats an earlier choice, the
    // last of those, which no earlier draw could reach, is taken instead.
    const std::int64_t spare = first + length - count;
    for (std::int64_t k = 0; k < count; k += 2) {
      const RandomBits bits = philox(state.seed, state.draws, begin + k);
      for (int half = 0; half < 2 && k + half < count; ++half) {
        const std::int64_t range = length - count + k + half + 1;
        own[k + half] = first + static_cast<std::int64_t>(below(range, bits.wide(half)));
      }
    }
    if (length <= 64) {
      std::uint64_t chosen = 0;  // A bit for each entry of the row.
      for (std::int64_t k = 0; k < count; ++k) {
        const auto is_repeat = static_cast<std::int64_t>(chosen >> (own[k] - first) & 1);
        own[k] += is_repeat * (spare + k - own[k]);
        chosen |= std::uint64_t{1} << (own[k] - first);
      }
      return;
    }
    if (count <= most_searched) {
      for (std::int64_t k = 1; k < count; ++k) {
        bool is_repeat = false;
        for (std::int64_t j = 0; j < k; ++j) is_repeat |= own[j] == own[k];
        own[k] = is_repeat ? spare + k : own[k];
      }
      return;
    }
    std::int32_t* taken = scratch + 2 * begin;
    for (std::int64_t slot = 0; slot < 2 * count; ++slot) taken[slot] = -1;
    for (std::int64_t k = 0; k < count; ++k) {
      if (insert(taken, 2 * count, own[k] - first)) continue;
      own[k] = spare + k;
      insert(taken, 2 * count, own[k] - first);
    }
  }

 private:
  /// Adds to a hash set, and tells whether the key is new to it.
  SPOOL_HOST_DEVICE static bool insert(std::int32_t* set, std::int64_t size, std::int64_t key) {
    std::int64_t slot = home_slot(key, size);
    while (set[slot] >= 0 && set[slot] != key) slot = slot + 1 < size ? slot + 1 : 0;
    const bool is_new = set[slot] < 0;
    set[slot] = static_cast<std::int32_t>(key);
    return is_new;
  }
};

/// A hash table of the least position at which each key was seen, which threads fill together. A
/// key's slot depends on their timing, but its position does not.
struct FirstPositions {
  /// The key in the upper half, and the position in the lower. This is the type of CUDA's atomics.
  using Slot = unsigned long long;
  static constexpr Slot empty = ~Slot{0};

  Slot* slots;
  std::int64_t size;

  /// Returns the key's slot. `swap(address, expected, desired)` is an atomic compare-and-swap that
  /// returns what it found.
  template <class Swap>
  SPOOL_HOST_DEVICE std::int64_t insert(std::int64_t key, std::int64_t position, Swap swap) const {
    const Slot own = static_cast<Slot>(key) << 32 | static_cast<Slot>(position);
    std::int64_t slot = home_slot(key, size);
    for (Slot expected = empty;;) {
      const Slot found = swap(slots + slot, expected, own);
      if (found == expected) return slot;
      if (found >> 32 != own >> 32) {
        slot = slot + 1 < size ? slot + 1 : 0;
      } else if (found < own) {
        return slot;
      } else {
        expected = found;
      }
    }
  }
  SPOOL_HOST_DEVICE std::int64_t position_in(std::int64_t slot) const {
    return static_cast<std::int64_t>(slots[slot] & 0xFFFFFFFFU);
  }
};

/// The Kronecker products of the members of two patterns.
struct Kronecker {
  CsrView a;
  CsrView b;
  const std::int64_t* starts;  ///< [members + 1]: the first entry of each product.

  /// It pairs each entry of a row of `a`, in turn, with all those of a row of `b`.
  struct Row {
    std::int64_t begin;
    std::int64_t a_begin;
    std::int64_t b_begin;
    std::int64_t b_length;
  };

  SPOOL_HOST_DEVICE Row row(std::int64_t stacked) const {
    const std::int64_t a_row = stacked / b.rows;
    const std::int64_t member = a_row / a.rows;
    const std::int64_t* b_offsets = b.offsets + member * b.rows;
    const std::int64_t k = stacked - a_row * b.rows;
    const std::int64_t a_begin = a.offsets[a_row];
    const std::int64_t in_blocks_above =
        (a_begin - a.offsets[member * a.rows]) * (b_offsets[b.rows] - b_offsets[0]);
    const std::int64_t in_own_blocks =
        (a.offsets[a_row + 1] - a_begin) * (b_offsets[k] - b_offsets[0]);
    return {starts[member] + in_blocks_above + in_own_blocks, a_begin, b_offsets[k],
            b_offsets[k + 1] - b_offsets[k]};
  }
  SPOOL_HOST_DEVICE std::int64_t offset(std::int64_t stacked) const {
    return stacked < a.count * b.rows ? row(stacked).begin : starts[a.members];
  }
  SPOOL_HOST_DEVICE std::int32_t column(std::int64_t in_a, std::int64_t in_b) const {
    return static_cast<std::int32_t>(a.indices[in_a] * b.columns + b.indices[in_b]);
  }
};

/// Tensors are contiguous, and no result is empty. Columns are int32, and other indices int64.
struct PatternKernels {
  virtual ~PatternKernels() = default;

  /// out[0] = 0, and out[i + 1] is the length of segment rows[i], or `most` if that is less.
  virtual void row_lengths(const Tensor& out, const Segments& source, const Tensor& rows,
                           std::int64_t most) const = 0;
  /// For whole rows: the column of each entry of the result, and its entry in the source. `values`
  /// is unset, or is the source's with any stride; the rows' own are about to be read, and a back
  /// end may prefetch them.
  virtual void copy_rows(const Tensor& columns, const Tensor& entries,
                         const RowSelection& selection, const Tensor& values) const = 0;
  /// RowSelection::sample for every row.
  virtual void sample_rows(const Tensor& entries, const Tensor& scratch,
                           const RowSelection& selection, RandomState state) const = 0;
  /// out[i] is the least j with keys[j] == keys[i]. The keys and their number are below 2^31, and
  /// the table is empty and has more slots than there are keys.
  virtual void first_positions(const Tensor& out, const Tensor& keys,
                               const FirstPositions& table) const = 0;
  /// The product's rows, and the entries of `a` and of `b` that each of its entries comes from.
  virtual void kron(const CompressedRows& out, const Tensor& in_a, const Tensor& in_b,
                    const Kronecker& product) const = 0;
  /// out[c, e] = a[c, in_a[e]] + b[c, in_b[e]], for float32 or float64 values.
  virtual void sampled_add(const Tensor& out, const Tensor& a, const Tensor& in_a, const Tensor& b,
                           const Tensor& in_b) const = 0;
};

inline const PatternKernels& pattern_kernels(Device device) { return backend(device).pattern; }

}  // namespace spool::detail
