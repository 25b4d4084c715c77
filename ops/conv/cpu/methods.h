// The CPU's ways to convolve.
#pragma once

#include <spool/ops/conv/detail/kernels.h>

namespace spool::detail::cpu {

/// im2col: unfolds the input into a matrix of patches and multiplies that. For any float32 or
/// float64 pass.
void convolve_by_im2col(ConvPass pass, const Convolution& conv, const ConvTensors& tensors);

/// For float32, and images and weights of under 2^31 bytes.
void convolve_with_onednn(ConvPass pass, const Convolution& conv, const ConvTensors& tensors);

/// Whether oneDNN runs its AVX2 kernels here.
bool onednn_uses_avx2();

/// Implicit GEMM: reads the patches in place. For the float32 passes that fits_direct accepts.
void convolve_directly(ConvPass pass, const Convolution& conv, const ConvTensors& tensors);
bool fits_direct(ConvPass pass, const Convolution& conv);

/// Winograd's F(2 x 2, 3 x 3), which takes 16 multiplications for four cells in place of 36. For
/// the float32 problems that fits_winograd accepts. It returns false, leaving the result undefined,
/// where it would be less accurate than direct sums (see winograd_accuracy.h), or if a result is
/// not finite: the transforms subtract neighbouring cells, which turns an infinity into NaN.
bool convolve_by_winograd(ConvPass pass, const Convolution& conv, const ConvTensors& tensors);
bool fits_winograd(const Convolution& conv);

/// Runs a single-threaded `method` in parallel: cuts the pass into a smaller convolution for each
/// thread, with contiguous tensors. The cuts depend only on the shapes and the thread count.
void convolve_in_pieces(ConvPass pass, const Convolution& conv, const ConvTensors& tensors,
                        void (*method)(ConvPass, const Convolution&, const ConvTensors&));

/// Whether each output cell reads just the input cell at its own position.
inline bool is_pointwise(const WindowGeometry& window) {
  for (const WindowAxis& axis : window.axes) {
    if (axis.kernel != 1 || axis.stride != 1 || axis.input != axis.output) return false;
  }
  return true;
}

}  // namespace spool::detail::cpu
