#pragma once

#include <cmath>
#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/portable.h>
#include <spool/core/tensor.h>
#include <spool/ops/ctc/decode.h>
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

/// A class's probability is exp(score - peak) / total. The total is NaN for an invalid frame.
template <class T>
struct alignas(2 * sizeof(T)) CtcNormalizer {
  T peak;
  T total;
};

/// The loss, and what it leaves for its gradient. The last two are unset if there will be none,
/// and are written only for the frames of samples with a finite loss.
struct CtcSolution {
  Tensor losses;  ///< [B]
  /// [B, T, 2]: a CtcNormalizer for each frame.
  Tensor normalizers = Tensor();
  /// [B, T, most_slots]: the share of the paths' probability that passes through each slot.
  Tensor posteriors = Tensor();
};

/// The inputs of loss_backward, as pointers.
template <class T>
struct CtcGradientInputs {
  CtcGradientInputs(const Tensor& incoming, const CtcSolution& solution, const CtcProblem& problem)
      : scores(problem.scores),
        targets(problem.targets.rows()),
        from_logits(problem.from_logits),
        dlosses(incoming.data<T>()),
        losses(solution.losses.data<T>()),
        normalizers(static_cast<const CtcNormalizer<T>*>(solution.normalizers.raw_data())),
        posteriors(solution.posteriors.data<T>()) {}

  CtcFrames<T> scores;
  CtcTargetRows targets;
  bool from_logits;
  const T* dlosses;
  const T* losses;
  const CtcNormalizer<T>* normalizers;
  const T* posteriors;
};

/// The gradient of a class with nearly all of a frame's softmax suffers cancellation. A frame's
/// gradients add up to 0, so if its CtcNormalizer::total is below this, the likeliest class gets
/// minus the sum of the other gradients instead.
inline constexpr float confident_total = 1 + 1.0F / 64;

/// A derivative of the posteriors by the scores. S is CtcTargets::most_slots, and T is above 0.
struct CtcMomentProblem {
  Tensor scores;      ///< [T, B, S]: each slot's log-probability, plus any constant for the frame.
  Tensor directions;  ///< [order, T, B, S]
  Tensor losses;      ///< [B]: a sample whose loss is +inf is left out.
  CtcTargets targets;
};

/// The rows of one sample's workspace in moments-inl.h.
struct CtcMomentLayout {
  static constexpr int moves = 5;

  /// A step takes `lanes` positions.
  CtcMomentLayout(const CtcMomentProblem& problem, std::int64_t lanes)
      : order(static_cast<int>(problem.directions.size(0))),
        frames(problem.scores.size(0)),
        pitch((problem.targets.longest / lanes + 1) * lanes + (lanes > 2 ? lanes : 2)) {}

  SPOOL_HOST_DEVICE int sets() const { return 1 << order; }
  /// Frames count from -1.
  SPOOL_HOST_DEVICE std::int64_t rows_before(std::int64_t t) const {
    return 9 + 4 * sets() + (t + 1) * (moves + 2 * sets());
  }
  SPOOL_HOST_DEVICE std::int64_t size() const { return rows_before(frames) * pitch; }

  int order;
  std::int64_t frames;
  std::int64_t pitch;
};

/// The problem and its result as pointers.
template <class T>
struct CtcMomentArrays {
  CtcMomentArrays(const Tensor& out, const CtcMomentProblem& problem, std::int64_t lanes)
      : layout(problem, lanes),
        targets(problem.targets.rows()),
        batch(out.size(1)),
        scores(problem.scores.data<T>()),
        directions(problem.directions.data<T>()),
        losses(problem.losses.data<T>()),
        result(out.data<T>()) {}

  template <class U>
  SPOOL_HOST_DEVICE U* row(U* first, std::int64_t t, std::int64_t b) const {
    return first + (t * batch + b) * targets.most_slots;
  }
  SPOOL_HOST_DEVICE const T* direction(int d) const {
    return row(directions, d * layout.frames, 0);
  }
  SPOOL_HOST_DEVICE bool is_left_out(std::int64_t b) const {
    return losses[b] == T(HUGE_VAL) || targets[b].frames == 0;
  }

  CtcMomentLayout layout;
  CtcTargetRows targets;
  std::int64_t batch;
  const T* scores;
  const T* directions;
  const T* losses;
  T* result;
};

/// Padded rows of labels, and their checked lengths, in the device's memory. `pitch` may be 0.
struct LabelRows {
  const std::int64_t* labels;
  const std::int64_t* lengths;
  std::int64_t pitch;
};

/// Tensors are contiguous, on one device and of one floating dtype unless stated, and B is above 0.
struct CtcKernels {
  virtual ~CtcKernels() = default;

  virtual void loss(const CtcSolution& solution, const CtcProblem& problem) const = 0;
  /// Writes all of `dx`, which is not empty and is laid out as CtcFrames reads it.
  virtual void loss_backward(const Tensor& dx, const Tensor& dlosses, const CtcSolution& solution,
                             const CtcProblem& problem) const = 0;
  /// Writes the derivative along all the directions into `result`, which is [T, B, S] and zero.
  virtual void posterior_derivative(const Tensor& result,
                                    const CtcMomentProblem& problem) const = 0;
  /// Writes the losses with cuDNN and returns their [T, B, C] gradient, in which unused frames hold
  /// anything; or returns an unset tensor if cuDNN cannot do it. The targets are on the CPU.
  virtual Tensor try_cudnn_loss(const Tensor& losses, const CtcProblem& problem) const = 0;

  /// Viterbi. The scores are log-probabilities, and `paths` holds its padding already.
  virtual void align(const CtcAlignment& paths, const CtcProblem& problem) const = 0;

  /// `distances` is int64 [B].
  virtual void edit_distance(const Tensor& distances, const LabelRows& first,
                             const LabelRows& second) const = 0;
  /// Both are int64 [B, L], and not empty: the first position in its row that holds each label.
  virtual void find_first(const Tensor& firsts, const Tensor& labels) const = 0;
};

}  // namespace spool::detail
