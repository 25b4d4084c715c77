#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/layout.h>
#include <spool/core/numbers.h>
#include <spool/core/tensor.h>

namespace spool::detail {

/// Logits seen as [outer, classes, inner], and a checked class index for each of their slices.
struct Classification {
  Tensor logits;
  Tensor targets;  ///< int64 [outer, inner]
  /// [2, outer, inner] in the compute dtype: each slice's largest logit m, and then its
  /// excess, sum(exp(logits - m)) - 1. That is summed without the 1, which would round away the
  /// digits of a confident prediction.
  Tensor statistics;
  AxisSplit split;
  std::int64_t ignore_index;
  double smoothing;
};

/// A Classification as plain values, which a loop can keep in registers and a GPU can be given.
template <class T>
struct ClassificationArrays {
  using Real = Compute<T>;

  explicit ClassificationArrays(const Classification& problem)
      : logits(problem.logits.data<T>()),
        targets(problem.targets.data<std::int64_t>()),
        peaks(problem.statistics.data<Real>()),
        excesses(peaks + problem.targets.numel()),
        ignore_index(problem.ignore_index),
        target_share(static_cast<Real>(1 - problem.smoothing)),
        class_share(static_cast<Real>(problem.smoothing / static_cast<double>(problem.split.size))),
        others_share(static_cast<Real>(problem.smoothing) - class_share) {}

  /// The derivative of a loss by its target's logit, where that is the largest. This is
  /// 1 / (1 + excess) - target_share - class_share, without the cancellation.
  SPOOL_HOST_DEVICE Real slope_at_peak(Real excess) const {
    return others_share - excess / (1 + excess);
  }

  const T* logits;
  const std::int64_t* targets;
  Real* peaks;
  Real* excesses;
  std::int64_t ignore_index;
  Real target_share;  ///< The probability that the target has beyond that of every class.
  Real class_share;
  Real others_share;  ///< The probability of all classes but the target.
};

struct PointwiseLoss {
  enum Formula : std::uint8_t {
    squared_error,
    absolute_error,
    huber,
    binary,
    binary_with_logits,
    soft_nll,  ///< -target * x for a log probability x, and 0 for a target of 0 where x is -inf.
  };

  Formula formula;
  double delta = 0;  ///< Where Huber's loss turns from a parabola into a line.
};

/// The limit that binary_cross_entropy puts on log(p).
inline constexpr double least_log_probability = -100;

/// What binary_cross_entropy's gradient divides by in place of the variance p (1 - p), at p = 0 or
/// 1.
struct EndpointVariance {
  double at_zero = 1e-12;
  double at_one = 1e-12;
};

/// The gradient that arrives for each of some losses: `scale` times an element of `values`, which
/// has the compute dtype and either an element for each loss or just one.
struct LossGradient {
  Tensor values;
  double scale;
};

/// All tensors are contiguous and not empty, and of one floating dtype unless stated.
struct LossKernels {
  virtual ~LossKernels() = default;

  /// Whether cross entropy takes 16-bit floats. If not, it is given float32.
  virtual bool reads_half_precision() const = 0;

  /// Writes the statistics, and `losses`, which is [outer, inner] in the compute dtype.
  virtual void cross_entropy(const Tensor& losses, const Classification& problem) const = 0;
  virtual void cross_entropy_backward(const Tensor& dx, const LossGradient& gradient,
                                      const Classification& problem) const = 0;

  /// These two take only float32 and float64.
  virtual void pointwise(PointwiseLoss kind, const Tensor& losses, const Tensor& x,
                         const Tensor& targets) const = 0;
  virtual void pointwise_backward(PointwiseLoss kind, const Tensor& dx,
                                  const LossGradient& gradient, const Tensor& x,
                                  const Tensor& targets,
                                  const EndpointVariance& endpoints) const = 0;
};

}  // namespace spool::detail
