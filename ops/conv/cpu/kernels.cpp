#include <algorithm>
#include <cstdint>
#include <utility>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/gemm/methods.h>
#include <spool/core/cpu/processor.h>
#include <spool/core/kernels.h>
#include <spool/core/raw.h>
#include <spool/core/threads.h>
#include <spool/ops/conv/cpu/methods.h>
#include <spool/ops/create/create.h>

namespace spool::detail::cpu {
namespace {

bool fits_onednn(const Convolution& conv, const ConvTensors& tensors) {
  if (tensors.x.dtype() != DType::float32) return false;
  const std::int64_t largest_image =
      std::max(tensors.x.numel(), tensors.y.numel()) / conv.window.batch;
  // Its kernels use 32-bit offsets, on channels that may be padded to 16.
  if (std::max(largest_image, tensors.weight.numel()) >= std::int64_t{1} << 28) return false;
  // It has only its slow reference code for windows that lie wholly in the padding.
  return std::ranges::all_of(conv.window.axes, [](const WindowAxis& axis) {
    return std::max(axis.before, axis.after) < axis.extent();
  });
}

/// Sequences seldom repeat their length, and for each new one oneDNN would take milliseconds to
/// generate code, and keep most of a megabyte of it.
bool is_sequence(const Convolution& conv) { return conv.window.rank == 1; }

/// Where they have been timed, oneDNN's AVX2 kernels leave much of the processor idle.
bool suits_direct(ConvPass pass, const Convolution& conv) {
  const bool beats_onednn =
      conv.groups == 1 && processor() != Processor::other && onednn_uses_avx2();
  return fits_direct(pass, conv) && (is_sequence(conv) || beats_onednn);
}

bool suits_im2col(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  const std::int64_t patch = tensors.weight.numel() / conv.filters;
  if (tensors.y.numel() * patch < (1 << 18)) return true;
  if (conv.groups > 1) return false;
  if (is_pointwise(conv.window) || (is_sequence(conv) && !fits_direct(pass, conv))) return true;
  // With few channels, im2col is cheap. It beats oneDNN when the result has too few channels to
  // fill oneDNN's vectors, or when oneDNN would spend most of its time reordering y.
  if (conv.window.channels >= 4) return false;
  return pass == ConvPass::input_gradient || conv.filters < 8 ||
         (conv.window.layout == Layout::channels_first && patch < 16);
}

/// Winograd pays only with enough channels to amortise the input transform, and enough pixels to
/// amortise the weight transform. In a narrow image, too much of each tile lies past the edge.
bool suits_winograd(const Convolution& conv, const ConvTensors& tensors) {
  if (tensors.x.dtype() != DType::float32 || !fits_winograd(conv)) return false;
  const auto& [depth, height, width] = conv.window.axes;
  // With AVX-512 the products that it saves are cheaper, and a large weight's transform is not.
  const bool needs_more = tiled_gemms().instructions == InstructionSet::avx512 &&
                          conv.window.channels * conv.filters >= 4096;
  return std::min(conv.window.channels, conv.filters) >= 16 &&
         std::min(height.output, width.output) >= 4 &&
         tensors.y.numel() / conv.filters >= (needs_more ? 512 : 192);
}

/// oneDNN adds the terms of a weight's gradient to one running sum, so its error grows with the
/// number of cells. It is given a few images at a time, and the results are totalled in float64.
void weight_gradient_with_onednn(const Convolution& conv, const ConvTensors& tensors) {
  constexpr ConvPass pass = ConvPass::weight_gradient;
  const std::int64_t batch = conv.window.batch;
  const std::int64_t cells = tensors.y.numel() / conv.filters / batch;
  if (cells > (1 << 18)) return convolve_by_im2col(pass, conv, tensors);
  const std::int64_t images = std::max<std::int64_t>((1 << 15) / cells, 1) * thread_count();
  if (batch <= images) return convolve_with_onednn(pass, conv, tensors);

  const Tensor total = zeros_like(tensors.weight, {.dtype = DType::float64});
  for (std::int64_t first = 0; first < batch; first += images) {
    Convolution part = conv;
    part.window.batch = std::min(images, batch - first);
    convolve_with_onednn(pass, part, tensors.images(first, part.window.batch));
    core_kernels().add(total, copy_of(tensors.weight, DType::float64, total.device()));
  }
  copy(tensors.weight, total);
}

void convolve_natively(ConvPass pass, const Convolution& conv, const ConvTensors& tensors) {
  if (suits_winograd(conv, tensors) && convolve_by_winograd(pass, conv, tensors)) return;
  if (!fits_onednn(conv, tensors) || suits_im2col(pass, conv, tensors)) {
    convolve_by_im2col(pass, conv, tensors);
  } else if (suits_direct(pass, conv)) {
    convolve_directly(pass, conv, tensors);
  } else if (pass == ConvPass::weight_gradient) {
    weight_gradient_with_onednn(conv, tensors);
  } else {
    convolve_with_onednn(pass, conv, tensors);
  }
}

struct CpuConv final : ConvKernels {
  void convolve(ConvPass pass, const Convolution& conv, ConvTensors tensors) const override {
    const Tensor result = tensors.result(pass);
    const DType dtype = compute_dtype(result.dtype());
    if (dtype != result.dtype()) {
      for (Tensor* x : {&tensors.x, &tensors.weight, &tensors.y, &tensors.bias}) {
        if (!x->defined()) continue;
        *x = x->is(result) ? allocate(x->shape(), dtype, x->device()) : packed(*x, dtype);
      }
    }
    // The methods add a bias only in the forward pass.
    const Tensor bias =
        pass == ConvPass::forward ? Tensor() : std::exchange(tensors.bias, Tensor());
    convolve_natively(pass, conv, tensors);
    if (bias.defined()) {
      core_kernels().add(tensors.x,
                         broadcast_view(view(bias, conv.bias_shape(pass)), conv.x_shape()));
    }
    if (dtype != result.dtype()) copy(result, tensors.result(pass));
  }
};

}  // namespace

const ConvKernels& conv_kernels() { return immortal<CpuConv>(); }

}  // namespace spool::detail::cpu
