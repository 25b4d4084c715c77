#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/layout.h>
#include <spool/core/portable.h>
#include <spool/core/tensor.h>

namespace spool::detail {

enum class Softmax : std::uint8_t { plain, log };

/// An entry of the result above this threshold is dominant, and a slice has at most one. The usual
/// formula for its gradient suffers cancellation, so that is computed from the other entries.
SPOOL_HOST_DEVICE constexpr double dominance(Softmax kind) {
  return kind == Softmax::log ? -0.25 : 0.75;
}

/// All tensors are contiguous and not empty, and of one floating dtype.
struct SoftmaxKernels {
  virtual ~SoftmaxKernels() = default;

  virtual void softmax(Softmax kind, const Tensor& y, const Tensor& x,
                       const AxisSplit& split) const = 0;
  /// dx = y (dy - sum(dy y)), or for the logarithm dy - exp(y) sum(dy). `saved` is y, except for
  /// 16-bit floats. Their y has lost too many digits, so it is x, from which y is recomputed.
  virtual void softmax_backward(Softmax kind, const Tensor& dx, const Tensor& dy,
                                const Tensor& saved, const AxisSplit& split) const = 0;
};

}  // namespace spool::detail
