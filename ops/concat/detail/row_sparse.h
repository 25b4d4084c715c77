#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <spool/core/tensor.h>

namespace spool::detail {

/// `split` for a row-sparse tensor, unchecked and unrecorded. On axis 0 the size of each part
/// depends on the row numbers, so it waits for their device.
std::vector<RowSparse> split_row_sparse(const RowSparse& whole, std::span<const std::int64_t> sizes,
                                        std::int64_t axis);

}  // namespace spool::detail
