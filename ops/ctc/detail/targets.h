// A batch's checked labels and lengths, as kernels on any device read them.
#pragma once

#include <cstdint>

#include <spool/core/portable.h>
#include <spool/core/tensor.h>

namespace spool::detail {

/// One sample. Its distinct classes are numbered as slots: the blank is slot 0, and the labels'
/// follow as they first appear.
struct CtcTarget {
  std::int32_t frames;
  std::int32_t length;
  std::int32_t slot_count;
  bool fits;                      ///< Whether there are frames enough for the labels and repeats.
  const std::int32_t* slots;      ///< [length]: each label's slot.
  const std::int32_t* classes;    ///< [slot_count]: each slot's class.
  const std::int32_t* positions;  ///< [length]: the labels' positions, sorted by slot.
  const std::int32_t* ends;       ///< [slot_count]: where each slot's run in `positions` ends.

  SPOOL_HOST_DEVICE std::int32_t blank() const { return classes[0]; }
  SPOOL_HOST_DEVICE std::int32_t label(std::int64_t i) const { return classes[slots[i]]; }

  SPOOL_HOST_DEVICE std::int64_t states() const { return 2 * std::int64_t{length} + 1; }
  /// State 2i of the lattice is the blank before label i, and state 2i + 1 that label.
  SPOOL_HOST_DEVICE std::int32_t class_of_state(std::int64_t state) const {
    return state % 2 == 0 ? blank() : label(state / 2);
  }
  /// Whether a path may come to the state from two before it, with no blank between the labels.
  SPOOL_HOST_DEVICE bool can_skip_to(std::int64_t state) const {
    return state % 2 == 1 && state > 1 && slots[state / 2] != slots[state / 2 - 1];
  }

  /// A path passes at most one label a frame, so at frame t it is at label i, or at the blank
  /// before it, for an i between these two, both included.
  SPOOL_HOST_DEVICE std::int64_t band_first(std::int64_t t) const {
    return t > frames - length ? t - (frames - length) : 0;
  }
  SPOOL_HOST_DEVICE std::int64_t band_last(std::int64_t t) const { return t < length ? t : length; }
};

/// A view of the table, which has one row for each sample, so that one copy takes it to a device.
struct CtcTargetRows {
  /// A row starts with these, and goes on with the arrays of CtcTarget at their greatest sizes.
  enum Field : std::uint8_t { frames, length, slot_count, fits, field_count };

  std::int32_t* table;
  std::int64_t longest;
  std::int64_t most_slots;

  SPOOL_HOST_DEVICE std::int64_t pitch() const { return field_count + 2 * (longest + most_slots); }
  SPOOL_HOST_DEVICE std::int32_t* fields(std::int64_t b) const { return table + b * pitch(); }
  SPOOL_HOST_DEVICE std::int32_t* slots(std::int64_t b) const { return fields(b) + field_count; }
  SPOOL_HOST_DEVICE std::int32_t* classes(std::int64_t b) const { return slots(b) + longest; }
  SPOOL_HOST_DEVICE std::int32_t* positions(std::int64_t b) const {
    return classes(b) + most_slots;
  }
  SPOOL_HOST_DEVICE std::int32_t* ends(std::int64_t b) const { return positions(b) + longest; }

  SPOOL_HOST_DEVICE CtcTarget operator[](std::int64_t b) const {
    const std::int32_t* row = fields(b);
    return {row[frames], row[length], row[slot_count], row[fits] != 0,
            slots(b),    classes(b),  positions(b),    ends(b)};
  }
};

struct CtcTargets {
  Tensor table;             ///< int32 [B, pitch]
  std::int64_t longest;     ///< The greatest length.
  std::int64_t most_slots;  ///< No slot_count is greater.

  CtcTargetRows rows() const { return {table.data<std::int32_t>(), longest, most_slots}; }
};

}  // namespace spool::detail
