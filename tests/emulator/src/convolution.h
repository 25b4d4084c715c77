// The arithmetic of a convolution and its two gradients, for arguments that are already checked.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <vector>

namespace emulator {

/// Axes are batch (or output channel), channel, then space. Strides count elements.
struct Layout {
  cudaDataType type = CUDA_R_32F;
  std::vector<int64_t> extents;
  std::vector<int64_t> strides;

  /// The elements from the first to the last.
  int64_t span() const;
};

struct Window {
  std::vector<int64_t> padding;
  std::vector<int64_t> stride;
  std::vector<int64_t> dilation;
  int groups = 1;
  bool flipped = false;
  bool allows_tf32 = true;
};

/// These write y, x and w respectively, and read the other two.
enum class ConvolutionPass { forward, backward_data, backward_filter };

struct Convolution {
  ConvolutionPass pass;
  Layout x;
  Layout w;
  Layout y;
  Window window;
};

struct ConvolutionData {
  const void* x;
  const void* w;
  const void* y;
  double alpha;
  double beta;
  bool sum_backwards = false;
};

/// Sets the pass's output to `alpha * result + beta * output`.
void convolve(const Convolution& problem, const ConvolutionData& data);

}  // namespace emulator
