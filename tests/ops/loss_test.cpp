#include <algorithm>
#include <cmath>
#include <numeric>

#include <spool/core/layout.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/loss/distance.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/softmax.h>
#include <spool/transforms/derivatives.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using Doubles = std::vector<double>;
using PointwiseLoss = Tensor (*)(const Tensor&, const Tensor&, const LossOptions&);

constexpr Reduction reductions[] = {Reduction::none, Reduction::sum, Reduction::mean};

/// The slices along `axis`, one after another.
Doubles slices_of(const Tensor& x, std::int64_t axis) {
  const auto [outer, size, inner] = detail::split_at(x.shape(), axis);
  return transpose(reshape(x, {outer, size, inner})).to_vector<double>();
}

Tensor plain_log_softmax(const Tensor& x, std::int64_t axis) {
  const auto [outer, size, inner] = detail::split_at(x.shape(), axis);
  Doubles elements = slices_of(x, axis);
  for (auto slice = elements.begin(); slice != elements.end(); slice += size) {
    double total = 0;
    for (std::int64_t i = 0; i < size; ++i) total += std::exp(slice[i]);
    for (std::int64_t i = 0; i < size; ++i) slice[i] -= std::log(total);
  }
  return reshape(transpose(tensor(elements, {outer, inner, size})), x.shape());
}

Tensor reduced(const Doubles& losses, const Shape& shape, Reduction reduction, double count) {
  if (reduction == Reduction::none) return tensor(losses, shape);
  const double total = std::accumulate(losses.begin(), losses.end(), 0.0);
  return tensor<double>({reduction == Reduction::sum ? total : total / count}, {});
}

/// The loss of class indices or of probabilities under `log_probs`.
Tensor plain_likelihood_loss(const Tensor& log_probs, const Tensor& targets,
                             const CrossEntropyOptions& options) {
  const std::int64_t axis = log_probs.rank() == 1 ? 0 : 1;
  const std::int64_t classes = log_probs.size(axis);
  const bool is_soft = is_floating(targets.dtype());
  const Doubles scores = slices_of(log_probs, axis);
  const Doubles wanted = is_soft ? slices_of(targets, axis) : targets.to_vector<double>();
  const Doubles weight =
      options.weight.defined() ? options.weight.to_vector<double>() : Doubles(classes, 1);
  const double smoothing = options.label_smoothing;
  Doubles losses(log_probs.numel() / classes);
  double count = 0;
  for (std::size_t i = 0; i < losses.size(); ++i) {
    const auto target = static_cast<std::int64_t>(wanted[i]);
    if (!is_soft && target == options.ignore_index) continue;
    count += is_soft ? 1 : weight[target];
    for (std::int64_t k = 0; k < classes; ++k) {
      const double share = is_soft ? wanted[i * classes + k] : (k == target ? 1 : 0);
      losses[i] -=
          ((1 - smoothing) * share + smoothing / classes) * weight[k] * scores[i * classes + k];
    }
  }
  Shape shape = log_probs.shape();
  shape.erase(axis);
  return reduced(losses, shape, options.reduction, count);
}

/// Inputs are the logits, the targets and perhaps the weight.
void check_cross_entropy(const Tensors& inputs, const CrossEntropyOptions& options, int order = 2) {
  INFO(inputs[0].shape() << ", " << inputs.size() << " inputs, smoothing "
                         << options.label_smoothing << ", reduction "
                         << static_cast<int>(options.reduction));
  const auto with_weight = [&](const Tensors& x) {
    CrossEntropyOptions all = options;
    if (x.size() > 2) all.weight = x[2];
    return all;
  };
  check_op({.op = [&](const Tensors& x) { return cross_entropy(x[0], x[1], with_weight(x)); },
            .inputs = inputs,
            .reference =
                [&](const Tensors& x) {
                  return plain_likelihood_loss(plain_log_softmax(x[0], x[0].rank() == 1 ? 0 : 1),
                                               x[1], with_weight(x));
                },
            .order = order});
}

void check_softmax(const Tensor& input, std::int64_t axis, int order = 2) {
  INFO(input.shape() << " on axis " << axis);
  check_op({.op = [&](const Tensors& x) { return softmax(x[0], axis); },
            .inputs = {input},
            .reference = [&](const Tensors& x) { return exp(plain_log_softmax(x[0], axis)); },
            .order = order});
  check_op({.op = [&](const Tensors& x) { return log_softmax(x[0], axis - input.rank()); },
            .inputs = {input},
            .reference = [&](const Tensors& x) { return plain_log_softmax(x[0], axis); },
            .order = order});
}

void check_pointwise(PointwiseLoss loss, double (*formula)(double, double), const Tensors& inputs,
                     Reduction reduction) {
  check_op(
      {.op = [&](const Tensors& x) { return loss(x[0], x[1], {.reduction = reduction}); },
       .inputs = inputs,
       .reference =
           [&](const Tensors& x) {
             Doubles losses = x[0].to_vector<double>();
             const Doubles targets = x[1].to_vector<double>();
             std::transform(losses.begin(), losses.end(), targets.begin(), losses.begin(), formula);
             return reduced(losses, x[0].shape(), reduction, static_cast<double>(losses.size()));
           }});
}

double squared_error(double x, double target) { return (x - target) * (x - target); }
double binary(double p, double target) {
  return -target * std::log(p) - (1 - target) * std::log(1 - p);
}
double logistic(double x, double target) { return binary(1 / (1 + std::exp(-x)), target); }

Tensor probabilities(const Shape& shape) { return distinct(shape) * 0.2 + 0.5; }
Tensor classes(const Doubles& elements) { return values(elements, DType::int64); }
Tensor scalar(double value, DType dtype = DType::float64) { return values({value}, {}, dtype); }

Tensor gradient(const Tensor& loss, const Tensor& x, bool create_graph = false) {
  return grad(sum(loss), {x}, {.create_graph = create_graph})[0];
}

}  // namespace

TEST_CASE("softmax and log_softmax match plain loops") {
  for (const std::int64_t axis : {0, 1, 2}) check_softmax(normal({2, 3, 4}), axis);
  check_softmax(normal({5}), 0);
  check_softmax(normal({3, 1}), 1);
  check_softmax(normal({0, 3}), 1);
  check_softmax(normal({3, 0}), 1);
}

TEST_CASE("cross_entropy matches plain loops") {
  const CrossEntropyOptions options{.reduction = reductions[GENERATE(0, 1, 2)],
                                    .ignore_index = 1,
                                    .label_smoothing = GENERATE(0.0, 0.2, 1.0)};
  const Tensor targets = values({3, 1, 0, 2, 1, 3}, {2, 3}, DType::int32);
  const Tensor weight = probabilities({4});
  check_cross_entropy({normal({6, 4}), flatten(targets)}, options);
  check_cross_entropy({normal({2, 4, 3}), targets}, options);
  check_cross_entropy({normal({4}), scalar(2, DType::uint8)}, options);
  check_cross_entropy({normal({2, 4, 3}), targets, weight}, options);
  check_cross_entropy({normal({2, 4}), classes({0, 3}), weight}, options);
  check_cross_entropy({normal({3, 4}), probabilities({3, 4})}, options);
  check_cross_entropy({normal({2, 4, 2}), probabilities({2, 4, 2}), weight}, options);
}

TEST_CASE("nll_loss matches plain loops") {
  const Reduction reduction = reductions[GENERATE(0, 1, 2)];
  Tensors inputs = {normal({2, 3, 2}), values({2, -100, 0, 2}, {2, 2}, DType::int64)};
  if (GENERATE(false, true)) inputs.push_back(probabilities({3}));
  const auto weight = [](const Tensors& x) { return x.size() > 2 ? x[2] : Tensor(); };
  check_op({.op =
                [&](const Tensors& x) {
                  return nll_loss(x[0], x[1], {.reduction = reduction, .weight = weight(x)});
                },
            .inputs = inputs,
            .reference =
                [&](const Tensors& x) {
                  return plain_likelihood_loss(x[0], x[1],
                                               {.reduction = reduction, .weight = weight(x)});
                }});
}

TEST_CASE("pointwise losses match plain loops") {
  const Reduction reduction = reductions[GENERATE(0, 1, 2)];
  for (const Shape& shape : {Shape{2, 3}, Shape{}, Shape{0}, Shape{4101}}) {
    if (shape.numel() > 100 && reduction == Reduction::sum) continue;
    INFO(shape);
    check_pointwise(mse_loss, squared_error, {normal(shape), normal(shape)}, reduction);
    check_pointwise(binary_cross_entropy, binary, {probabilities(shape), probabilities(shape)},
                    reduction);
    check_pointwise(binary_cross_entropy_with_logits, logistic,
                    {normal(shape), probabilities(shape)}, reduction);
  }
  CHECK_THAT(mse_loss(values({1, 4}), values({1, 0}, DType::boolean)), equals(scalar(8)));
}

TEST_CASE("slices of any length and number give the same results") {
  const Shape shape = GENERATE(Shape{70, 10}, Shape{37, 17}, Shape{9, 67}, Shape{3, 1029},
                               Shape{1, 33001}, Shape{2, 21, 37}, Shape{1, 8200, 2});
  check_softmax(normal(shape), 1, 1);
  Shape slices = shape;
  slices.erase(1);
  const Tensors inputs = {normal(shape), to(randint(0, shape[1], slices), device())};
  check_cross_entropy(inputs,
                      {.reduction = Reduction::none, .ignore_index = 3, .label_smoothing = 0.1}, 1);
  check_cross_entropy(inputs, {}, 1);
}

TEST_CASE("the derivatives of a 16-bit softmax are computed in float32") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const bool is_log = GENERATE(false, true);
  const Shape shape = GENERATE(Shape{70, 10}, Shape{3, 1029}, Shape{2, 21, 37});
  CAPTURE(dtype, is_log, shape);
  const auto op = [&](const Tensor& x) { return is_log ? log_softmax(x, 1) : softmax(x, 1); };
  // Many slices have a probability that rounds to 1.
  const Tensor logits = normal(shape, dtype) * 8;
  const Tensor seed = normal(shape, dtype);
  const auto derivatives = [&](DType type) {
    const Tensor x = detach(astype(logits, type)).set_requires_grad(true);
    const Tensor v = astype(seed, type);
    const Tensor recorded = grad(op(x), {x}, {.seed = v, .create_graph = true})[0];
    const auto [y, tangent] = jvp([&](const Tensors& in) { return op(in[0]); }, {x}, {v});
    return Tensors{grad(op(x), {x}, {.seed = v})[0], recorded, grad(recorded, {x}, {.seed = v})[0],
                   tangent};
  };
  const Tensors found = derivatives(dtype);
  const Tensors expected = derivatives(DType::float32);
  for (std::size_t i = 0; i < found.size(); ++i) {
    CAPTURE(i);
    // Half a unit in the last place, and the cancellation in float32.
    const Tensor bound = abs(expected[i]) * (dtype == DType::float16 ? 5e-4 : 4e-3) + 1e-5;
    CHECK(all(abs(astype(found[i], DType::float32) - expected[i]) <= bound).item<bool>());
  }
}

TEST_CASE("a contiguous view at any offset gives the same results") {
  const Tensor x = reshape(slice(normal({401}, DType::float32), 0, 1), {4, 100});
  const Tensor y = normal({4, 100}, DType::float32);
  CHECK_THAT(softmax(x), close_to(softmax(clone(x))));
  CHECK_THAT(cross_entropy(x, classes({0, 99, 5, 7})),
             close_to(cross_entropy(clone(x), classes({0, 99, 5, 7}))));
  CHECK_THAT(mse_loss(x, y), close_to(mse_loss(clone(x), y)));
}

TEST_CASE("softmax is right at the edges of the range") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const std::int64_t axis = GENERATE(0, 1);
  const auto arranged = [&](const Doubles& rows) {
    return clone(transpose(values(rows, {6, 2}, dtype), axis, 1));
  };
  const double half = std::log(0.5);
  const Tensor x = arranged({1000, -inf, -1e30, -1e30, 1e30, 0, -inf, -inf, 1, inf, 1, nan});
  CHECK_THAT(softmax(x, axis),
             close_to(arranged({1, 0, 0.5, 0.5, 1, 0, nan, nan, nan, nan, nan, nan})));
  CHECK_THAT(log_softmax(x, axis),
             close_to(arranged({0, -inf, half, half, 0, -1e30, nan, nan, nan, nan, nan, nan})));

  const Tensor masked = leaf({0, -inf, 0});
  CHECK_THAT(gradient(softmax(masked) * values({1, 2, 3}), masked),
             close_to(values({-0.5, 0, 0.5})));
}

TEST_CASE("a long float32 softmax sums to 1") {
  const Tensor x = normal({is_emulated() ? 200'000 : 20'000'000}, DType::float32);
  CHECK_THAT(sum(softmax(x)), close_to(scalar(1, DType::float32)));
}

TEST_CASE("cross_entropy is right for huge, masked and ignored logits") {
  const bool create_graph = GENERATE(false, true);
  const Tensor weight = GENERATE(false, true) ? values({1, 1, 1}) : Tensor();
  const Tensor x =
      values({1e30, 1e30, -inf, nan, inf, 0, 0, -1000, -inf}, {3, 3}).set_requires_grad(true);
  const Tensor losses =
      cross_entropy(x, classes({0, -100, 1}), {.reduction = Reduction::none, .weight = weight});
  CHECK_THAT(losses, close_to(values({std::log(2), 0, 1000})));
  CHECK_THAT(gradient(losses, x, create_graph),
             close_to(values({-0.5, 0.5, 0, 0, 0, 0, 1, -1, 0}, {3, 3})));

  const Tensor masked = leaf({0, 0, -inf});
  CHECK_THAT(cross_entropy(masked, scalar(2, DType::int64), {.weight = weight}),
             equals(scalar(inf)));
  const Tensor soft = cross_entropy(masked, values({1, 0, 0}), {.weight = weight});
  CHECK_THAT(soft, close_to(scalar(std::log(2))));
  CHECK_THAT(gradient(soft, masked, create_graph), close_to(values({-0.5, 0.5, 0})));
}

TEST_CASE("the mean of no losses is NaN, with gradient 0") {
  const Tensor weight = GENERATE(false, true) ? values({1, 2, 3}) : Tensor();
  const std::int64_t count = GENERATE(0, 2);
  const Tensor x = normal({count, 3}).set_requires_grad(true);
  const Tensor targets = classes(Doubles(count, -100));
  for (const Tensor& loss :
       {cross_entropy(x, targets, {.weight = weight}), nll_loss(x, targets, {.weight = weight})}) {
    CHECK_THAT(loss, equals(scalar(nan)));
    CHECK_THAT(gradient(loss, x), equals(zeros_like(x)));
  }
  CHECK_THAT(cross_entropy(x, targets, {.reduction = Reduction::sum, .weight = weight}),
             equals(scalar(0)));
}

TEST_CASE("binary cross entropy is finite at certainty") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const LossOptions each{.reduction = Reduction::none};
  const Tensor targets = values({0, 1, 1, 0}, dtype);
  const Tensor p = values({0, 1, 0, 1}, dtype).set_requires_grad(true);
  CHECK_THAT(binary_cross_entropy(p, targets, each), equals(values({0, 0, 100, 100}, dtype)));
  CHECK_THAT(gradient(binary_cross_entropy(p, targets, each), p),
             close_to(values({0, 0, -1e12, 1e12}, dtype)));

  const Tensor x = values({-inf, inf, -1e4, 1e4}, dtype).set_requires_grad(true);
  const Tensor losses = binary_cross_entropy_with_logits(x, targets, each);
  CHECK_THAT(losses, equals(values({0, 0, 1e4, 1e4}, dtype)));
  CHECK_THAT(gradient(losses, x), equals(values({0, 0, -1, 1}, dtype)));
  const Tensor tiny = binary_cross_entropy_with_logits(scalar(40, dtype), scalar(1, dtype));
  CHECK_THAT(tiny * std::exp(40), close_to(scalar(1, dtype)));
}

TEST_CASE("backward refuses targets that have been changed", "[in-place]") {
  const Tensor targets = classes({0, 1});
  const Tensor loss = cross_entropy(normal({2, 3}).set_requires_grad(true), targets);
  assign(targets, 99);
  CHECK_THROWS_WITH(backward(loss), mentions({"cross_entropy"}));
}

TEST_CASE("losses explain bad input") {
  const Tensor x = normal({2, 3});
  const Tensor targets = classes({0, 1});
  CHECK_THROWS_WITH(softmax(x, 2), mentions({"softmax", "axis 2"}));
  CHECK_THROWS_WITH(log_softmax(targets), mentions({"log_softmax", "int64"}));
  CHECK_THROWS_WITH(cross_entropy(x, classes({0, 3})),
                    mentions({"cross_entropy", "target 3", "[1]", "[0, 3)", "-100"}));
  CHECK_THROWS_WITH(nll_loss(x, classes({-1, 0})), mentions({"nll_loss", "target -1"}));
  CHECK_THROWS_WITH(cross_entropy(x, classes({0, 1, 2})), mentions({"[3]", "[2, 3]", "[2]"}));
  CHECK_THROWS_WITH(cross_entropy(x, values({0, 1})), mentions({"probabilities", "integer"}));
  CHECK_THROWS_WITH(cross_entropy(x, Tensor()), mentions({"cross_entropy", "target"}));
  CHECK_THROWS_WITH(cross_entropy(normal({2, 0}), targets), mentions({"[2, 0]", "C above 0"}));
  CHECK_THROWS_WITH(cross_entropy(x, targets, {.label_smoothing = 1.5}), mentions({"1.5"}));
  CHECK_THROWS_WITH(cross_entropy(x, targets, {.weight = normal({2})}),
                    mentions({"weight", "[3]"}));
  CHECK_THROWS_WITH(mse_loss(normal({4}), normal({4, 1})), mentions({"mse_loss", "[4, 1]", "[4]"}));
  CHECK_THROWS_WITH(mse_loss(x, normal({2, 3}, DType::complex64)), mentions({"complex64"}));
  CHECK_THROWS_WITH(binary_cross_entropy(values({0.5, 1.25}), targets),
                    mentions({"1.25", "[1]", "with_logits"}));
  CHECK_THROWS_WITH(binary_cross_entropy(values({nan, 1}), targets), mentions({"nan", "[0]"}));
}

TEST_CASE("l1_loss and huber_loss measure differences", "[loss]") {
  const Tensor x = leaf({0.5, -3, 4});
  const Tensor targets = values({0, 0, 1}, DType::int32);
  CHECK(l1_loss(x, targets, {.reduction = Reduction::sum}).item<double>() == 6.5);
  const Tensor losses = huber_loss(x, targets, {.reduction = Reduction::none, .delta = 2});
  CHECK_THAT(losses, equals(values({0.125, 4, 4})));
  CHECK_THAT(grad(sum(losses), {x})[0], equals(values({0.5, -2, 2})));
  const auto both = [](const Tensors& t) { return huber_loss(t[0], t[1]) + l1_loss(t[0], t[1]); };
  CHECK_THAT(gradcheck(both, {x, values({0, 1, 2})}, {.order = 2}), testing::passes());
  const Tensors inputs = {distinct({5, 7}) * 3, zeros_like(normal({5, 7})) + 0.013};
  check_pointwise(
      l1_loss, [](double a, double b) { return std::abs(a - b); }, inputs, Reduction::mean);
  check_pointwise(
      [](const Tensor& a, const Tensor& b, const LossOptions& options) {
        return huber_loss(a, b, {.reduction = options.reduction, .delta = 0.731});
      },
      [](double a, double b) {
        const double size = std::abs(a - b);
        return size < 0.731 ? size * size / 2 : 0.731 * (size - 0.731 / 2);
      },
      inputs, Reduction::none);
  CHECK_THROWS_WITH(l1_loss(x, normal({3, 1})), mentions({"l1_loss", "[3, 1]"}));
  CHECK_THROWS_WITH(huber_loss(x, x, {.delta = 0}), mentions({"huber_loss", "delta is 0"}));
}

TEST_CASE("normalize and cosine_similarity see directions, and survive zeros", "[loss]") {
  const Tensor x = values({3, 4, 0, 0}, {2, 2}, DType::float16);
  CHECK_THAT(normalize(x), close_to(values({0.6, 0.8, 0, 0}, {2, 2}, DType::float16), 1e-3));
  CHECK_THAT(cosine_similarity(values({3, 4, -2, 0, 0, 0}, {3, 2}), values({5, 0})),
             close_to(values({0.6, -1, 0})));
  const auto all_pairs = [](const Tensors& t) { return cosine_similarity(t[0], t[1]); };
  CHECK_THAT(gradcheck(all_pairs, {normal({2, 1, 3}), normal({2, 3})}, {.order = 2, .fast = true}),
             testing::passes());
  CHECK_THROWS_WITH(normalize(x, {.axis = 2}), mentions({"normalize", "axis 2"}));
}

TEST_CASE("cosine_similarity stays within [-1, 1]") {
  const TensorOptions there{.device = device()};
  const Tensor x = stack({ones({100}, there), 1 + arange(100, there) * 1.0}, 1);
  CHECK(max(cosine_similarity(x, x)).item<double>() == 1);
  CHECK(min(cosine_similarity(x, -x)).item<double>() == -1);
}

}  // namespace spool::test
