// Reduces any convolution to those that cuDNN takes. Each step removes one obstacle, and calls the
// next.
#include <algorithm>
#include <climits>
#include <string>

#include <spool/core/error.h>
#include <spool/core/kernels.h>
#include <spool/core/raw.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/conv/cudnn_pass.h>

namespace spool::detail::cuda {
namespace {

/// Gives a pass a contiguous, aligned stand-in for a view that is not both.
class Staged {
 public:
  Staged(const Tensor& view, bool is_result) : view_(view), stand_in_(view), is_result_(is_result) {
    if (view.is_contiguous() && is_aligned(view.raw_data())) return;
    stand_in_ = is_result ? allocate(view.shape(), view) : copy_of(view);
  }

  const Tensor& tensor() const { return stand_in_; }
  void write_back() const {
    if (is_result_ && !stand_in_.is(view_)) copy(view_, stand_in_);
  }

 private:
  Tensor view_;
  Tensor stand_in_;
  bool is_result_;
};

bool try_views(ConvPass pass, const Convolution& conv, const ConvTensors& views) {
  const Staged x(views.x, pass == ConvPass::input_gradient);
  const Staged weight(views.weight, pass == ConvPass::weight_gradient);
  const Staged y(views.y, pass == ConvPass::forward);
  ConvTensors stand_ins{x.tensor(), weight.tensor(), y.tensor(), views.bias};
  // Starting from the bias, rather than adding it later, rounds a 16-bit result only once.
  if (views.bias.defined()) {
    const Tensor& result = stand_ins.result(pass);
    copy(result, broadcast_view(view(views.bias, conv.bias_shape(pass)), result.shape()));
  }
  if (!try_cudnn(pass, conv, stand_ins)) return false;
  for (const Staged* staged : {&x, &weight, &y}) staged->write_back();
  return true;
}

/// A view of x with its channels moved to where `layout` has them, from where the other has.
Tensor move_channels(const Tensor& x, Layout layout) {
  Shape shape = x.shape();
  Strides strides = x.strides();
  for (Shape* list : {&shape, &strides}) {
    std::int64_t* const next =
        layout == Layout::channels_last ? list->begin() + 2 : list->end() - 1;
    std::rotate(list->begin() + 1, next, list->end());
  }
  return view(x, shape, strides);
}

void settle_layout(ConvPass pass, Convolution conv, ConvTensors tensors) {
  if (conv.window.layout == Layout::channels_last) {
    // cuDNN's support for channels_last has gaps, of which float64 is the widest.
    const Tensor weight = move_channels(tensors.weight, Layout::channels_last);
    if (weight.dtype() != DType::float64 &&
        try_views(pass, conv, {tensors.x, weight, tensors.y, tensors.bias}))
      return;
    conv.window.layout = Layout::channels_first;
    tensors.x = move_channels(tensors.x, Layout::channels_first);
    tensors.y = move_channels(tensors.y, Layout::channels_first);
  }
  if (try_views(pass, conv, tensors)) return;
  throw DeviceError("conv: cuDNN has no deterministic algorithm for the " +
                    std::string(to_string(tensors.x.dtype())) + " input " +
                    to_string(conv.x_shape()) + " and the weight " +
                    to_string(conv.weight_shape()));
}

void split_batch(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  const std::int64_t batch = conv.window.batch;
  const std::int64_t image = std::max(tensors.x.numel(), tensors.y.numel()) / batch;
  if (std::max(image, tensors.weight.numel()) > INT_MAX) {
    throw InvalidArgument(
        "conv: on a GPU the weight and each image must have under 2^31 elements, but the input "
        "is " +
        to_string(conv.x_shape()) + ", the weight " + to_string(conv.weight_shape()) +
        " and the output " + to_string(conv.y_shape()));
  }
  const std::int64_t most = INT_MAX / image;
  if (batch <= most) return settle_layout(pass, conv, tensors);
  for (std::int64_t first = 0; first < batch; first += most) {
    Convolution part = conv;
    part.window.batch = std::min(most, batch - first);
    const bool adds = pass == ConvPass::weight_gradient && first > 0;
    const Tensor weight = adds ? allocate(tensors.weight.shape(), tensors.weight) : tensors.weight;
    settle_layout(pass, part,
                  {narrow_view(tensors.x, 0, first, part.window.batch), weight,
                   narrow_view(tensors.y, 0, first, part.window.batch), tensors.bias});
    if (adds) core_kernels().add(tensors.weight, weight);
  }
}

/// cuDNN pads both ends alike, so what one end has beyond the other is added to a copy of x.
void even_out_padding(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  Convolution even = conv;
  for (WindowAxis& axis : even.window.axes) {
    const std::int64_t slack = axis.input + 2 * axis.before - axis.extent();
    if (slack >= 0 && slack / axis.stride + 1 == axis.output) axis.after = axis.before;
    const std::int64_t shared = std::min(axis.before, axis.after);
    axis.input += axis.before + axis.after - 2 * shared;
    axis.before = axis.after = shared;
  }
  const Shape padded_shape = even.x_shape();
  if (padded_shape == tensors.x.shape()) return split_batch(pass, even, tensors);

  const Tensor padded = allocate(padded_shape, tensors.x);
  const std::int64_t first_spatial = conv.window.layout == Layout::channels_first ? 2 : 1;
  Tensor interior = padded;
  for (std::int64_t i = 0; i < conv.window.rank; ++i) {
    const std::int64_t axis = 3 - conv.window.rank + i;
    const WindowAxis& given = conv.window.axes[axis];
    interior = narrow_view(interior, first_spatial + i,
                           given.before - even.window.axes[axis].before, given.input);
  }
  if (pass != ConvPass::input_gradient) {
    fill(padded, 0);
    copy(interior, tensors.x);
  }
  split_batch(pass, even, {padded, tensors.weight, tensors.y, tensors.bias});
  if (pass == ConvPass::input_gradient) copy(tensors.x, interior);
}

struct CudaConv final : ConvKernels {
  void convolve(ConvPass pass, const Convolution& conv, ConvTensors tensors) const override {
    even_out_padding(pass, conv, tensors);
  }
};

}  // namespace

const ConvKernels& conv_kernels() { return immortal<CudaConv>(); }

}  // namespace spool::detail::cuda
