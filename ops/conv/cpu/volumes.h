// A pass of an ungrouped convolution, as spool's own kernels see it.
#pragma once

#include <spool/ops/conv/detail/kernels.h>

namespace spool::detail::cpu {

/// Views under which `output` is `input` correlated with `weight`. For the weight's gradient, the
/// two others are given.
struct Correlation {
  WindowGeometry window;
  Tensor input;   ///< [batch, depth, height, width, channels read]
  Tensor weight;  ///< [taps, channels read, channels written]
  Tensor output;  ///< [batch, depth, height, width, channels written]
};

/// The input's gradient is one too, of y with the taps reversed, provided that the strides are 1.
Correlation as_correlation(ConvPass pass, const Convolution& conv, const ConvTensors& tensors);

}  // namespace spool::detail::cpu
