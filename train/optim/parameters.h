// What the optimisers and the clipping functions need to know of their arguments.
#pragma once

#include <vector>

#include <spool/core/tensor.h>

namespace spool::detail {

/// Throws unless each is a floating or complex leaf that can be written.
void check_parameters(const char* op, TensorList parameters);
/// Throws if two different leaves start at one address, since their steps would race.
void check_apart(const char* op, TensorList parameters);
/// The checked parameters in order, each once.
std::vector<Tensor> distinct_parameters(const char* op, TensorList parameters);
/// A row-sparse gradient in which the first entry for each row holds that row's sum, and the others
/// hold zeros. Dropping the others would mean waiting for the device to count them.
struct MergedRows {
  RowSparse gradient;  ///< Contiguous. The values are in new memory.
  Tensor firsts;       ///< For each entry, the position of the first that has its row.
};

MergedRows merge_rows(const RowSparse& gradient);

}  // namespace spool::detail
