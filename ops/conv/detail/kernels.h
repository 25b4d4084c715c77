#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/raw.h>
#include <spool/core/tensor.h>
#include <spool/ops/common/detail/geometry.h>

namespace spool::detail {

/// sum(y * conv(x, weight)) is linear in each of x, the weight and y. A pass computes its gradient
/// for one of them from the other two, so the derivatives of every pass are the other two passes.
enum class ConvPass : std::uint8_t { forward, input_gradient, weight_gradient };

/// The shapes and the window that tie an input x and a weight to an output y.
struct Convolution {
  WindowGeometry window;
  std::int64_t filters;
  std::int64_t groups;

  Shape x_shape() const { return window.input_shape(); }
  Shape y_shape() const { return window.output_shape(filters); }
  Shape weight_shape() const {
    Shape shape{filters, window.channels / groups};
    for (std::int64_t i = 3 - window.rank; i < 3; ++i) shape.push_back(window.axes[i].kernel);
    return shape;
  }
  /// The shape under which a bias broadcasts to the result of the pass, which is y or x.
  Shape bias_shape(ConvPass pass) const {
    const bool is_last = window.layout == Layout::channels_last;
    Shape shape = Shape::filled(is_last ? 1 : window.rank + 1, 1);
    shape[0] = pass == ConvPass::forward ? filters : window.channels;
    return shape;
  }
  friend auto operator<=>(const Convolution&, const Convolution&) = default;
};

/// All are contiguous, not empty, and of one floating dtype.
struct ConvTensors {
  Tensor x;
  Tensor weight;
  Tensor y;
  /// If set, it is added to the result, which is y or x, before that is rounded.
  Tensor bias;

  /// Views of `count` images of the batch, from `first` on.
  ConvTensors images(std::int64_t first, std::int64_t count) const {
    return {narrow_view(x, 0, first, count), weight, narrow_view(y, 0, first, count), bias};
  }
  /// The one that `pass` writes.
  Tensor& result(ConvPass pass) {
    if (pass == ConvPass::forward) return y;
    return pass == ConvPass::input_gradient ? x : weight;
  }
};

struct ConvKernels {
  virtual ~ConvKernels() = default;

  virtual void convolve(ConvPass pass, const Convolution& conv, ConvTensors tensors) const = 0;
};

}  // namespace spool::detail
