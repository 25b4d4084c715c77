// Shares a convolution among threads, for a method that runs on one.
#pragma once

#include <spool/core/function_ref.h>
#include <spool/ops/conv/detail/kernels.h>

namespace spool::detail::cpu {

/// Cuts the pass into a smaller convolution for each thread, and calls `method` on those, with
/// contiguous tensors. The cuts depend only on the shapes and the thread count.
void convolve_in_pieces(ConvPass pass, const Convolution& conv, const ConvTensors& tensors,
                        FunctionRef<void(const Convolution&, const ConvTensors&)> method);

}  // namespace spool::detail::cpu
