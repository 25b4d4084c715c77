// Confident predictions in sparse softmax and CTC, whose results are far smaller than the rounding
// error of 1.
#include <cmath>

#include <spool/ops/ctc/ctc.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/index.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/softmax.h>
#include <spool/ops/sparse/sparse.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;

void check_relative(const Tensor& found, const Tensor& exact) {
  CHECK_THAT(astype(detach(found), DType::float64) / exact, close_to(ones_like(exact), 2e-5));
}

TEST_CASE("sparse softmax keeps the digits of a confident row", "[sparse]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const double margin = GENERATE(18, 60);
  const int64_t others = GENERATE(2, 40, 3000);
  const bool create_graph = GENERATE(false, true);
  CAPTURE(dtype, margin, others, create_graph);
  const Tensor peak = astype(arange(others + 1, {.device = device()}) == 1, DType::float64);
  const CsrMatrix s =
      csr_from_dense(unsqueeze(astype(peak * margin + 1, dtype), 0)).set_requires_grad(true);
  const double rest = static_cast<double>(others) * std::exp(-margin);
  const Tensor of_log = (peak * rest - (1 - peak) * std::exp(-margin)) / (1 + rest);

  const Tensor log_top = slice(log_softmax(s).values(), 0, 1, 2);
  check_relative(log_top, values({-std::log1p(rest)}));
  check_relative(grad(sum(log_top), {s.values()}, {.create_graph = create_graph})[0], of_log);
  const Tensor top = select(softmax(s).values(), 0, 1);
  check_relative(grad(top, {s.values()}, {.create_graph = create_graph})[0], of_log / (1 + rest));
}

/// The loss of logits that favour `path` by `margin`, and its gradient.
Tensors ctc_along(const std::vector<double>& path, const std::vector<double>& labels, double margin,
                  DType dtype) {
  const Tensor logits =
      unsqueeze(one_hot(values(path, DType::int64), 5, {.dtype = dtype}) * margin, 1);
  const Tensor loss =
      ctc_loss(logits.set_requires_grad(true), values(labels, DType::int64),
               tensor<int64_t>({std::ssize(path)}), tensor<int64_t>({std::ssize(labels)}));
  return {detach(loss), grad(sum(loss), {logits})[0]};
}

TEST_CASE("ctc_loss keeps the digits of a confident prediction", "[ctc]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const double margin = GENERATE(18, 60);
  const double slip = std::exp(-margin);
  CAPTURE(dtype, margin);

  // With no frame to spare, every slip changes the labels.
  const std::vector<double> tight = {1, 0, 1, 2};
  const Tensors only = ctc_along(tight, {1, 1, 2}, margin, dtype);
  check_relative(only[0], values({4 * 4 * slip}));
  check_relative(
      only[1],
      unsqueeze(1 - 5 * one_hot(values(tight, DType::int64), 5, {.dtype = DType::float64}), 1) *
          slip);

  // Of 4 slips in each frame, 4 in all just move an end of the label's run.
  std::vector<double> loose(300, 0);
  loose[70] = loose[71] = 3;
  check_relative(ctc_along(loose, {3}, margin, dtype)[0], values({(4 * 300 - 4) * slip}));
}

TEST_CASE("a small ctc_loss agrees with float64, from logits or log-probabilities", "[ctc]") {
  const Tensor path = values({0, 1, 1, 0, 2, 0, 0, 2, 3, 3, 0}, DType::int64);
  const Tensor margins = values({4, 7, 10, 13, 16}, {5, 1}, DType::float32);
  const Tensor logits =
      unsqueeze(one_hot(path, 6), 1) * margins + normal({11, 5, 6}, DType::float32);
  const Tensor labels = broadcast_to(tensor<int>({1, 2, 2, 3}), {5, 4});
  const bool from_logits = GENERATE(true, false);
  const Tensor log_probs = log_softmax(astype(logits, DType::float64));
  const auto loss = [&](const Tensor& scores, bool are_logits) {
    return ctc_loss(scores, labels, full({5}, 11, {.dtype = DType::int64}),
                    full({5}, 4, {.dtype = DType::int64}), {.from_logits = are_logits});
  };
  const Tensor scores = from_logits ? logits : astype(log_probs, DType::float32);
  // Lowering each frame by 1 makes the loss too large to count as small.
  check_relative(loss(scores, from_logits), loss(log_probs - 1, false) - 11);
}

}  // namespace
}  // namespace spool::test
