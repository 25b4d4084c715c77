// Greedy decoding and forced alignment.
#include <limits>

#include <spool/autograd/convert.h>
#include <spool/core/op_scope.h>
#include <spool/ops/create/create.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/ctc/decode.h>
#include <spool/ops/ctc/detail/arguments.h>
#include <spool/ops/ctc/detail/compact.h>
#include <spool/ops/ctc/detail/kernels.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/index/detail/lookup.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool {

using namespace detail;

CtcDecoding ctc_greedy_decode(const Tensor& logits, const Tensor& logit_lengths,
                              const CtcGreedyOptions& options) {
  const char* op = "ctc_greedy_decode";
  const OpScope scope("ctc_greedy_decode");
  const CheckedFrames frames =
      check_frames(op, logits, logit_lengths, options.blank, options.time_major);
  const Tensor is_used = used_frames(frames);
  const Tensor winners = argmax(frames.scores, {.axes = 2, .keepdims = true});
  const Tensor chosen = squeeze(take_checked(op, frames.scores, winners, 2), 2);

  const Tensor path = transpose(squeeze(winners, 2));
  Tensor keep = logical_and(transpose(is_used), path != frames.blank);
  if (options.merge_repeated) keep = logical_and(keep, run_starts(path));
  auto [labels, lengths] = compact_rows(path, keep, -1);
  return {std::move(labels), std::move(lengths), 0 - sum(where(is_used, chosen, 0), {.axes = 0})};
}

CtcAlignment ctc_align(const Tensor& logits, const Tensor& labels, const Tensor& logit_lengths,
                       const Tensor& label_lengths, const CtcAlignOptions& options) {
  const char* op = "ctc_align";
  const OpScope scope(op);
  const CheckedFrames frames =
      check_frames(op, logits, logit_lengths, options.blank, options.time_major);
  CtcTargets targets = check_targets(op, frames, labels, label_lengths);
  targets.table = to(targets.table, logits.device());
  const Tensor log_probs = log_probabilities(frames, options.from_logits);

  const std::int64_t batch = log_probs.size(1);
  const auto integers = [&](std::int64_t width) {
    return full({batch, width}, -1, {.dtype = DType::int64, .device = logits.device()});
  };
  const auto reals = [&](const Shape& shape) {
    return full(shape, -std::numeric_limits<double>::infinity(), like(log_probs, {}));
  };
  const CtcPaths paths{integers(log_probs.size(0)), integers(targets.longest),
                       integers(targets.longest), reals({batch, targets.longest}), reals({batch})};
  backend(logits.device()).ctc.align(paths, {log_probs, targets, false});
  return {paths.path, paths.starts, paths.stops, astype(paths.scores, logits.dtype()),
          astype(paths.log_probs, logits.dtype())};
}

}  // namespace spool
