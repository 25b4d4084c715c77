#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/portable.h>
#include <spool/core/tensor.h>
#include <spool/ops/ctc/detail/targets.h>

namespace spool::detail {

/// A [T, B, C] tensor whose classes are adjacent, and whose other strides are free.
template <class T>
struct CtcFrames {
  explicit CtcFrames(const Tensor& x)
      : data(x.data<T>()),
        frames(x.size(0)),
        batch(x.size(1)),
        classes(x.size(2)),
        frame_stride(x.strides()[0]),
        sample_stride(x.strides()[1]) {}

  SPOOL_HOST_DEVICE T* row(std::int64_t t, std::int64_t b) const {
    return data + t * frame_stride + b * sample_stride;
  }

  T* data;
  std::int64_t frames;
  std::int64_t batch;
  std::int64_t classes;
  std::int64_t frame_stride;
  std::int64_t sample_stride;
};

struct CtcProblem {
  Tensor scores;  ///< float32 or float64, as CtcFrames reads it. T may be 0.
  CtcTargets targets;
  bool from_logits;
};

/// The loss, and what it leaves for its gradient. The last two are unset if there will be none,
/// and are written only for the frames of samples with a finite loss.
struct CtcSolution {
  Tensor losses;  ///< [B]
  /// [B, T, 2]: a class's probability is exp(score - first) / second.
  Tensor normalizers = Tensor();
  /// [B, T, most_slots]: the share of the paths' probability that passes through each slot.
  Tensor posteriors = Tensor();
};

/// Where one class has nearly all of a frame's softmax, its gradient is a difference of nearly
/// equal numbers. A frame's gradients add up to 0, so that one is taken as minus the sum of the
/// others, in frames whose second normalizer is below this.
inline constexpr float confident_total = 1 + 1.0F / 64;

/// The tensors of CtcAlignment, which hold their padding already.
struct CtcPaths {
  Tensor path;
  Tensor starts;
  Tensor stops;
  Tensor scores;
  Tensor log_probs;
};

/// int64 [B, L], and the checked int64 [B] lengths of its rows. L may be 0.
struct LabelRows {
  Tensor labels;
  Tensor lengths;
};

/// Tensors are contiguous, on one device and of one floating dtype unless stated, and B is above 0.
struct CtcKernels {
  virtual ~CtcKernels() = default;

  virtual void loss(const CtcSolution& solution, const CtcProblem& problem) const = 0;
  /// Writes all of `dx`, which is not empty and is laid out as CtcFrames reads it.
  virtual void loss_backward(const Tensor& dx, const Tensor& dlosses, const CtcSolution& solution,
                             const CtcProblem& problem) const = 0;
  /// Writes the losses with cuDNN and returns their [T, B, C] gradient, in which unused frames hold
  /// anything; or returns an unset tensor if cuDNN cannot do it. The targets are on the CPU.
  virtual Tensor try_cudnn_loss(const Tensor& losses, const CtcProblem& problem) const = 0;

  /// The scores are log-probabilities.
  virtual void align(const CtcPaths& paths, const CtcProblem& problem) const = 0;

  /// `distances` is int64 [B].
  virtual void edit_distance(const Tensor& distances, const LabelRows& first,
                             const LabelRows& second) const = 0;
  /// Both are int64 [B, L], and not empty: the first position in its row that holds each label.
  virtual void find_first(const Tensor& firsts, const Tensor& labels) const = 0;
};

}  // namespace spool::detail
