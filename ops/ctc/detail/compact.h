// Removing entries from the rows of a padded batch, on its device.
#pragma once

#include <spool/core/scalar.h>
#include <spool/ops/ctc/labels.h>

namespace spool::detail {

/// The integer `values` [B, L] where the boolean `keep` holds, moved to the front of their rows.
/// The lengths are int64. It waits for the device, to learn the longest.
PaddedLabels compact_rows(const Tensor& values, const Tensor& keep, Scalar padding);

/// For [B, L]: whether each entry is first in its row or differs from the one before.
Tensor run_starts(const Tensor& values);

}  // namespace spool::detail
