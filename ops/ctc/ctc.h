// Connectionist temporal classification: the loss of a label sequence whose timing is unknown.
//
// Here and in decode.h, `logits` is a floating [T, B, C], or [B, T, C] unless time_major, with
// B above 0. Sample b has the first logit_lengths[b] frames; the others may hold anything.
//
// `labels` is [B, L], padded with anything, or has one axis that holds the samples' labels one
// after another. A label is a class other than the blank. Labels and lengths have any integer
// dtype, and are checked on the host: they may be on the CPU, or on the logits' GPU at the cost of
// a wait for it.
#pragma once

#include <cstdint>
#include <optional>

#include <spool/core/options.h>
#include <spool/core/tensor.h>

namespace spool {

class CsrMatrix;

enum class CtcAlgorithm : std::uint8_t {
  native,
  /// cuDNN's deterministic kernel for the calls that it can take, and otherwise the native one.
  cudnn,
};

struct CtcLossOptions {
  ByName by_name = ByName();
  /// A negative class counts from the end. If unset it is 0, but sparse labels need it set,
  /// because programs that use sparse labels often put the blank last.
  std::optional<std::int64_t> blank = std::nullopt;
  bool time_major = true;
  /// If false, the input is taken as log-probabilities, and need not be normalised.
  bool from_logits = true;
  /// Makes an infinite loss 0.
  bool zero_infinity = false;
  CtcAlgorithm algorithm = CtcAlgorithm::native;
};

/// [B], in the dtype of the logits: for each sample, -log of the total probability of the paths of
/// one class a frame that give its labels once repeats are merged and blanks then removed.
///
/// The gradient is minus each class's posterior, plus its softmax if from_logits. It can be
/// differentiated to any order. A sample with no such path has loss +inf and derivatives 0. They
/// are NaN for a sample that reads NaN or +inf, or that has a frame with no finite logit.
Tensor ctc_loss(const Tensor& logits, const Tensor& labels, const Tensor& logit_lengths,
                const Tensor& label_lengths, const CtcLossOptions& options = {});

/// The same with the labels as a sparse [B, L] matrix of integers. A sample's labels are the stored
/// entries of its row, in order, zeros included.
Tensor ctc_loss(const Tensor& logits, const CsrMatrix& labels, const Tensor& logit_lengths,
                const CtcLossOptions& options);

}  // namespace spool
