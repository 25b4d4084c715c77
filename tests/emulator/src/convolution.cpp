#include "convolution.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "elements.h"

namespace emulator {
namespace {

constexpr int64_t in_padding = -1;

int64_t spatial_size(const Layout& layout) {
  return std::reduce(layout.extents.begin() + 2, layout.extents.end(), int64_t{1},
                     std::multiplies());
}

/// Where each element is stored, in row-major order.
std::vector<int64_t> element_offsets(const Layout& layout) {
  std::vector<int64_t> offsets = {0};
  for (size_t axis = 0; axis < layout.extents.size(); ++axis) {
    for (const int64_t outer : std::exchange(offsets, {})) {
      for (int64_t i = 0; i < layout.extents[axis]; ++i) {
        offsets.push_back(outer + i * layout.strides[axis]);
      }
    }
  }
  return offsets;
}

/// For each tap of the window and each output position, the input position under it.
std::vector<std::vector<int64_t>> tap_sources(const Convolution& problem) {
  const Window& window = problem.window;
  std::vector<std::vector<int64_t>> taps = {{0}};
  for (size_t axis = 0; axis < window.stride.size(); ++axis) {
    const int64_t extent = problem.x.extents[axis + 2];
    for (const auto& outer_sources : std::exchange(taps, {})) {
      for (int64_t tap = 0; tap < problem.w.extents[axis + 2]; ++tap) {
        std::vector<int64_t>& sources = taps.emplace_back();
        for (const int64_t outer : outer_sources) {
          for (int64_t position = 0; position < problem.y.extents[axis + 2]; ++position) {
            const int64_t i =
                position * window.stride[axis] + tap * window.dilation[axis] - window.padding[axis];
            const bool inside = outer != in_padding && i >= 0 && i < extent;
            sources.push_back(inside ? outer * extent + i : in_padding);
          }
        }
      }
    }
  }
  if (window.flipped) std::ranges::reverse(taps);
  return taps;
}

/// Adds the pass's result to whichever of the dense arrays is its output. Each step takes one tap
/// on one input channel of one sample, so that the inner loops run along whole output planes.
template <class T>
void accumulate(const Convolution& problem, T* x, T* w, T* y, bool backwards) {
  const auto taps = tap_sources(problem);
  const int64_t tap_count = std::ssize(taps);
  const int64_t channels = problem.x.extents[1];
  const int64_t group_inputs = problem.w.extents[1];
  const int64_t outputs = problem.y.extents[1];
  const int64_t group_outputs = outputs / problem.window.groups;
  const int64_t positions = spatial_size(problem.y);
  const int64_t steps = problem.x.extents[0] * channels * tap_count;

  std::vector<T> patch(positions);
  for (int64_t count = 0; count < steps; ++count) {
    const int64_t step = backwards ? steps - 1 - count : count;
    const int64_t tap = step % tap_count;
    const int64_t channel = step / tap_count % channels;
    const int64_t sample = step / tap_count / channels;
    const std::vector<int64_t>& sources = taps[tap];
    T* x_plane = x + (sample * channels + channel) * spatial_size(problem.x);

    // In the backward-data pass the patch collects a gradient, and so starts at zero.
    for (int64_t p = 0; p < positions; ++p) {
      const bool reads = problem.pass != ConvolutionPass::backward_data && sources[p] != in_padding;
      patch[p] = reads ? x_plane[sources[p]] : T{};
    }
    const int64_t first_output = channel / group_inputs * group_outputs;
    for (int64_t output = first_output; output < first_output + group_outputs; ++output) {
      T& weight = w[(output * group_inputs + channel % group_inputs) * tap_count + tap];
      T* y_plane = y + (sample * outputs + output) * positions;
      const T factor = weight;
      if (problem.pass == ConvolutionPass::forward) {
        for (int64_t p = 0; p < positions; ++p) y_plane[p] += factor * patch[p];
      } else if (problem.pass == ConvolutionPass::backward_data) {
        for (int64_t p = 0; p < positions; ++p) patch[p] += factor * y_plane[p];
      } else {
        weight += std::transform_reduce(patch.begin(), patch.end(), y_plane, T{});
      }
    }
    if (problem.pass != ConvolutionPass::backward_data) continue;
    for (int64_t p = 0; p < positions; ++p) {
      if (sources[p] != in_padding) x_plane[sources[p]] += patch[p];
    }
  }
}

/// A dense working copy of one operand: its values if it is an input, zeros if it is the output.
template <class T>
class Dense {
 public:
  Dense(const Layout& layout, const void* data, bool is_output, bool tf32)
      : type_(layout.type),
        data_(data),
        offsets_(element_offsets(layout)),
        values_(offsets_.size()) {
    if (is_output) return;
    for (size_t i = 0; i < values_.size(); ++i) {
      const T value = load<T>(data, type_, offsets_[i]);
      values_[i] = tf32 ? to_tf32(value) : value;
    }
  }

  T* values() { return values_.data(); }

  void write_back(T alpha, T beta) const {
    for (size_t i = 0; i < values_.size(); ++i) {
      blend(const_cast<void*>(data_), type_, offsets_[i], alpha, values_[i], beta);
    }
  }

 private:
  cudaDataType type_;
  const void* data_;
  std::vector<int64_t> offsets_;
  std::vector<T> values_;
};

template <class T>
void convolve_in(const Convolution& problem, const ConvolutionData& data) {
  const bool tf32 = problem.window.allows_tf32;
  Dense<T> x(problem.x, data.x, problem.pass == ConvolutionPass::backward_data, tf32);
  Dense<T> w(problem.w, data.w, problem.pass == ConvolutionPass::backward_filter, tf32);
  Dense<T> y(problem.y, data.y, problem.pass == ConvolutionPass::forward, tf32);
  accumulate(problem, x.values(), w.values(), y.values(), data.sum_backwards);
  switch (problem.pass) {
    case ConvolutionPass::forward: return y.write_back(data.alpha, data.beta);
    case ConvolutionPass::backward_data: return x.write_back(data.alpha, data.beta);
    case ConvolutionPass::backward_filter: return w.write_back(data.alpha, data.beta);
  }
}

}  // namespace

int64_t Layout::span() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < extents.size(); ++axis) last += (extents[axis] - 1) * strides[axis];
  return last + 1;
}

void convolve(const Convolution& problem, const ConvolutionData& data) {
  (problem.x.type == CUDA_R_64F ? convolve_in<double> : convolve_in<float>)(problem, data);
}

}  // namespace emulator
