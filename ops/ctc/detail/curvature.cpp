#include <spool/ops/ctc/detail/curvature.h>

#include <spool/autograd/op.h>
#include <spool/core/capture.h>
#include <spool/core/raw.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/create/create.h>
#include <spool/ops/ctc/detail/arguments.h>
#include <spool/ops/index/detail/lookup.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/detail/op.h>
#include <spool/ops/softmax/softmax.h>

namespace spool::detail {
namespace {

constexpr const char* op = "ctc_loss";

/// [B, count]: some columns of the table.
Tensor columns_of(const CtcTargets& targets, std::int64_t first, std::int64_t count = 1) {
  return narrow_view(targets.table, 1, first, count);
}

/// The derivative of the slots' posteriors, [T, B, S], along each of the directions in turn. It is
/// a derivative of one number, the log-probability of the labels, and so is symmetric in all the
/// directions and the gradient that it is given.
struct PosteriorDerivativeOp {
  static constexpr const char* name = op;
  CtcTargets targets;
  // These two are the loss's own, and nothing writes to them.
  Tensor losses;
  Tensor posteriors;

  /// The first input is the scores.
  Tensor forward(TensorList inputs) const {
    const Tensor& scores = inputs[0];
    // A constant for a frame changes nothing, and would cost digits once summed along a path.
    const Tensor directions = stack(inputs.subspan(1));
    const Tensor centered =
        directions - sum(directions * posteriors, {.axes = -1, .keepdims = true});
    const Tensor shifted = scores - max(scores, {.axes = -1, .keepdims = true});
    Tensor result = zeros_like(scores);
    backend(scores.device()).ctc.posterior_derivative(result, {shifted, centered, losses, targets});
    return result;
  }
  static void save(Node& node, const Tensor& /*y*/, TensorList inputs) {
    for (const Tensor& input : inputs) node.save(input);
  }
  void vjp(Backward& tape) const {
    for (std::size_t i = 0; i < tape.input_count(); ++i) {
      if (!tape.needs(i)) continue;
      std::vector<Tensor> inputs{tape.saved(0), tape.grad()};
      for (std::size_t other = 1; other < tape.input_count(); ++other) {
        if (other != i) inputs.push_back(tape.saved(other));
      }
      tape.set(i, detail::apply(*this, inputs));
    }
  }
};

/// The softmax's Jacobian times `direction * factors` in the frames that are read, and 0 in the
/// others. Its passes over all the classes are most of a product's cost.
Tensor softmax_term(const Tensor& logits, const Tensor& direction, const Tensor& factors,
                    const Tensor& is_read) {
  const auto product = [&](const Tensor& x, const Tensor& v) {
    return apply(SoftmaxBackwardOp<AlongAxis>{Softmax::plain, {2}}, v * factors, softmax(x, 2));
  };
  const auto masked = [&](const Tensor& x) { return where(is_read, x, 0); };
  // Asking a GPU would make the host wait, and a compiled plan must fit any lengths.
  if (logits.device().is_cpu() && capture() == nullptr && all(is_read).item<bool>())
    return product(logits, direction);
  // Frames do not mix, so a NaN in one can spread only through a further derivative.
  return grad_enabled() ? product(masked(logits), masked(direction))
                        : masked(product(logits, direction));
}

}  // namespace

Tensor hessian_times(const SolvedBatch& batch, const Tensor& direction, const Tensor& weights) {
  const CtcTargets& targets = batch.targets;
  const auto flipped = [&](const Tensor& x) { return batch.time_major ? x : transpose(x, 0, 1); };
  const Shape shape = time_first(batch.logits, batch.time_major).shape();
  if (shape.numel() == 0) return zeros_like(batch.logits);
  const TensorOptions there{.device = direction.device()};
  const Tensor losses = clone(alias(batch.solution.losses));

  // Frames that the loss does not read may hold anything, and must not send NaN back.
  const Tensor is_read = logical_and(
      view(arange(shape[0], there), {shape[0], 1, 1}) < columns_of(targets, CtcTargetRows::frames),
      unsqueeze(losses != HUGE_VAL, 1));
  const Tensor factors = where(is_read, unsqueeze(where(isnan(losses), NAN, weights), 1), 0);

  // A slot that a sample does not use repeats the blank, and gets no posterior.
  const Shape by_slot{shape[0], shape[1], targets.most_slots};
  const Tensor is_used = arange(by_slot[2], there) < columns_of(targets, CtcTargetRows::slot_count);
  const Tensor listed =
      columns_of(targets, CtcTargetRows::field_count + targets.longest, by_slot[2]);
  const Tensor classes =
      packed(flipped(broadcast_view(where(is_used, listed, narrow_view(listed, 1, 0, 1)), by_slot)),
             DType::int64);
  const auto at_slots = [&](const Tensor& all) {
    return where(is_read, flipped(take_checked(op, all, classes, 2)), 0);
  };
  const Tensor is_written =
      logical_and(logical_and(is_read, unsqueeze(isfinite(losses), 1)), is_used);
  const Tensor posteriors = where(is_written, transpose(batch.solution.posteriors, 0, 1), 0);
  const Tensor change =
      detail::apply(PosteriorDerivativeOp{targets, losses, posteriors},
                    std::vector{at_slots(batch.logits), at_slots(direction) * factors});

  const Lookup along_classes{shape[0] * shape[1], shape[2], by_slot[2], 1, /*per_element=*/true};
  return add_at(op,
                batch.from_logits
                    ? softmax_term(batch.logits, direction, flipped(factors), flipped(is_read))
                    : Tensor(),
                classes, flipped(-change), along_classes, batch.logits.shape());
}

}  // namespace spool::detail
