// The softmax of 16-bit floats, by the float32 loops.
#pragma once

#include <spool/core/layout.h>
#include <spool/core/tensor.h>

namespace spool::detail::cpu {

/// Maps each slice of `x` to that of `y`, which may be the same array.
using SliceLoop = void (*)(float* y, const float* x, const AxisSplit& split);

/// Runs `loop` on contiguous 16-bit tensors, through a float32 copy of one tile at a time.
void run_widened(SliceLoop loop, const Tensor& y, const Tensor& x, const AxisSplit& split);

}  // namespace spool::detail::cpu
