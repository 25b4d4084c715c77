// Where Winograd's method is as good as direct sums.
//
// It mixes the nine taps of a kernel, so each tap carries a rounding error in proportion to the
// largest. Among taps of like size and both signs, a direct sum errs as much. But a tap of 0 no
// longer hides the cell under it, and a sum of terms that are not negative can come out negative.
#pragma once

#include <spool/ops/conv/cpu/volumes.h>

namespace spool::detail::cpu::winograd {

/// Whether a contiguous Correlation::weight may be transformed: each channel that it writes is all
/// zeros, or has both signs, no negligible tap, and like magnitudes at the nine positions.
bool is_safe_to_transform(const Tensor& weight);

/// In a weight's gradient the taps are results. This sums directly those that came out far smaller
/// than others of their kernel, as a few do by chance. It returns false if there are more than a
/// few, and the gradient must be found another way. The tensors are contiguous.
bool repair_small_taps(const Correlation& job);

}  // namespace spool::detail::cpu::winograd
