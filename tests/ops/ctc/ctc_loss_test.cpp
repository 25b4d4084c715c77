#include <spool/core/threads.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/ctc/ctc.h>
#include <spool/ops/ctc/detail/arguments.h>
#include <spool/ops/ctc/detail/kernels.h>
#include <spool/ops/ctc/labels.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/index.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/softmax.h>
#include <spool/transforms/scan.h>

#include "ctc_reference.h"
#include "support/simd_targets.h"

namespace spool::test {
namespace {

using std::int64_t;

struct Batch {
  Labels frames;
  std::vector<Labels> labels;

  /// The padding is no class at all.
  Tensor loss(const Tensor& scores, const CtcLossOptions& options = {}) const {
    return ctc_loss(scores, padded(labels, -7), integers(frames), lengths_of(labels), options);
  }
};

struct Outcome {
  Tensor loss;
  Tensor gradient;
};

template <class Loss>
Outcome outcome_of(const Tensor& scores, const Loss& loss_of) {
  const Tensor x = detach(scores).set_requires_grad(true);
  const Tensor loss = loss_of(x);
  return {detach(loss), grad(loss, {x}, {.seed = ones_like(loss)})[0]};
}

Outcome run(const Batch& batch, const Tensor& scores, const CtcLossOptions& options = {}) {
  return outcome_of(scores, [&](const Tensor& x) { return batch.loss(x, options); });
}

void check_close(const Outcome& actual, const Outcome& expected, double tolerance) {
  CHECK_THAT(astype(actual.loss, expected.loss.dtype()), close_to(expected.loss, tolerance));
  CHECK_THAT(astype(actual.gradient, expected.loss.dtype()),
             close_to(expected.gradient, tolerance));
}

Tensor on_cpu(const Tensor& x) { return to(x, Device::cpu()); }

/// The fused op in double on the CPU.
Outcome run_exactly(const Batch& batch, const Tensor& scores, const CtcLossOptions& options = {}) {
  return outcome_of(astype(on_cpu(scores), DType::float64), [&](const Tensor& x) {
    return ctc_loss(x, on_cpu(padded(batch.labels)), tensor(batch.frames),
                    on_cpu(lengths_of(batch.labels)), options);
  });
}

Tensor enumerated_loss(const Batch& batch, const Tensor& scores, const CtcLossOptions& options) {
  const Tensor by_frame = options.time_major ? scores : transpose(scores, 0, 1);
  const int64_t blank = (options.blank.value_or(0) + scores.size(2)) % scores.size(2);
  std::vector<double> losses;
  for (int64_t b = 0; b < std::ssize(batch.frames); ++b) {
    auto paths = every_path(by_frame, b, batch.frames[b], blank, options.from_logits);
    const double loss = -std::log(paths[batch.labels[b]].probability);
    losses.push_back(options.zero_infinity && loss == inf ? 0 : loss);
  }
  return tensor(losses);
}

// CTC from ordinary ops, with blank 0 and the states of state_to_olabel.

/// The log-probability of each state's class: [T, B, 2 (L + 1)].
Tensor state_scores(const Tensor& log_probs, const Tensor& labels) {
  const Tensor classes = pad(labels, 1, labels.size(1) + 1);
  return take_along_axis(log_probs, unsqueeze(classes, 0), 2);
}

Tensor composed_loss(const Batch& batch, const Tensor& scores_of_states, const Tensor& labels) {
  const int64_t half = labels.size(1) + 1;
  const auto shifted = [](const Tensor& x, double first) {
    return pad(slice(x, 1, 0, -1), 1, 0, {.value = first});
  };
  const auto pool = [](TensorList terms) { return logsumexp(stack(terms), {.axes = 0}); };
  const Tensor classes = pad(labels, 1, 0);
  const Tensor differs = classes != shifted(classes, 0);
  const Tensor is_start = arange(half, {.device = labels.device()}) == 0;
  const auto step = [&](const Tensor& states, const Tensor& scores) {
    const Tensor at_label = slice(states, 1, 0, half);
    const Tensor at_blank = slice(states, 1, half);
    const Tensor skipping = where(differs, shifted(at_label, -inf), -inf);
    const Tensor into_label = pool({at_label, shifted(at_blank, -inf), skipping});
    return concat({where(is_start, -inf, into_label), pool({at_label, at_blank})}, 1) + scores;
  };
  const Tensor start = pad(zeros({labels.size(0), 1}, detail::like(scores_of_states, {})), 0,
                           2 * half - 1, {.value = -inf});
  const Tensor history = scan(step, scores_of_states, start, {.inclusive = true});

  Tensors losses;
  for (int64_t b = 0; b < labels.size(0); ++b) {
    const Tensor last = select(select(history, 0, batch.frames[b]), 0, b);
    losses.push_back(-logsumexp(slice(last, 0, std::ssize(batch.labels[b]), 2 * half, half)));
  }
  return stack(losses);
}

/// In double on the CPU.
Outcome run_composed(const Batch& batch, const Tensor& scores, bool from_logits = true) {
  const Tensor labels = on_cpu(padded(batch.labels));
  return outcome_of(astype(on_cpu(scores), DType::float64), [&](const Tensor& x) {
    return composed_loss(batch, state_scores(from_logits ? log_softmax(x) : x, labels), labels);
  });
}

/// T 17, B 8, C 6.
Batch mixed_batch() {
  Batch batch{{12, 10, 17, 11, 13, 15, 14, 16}, {}};
  for (const int64_t length : {5, 1, 4, 2, 5, 3, 0, 4}) {
    batch.labels.push_back(random_labels(length, 6));
  }
  return batch;
}

/// Two frames, few enough to work out by hand.
Tensor log_p() { return log(values({.5, .3, .2, .4, .4, .2}, {2, 1, 3})); }
Tensor h1_gradient() { return values({-5. / 11, -6. / 11, 0, -3. / 11, -8. / 11, 0}, {2, 1, 3}); }
constexpr CtcLossOptions of_log_probs{.from_logits = false};

TEST_CASE("ctc_loss is the sum over all paths, and passes gradcheck", "[ctc]") {
  const bool from_logits = GENERATE(true, false);
  const auto check = [&](const Batch& batch, const Shape& shape, CtcLossOptions options) {
    options.from_logits = from_logits;
    check_op({.op = [=](const Tensors& x) { return ctc_loss(x[0], x[1], x[2], x[3], options); },
              .inputs = {normal(shape), padded(batch.labels, 99), integers(batch.frames),
                         lengths_of(batch.labels)},
              .reference = [=](const Tensors& x) { return enumerated_loss(batch, x[0], options); },
              .order = device().is_cpu() ? 3 : 2});
  };
  check({{5, 3, 4, 0, 2}, {{1, 2, 1}, {3, 3}, {}, {}, {2, 1}}}, {5, 5, 4}, {});
  check({{4, 5}, {{0, 0}, {2, 0, 2}}}, {2, 5, 3}, {.blank = 1, .time_major = false});
  check({{2, 4}, {{1, 1}, {0, 1}}}, {4, 2, 3}, {.blank = -1, .zero_infinity = true});
  check({{3}, {{}}}, {3, 1, 1}, {});
}

TEST_CASE("ctc_loss agrees with a CTC composed from ordinary ops", "[ctc]") {
  // Lengths on either side of a vector and a warp, with frames both scarce and to spare.
  Batch batch;
  for (const int64_t length : {0, 1, 7, 8, 15, 16, 17, 31, 32, 33}) {
    batch.labels.push_back(random_labels(length, 7));
    batch.frames.push_back(length % 2 == 0 ? 2 * length + 3 : 135 - length);
  }
  batch.labels.emplace_back(20, 3);
  batch.frames.push_back(39);
  const Tensor scores = normal({134, 11, 7}, DType::float32) * 3;
  for (const bool from_logits : {true, false}) {
    const Outcome expected = run_composed(batch, scores, from_logits);
    const CtcLossOptions options{.from_logits = from_logits};
    on_every_target([&] {
      INFO("from_logits " << from_logits);
      check_close(run(batch, astype(scores, DType::float64), options), expected, 1e-11);
      const Outcome single = run(batch, scores, options);
      check_close(single, expected, 2e-6);
      CHECK_THAT(batch.loss(scores, options), equals(single.loss));
    });
  }
}

TEST_CASE("the gradient is the softmax less the pooled posteriors of the states",
          "[ctc][tf:testCtcLossDenseUniqueFastPathIsSameAsCtcLoss]"
          "[tf:testCtcLossDenseUniqueFastPathWithBlankIndexIsSameAsCtcLoss]") {
  Batch batch = mixed_batch();
  batch.frames.assign(8, 12);
  const Tensor logits = normal({12, 8, 6});
  const Tensor labels = padded(batch.labels);
  const Outcome of_states =
      outcome_of(state_scores(log_softmax(logits), labels),
                 [&](const Tensor& x) { return composed_loss(batch, x, labels); });
  const Tensor states = log(0 - of_states.gradient);
  const Tensor posteriors = exp(state_to_olabel(labels, 6, states));
  check_close(run(batch, logits), {of_states.loss, softmax(logits) - posteriors}, 1e-11);

  const UniqueLabels unique = ctc_unique_labels(labels);
  const Tensor by_label = exp(sum_states(unique.indices, slice(states, 2, 1, 6)));
  const Tensor by_blank = sum(exp(slice(states, 2, 6)), {.axes = 2, .keepdims = true});
  const Tensor pooled = scatter_add(pad(by_blank, 0, 5), unsqueeze(unique.labels, 0), by_label, 2);
  const Outcome through_unique{of_states.loss, softmax(logits) - pooled};
  check_close(run(batch, logits), through_unique, 1e-11);

  const Tensor swap = integers({2, 1, 0, 3, 4, 5});
  for (Labels& row : batch.labels) std::replace(row.begin(), row.end(), 2, 0);
  const Outcome swapped = run(batch, gather(logits, swap, {.axis = 2}), {.blank = 2});
  check_close({swapped.loss, gather(swapped.gradient, swap, {.axis = 2})}, through_unique, 1e-11);
}

TEST_CASE("a target with one path, and NaN in unused frames",
          "[ctc][tf:testBasic][tf:test_time_major]") {
  const Batch batch{{5, 5}, {{0, 1, 2, 1, 0}, {0, 1, 1, 0}}};
  const Tensor used = normal({5, 2, 6}, DType::float32);
  const Tensor logits = pad(used, {0, 0, 0}, {2, 0, 0}, {.value = nan});
  const Tensor path = one_hot(transpose(padded({{0, 1, 2, 1, 0}, {0, 1, 5, 1, 0}})), 6);
  const Outcome actual = run(batch, logits, {.blank = 5});
  check_close(actual,
              {-sum(path * log_softmax(used), {.axes = {0, 2}}),
               pad(softmax(used) - path, {0, 0, 0}, {2, 0, 0})},
              1e-6);

  const Outcome by_sample =
      run(batch, contiguous(transpose(logits, 0, 1)), {.blank = 5, .time_major = false});
  check_close({by_sample.loss, transpose(by_sample.gradient, 0, 1)}, actual, 0);
}

TEST_CASE("labels may be padded or concatenated, of any integer dtype, and on the CPU",
          "[ctc][tf:testCtcLossV2]") {
  const Batch batch = mixed_batch();
  const Tensor logits = normal({17, 8, 6}, DType::float32);
  const Outcome expected = run(batch, logits);
  const Tensor lengths = lengths_of(batch.labels);
  const Tensor joined = dense_labels_to_sparse(padded(batch.labels), lengths).values();
  const DType dtype = GENERATE(DType::int64, DType::int32, DType::uint8);
  for (const Device place : {device(), Device::cpu()}) {
    const auto given = [&](const Tensor& x) { return to(astype(x, dtype), place); };
    const auto loss = [&](const Tensor& x) {
      return ctc_loss(x, given(joined), given(integers(batch.frames)), given(lengths));
    };
    check_close(outcome_of(logits, loss), expected, 0);
  }
}

TEST_CASE("sparse labels give what dense ones do", "[ctc][tf:testCtcLossV2]") {
  const Batch batch{{12, 9, 12, 4, 0, 11, 12, 7},
                    {{1, 2, 2}, {}, {5, 4, 3, 3, 1}, {2}, {}, {4, 4}, {1, 3, 5, 1}, {}}};
  const Tensor logits = normal({12, 8, 6}, DType::float32);
  const Tensor frames = integers(batch.frames);
  const CsrMatrix labels = dense_labels_to_sparse(padded(batch.labels), lengths_of(batch.labels));
  const Outcome expected = run(batch, logits);
  for (const CsrMatrix& given : {labels, astype(to(labels, Device::cpu()), DType::int32)}) {
    const auto loss = [&](const Tensor& x) { return ctc_loss(x, given, frames, {.blank = 0}); };
    check_close(outcome_of(logits, loss), expected, 0);
  }

  // With the blank last, a stored 0 is a label.
  const Tensor rotated = transpose(concat({slice(logits, 2, 1), slice(logits, 2, 0, 1)}, 2), 0, 1);
  CHECK_THAT(ctc_loss(rotated, labels.with_values(labels.values() - 1), frames,
                      {.blank = -1, .time_major = false}),
             close_to(batch.loss(logits), 2e-6));

  const auto refuses = [&](const Tensor& x, const CsrMatrix& given, const CtcLossOptions& options,
                           const std::string& phrase) {
    CHECK_THROWS_WITH(ctc_loss(x, given, frames, options), mentions({"ctc_loss", phrase}));
  };
  refuses(logits, labels, {}, "need the blank to be given");
  refuses(logits, labels, {.blank = 5}, "sample 2 has label 5 at position 0");
  refuses(logits, CsrMatrix(), {.blank = 0}, "unset");
  refuses(logits, astype(labels, DType::float32), {.blank = 0}, "float32");
  refuses(logits, block_diagonal({labels, labels}), {.blank = 0}, "[16, 10]");
}

TEST_CASE("any class may be the blank",
          "[ctc][tf:testCtcLossDenseIsSameAsCtcLoss]"
          "[tf:testCtcLossDenseWithBlankIndexIsSameAsCtcLoss]"
          "[tf:testCtcLossDenseWithNegativeBlankIndexIsSameAsCtcLoss]") {
  Batch batch = mixed_batch();
  const Tensor logits = normal({17, 8, 6}, DType::float32);
  const Outcome expected = run(batch, logits);
  const int64_t blank = GENERATE(5, 2, -1, -6);
  const int64_t place = (blank + 6) % 6;
  Labels order = {1, 2, 3, 4, 5};
  order.insert(order.begin() + place, 0);
  for (Labels& row : batch.labels) {
    for (int64_t& label : row) label -= label <= place ? 1 : 0;
  }
  const auto loss = [&](const Tensor& x) {
    return batch.loss(gather(x, integers(order), {.axis = 2}), {.blank = blank});
  };
  check_close(outcome_of(logits, loss), expected, 1e-6);
}

TEST_CASE("every device and algorithm matches the CPU in double",
          "[ctc][tf:testCtcLossV3][tf:testCtcLossAlgorithmFallback]") {
  const CtcLossOptions options{.algorithm = GENERATE(CtcAlgorithm::native, CtcAlgorithm::cudnn)};
  // cuDNN sums logarithms in float32.
  const double tolerance = options.algorithm == CtcAlgorithm::native ? 1e-6 : 5e-5;
  const auto check = [&](const Batch& batch, const Shape& shape) {
    const Tensor logits = normal(shape, DType::float32);
    check_close(run(batch, logits, options), run_exactly(batch, logits), tolerance);
  };
  check(mixed_batch(), {17, 8, 6});
  check({{1}, {{11776}}}, {1, 1, 11777});
  check({{9, 6}, {{1000, 3, 1000}, {1023}}}, {9, 2, 1024});
}

TEST_CASE("cuDNN takes the calls within its limits, and the native kernel the others", "[ctc]") {
  const auto is_taken = [](const Batch& batch, const Tensor& logits, CtcLossOptions options) {
    const auto frames = detail::check_frames("test", logits, integers(batch.frames),
                                             options.blank.value_or(0), true);
    const auto targets =
        detail::check_targets("test", frames, padded(batch.labels), lengths_of(batch.labels));
    const Tensor losses = empty({logits.size(1)}, detail::like(logits, {}));
    const bool taken = detail::backend(device())
                           .ctc.try_cudnn_loss(losses, {logits, targets, options.from_logits})
                           .defined();
    const Outcome native = run(batch, logits, options);
    options.algorithm = CtcAlgorithm::cudnn;
    check_close(run(batch, logits, options), native, taken ? 5e-5 : 0);
    return taken;
  };
  const Batch batch{{6, 4}, {{1, 2, 2}, {3}}};
  const Tensor logits = normal({6, 2, 5}, DType::float32);
  CHECK(is_taken(batch, logits, {}) == device().is_cuda());
  CHECK_FALSE(is_taken(batch, astype(logits, DType::float64), {}));
  CHECK_FALSE(is_taken(batch, logits, {.blank = 4}));
  CHECK_FALSE(is_taken(batch, logits, of_log_probs));
  CHECK_FALSE(is_taken({{3, 4}, batch.labels}, logits, {}));
  CHECK_FALSE(is_taken({{6, 4}, {{1}, {}}}, logits, {}));
  CHECK_FALSE(is_taken({{400}, {random_labels(256, 5)}}, normal({400, 1, 5}, DType::float32), {}));

  // Batch first, at an odd offset, with a gradient that differs between samples.
  const Tensor x = slice(normal({2, 6, 6}, DType::float32), 2, 1);
  const auto weighted = [&](CtcAlgorithm algorithm) {
    return outcome_of(x, [&](const Tensor& y) {
      return batch.loss(y, {.time_major = false, .algorithm = algorithm}) *
             values({2, -3}, DType::float32);
    });
  };
  check_close(weighted(CtcAlgorithm::cudnn), weighted(CtcAlgorithm::native), 5e-5);
}

TEST_CASE("log-probabilities get their true gradient", "[ctc][log-probabilities]") {
  const Batch batch{{2}, {{1}}};
  check_close(run(batch, log_p(), of_log_probs), {values({0.820981}), h1_gradient()}, 1e-6);
  const auto through_softmax = [&](const Tensor& x) {
    return batch.loss(log_softmax(x), of_log_probs);
  };
  const Outcome expected{values({0.820981}), exp(log_p()) + h1_gradient()};
  check_close(outcome_of(log_p(), through_softmax), expected, 1e-6);
  check_close(run(batch, log_p()), expected, 1e-6);
}

TEST_CASE("targets and inputs may be empty", "[ctc][empty]") {
  check_close(run({{2}, {{}}}, log_p(), of_log_probs),
              {values({1.609438}), values({-1, 0, 0, -1, 0, 0}, {2, 1, 3})}, 1e-6);
  check_close(run({{0}, {{}}}, log_p(), of_log_probs), {values({0}), zeros_like(log_p())}, 0);
  const Tensor no_frames = normal({0, 2, 3});
  check_close(run({{0, 0}, {{}, {1}}}, no_frames), {values({0, inf}), no_frames}, 0);
}

TEST_CASE("a sample with no path has infinite loss and no gradient", "[ctc][infeasible]") {
  const Batch batch{{2, 2}, {{1, 1}, {1}}};
  const Tensor both = concat({log_p(), log_p()}, 1);
  const Tensor gradient = concat({zeros_like(log_p()), h1_gradient()}, 1);
  for (const bool zero_infinity : {false, true}) {
    const Outcome actual = run(batch, both, {.from_logits = false, .zero_infinity = zero_infinity});
    check_close(actual, {values({zero_infinity ? 0 : inf, 0.820981}), gradient}, 1e-6);
    CHECK_THAT(slice(actual.gradient, 1, 0, 1), equals(zeros_like(log_p())));
  }
  // Its label has probability 0, and the gradient that arrives is infinite.
  const Tensor never = log(values({.5, 0, .5, .5, 0, .5}, {2, 1, 3}));
  const auto squared = [](const Tensor& x) { return square(Batch{{2}, {{1}}}.loss(x)); };
  check_close(outcome_of(never, squared), {values({inf}), zeros_like(never)}, 0);
}

TEST_CASE("probabilities may be zero", "[ctc][zero-probability]") {
  const Tensor scores = log(values({.6, .4, 0, 0, .5, .5}, {2, 1, 3}));
  check_close(run({{2}, {{1}}}, scores, of_log_probs),
              {values({0.693147}), values({-.6, -.4, 0, 0, -1, 0}, {2, 1, 3})}, 1e-6);
  const Tensor gradient = run({{2}, {{1}}}, scores).gradient;
  CHECK_THAT(where(scores == -inf, gradient, 0), equals(zeros_like(scores)));
}

TEST_CASE("float32 stays accurate on long inputs", "[ctc][long-input]") {
  const auto check = [](int64_t frames, const Labels& labels, double loss,
                        const std::vector<double>& first_gradient) {
    const Batch batch{{frames}, {labels}};
    const Tensor logits = zeros({frames, 1, 4}, {.device = device()});
    const Outcome exact = run_exactly(batch, logits);
    CHECK_THAT(exact.loss, close_to(values({loss}), 1e-6));
    CHECK_THAT(flatten(select(exact.gradient, 0, 0)), close_to(values(first_gradient), 1e-4));
    const auto after_softmax = [&](const Tensor& x) {
      return batch.loss(log_softmax(x), of_log_probs);
    };
    const Outcome actual = outcome_of(logits, after_softmax);
    CHECK_THAT(astype(actual.loss, DType::float64), close_to(exact.loss, 1e-6));
    CHECK_THAT(astype(actual.gradient, DType::float64), close_to(exact.gradient, 2e-4));
  };
  check(20000, {1, 2, 3}, 27673.045, {-.7497, .2497, .25, .25});
  Labels cycle;
  for (int i = 0; i < 1100; ++i) cycle.push_back(i % 3 + 1);
  check(2500, cycle, 1064.336, {-.138889, -.361111, .25, .25});
}

TEST_CASE("lattices on either side of a block, beside shorter ones", "[ctc]") {
  const int64_t length = GENERATE(511, 512);
  const Batch batch{{700, 90, 5, 3},
                    {random_labels(length, 9), random_labels(40, 9), {}, {1, 1, 1}}};
  const Tensor logits = normal({700, 4, 9}, DType::float32);
  check_close(run(batch, logits), run_exactly(batch, logits), 5e-6);
}

TEST_CASE("states far below their frame's likeliest keep their digits", "[ctc]") {
  // A confident model that is wrong: every path has a probability far below the least double.
  const Batch batch{{150, 100}, {random_labels(40, 5), random_labels(33, 5)}};
  const Tensor bias = values({120, 0, 0, 0, 0}, DType::float32);
  const Tensor logits = round(normal({150, 2, 5}, DType::float32) * 64) / 64 + bias;
  check_close(run(batch, logits), run_composed(batch, logits), 2e-6);
}

TEST_CASE("a huge negative logit acts as a mask", "[ctc]") {
  const Batch batch = mixed_batch();
  const Tensor logits = normal({17, 8, 6}, DType::float32);
  const Tensor is_masked = reshape(arange(17, {.device = device()}) == 0, {17, 1, 1}) *
                           (arange(6, {.device = device()}) > 0);
  const Outcome expected = run(batch, where(is_masked, -inf, logits));
  for (const double mask : {-1e4, -1e9, -1e30, double{std::numeric_limits<float>::lowest()}}) {
    check_close(run(batch, where(is_masked, mask, logits)), expected, 1e-6);
  }
  const Outcome forced =
      run({{3}, {{1}}}, values({0, -1e9, 0, -1e9, 0, -2e9}, {3, 1, 2}, DType::float32));
  CHECK_THAT(forced.loss, close_to(values({1e9}, DType::float32)));
  CHECK_THAT(forced.gradient,
             close_to(values({.5, -.5, .5, -.5, 0, 0}, {3, 1, 2}, DType::float32)));
}

TEST_CASE("NaN and +inf spoil only their own sample", "[ctc]") {
  const Batch batch{{2, 3}, {{1}, {1, 2}}};
  const Tensor clean = normal({3, 2, 4});
  const CtcLossOptions options{.from_logits = GENERATE(true, false), .zero_infinity = true};
  const Outcome expected = run(batch, clean, options);
  const auto with = [&](int64_t c, double value) {
    return where(reshape(arange(24, {.device = device()}) == 8 + c, {3, 2, 4}), value, clean);
  };
  const Tensor spoiled = reshape(values({nan, 0, nan, 0, 0, 0}), {3, 2, 1});
  const Outcome expected_spoiled{expected.loss + values({nan, 0}), expected.gradient + spoiled};
  for (const double value : {nan, inf}) {
    check_close(run(batch, with(1, value), options), expected_spoiled, 0);
    // Class 3 is read only by the softmax.
    check_close(run(batch, with(3, value), options),
                options.from_logits ? expected_spoiled : expected, 0);
  }
  CHECK_THAT(Batch({{1}, {{}}})
                 .loss(values({-inf, -inf}, {1, 1, 2}), {.from_logits = options.from_logits}),
             equals(values({options.from_logits ? nan : inf})));
}

TEST_CASE("without a gradient, the CPU's memory does not grow with the frames", "[ctc]") {
  const auto extra_bytes = [](int64_t frames) {
    const Tensor logits = zeros({1, frames, 4});
    const Tensor labels = ones({1, 50}, {.dtype = DType::int64});
    reset_peak_memory();
    const int64_t before = memory_stats().live_bytes;
    ctc_loss(logits, labels, tensor<int64_t>({frames}), tensor<int64_t>({50}),
             {.time_major = false});
    return memory_stats().peak_bytes - before;
  };
  CHECK(extra_bytes(20000) == extra_bytes(200));
}

TEST_CASE("the result does not depend on the thread count", "[ctc]") {
  Batch batch;
  for (int64_t b = 0; b < 9; ++b) {
    batch.frames.push_back(100 - 7 * b);
    batch.labels.push_back(random_labels(20 - b, 12));
  }
  const Tensor logits = normal({100, 9, 12}, DType::float32);
  const Threads threads(1);
  const Outcome alone = run(batch, logits);
  set_thread_count(3);
  check_close(run(batch, logits), alone, 0);
}

/// The gradient of the weighted losses, then that of its product with `direction`, and so on.
template <class Loss>
Tensors derivatives_of(const Tensor& scores, const Tensor& direction, int orders,
                       const Loss& loss_of) {
  const Tensor x = detach(scores).set_requires_grad(true);
  const Tensor losses = loss_of(x);
  Tensor y = sum(losses * arange(1, losses.numel() + 1, 1, {.device = x.device()}));
  Tensors gradients;
  for (int order = 0; order < orders; ++order) {
    gradients.push_back(grad(y, {x}, {.create_graph = true})[0]);
    y = sum(gradients.back() * to(astype(direction, x.dtype()), x.device()));
  }
  return gradients;
}

TEST_CASE("higher derivatives agree with those of a CTC composed from ordinary ops",
          "[ctc][second-order]") {
  Batch batch;
  for (const int64_t length : {0, 1, 7, 8, 15, 16, 33}) {
    batch.labels.push_back(random_labels(length, 7));
    batch.frames.push_back(length % 2 == 0 ? 2 * length + 3 : 71 - length / 8);
  }
  const Tensor scores = normal({71, 7, 7}, DType::float32) * 2;
  const bool from_logits = GENERATE(true, false);
  // A constant adds the same to every path, and so changes no derivative above the first. Summed
  // along the paths it would cost digits, as it does in the composed loss.
  const double constant = from_logits ? 0 : 20;
  const Tensor direction = normal(scores.shape(), DType::float32) + constant;
  const Tensor centered = astype(direction, DType::float64) - constant;
  const auto algorithm = GENERATE(CtcAlgorithm::native, CtcAlgorithm::cudnn);
  const int orders = device().is_cpu() ? 4 : 3;
  const Tensor labels = on_cpu(padded(batch.labels));
  const Tensors expected = derivatives_of(
      astype(on_cpu(scores), DType::float64), centered, orders, [&](const Tensor& x) {
        return composed_loss(batch, state_scores(from_logits ? log_softmax(x) : x, labels), labels);
      });

  on_every_target([&] {
    for (const auto& [dtype, tolerance] :
         {std::pair{DType::float64, 1e-10}, {DType::float32, 5e-5}}) {
      const Tensors found =
          derivatives_of(astype(scores, dtype), direction, orders, [&](const Tensor& x) {
            return batch.loss(x, {.from_logits = from_logits, .algorithm = algorithm});
          });
      for (int order = 0; order < orders; ++order) {
        INFO("order " << order + 1 << " in " << dtype);
        const double scale = max(abs(expected[order])).item<double>();
        CHECK_THAT(astype(found[order], DType::float64) / scale,
                   close_to(expected[order] / scale, tolerance));
      }
    }
  });
}

TEST_CASE("padding and samples with no path have higher derivatives of 0", "[ctc][second-order]") {
  // The second has too few frames, and the third a label that no frame allows.
  const Batch batch{{3, 2, 4}, {{1, 2}, {1, 1}, {2}}};
  const Tensor clean = normal({4, 3, 3});
  const Tensor scores = clone(clean);
  assign(select(select(scores, 0, 3), 0, 0), nan);
  assign(select(select(scores, 1, 2), 1, 2), -inf);
  const Tensor direction = normal(scores.shape());
  const bool zero_infinity = GENERATE(true, false);
  const Tensors found = derivatives_of(scores, direction, 3, [&](const Tensor& x) {
    return batch.loss(x, {.zero_infinity = zero_infinity});
  });
  const Tensors alone = derivatives_of(clean, direction, 3, [&](const Tensor& x) {
    return Batch{{3}, {{1, 2}}}.loss(slice(x, 1, 0, 1));
  });
  for (int order = 0; order < 3; ++order) CHECK_THAT(found[order], close_to(alone[order], 1e-13));

  // A product that is not recorded masks its result, and not its inputs.
  const Tensor x = detach(scores).set_requires_grad(true);
  const Tensor loss = sum(batch.loss(x, {.zero_infinity = zero_infinity}));
  const Tensor slope = grad(loss, {x}, {.create_graph = true})[0];
  CHECK_THAT(grad(slope, {x}, {.seed = where(isnan(scores), nan, direction)})[0],
             close_to(alone[1], 1e-13));
}

TEST_CASE("a sample whose loss is NaN has a second derivative of NaN in its own frames",
          "[ctc][second-order]") {
  const Tensor scores = normal({3, 2, 3});
  assign(select(select(select(scores, 0, 0), 0, 0), 0, 2), nan);
  const Tensor second = derivatives_of(scores, normal(scores.shape()), 2, [](const Tensor& x) {
    return Batch{{2, 3}, {{1}, {1}}}.loss(x);
  })[1];
  CHECK_THAT(all(isnan(second), {.axes = 2}),
             equals(values({1, 0, 1, 0, 0, 0}, {3, 2}, DType::boolean)));
  CHECK_THAT(any(isnan(second), {.axes = 2}), equals(all(isnan(second), {.axes = 2})));
}

TEST_CASE("logits that change before the backward pass are an error", "[ctc]") {
  const Tensor x = log_p().set_requires_grad(true);
  const Tensor loss = Batch{{2}, {{1}}}.loss(x);
  {
    const NoGrad unrecorded;
    x += 1;
  }
  CHECK_THROWS_WITH(backward(sum(loss)), mentions({"ctc_loss", "changed in place"}));
}

TEST_CASE("ctc_loss names what is wrong", "[ctc][bad-input][tf:testEmptyBatch]") {
  const Tensor x = concat({log_p(), log_p()}, 1);
  const auto with = [&](const Batch& batch, int64_t blank = 0) { batch.loss(x, {.blank = blank}); };
  CHECK_THROWS_WITH(with({{2, 2}, {{1}, {1, 0}}}), mentions({"sample 1", "label 0", "blank"}));
  CHECK_THROWS_WITH(with({{2, 2}, {{3}, {1}}}), mentions({"sample 0", "label 3", "[0, 3)"}));
  CHECK_THROWS_WITH(with({{2, 2}, {{1}, {-1}}}), mentions({"sample 1", "label -1"}));
  CHECK_THROWS_WITH(with({{2, 2}, {{1}, {2}}}, -1), mentions({"sample 1", "label 2", "blank"}));
  CHECK_THROWS_WITH(with({{2, 3}, {{1}, {1}}}), mentions({"logit_lengths is 3", "sample 1"}));
  CHECK_THROWS_WITH(with({{-1, 2}, {{1}, {1}}}), mentions({"logit_lengths is -1", "sample 0"}));
  CHECK_THROWS_WITH(with({{2}, {{1}, {1}}}), mentions({"logit_lengths", "must be [2]"}));
  CHECK_THROWS_WITH(with({{2, 2}, {{1}}}), mentions({"labels", "[1, 1]", "2 samples"}));
  CHECK_THROWS_WITH(with({{2, 2}, {{1}, {1}}}, 3), mentions({"blank is 3", "[-3, 3)"}));

  const Tensor twos = integers({2, 2});
  const Tensor labels = padded({{1}, {1}});
  CHECK_THROWS_WITH(ctc_loss(x, labels, twos, integers({1, 2})),
                    mentions({"label_lengths is 2", "sample 1"}));
  CHECK_THROWS_WITH(ctc_loss(x, integers({1, 2, 1}), twos, twos),
                    mentions({"3 concatenated", "adds up to 4"}));
  CHECK_THROWS_WITH(ctc_loss(x, normal({2, 1}), twos, twos), mentions({"labels", "float64"}));
  CHECK_THROWS_WITH(ctc_loss(twos, labels, twos, twos), mentions({"logits", "int64"}));
  CHECK_THROWS_WITH(ctc_loss(normal({2, 3}), labels, twos, twos), mentions({"[T, B, C]"}));
  CHECK_THROWS_WITH(ctc_loss(x, {}, twos, twos), mentions({"labels", "unset"}));
  const Tensor none = integers({});
  CHECK_THROWS_WITH(ctc_loss(normal({2, 0, 3}), none, none, none),
                    mentions({"ctc_loss", "[2, 0, 3]"}));
  if (device().is_cuda()) {
    CHECK_THROWS_WITH(ctc_loss(on_cpu(x), labels, twos, twos), mentions({"cuda:0", "cpu"}));
  }
}

}  // namespace
}  // namespace spool::test
