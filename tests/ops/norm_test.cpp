#include <spool/ops/norm/norm.h>

#include <cmath>

#include <spool/ops/elementwise/activation.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/transforms/compile.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;

/// Maps the position of an element to its group, or to its entry of the weight.
using Indexer = std::function<int64_t(int64_t)>;

struct Moments {
  std::vector<double> mean;
  std::vector<double> variance;
};

Moments plain_moments(const Tensor& x, int64_t groups, const Indexer& group) {
  const auto xs = x.to_vector<double>();
  const double count = static_cast<double>(xs.size()) / static_cast<double>(groups);
  Moments moments{std::vector<double>(groups), std::vector<double>(groups)};
  for (int64_t i = 0; i < x.numel(); ++i) moments.mean[group(i)] += xs[i];
  for (double& mean : moments.mean) mean /= count;
  for (int64_t i = 0; i < x.numel(); ++i) {
    moments.variance[group(i)] += std::pow(xs[i] - moments.mean[group(i)], 2) / count;
  }
  return moments;
}

/// `given` holds x, and may go on with the weight and the bias.
Tensor plain_norm(const Tensors& given, const Moments& moments, const Indexer& group,
                  const Indexer& entry) {
  auto y = given[0].to_vector<double>();
  const auto weight = given.size() > 1 ? given[1].to_vector<double>() : std::vector<double>();
  const auto bias = given.size() > 2 ? given[2].to_vector<double>() : std::vector<double>();
  for (int64_t i = 0; i < std::ssize(y); ++i) {
    y[i] = (y[i] - moments.mean[group(i)]) / std::sqrt(moments.variance[group(i)] + 1e-5);
    if (!weight.empty()) y[i] *= weight[entry(i)];
    if (!bias.empty()) y[i] += bias[entry(i)];
  }
  return tensor(y, given[0].shape());
}

Indexer channel_of(const Shape& shape, int64_t axis) {
  return [size = shape[axis], inner = shape.sub(axis + 1, shape.rank()).numel()](int64_t i) {
    return i / inner % size;
  };
}

Tensor plain_batch_norm(const Tensors& given, int64_t axis) {
  const Indexer channel = channel_of(given[0].shape(), axis);
  return plain_norm(given, plain_moments(given[0], given[0].size(axis), channel), channel, channel);
}

Tensor plain_layer_norm(const Tensors& given, int64_t size) {
  const Indexer row = [=](int64_t i) { return i / size; };
  const Moments moments =
      plain_moments(given[0], given[0].numel() / std::max<int64_t>(size, 1), row);
  return plain_norm(given, moments, row, [=](int64_t i) { return i % size; });
}

Tensor plain_group_norm(const Tensors& given, int64_t groups, int64_t axis) {
  const Shape& shape = given[0].shape();
  const Indexer channel = channel_of(shape, axis);
  const Indexer group = [&, sample = shape.sub(1, shape.rank()).numel()](int64_t i) {
    return i / sample * groups + channel(i) / (shape[axis] / groups);
  };
  return plain_norm(given, plain_moments(given[0], shape[0] * groups, group), group, channel);
}

Tensor or_unset(const Tensors& tensors, std::size_t index) {
  return index < tensors.size() ? tensors[index] : Tensor();
}

Tensors inputs_for(const Shape& shape, const Shape& parameter, int parameters) {
  Tensors inputs = {distinct(shape) + 1};
  for (int i = 0; i < parameters; ++i) inputs.push_back(normal(parameter));
  return inputs;
}

void check_batch_norm(const Shape& shape, Layout layout, int parameters = 2, int order = 2) {
  CAPTURE(shape, layout, parameters);
  const int64_t axis = layout == Layout::channels_first ? 1 : shape.rank() - 1;
  const auto op = [&](const Tensors& x) {
    return batch_norm(x[0], or_unset(x, 1), or_unset(x, 2), {}, {}, {.layout = layout});
  };
  check_op({.op = op,
            .inputs = inputs_for(shape, {shape[axis]}, parameters),
            .reference = [&](const Tensors& x) { return plain_batch_norm(x, axis); },
            .order = order});
}

void check_layer_norm(const Shape& shape, int64_t rank, int parameters = 2, int order = 2) {
  CAPTURE(shape, rank, parameters);
  const Shape layer = shape.sub(shape.rank() - rank, shape.rank());
  const auto op = [&](const Tensors& x) {
    return layer_norm(x[0], or_unset(x, 1), or_unset(x, 2), {.normalized_rank = rank});
  };
  check_op({.op = op,
            .inputs = inputs_for(shape, layer, parameters),
            .reference = [&](const Tensors& x) { return plain_layer_norm(x, layer.numel()); },
            .order = order});
}

/// `shape` is channels first in either layout.
void check_group_norm(Shape shape, int64_t groups, Layout layout, int parameters = 2,
                      int order = 2) {
  CAPTURE(shape, groups, layout, parameters);
  const int64_t channels = shape[1];
  if (layout == Layout::channels_last) {
    shape.erase(1);
    shape.push_back(channels);
  }
  const int64_t axis = layout == Layout::channels_first ? 1 : shape.rank() - 1;
  const auto op = [&](const Tensors& x) {
    return group_norm(x[0], groups, or_unset(x, 1), or_unset(x, 2), {.layout = layout});
  };
  check_op({.op = op,
            .inputs = inputs_for(shape, {channels}, parameters),
            .reference = [&](const Tensors& x) { return plain_group_norm(x, groups, axis); },
            .order = order});
}

TEST_CASE("batch_norm by the batch's statistics", "[norm]") {
  const Layout layout = GENERATE(Layout::channels_first, Layout::channels_last);
  for (const int parameters : {0, 1, 2}) check_batch_norm({5, 3}, layout, parameters);
  check_batch_norm({2, 3, 4}, layout);
  check_batch_norm({1, 2, 3, 2}, layout);
  check_batch_norm({2, 2, 2, 3, 2}, layout);
  check_batch_norm({0, 3, 2}, layout);
  check_batch_norm({3, 0, 2}, layout);
}

TEST_CASE("batch_norm with long and short runs, and many and few channels", "[norm]") {
  for (const Shape& shape : {Shape{3, 5, 49},
                             {2, 3, 64},
                             {9, 6, 12},
                             {48, 1, 1},
                             {37, 8},
                             {6, 300},
                             {5, 2, 2000},
                             {1100, 32}}) {
    check_batch_norm(shape, Layout::channels_first, 2, 1);
  }
}

TEST_CASE("batch_norm by running statistics", "[norm]") {
  const Shape shape = GENERATE(Shape{1, 3}, Shape{2, 3, 4}, Shape{2, 3, 40});
  const Moments running{{0.5, -1, 2}, {0.25, 1, 4}};
  const auto op = [&](const Tensors& x) {
    const auto beside_x = [&](const std::vector<double>& elements) {
      return to(values(elements, x[0].dtype()), x[0].device());
    };
    const Tensor mean = beside_x(running.mean);
    Tensor y = batch_norm(x[0], or_unset(x, 1), or_unset(x, 2), mean, beside_x(running.variance),
                          {.training = false});
    if (mean.to_vector<double>() != running.mean) FAIL("the running mean changed");
    return y;
  };
  const Indexer channel = channel_of(shape, 1);
  const auto reference = [&](const Tensors& x) { return plain_norm(x, running, channel, channel); };
  for (const int parameters : {0, 2}) check_op({op, inputs_for(shape, {3}, parameters), reference});
}

TEST_CASE("training updates the running statistics with the unbiased variance", "[norm]") {
  const DType dtype = GENERATE(DType::float64, DType::float32, DType::float16);
  const bool is_strided = GENERATE(false, true);
  const DType wide = compute_dtype(dtype);
  const auto running = [&](const std::vector<double>& elements) {
    return is_strided ? scrambled(values(elements, wide)) : values(elements, wide);
  };
  const Tensor mean = running({0, 8});
  const Tensor variance = running({1, 4});
  batch_norm(values({1, 10, 3, 20, 5, 30}, {3, 2}, dtype), {}, {}, mean, variance,
             {.momentum = 0.25});
  CHECK_THAT(mean, close_to(values({0.75, 11}, wide)));
  CHECK_THAT(variance, close_to(values({1.75, 28}, wide)));

  batch_norm(normal({0, 2}, dtype), {}, {}, mean, variance);
  CHECK_THAT(mean, close_to(values({0.75, 11}, wide)));
}

TEST_CASE("a gradient uses the running statistics of its own forward pass", "[norm][in-place]") {
  const Tensor x = values({1, 2}, {2, 1}).set_requires_grad(true);
  const Tensor mean = values({0});
  const Tensor variance = values({4});
  const Tensor y = batch_norm(x, {}, {}, mean, variance, {.training = false, .eps = 0});
  const Tensor scaled = x * variance;
  batch_norm(x, {}, {}, mean, variance);
  CHECK_THAT(grad(sum(y), {x})[0], equals(values({0.5, 0.5}, {2, 1})));
  CHECK_THROWS_WITH(backward(sum(scaled)), mentions({"in place"}));
}

TEST_CASE("layer_norm", "[norm]") {
  for (const int parameters : {0, 1, 2}) check_layer_norm({3, 5}, 1, parameters);
  check_layer_norm({7}, 1);
  check_layer_norm({2, 2, 4}, 2);
  check_layer_norm({2, 3, 4}, 1);
  check_layer_norm({0, 4}, 1);
  check_layer_norm({3, 0}, 1);
  CHECK_THAT(layer_norm(normal({3, 1}), values({2}), values({5})),
             equals(values({5, 5, 5}, {3, 1})));
}

TEST_CASE("layer_norm with long and short rows", "[norm]") {
  for (const Shape& shape : {Shape{70, 8}, {9, 33}, {5, 256}, {3, 1001}, {2, 8400}, {700, 40}}) {
    check_layer_norm(shape, 1, 2, 1);
  }
}

TEST_CASE("each input gets the same gradient when it alone needs one", "[norm]") {
  const std::function<Tensor(const Tensors&)> ops[] = {
      [](const Tensors& x) { return batch_norm(x[0], x[1], x[2], {}, {}); },
      [](const Tensors& x) { return group_norm(x[0], 2, x[1], x[2]); },
      [](const Tensors& x) {
        const Tensor images = reshape(x[0], {2, 3, 4});
        return flatten(group_norm(images, 2, x[1], x[2], {.layout = Layout::channels_last}), 0, 1);
      },
      [](const Tensors& x) { return layer_norm(x[0], x[1], x[2]); }};
  const Tensor seed = normal({6, 4});
  for (const auto& op : ops) {
    const Tensors all = inputs_for({6, 4}, {4}, 2);
    for (const Tensor& x : all) x.set_requires_grad(true);
    const Tensors expected = grad(op(all), all, {.seed = seed});
    for (std::size_t i = 0; i < all.size(); ++i) {
      Tensors one = {detach(all[0]), detach(all[1]), detach(all[2])};
      one[i] = all[i];
      CHECK_THAT(grad(op(one), {one[i]}, {.seed = seed})[0], equals(expected[i]));
    }
  }
}

TEST_CASE("normalisation stays accurate in float32 on awkward data", "[norm]") {
  const Tensor spread = normal({8, 4, 2000}, DType::float32);
  const Tensor outlier = full({8, 4, 1}, 3000, {.dtype = DType::float32, .device = device()});
  const Tensor seed = normal(spread.shape(), DType::float32);
  const auto check = [&](const Tensor& x, const std::function<Tensor(const Tensor&)>& op,
                         const Tensor& expected) {
    const Tensor narrow = detach(x).set_requires_grad(true);
    const Tensor wide = astype(x, DType::float64).set_requires_grad(true);
    CHECK_THAT(op(x), close_to(astype(expected, DType::float32), 1e-5));
    const Tensor wide_grad = grad(op(wide), {wide}, {.seed = astype(seed, DType::float64)})[0];
    CHECK_THAT(grad(op(narrow), {narrow}, {.seed = seed})[0],
               close_to(astype(wide_grad, DType::float32), 1e-5));
  };
  for (const Tensor& x : {spread + 1e6, spread * 1e25, slice_update(spread, outlier, 2, 0)}) {
    check(
        x, [](const Tensor& y) { return batch_norm(y, {}, {}, {}, {}); }, plain_batch_norm({x}, 1));
    check(x, [](const Tensor& y) { return layer_norm(y); }, plain_layer_norm({x}, 2000));
    check(x, [](const Tensor& y) { return group_norm(y, 2); }, plain_group_norm({x}, 2, 1));
    check(
        x,
        [](const Tensor& y) { return group_norm(y, 8, {}, {}, {.layout = Layout::channels_last}); },
        plain_group_norm({x}, 8, 2));
  }
}

TEST_CASE("constant data normalises to the bias", "[norm]") {
  const Tensor x = full({5, 3}, 1234.567, {.dtype = DType::float32, .device = device()});
  const Tensor bias = values({1, 2, 3}, DType::float32);
  CHECK_THAT(batch_norm(x, {}, bias, {}, {}), equals(broadcast_to(bias, {5, 3})));
  CHECK_THAT(layer_norm(x, {}, bias), equals(broadcast_to(bias, {5, 3})));
  CHECK_THAT(group_norm(x, 1, {}, bias), equals(broadcast_to(bias, {5, 3})));
}

TEST_CASE("a NaN or an infinity spoils only its own channel or row", "[norm]") {
  const Tensor x = values({GENERATE(nan, inf), 1, 5, 3}, {2, 2}, DType::float32);
  CHECK_THAT(batch_norm(x, {}, {}, {}, {}, {.eps = 0}),
             close_to(values({nan, -1, nan, 1}, {2, 2}, DType::float32)));
  CHECK_THAT(layer_norm(x, {}, {}, {.eps = 0}),
             close_to(values({nan, nan, 1, -1}, {2, 2}, DType::float32)));
}

TEST_CASE("a 16-bit input takes float32 parameters", "[norm]") {
  const Tensor x = normal({6, 8}, GENERATE(DType::float16, DType::bfloat16));
  const Tensor weight = normal({8}, DType::float32).set_requires_grad(true);
  const Tensor wide = astype(x, DType::float32);
  const Tensor y = layer_norm(x, weight) * batch_norm(x, weight, {}, {}, {});
  const Tensor expected = layer_norm(wide, weight) * batch_norm(wide, weight, {}, {}, {});
  CHECK_THAT(y, close_to(astype(expected, x.dtype()), 2e-2));
  CHECK_THAT(grad(sum(y), {weight})[0], close_to(grad(sum(expected), {weight})[0], 3e-2));
}

TEST_CASE("normalisation reads tensors that start at any address", "[norm]") {
  const Tensor x = reshape(slice(normal({1 + 64}, DType::float32), 0, 1), {8, 8});
  const Tensor weight = slice(normal({1 + 8}, DType::float32), 0, 1);
  CHECK_THAT(layer_norm(clone(x), weight), close_to(layer_norm(x, clone(weight))));
  CHECK_THAT(batch_norm(clone(x), weight, {}, {}, {}), close_to(batch_norm(x, weight, {}, {}, {})));
}

TEST_CASE("normalisation explains bad arguments", "[norm]") {
  const Tensor x = normal({2, 3});
  const Tensor mean = normal({3});
  const Tensor variance = values({1, 1, 1});
  CHECK_THROWS_WITH(batch_norm(mean, {}, {}, {}, {}),
                    mentions({"batch_norm", "[3]", "channel axis"}));
  CHECK_THROWS_WITH(batch_norm(normal({1, 3}), {}, {}, {}, {}),
                    mentions({"one value in each channel"}));
  CHECK_THROWS_WITH(batch_norm(x, normal({2}), {}, {}, {}),
                    mentions({"the weight", "[2]", "needs [3]"}));
  CHECK_THROWS_WITH(batch_norm(x, {}, normal({3}, DType::float32), {}, {}),
                    mentions({"the bias", "float32"}));
  CHECK_THROWS_WITH(batch_norm(x, {}, {}, mean, {}), mentions({"running_var", "both"}));
  CHECK_THROWS_WITH(batch_norm(x, {}, {}, mean, mean), mentions({"same memory"}));
  CHECK_THROWS_WITH(batch_norm(x, {}, {}, leaf({0, 0, 0}), variance),
                    mentions({"running_mean", "detach"}));
  CHECK_THROWS_WITH(batch_norm(x, {}, {}, broadcast_to(values({0}), {3}), variance),
                    mentions({"batch_norm"}));
  CHECK_THROWS_WITH(batch_norm(x, {}, {}, mean, variance, {.momentum = 2}),
                    mentions({"momentum is 2"}));
  CHECK_THROWS_WITH(layer_norm(x, {}, {}, {.eps = -1}), mentions({"layer_norm", "eps is -1"}));
  CHECK_THROWS_WITH(layer_norm(x, {}, {}, {.normalized_rank = 3}),
                    mentions({"normalized_rank is 3", "[2, 3]"}));
  CHECK_THROWS_WITH(layer_norm(x, mean, {}, {.normalized_rank = 2}), mentions({"needs [2, 3]"}));
  CHECK_THROWS_WITH(layer_norm(astype(x, DType::int64)), mentions({"layer_norm", "int64"}));
}

TEST_CASE("rms_norm divides by the root mean square", "[norm]") {
  const int64_t size = GENERATE(3, 40);
  const Indexer row = [size](int64_t i) { return i / (2 * size); };
  check_op({.op =
                [](const Tensors& x) {
                  return rms_norm(x[0], x[1], {.normalized_rank = 2, .eps = 1e-5});
                },
            .inputs = {normal({3, 2, size}) + 1, normal({2, size})},
            .reference =
                [&](const Tensors& x) {
                  const Moments about_zero{{0, 0, 0}, plain_moments(square(x[0]), 3, row).mean};
                  return plain_norm(x, about_zero, row,
                                    [size](int64_t i) { return i % (2 * size); });
                }});
  CHECK_THAT(rms_norm(values({0, 0, 1e30, 1e30}, {2, 2}, DType::float32)),
             close_to(values({0, 0, 1, 1}, {2, 2}, DType::float32)));
  CHECK_THROWS_WITH(rms_norm(normal({2, 3}), normal({2})), mentions({"rms_norm", "needs [3]"}));
}

TEST_CASE("group_norm normalises each run of channels in each sample", "[norm]") {
  const Layout layout = GENERATE(Layout::channels_first, Layout::channels_last);
  for (const int64_t groups : {1, 2, 6}) check_group_norm({2, 6, 3, 2}, groups, layout);
  for (const int parameters : {0, 1}) check_group_norm({2, 4, 3}, 2, layout, parameters);
  check_group_norm({3, 8}, 2, layout);
  check_group_norm({0, 4, 3}, 2, layout);
  check_group_norm({2, 4, 0}, 2, layout);
}

TEST_CASE("group_norm with long and short runs, and many and few groups", "[norm]") {
  const Layout layout = GENERATE(Layout::channels_first, Layout::channels_last);
  check_group_norm({3, 6, 49}, 3, layout, 2, 1);
  check_group_norm({2, 16, 64}, 4, layout, 2, 1);
  check_group_norm({2, 3, 1501}, 3, layout, 2, 1);
  check_group_norm({5, 200, 12}, 20, layout, 2, 1);
}

TEST_CASE("group_norm gives the same however threads share its groups and samples", "[norm]") {
  const Layout layout = GENERATE(Layout::channels_first, Layout::channels_last);
  const auto [samples, groups] = GENERATE(table<int64_t, int64_t>({{1, 1}, {3, 1}, {2, 3}}));
  const auto run = [&](int threads, const Tensors& in, const Tensor& seed) {
    const Threads guard(threads);
    const Tensor y = group_norm(in[0], groups, in[1], in[2], {.layout = layout});
    Tensors results = grad(y, in, {.seed = seed});
    results.push_back(y);
    return results;
  };
  const int64_t cells = device().is_cpu() ? 12'001 : 101;
  const Shape shape =
      layout == Layout::channels_first ? Shape{samples, 6, cells} : Shape{samples, cells, 6};
  const Tensors inputs{normal(shape), normal({6}), normal({6})};
  for (const Tensor& x : inputs) x.set_requires_grad(true);
  const Tensor seed = normal(shape);
  const Tensors alone = run(1, inputs, seed);
  const Tensors shared = run(2, inputs, seed);
  for (std::size_t i = 0; i < alone.size(); ++i) CHECK_THAT(shared[i], close_to(alone[i], 1e-10));
}

TEST_CASE("compile runs group_norm on tiles of samples, with the ops beside it", "[norm]") {
  const auto block = [](const Tensors& p, bool is_last) {
    const Layout order = is_last ? Layout::channels_last : Layout::channels_first;
    const Tensor y = silu(group_norm(p[0] * p[0], 4, p[1], p[2], {.layout = order}));
    return grad(sum(y * y), p);
  };
  const bool is_last = GENERATE(false, true);
  const Threads threads(2);
  const auto compiled = compile(block);
  for (int call = 0; call < 5; ++call) {
    const Tensors p{normal({device().is_cpu() ? 45 : 3, 32, 32}), normal({32}), normal({32})};
    for (const Tensor& x : p) x.set_requires_grad(true);
    const Tensors found = compiled(p, is_last);
    const Tensors expected = block(p, is_last);
    for (std::size_t i = 0; i < p.size(); ++i) CHECK_THAT(found[i], close_to(expected[i], 1e-10));
  }
  if (device().is_cpu()) {
    CHECK_THAT(to_string(compiled), mentions({"tiles, each through:", "\n    group_norm"}));
  }
}

TEST_CASE("weight_norm gives each part of v the length g", "[norm]") {
  const Shape shape{3, 2, 5};
  const int64_t axis = GENERATE(0, 1, 2);
  const bool is_whole = GENERATE(false, true);
  Shape lengths{1, 1, 1};
  if (!is_whole) lengths[axis] = shape[axis];
  if (is_whole && axis == 0) lengths = Shape();
  const Indexer part = is_whole ? Indexer([](int64_t) { return 0; }) : channel_of(shape, axis);
  const auto reference = [&](const Tensors& x) {
    auto v = x[0].to_vector<double>();
    const auto g = x[1].to_vector<double>();
    std::vector<double> squares(g.size());
    for (int64_t i = 0; i < shape.numel(); ++i) squares[part(i)] += v[i] * v[i];
    for (int64_t i = 0; i < shape.numel(); ++i) v[i] *= g[part(i)] / std::sqrt(squares[part(i)]);
    return tensor(v, shape);
  };
  check_op({.op = [](const Tensors& x) { return weight_norm(x[0], x[1]); },
            .inputs = {distinct(shape) + 1, normal(lengths)},
            .reference = reference});
}

TEST_CASE("weight_norm takes extreme and empty weights, and explains a bad g", "[norm]") {
  const Tensor v = values({3e30, 4e30, 3e-30, -4e-30, 0, 0}, {3, 2}, DType::float32);
  CHECK_THAT(weight_norm(v, values({5, 10, 1}, {3, 1}, DType::float32)),
             close_to(values({3, 4, 6, -8, nan, nan}, {3, 2}, DType::float32)));
  CHECK(weight_norm(normal({0, 2}), normal({0, 1})).shape() == Shape{0, 2});
  CHECK(weight_norm(normal({2, 0}), normal({2, 1})).shape() == Shape{2, 0});
  for (const Shape& shape : {Shape{3}, {1}, {3, 2}, {2, 1}, {1, 3}, {3, 1, 1}}) {
    CHECK_THROWS_WITH(weight_norm(v, normal(shape, DType::float32)),
                      mentions({"weight_norm", "g has shape " + to_string(shape), "[3, 2]"}));
  }
  CHECK_THROWS_WITH(weight_norm(v, normal({3, 1})), mentions({"weight_norm", "float64"}));
}

TEST_CASE("group_norm takes an input with no channels, and refuses groups that do not fit",
          "[norm]") {
  CHECK(group_norm(normal({2, 0, 3}), 2).shape() == Shape{2, 0, 3});
  CHECK_THROWS_WITH(group_norm(normal({2, 4}), 3), mentions({"group_norm", "3", "4 channels"}));
  CHECK_THROWS_WITH(group_norm(normal({4}), 2), mentions({"group_norm", "[4]"}));
  CHECK_THROWS_WITH(group_norm(normal({2, 4}), 2, normal({2})), mentions({"weight", "needs [4]"}));
}

TEST_CASE("batch_norm reads 16-bit running statistics, but refuses to update them", "[norm]") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const Tensor x = values({1, 5}, {2, 1}, dtype);
  const Tensor mean = values({1}, dtype);
  const Tensor variance = values({4}, dtype);
  CHECK_THROWS_WITH(batch_norm(x, {}, {}, mean, variance), mentions({"running_mean", "float32"}));
  CHECK_THAT(batch_norm(x, {}, {}, mean, variance, {.training = false, .eps = 0}),
             equals(values({0, 2}, {2, 1}, dtype)));
}

TEST_CASE("normalisation and its gradient keep their digits at large and small magnitudes",
          "[norm]") {
  const auto [dtype, size, tolerance] =
      GENERATE(table<DType, double, double>({{DType::float32, 1e30, 2e-6},
                                             {DType::float32, 1e-30, 2e-6},
                                             {DType::bfloat16, 1e30, 0x1p-8},
                                             {DType::bfloat16, 1e-30, 0x1p-8},
                                             {DType::float16, 1e3, 0x1p-11},
                                             {DType::float16, 1e-3, 0x1p-11}}));
  const bool create_graph = GENERATE(false, true);
  const std::vector<std::function<Tensor(const Tensor&)>> ops{
      [](const Tensor& x) { return layer_norm(x, {}, {}, {.eps = 0}); },
      [](const Tensor& x) { return rms_norm(x, {}, {.eps = 0}); },
      [](const Tensor& x) { return batch_norm(x, {}, {}, {}, {}, {.eps = 0}); },
      [](const Tensor& x) { return batch_norm(reshape(x, {-1, 4}), {}, {}, {}, {}, {.eps = 0}); },
      [](const Tensor& x) { return group_norm(x, 1, {}, {}, {.eps = 0}); }};
  const Tensor x = astype(normal({2, 2, 32}) * size, dtype).set_requires_grad(true);
  const Tensor exact_x = astype(detach(x), DType::float64).set_requires_grad(true);
  for (std::size_t i = 0; i < ops.size(); ++i) {
    CAPTURE(i, dtype, size, create_graph);
    const Tensor y = ops[i](x);
    const Tensor exact_y = ops[i](exact_x);
    const Tensor seed = normal(y.shape(), dtype);
    const Tensor slope = grad(y, {x}, {.seed = seed, .create_graph = create_graph})[0];
    const Tensor exact_slope = grad(exact_y, {exact_x}, {.seed = astype(seed, DType::float64)})[0];
    CHECK_THAT(astype(y, DType::float64), close_to(exact_y, tolerance));
    CHECK_THAT(astype(slope, DType::float64) * size, close_to(exact_slope * size, tolerance));
  }
}

}  // namespace
}  // namespace spool::test
