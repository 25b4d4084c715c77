// Pooling over 1 to 3 spatial axes. The input is a real floating tensor of shape [N, C, spatial...]
// or [N, spatial..., C], and the result is contiguous in the same layout. Gradients are of any
// order.
//
// Along an axis of size n with padding a before and b after, window i covers the coordinates i *
// stride - a + j * dilation, for j in [0, kernel). Those in [0, n) are its real cells, and every
// window must have one. With extent = (kernel - 1) * dilation + 1, the number of windows is
// floor((n + a + b - extent) / stride) + 1. `ceil_mode` rounds up instead, unless the added window
// would start past the last real cell.
//
// Each list holds one value for all spatial axes, or one for each.
#pragma once

#include <spool/core/options.h>
#include <spool/core/tensor.h>
#include <spool/ops/common/window.h>

namespace spool {

struct MaxPoolOptions {
  ByName by_name = ByName();
  /// Must be given.
  Ints kernel = Ints();
  /// Unset means the kernel.
  Ints stride = Ints();
  Padding padding = Padding::valid();
  Ints dilation = 1;
  bool ceil_mode = false;
  Layout layout = Layout::channels_first;
};

struct AvgPoolOptions {
  ByName by_name = ByName();
  /// Must be given.
  Ints kernel = Ints();
  /// Unset means the kernel.
  Ints stride = Ints();
  Padding padding = Padding::valid();
  Ints dilation = 1;
  bool ceil_mode = false;
  /// Whether padding counts in the divisor. Cells that ceil_mode adds beyond it never do.
  bool count_include_pad = false;
  Layout layout = Layout::channels_first;
};

struct AdaptivePoolOptions {
  ByName by_name = ByName();
  Layout layout = Layout::channels_first;
};

struct MaxPoolResult {
  Tensor values;
  /// int64, shaped like `values`: the selected cell's row-major position among the spatial cells of
  /// its own sample and channel, in either layout.
  Tensor indices;
};

/// The largest real cell of each window. NaN beats any number. Of equal cells, or several NaNs, the
/// first in row-major order is selected and takes the whole gradient, even if all are -inf.
Tensor max_pool(const Tensor& x, const MaxPoolOptions& options);
MaxPoolResult max_pool_with_indices(const Tensor& x, const MaxPoolOptions& options);

/// The sum of each window's real cells, divided by their number.
Tensor avg_pool(const Tensor& x, const AvgPoolOptions& options);

/// These choose the windows that give `output_size`: along an axis of size n with o outputs, window
/// i covers [floor(i * n / o), ceil((i + 1) * n / o)). o may exceed n.
Tensor adaptive_avg_pool(const Tensor& x, const Ints& output_size,
                         const AdaptivePoolOptions& options = {});
Tensor adaptive_max_pool(const Tensor& x, const Ints& output_size,
                         const AdaptivePoolOptions& options = {});
MaxPoolResult adaptive_max_pool_with_indices(const Tensor& x, const Ints& output_size,
                                             const AdaptivePoolOptions& options = {});

}  // namespace spool
