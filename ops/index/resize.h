// Resampling signals, images and volumes, as PyTorch's `interpolate` does.
#pragma once

#include <cstdint>

#include <spool/core/options.h>
#include <spool/core/tensor.h>
#include <spool/ops/common/window.h>

namespace spool {

/// How an axis of n cells becomes one of m.
enum class Interpolation : std::uint8_t {
  nearest,        ///< Cell i is cell floor(i * n / m).
  nearest_exact,  ///< Cell floor((i + 1/2) * n / m), which does not shift the picture.
  linear,         ///< Bilinear on two axes, and trilinear on three.
  cubic,          ///< Keys's kernel, with a = -3/4, or -1/2 with `antialias`. It may overshoot.
};

struct ResizeOptions {
  ByName by_name = ByName();
  Interpolation mode = Interpolation::nearest;
  /// For linear and cubic: matches the centres of the end cells, and not their outer edges.
  bool align_corners = false;
  /// For linear and cubic without align_corners: shrinks by averaging over all the cells covered.
  bool antialias = false;
  Layout layout = Layout::channels_first;
};

/// Gives the 1 to 3 spatial axes of x the sizes `size`, one for all or one for each. The nearest
/// modes take any dtype, and the others a real floating one. Gradients are of any order.
Tensor resize(const Tensor& x, const Ints& size, const ResizeOptions& options = {});

}  // namespace spool
