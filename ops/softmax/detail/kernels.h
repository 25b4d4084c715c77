#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/layout.h>
#include <spool/core/portable.h>
#include <spool/core/tensor.h>

namespace spool::detail {

enum class Softmax : std::uint8_t { plain, log };

/// At most one entry of a softmax is more probable than this, or its logarithm. The usual formulas
/// for that entry's gradient cancel, so it is found from the other entries.
SPOOL_HOST_DEVICE constexpr double dominance(Softmax kind) {
  return kind == Softmax::log ? -0.25 : 0.75;
}

/// All tensors are contiguous and not empty, and of one floating dtype.
struct SoftmaxKernels {
  virtual ~SoftmaxKernels() = default;

  /// Whether softmax takes 16-bit floats. If not, it is given float32, as softmax_backward always
  /// is.
  virtual bool reads_half_precision() const = 0;

  virtual void softmax(Softmax kind, const Tensor& y, const Tensor& x,
                       const AxisSplit& split) const = 0;
  /// dx = y (dy - sum(dy y)), or for the logarithm dy - exp(y) sum(dy).
  virtual void softmax_backward(Softmax kind, const Tensor& dx, const Tensor& dy, const Tensor& y,
                                const AxisSplit& split) const = 0;
};

}  // namespace spool::detail
