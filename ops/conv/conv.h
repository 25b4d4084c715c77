// Convolution over 1 to 3 spatial axes.
#pragma once

#include <cstdint>

#include <spool/core/options.h>
#include <spool/core/tensor.h>
#include <spool/ops/common/window.h>

namespace spool {

/// A window field takes one value for all spatial axes, or one for each.
struct ConvOptions {
  ByName by_name = ByName();
  Ints stride = 1;
  /// The added cells are zeros.
  Padding padding = Padding::valid();
  /// The step between the cells that one window reads.
  Ints dilation = 1;
  /// Splits the channels and the filters into this many runs. A filter reads only its own run.
  std::int64_t groups = 1;
  /// Of x and of the result.
  Layout layout = Layout::channels_first;
};

/// Cross-correlates x, which has C channels, with F filters, and adds `bias`, which is [F] or
/// unset. `weight` is [F, C / groups, kernel...] in both layouts. The result has F channels, and
/// (size + padding - dilation * (kernel - 1) - 1) / stride + 1 cells along each spatial axis.
/// All three tensors share one floating dtype; the 16-bit floats accumulate in float32.
Tensor conv(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
            const ConvOptions& options = {});

/// The fields before `output_padding` describe the conv of which this is the adjoint.
struct ConvTransposeOptions {
  ByName by_name = ByName();
  Ints stride = 1;
  /// Cells cut from the ends of the result. `Padding::same()` leaves size * stride of them.
  Padding padding = Padding::valid();
  Ints dilation = 1;
  std::int64_t groups = 1;
  Layout layout = Layout::channels_first;
  /// Cells added at the end of each axis; fewer than its stride or its dilation.
  Ints output_padding = 0;
};

/// The adjoint of conv in its input, plus `bias`, which is [F] or unset. x has C channels, and
/// `weight` is [C, F / groups, kernel...]. The result has F channels, and along each spatial axis
/// (size - 1) * stride + dilation * (kernel - 1) + 1 - padding + output_padding cells.
Tensor conv_transpose(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                      const ConvTransposeOptions& options = {});

}  // namespace spool
