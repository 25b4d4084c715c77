// A recurrent layer on sequences that are packed as kernels.h describes.
#pragma once

#include <spool/ops/recurrent/detail/kernels.h>
#include <spool/ops/recurrent/recurrent.h>

namespace spool::detail {

/// Checked, and all float32 or all float64.
struct PackedInputs {
  Tensor x;  ///< [N, I]
  RecurrentWeights weights;
  Tensor hidden;  ///< [B, H]
  Tensor cell;    ///< [B, H] for an LSTM, and otherwise unset.
};

/// Recorded. The output is [N, H], and a GRU's cell is unset.
LstmResult run_packed(const char* op, const Recurrence& layer, const PackedInputs& inputs);

}  // namespace spool::detail
