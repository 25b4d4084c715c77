// Where Winograd's method is as good as direct sums.
//
// The transform mixes the nine taps of a kernel, so each tap gets a rounding error in proportion to
// the largest. If the taps have similar magnitudes and both signs, a direct sum has as much error.
// Otherwise a tap of 0 may fail to mask its cell, and a sum of non-negative terms may be negative.
//
// A weight here is contiguous, and [channels read, taps, channels written].
#pragma once

#include <spool/ops/conv/cpu/volumes.h>

namespace spool::detail::cpu::winograd {

/// Whether a weight may be transformed: the weights of each output channel
/// are all zeros, or have both signs, no negligible tap, and similar magnitudes at the nine
/// positions.
bool is_safe_to_transform(const Tensor& weight);

/// For a weight's gradient: recomputes by direct sums the taps that came out far smaller than
/// others of their kernel, as a few do by chance. Returns false if there are more than a few, and
/// then the gradient needs another method. The tensors are contiguous.
bool repair_small_taps(const Correlation& job);

}  // namespace spool::detail::cpu::winograd
