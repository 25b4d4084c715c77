// The usual losses. All take real floating dtypes.
#pragma once

#include <cstdint>

#include <spool/core/options.h>
#include <spool/core/tensor.h>

namespace spool {

/// What becomes of the single losses. The mean of none is NaN, with gradient 0.
enum class Reduction : std::uint8_t { none, sum, mean };

struct CrossEntropyOptions {
  ByName by_name = ByName();
  Reduction reduction = Reduction::mean;
  /// A target with this value has loss and gradient 0, and does not count toward the mean.
  std::int64_t ignore_index = -100;
  /// The share, in [0, 1], of each target that is spread evenly over all classes.
  double label_smoothing = 0;
  /// One factor for each class, with the dtype of the logits. With class indices, the mean divides
  /// by the sum of the targets' weights.
  Tensor weight = Tensor();
};

/// `logits` is [N, C], [N, C, d...] or [C]. Integer `targets` are class indices, shaped like the
/// logits without C. With q = log_softmax over C and e = label_smoothing, each loss is
/// -(1 - e) q[target] - e mean(q). A target outside [0, C) that is not ignored throws; on a GPU
/// that check waits for the device.
///
/// Floating `targets` are probabilities, with the shape and dtype of the logits. Each loss is then
/// -sum(((1 - e) targets + e / C) q), where a class of probability 0 adds nothing even if its logit
/// is -inf.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets,
                     const CrossEntropyOptions& options = {});

struct NllLossOptions {
  ByName by_name = ByName();
  Reduction reduction = Reduction::mean;
  std::int64_t ignore_index = -100;
  Tensor weight = Tensor();
};

/// -log_probs[target]: cross_entropy with class indices, for inputs that are already q.
Tensor nll_loss(const Tensor& log_probs, const Tensor& targets, const NllLossOptions& options = {});

struct LossOptions {
  ByName by_name = ByName();
  Reduction reduction = Reduction::mean;
};

// These compare element by element. The shapes must be equal, since [N] against [N, 1] would
// broadcast to a wrong loss. Targets of any real dtype are converted to that of the predictions.

/// (predictions - targets)^2
Tensor mse_loss(const Tensor& predictions, const Tensor& targets, const LossOptions& options = {});
/// -t log(p) - (1 - t) log(1 - p), with each logarithm kept above -100, as in PyTorch. A
/// probability outside [0, 1] throws; on a GPU that check waits for the device.
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& targets,
                            const LossOptions& options = {});
/// The same for p = sigmoid(logits), exact for logits of any size.
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets,
                                        const LossOptions& options = {});

}  // namespace spool
