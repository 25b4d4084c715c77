// Convolution through cuDNN.
#include <algorithm>
#include <array>
#include <climits>
#include <memory>
#include <optional>
#include <string>

#include <cudnn.h>

#include <spool/core/dispatch.h>
#include <spool/core/error.h>
#include <spool/core/kernels.h>
#include <spool/core/raw.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/common/cudnn_handle.h>
#include <spool/ops/conv/detail/kernels.h>
#include <spool/ops/conv/detail/plan_cache.h>

namespace spool::detail::cuda {
namespace {

using WeightDescriptor = CudnnDescriptor<cudnnFilterDescriptor_t, cudnnCreateFilterDescriptor,
                                         cudnnDestroyFilterDescriptor>;
using WindowDescriptor =
    CudnnDescriptor<cudnnConvolutionDescriptor_t, cudnnCreateConvolutionDescriptor,
                    cudnnDestroyConvolutionDescriptor>;

struct Algorithm {
  int id;
  cudnnMathType_t math;
  std::size_t workspace_bytes;
};

struct Plan {
  CudnnTensorDescriptor x;
  WeightDescriptor weight;
  WindowDescriptor window;
  CudnnTensorDescriptor y;
  std::optional<Algorithm> algorithm;
};

cudnnDataType_t data_type(DType dtype) {
  switch (dtype) {
    case DType::float16: return CUDNN_DATA_HALF;
    case DType::bfloat16: return CUDNN_DATA_BFLOAT16;
    case DType::float32: return CUDNN_DATA_FLOAT;
    case DType::float64: return CUDNN_DATA_DOUBLE;
    default: throw_no_kernel(dtype);
  }
}

cudnnMathType_t math_type(DType dtype) {
  if (dtype == DType::float64) return CUDNN_DEFAULT_MATH;
  if (dtype != DType::float32) return CUDNN_TENSOR_OP_MATH;
  // cuDNN's default is TF32.
  return tf32_allowed() ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
}

/// The math type under which to run an algorithm that cuDNN has ranked under `listed`. Unset if
/// that would be less precise than `wanted`.
std::optional<cudnnMathType_t> math_to_run(cudnnMathType_t listed, cudnnMathType_t wanted) {
  // This one rounds float32 to float16, and means no more than tensor cores for 16-bit types.
  if (listed == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION && wanted != CUDNN_TENSOR_OP_MATH) {
    return std::nullopt;
  }
  if (wanted != CUDNN_FMA_MATH) return listed;
  // The default math type would allow TF32 again.
  return listed == CUDNN_TENSOR_OP_MATH ? std::nullopt : std::optional(wanted);
}

void set_math(cudnnConvolutionDescriptor_t window, cudnnMathType_t math) {
  check(cudnnSetConvolutionMathType(window, math), "cudnnSetConvolutionMathType");
}

/// cuDNN takes one spatial axis as two, with a height of 1.
int spatial_rank(const Convolution& conv) { return conv.window.rank == 3 ? 3 : 2; }

/// `leading`, and then a field of each spatial axis.
template <class... Leading>
std::array<int, 5> list(const Convolution& conv, std::int64_t WindowAxis::* field,
                        Leading... leading) {
  std::array<int, 5> values{static_cast<int>(leading)...};
  std::size_t count = sizeof...(leading);
  for (int i = 3 - spatial_rank(conv); i < 3; ++i) {
    values[count++] = static_cast<int>(conv.window.axes[i].*field);
  }
  return values;
}

void describe_images(cudnnTensorDescriptor_t images, const Convolution& conv, DType dtype,
                     std::int64_t channels, std::int64_t WindowAxis::* size) {
  const int rank = 2 + spatial_rank(conv);
  const bool is_last = conv.window.layout == Layout::channels_last;
  const std::array<int, 5> extents = list(conv, size, conv.window.batch, channels);
  std::array<int, 5> strides{};
  int stride = is_last ? extents[1] : 1;
  for (int axis = rank - 1; axis >= 2; stride *= extents[axis--]) strides[axis] = stride;
  strides[1] = is_last ? 1 : stride;
  strides[0] = is_last ? stride : stride * extents[1];
  check(cudnnSetTensorNdDescriptor(images, data_type(dtype), rank, extents.data(), strides.data()),
        "cudnnSetTensorNdDescriptor");
}

void describe(const Plan& plan, const Convolution& conv, DType dtype, cudnnMathType_t math) {
  describe_images(plan.x, conv, dtype, conv.window.channels, &WindowAxis::input);
  describe_images(plan.y, conv, dtype, conv.filters, &WindowAxis::output);
  const bool is_last = conv.window.layout == Layout::channels_last;
  const auto weight =
      list(conv, &WindowAxis::kernel, conv.filters, conv.window.channels / conv.groups);
  check(cudnnSetFilterNdDescriptor(plan.weight, data_type(dtype),
                                   is_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW,
                                   2 + spatial_rank(conv), weight.data()),
        "cudnnSetFilterNdDescriptor");
  check(cudnnSetConvolutionNdDescriptor(
            plan.window, spatial_rank(conv), list(conv, &WindowAxis::before).data(),
            list(conv, &WindowAxis::stride).data(), list(conv, &WindowAxis::dilation).data(),
            CUDNN_CROSS_CORRELATION, data_type(compute_dtype(dtype))),
        "cudnnSetConvolutionNdDescriptor");
  check(cudnnSetConvolutionGroupCount(plan.window, static_cast<int>(conv.groups)),
        "cudnnSetConvolutionGroupCount");
  set_math(plan.window, math);
}

// Whether an algorithm is direct convolution or a GEMM, and uses no atomics. With Winograd or an
// FFT, rounding errors leak through taps of 0, and a sum of non-negative terms can come out
// negative. Checking that a weight is safe from this would need a wait for the device.
//
// Algorithm 0 of both gradients, and 3 of the filter's, use atomics. The ranking's flag cannot
// admit them, as it holds only for the listed math type, and they may run under another.

bool is_admissible(cudnnConvolutionFwdAlgo_t id) {
  return id == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM ||
         id == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM ||
         id == CUDNN_CONVOLUTION_FWD_ALGO_GEMM || id == CUDNN_CONVOLUTION_FWD_ALGO_DIRECT;
}

bool is_admissible(cudnnConvolutionBwdDataAlgo_t id) {
  return id == CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
}

bool is_admissible(cudnnConvolutionBwdFilterAlgo_t id) {
  return id == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;
}

/// The first direct, deterministic algorithm in cuDNN's ranking whose workspace is within the
/// limit, or else the one with the smallest workspace. The ranking is a heuristic and not a timing,
/// so every run agrees. `general` is a direct, deterministic fallback, tried even if it is not
/// ranked. An algorithm is ranked once for each math type, and its workspace depends on that too.
template <class Listing, class Id, class Rank, class Measure, class... Descriptors>
std::optional<Algorithm> choose_among(Rank rank, Measure measure, Id general,
                                      cudnnMathType_t wanted, cudnnConvolutionDescriptor_t window,
                                      cudnnHandle_t handle, const Descriptors&... descriptors) {
  constexpr std::size_t fair_workspace = std::size_t{1} << 30;
  constexpr int most = 16;
  Listing listed[most + 1] = {};
  int count = 0;
  if (rank(handle, descriptors..., most, &count, listed) != CUDNN_STATUS_SUCCESS) count = 0;
  listed[count].algo = general;
  listed[count].status = CUDNN_STATUS_SUCCESS;
  listed[count].determinism = CUDNN_DETERMINISTIC;
  listed[count].mathType = wanted;

  std::optional<Algorithm> leanest;
  for (int i = 0; i <= count; ++i) {
    if (listed[i].status != CUDNN_STATUS_SUCCESS || listed[i].determinism != CUDNN_DETERMINISTIC)
      continue;
    const std::optional<cudnnMathType_t> math = math_to_run(listed[i].mathType, wanted);
    if (!math || !is_admissible(listed[i].algo)) continue;
    Algorithm algorithm{listed[i].algo, *math, 0};
    set_math(window, *math);
    if (measure(handle, descriptors..., listed[i].algo, &algorithm.workspace_bytes) !=
        CUDNN_STATUS_SUCCESS)
      continue;
    if (algorithm.workspace_bytes <= fair_workspace) return algorithm;
    if (!leanest || algorithm.workspace_bytes < leanest->workspace_bytes) leanest = algorithm;
  }
  return leanest;
}

std::optional<Algorithm> choose(ConvPass pass, cudnnMathType_t math, cudnnHandle_t handle,
                                const Plan& plan) {
  if (pass == ConvPass::forward) {
    return choose_among<cudnnConvolutionFwdAlgoPerf_t>(
        cudnnGetConvolutionForwardAlgorithm_v7, cudnnGetConvolutionForwardWorkspaceSize,
        CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, math, plan.window, handle, plan.x, plan.weight,
        plan.window, plan.y);
  }
  if (pass == ConvPass::input_gradient) {
    return choose_among<cudnnConvolutionBwdDataAlgoPerf_t>(
        cudnnGetConvolutionBackwardDataAlgorithm_v7, cudnnGetConvolutionBackwardDataWorkspaceSize,
        CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, math, plan.window, handle, plan.weight, plan.y,
        plan.window, plan.x);
  }
  return choose_among<cudnnConvolutionBwdFilterAlgoPerf_t>(
      cudnnGetConvolutionBackwardFilterAlgorithm_v7, cudnnGetConvolutionBackwardFilterWorkspaceSize,
      CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, math, plan.window, handle, plan.x, plan.y, plan.window,
      plan.weight);
}

template <class Real>
void execute(ConvPass pass, cudnnHandle_t handle, const Plan& plan, const ConvTensors& tensors) {
  const Real one = 1;
  const Real kept = tensors.bias.defined() ? 1 : 0;
  const int id = plan.algorithm->id;
  const std::size_t bytes = plan.algorithm->workspace_bytes;
  const Tensor workspace = allocate({bytes}, DType::uint8, tensors.x.device());
  void* const x = tensors.x.raw_data();
  void* const weight = tensors.weight.raw_data();
  void* const y = tensors.y.raw_data();
  if (pass == ConvPass::forward) {
    check(cudnnConvolutionForward(handle, &one, plan.x, x, plan.weight, weight, plan.window,
                                  static_cast<cudnnConvolutionFwdAlgo_t>(id), workspace.raw_data(),
                                  bytes, &kept, plan.y, y),
          "cudnnConvolutionForward");
  } else if (pass == ConvPass::input_gradient) {
    check(cudnnConvolutionBackwardData(handle, &one, plan.weight, weight, plan.y, y, plan.window,
                                       static_cast<cudnnConvolutionBwdDataAlgo_t>(id),
                                       workspace.raw_data(), bytes, &kept, plan.x, x),
          "cudnnConvolutionBackwardData");
  } else {
    check(cudnnConvolutionBackwardFilter(handle, &one, plan.x, x, plan.y, y, plan.window,
                                         static_cast<cudnnConvolutionBwdFilterAlgo_t>(id),
                                         workspace.raw_data(), bytes, &kept, plan.weight, weight),
          "cudnnConvolutionBackwardFilter");
  }
}

/// Queues the pass with a direct, deterministic algorithm, or returns false if cuDNN has none. The
/// padding must be symmetric, and the tensors aligned to 16 bytes and under 2^31 elements. If there
/// is a bias, the result must hold it already, and is added to. With channels_last, the weight's
/// channels are last in memory too.
bool try_cudnn(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  const Device device = tensors.x.device();
  const DType dtype = tensors.x.dtype();
  const cudnnMathType_t math = math_type(dtype);
  const CudnnHandle handle(device);
  const auto make_plan = [&] {
    auto plan = std::make_shared<Plan>();
    describe(*plan, conv, dtype, math);
    plan->algorithm = choose(pass, math, handle, *plan);
    if (plan->algorithm) set_math(plan->window, plan->algorithm->math);
    return plan;
  };
  const auto plan = immortal<ConvPlanCache<Plan>>().find(
      pass, conv, {device.index(), static_cast<int>(dtype), math}, make_plan);
  if (!plan->algorithm) return false;
  dispatch<NativeFloats>(compute_dtype(dtype),
                         [&]<class Real>() { execute<Real>(pass, handle, *plan, tensors); });
  return true;
}

// The rest reduces any convolution to those that try_cudnn accepts. From the last function up, each
// meets one of its requirements and calls the next.

/// A view that is contiguous and aligned, or else a temporary copy that is.
class Staged {
 public:
  Staged(const Tensor& view, bool is_result) : view_(view), tensor_(view), is_result_(is_result) {
    if (view.is_contiguous() && is_aligned(view.raw_data())) return;
    tensor_ = is_result ? allocate(view.shape(), view) : copy_of(view);
  }

  const Tensor& tensor() const { return tensor_; }
  void write_back() const {
    if (is_result_ && !tensor_.is(view_)) copy(view_, tensor_);
  }

 private:
  Tensor view_;
  Tensor tensor_;
  bool is_result_;
};

bool try_views(ConvPass pass, const Convolution& conv, const ConvTensors& views) {
  const Staged x(views.x, pass == ConvPass::input_gradient);
  const Staged weight(views.weight, pass == ConvPass::weight_gradient);
  const Staged y(views.y, pass == ConvPass::forward);
  ConvTensors contiguous{x.tensor(), weight.tensor(), y.tensor(), views.bias};
  // Starting from the bias, rather than adding it later, rounds a 16-bit result only once.
  if (views.bias.defined()) {
    const Tensor& result = contiguous.result(pass);
    copy(result, broadcast_view(view(views.bias, conv.bias_shape(pass)), result.shape()));
  }
  if (!try_cudnn(pass, conv, contiguous)) return false;
  for (const Staged* staged : {&x, &weight, &y}) staged->write_back();
  return true;
}

/// A view of x, which is in the other layout, with the channel axis moved to its place in `layout`.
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

void choose_layout(ConvPass pass, Convolution conv, ConvTensors tensors) {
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
  if (batch <= most) return choose_layout(pass, conv, tensors);
  for (std::int64_t first = 0; first < batch; first += most) {
    Convolution part = conv;
    part.window.batch = std::min(most, batch - first);
    const bool adds = pass == ConvPass::weight_gradient && first > 0;
    ConvTensors own = tensors.images(first, part.window.batch);
    if (adds) own.weight = allocate(tensors.weight.shape(), tensors.weight);
    choose_layout(pass, part, own);
    if (adds) core_kernels().add(tensors.weight, own.weight);
  }
}

/// cuDNN's padding is symmetric, so any excess at one end is added to a copy of x.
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
    const WindowAxis& given = conv.window.spatial(i);
    interior = narrow_view(interior, first_spatial + i,
                           given.before - even.window.spatial(i).before, given.input);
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
