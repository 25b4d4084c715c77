#include <limits>

#include <spool/autograd/convert.h>
#include <spool/autograd/record.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/ctc/ctc.h>
#include <spool/ops/ctc/detail/arguments.h>
#include <spool/ops/ctc/detail/kernels.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/csr.h>

namespace spool {
namespace {

using namespace detail;

constexpr const char* op = "ctc_loss";
constexpr double infinity = std::numeric_limits<double>::infinity();

const CtcKernels& kernels_for(const Tensor& x) { return backend(x.device()).ctc; }

/// The lattice is solved in both directions at once, so that only its posteriors wait for the
/// backward pass: far less than the lattice, or than a gradient over all the classes.
Tensor native_loss(const Tensor& logits, CtcProblem problem, bool time_major) {
  const std::int64_t frames = problem.scores.size(0);
  const std::int64_t batch = problem.scores.size(1);
  CtcTargets& targets = problem.targets;
  targets.table = to(targets.table, logits.device());
  CtcSolution solution{allocate({batch}, logits)};
  if (is_recorded(logits)) {
    solution.normalizers = allocate({batch, frames, 2}, logits);
    solution.posteriors = allocate({batch, frames, targets.most_slots}, logits);
  }
  kernels_for(logits).loss(solution, problem);
  if (!is_recorded(logits)) return solution.losses;

  const auto rule = [time_major, from_logits = problem.from_logits, longest = targets.longest,
                     most_slots = targets.most_slots](Backward& tape) {
    const CtcProblem saved{tape.saved(0), {tape.saved(1), longest, most_slots}, from_logits};
    Tensor dx = allocate(tape.input(0).shape, saved.scores);
    if (dx.numel() > 0) {
      kernels_for(dx).loss_backward(time_first(dx, time_major), packed(tape.grad()),
                                    {tape.saved(2), tape.saved(3), tape.saved(4)}, saved);
    }
    tape.set(0, std::move(dx));
  };
  record(op, {logits}, solution.losses, rule)
      .save(problem.scores, targets.table, solution.losses, solution.normalizers,
            solution.posteriors)
      .once_differentiable();
  return solution.losses;
}

/// Unset if cuDNN cannot do it.
Tensor cudnn_loss(const Tensor& logits, const CtcProblem& problem, const CheckedFrames& frames,
                  bool time_major) {
  Tensor losses = allocate({problem.scores.size(1)}, logits);
  const Tensor gradient = kernels_for(logits).try_cudnn_loss(losses, problem);
  if (!gradient.defined()) return {};
  if (!is_recorded(logits)) return losses;

  const Tensor counts = unsqueeze(logical_and(used_frames(frames), losses != infinity), 2);
  const auto rule = [time_major](Backward& tape) {
    const Tensor dx = where(tape.saved(1), tape.saved(0) * unsqueeze(tape.grad(), 1), 0);
    tape.set(0, time_major ? dx : transpose(dx, 0, 1));
  };
  record(op, {logits}, losses, rule).save(gradient, counts).once_differentiable();
  return losses;
}

}  // namespace

Tensor ctc_loss(const Tensor& logits, const Tensor& labels, const Tensor& logit_lengths,
                const Tensor& label_lengths, const CtcLossOptions& options) {
  const OpScope scope(op);
  const bool time_major = options.time_major;
  const CheckedFrames frames =
      check_frames(op, logits, logit_lengths, options.blank.value_or(0), time_major);
  CtcTargets targets = check_targets(op, frames, labels, label_lengths);
  const Tensor wide = astype(logits, compute_dtype(logits.dtype()));
  CtcProblem problem{with_adjacent_classes(time_first(wide, time_major)), std::move(targets),
                     options.from_logits};

  Tensor losses;
  if (options.algorithm == CtcAlgorithm::cudnn) {
    losses = cudnn_loss(wide, problem, frames, time_major);
  }
  if (!losses.defined()) losses = native_loss(wide, std::move(problem), time_major);
  if (options.zero_infinity) losses = where(losses == infinity, 0, losses);
  return scope.checked(astype(losses, logits.dtype()), logits);
}

Tensor ctc_loss(const Tensor& logits, const CsrMatrix& labels, const Tensor& logit_lengths,
                const CtcLossOptions& options) {
  if (!labels.defined()) fail("{}: labels is an unset sparse matrix", op);
  if (!options.blank) {
    fail("{}: sparse labels need the blank to be given: {{.blank = 0}}, or -1 for the last class",
         op);
  }
  const CheckedFrames frames =
      check_frames(op, logits, logit_lengths, *options.blank, options.time_major);
  const std::int64_t batch = frames.scores.size(1);
  if (labels.rank() != 2 || labels.size(0) != batch) {
    fail("{}: labels has shape {}, and for {} samples must be [{}, L]", op, labels.shape(), batch,
         batch);
  }
  const Tensor offsets = labels.pattern().row_offsets();
  const Tensor lengths = slice(offsets, 0, 1) - slice(offsets, 0, 0, batch);
  return ctc_loss(logits, labels.values(), logit_lengths, lengths, options);
}

}  // namespace spool
