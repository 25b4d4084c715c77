#include <spool/ops/conv/conv.h>

#include <array>
#include <thread>

#include <spool/core/cpu/parallel.h>
#include <spool/core/threads.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;

struct Case {
  Shape x;  ///< Channels first.
  Shape weight;
  Ints stride = 1;
  Ints before = 0;
  Ints after = before;
  Ints dilation = 1;

  int64_t groups() const { return x[1] / weight[1]; }
  ConvOptions options(Layout layout) const {
    return {.stride = stride,
            .padding = Padding::uneven(before, after),
            .dilation = dilation,
            .groups = groups(),
            .layout = layout};
  }
};

/// A convolution from its definition, channels first, in double on the CPU.
class PlainConv {
 public:
  explicit PlainConv(const Case& given) : case_(given), y_shape_{given.x[0], given.weight[0]} {
    for (int64_t i = 0; i < given.x.rank() - 2; ++i) {
      const auto at = [&](const Ints& list) { return list[list.rank() == 1 ? 0 : i]; };
      Axis axis{given.x[2 + i], given.weight[2 + i], at(given.stride), at(given.dilation),
                at(given.before)};
      const int64_t padded = axis.input + axis.before + at(given.after);
      axis.output = (padded - axis.dilation * (axis.kernel - 1) - 1) / axis.stride + 1;
      y_shape_.push_back(axis.output);
      axes_.insert(axes_.begin(), axis);
    }
  }

  const Shape& y_shape() const { return y_shape_; }

  /// y, and the gradients of x and the weight for the given gradient of y.
  Tensors all_passes(const Tensor& x, const Tensor& weight, const Tensor& seed) const {
    const auto xs = x.to_vector<double>();
    const auto weights = weight.to_vector<double>();
    const auto seeds = seed.to_vector<double>();
    std::vector<double> y(seeds.size()), x_grad(xs.size()), weight_grad(weights.size());
    for_each_term([&](int64_t in_x, int64_t in_weight, int64_t in_y) {
      y[in_y] += xs[in_x] * weights[in_weight];
      x_grad[in_x] += seeds[in_y] * weights[in_weight];
      weight_grad[in_weight] += seeds[in_y] * xs[in_x];
    });
    return {tensor(y, y_shape_), tensor(x_grad, case_.x), tensor(weight_grad, case_.weight)};
  }

  Tensor operator()(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    Shape bias_shape = Shape::filled(y_shape_.rank() - 1, 1);
    bias_shape[0] = bias.numel();
    return all_passes(x, weight, zeros(y_shape_))[0] + reshape(to(bias, Device::cpu()), bias_shape);
  }

 private:
  struct Axis {
    int64_t input, kernel, stride, dilation, before, output = 0;
  };

  /// The cell of an input plane that an output cell reads with a kernel tap, or -1 for padding.
  int64_t source(int64_t cell, int64_t tap) const {
    int64_t found = 0;
    int64_t step = 1;
    for (const Axis& axis : axes_) {
      const int64_t at =
          cell % axis.output * axis.stride + tap % axis.kernel * axis.dilation - axis.before;
      if (at < 0 || at >= axis.input) return -1;
      found += at * step;
      step *= axis.input;
      cell /= axis.output;
      tap /= axis.kernel;
    }
    return found;
  }

  template <class Visit>
  void for_each_term(const Visit& visit) const {
    const auto plane = [](const Shape& shape) { return shape.sub(2, shape.rank()).numel(); };
    const int64_t inputs = plane(case_.x), taps = plane(case_.weight), cells = plane(y_shape_);
    const int64_t filters = case_.weight[0], depth = case_.weight[1];
    for (int64_t i = 0; i < cells * taps; ++i) {
      const int64_t from = source(i / taps, i % taps);
      for (int64_t out = 0; from >= 0 && out < case_.x[0] * filters; ++out) {
        const int64_t filter = out % filters;
        const int64_t first =
            out / filters * case_.x[1] + filter / (filters / case_.groups()) * depth;
        for (int64_t c = 0; c < depth; ++c) {
          visit((first + c) * inputs + from, (filter * depth + c) * taps + i % taps,
                out * cells + i / taps);
        }
      }
    }
  }

  Case case_;
  Shape y_shape_;
  std::vector<Axis> axes_;  ///< The last comes first.
};

/// x, which has its channels where `from` has them, with its channels where `to` has them.
Tensor rearranged(const Tensor& x, Layout from, Layout to) {
  if (from == to) return x;
  Shape axes{0};
  for (int64_t axis = 2; axis < x.rank(); ++axis)
    axes.push_back(to == Layout::channels_last ? axis : axis - 1);
  axes.insert(to == Layout::channels_last ? axes.rank() : 1,
              to == Layout::channels_last ? 1 : x.rank() - 1);
  return contiguous(permute(x, axes));
}

constexpr Layout first = Layout::channels_first;
constexpr Layout layouts[] = {first, Layout::channels_last};

void check_conv(const Case& given) {
  const PlainConv plain(given);
  for (const Layout layout : layouts) {
    CAPTURE(given.x, given.weight, layout);
    const auto reference = [&](const Tensors& x) {
      return rearranged(plain(rearranged(x[0], layout, first), x[1], x[2]), first, layout);
    };
    check_op({.op = [&](const Tensors& x) { return conv(x[0], x[1], x[2], given.options(layout)); },
              .inputs = {rearranged(normal(given.x), first, layout), normal(given.weight) * 0.25,
                         normal({given.weight[0]})},
              .reference = reference});
  }
}

Tensor small_integers(const Shape& shape) {
  return to(astype(randint(-3, 4, shape), DType::float32), device());
}

/// Checks the three passes in float32 on integers, whose sums no order of addition rounds.
void check_passes(const Case& given) {
  const PlainConv plain(given);
  const Tensor x = small_integers(given.x);
  const Tensor weight = small_integers(given.weight).set_requires_grad(true);
  const Tensor bias = small_integers({given.weight[0]});
  const Tensor seed = small_integers(plain.y_shape());
  const Tensors expected = plain.all_passes(x, weight, seed);
  const Tensor expected_y = plain(x, weight, bias);
  const auto matches = [](const Tensor& exact) { return equals(astype(exact, DType::float32)); };
  for (const Layout layout : layouts) {
    CAPTURE(given.x, given.weight, layout);
    const Tensor input = detach(rearranged(x, first, layout)).set_requires_grad(true);
    const Tensor y = conv(input, weight, bias, given.options(layout));
    const Tensors found = grad(y, {input, weight}, {.seed = rearranged(seed, first, layout)});
    CHECK_THAT(rearranged(y, layout, first), matches(expected_y));
    CHECK_THAT(rearranged(found[0], layout, first), matches(expected[1]));
    CHECK_THAT(found[1], matches(expected[2]));
  }
}

TEST_CASE("a strided, grouped conv leaves its unused column a zero gradient",
          "[conv][unused-input]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const int64_t rank = GENERATE(1, 2, 3);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const auto along_axis = [&](const std::vector<double>& elements, int64_t outer) {
      Shape shape = Shape::filled(2 + rank, 1);
      shape[outer] = 2;
      shape[2 + axis] = std::ssize(elements) / 2;
      return values(elements, shape, dtype);
    };
    const Tensor x = along_axis({1, 2, 3, 4, 5, 6, 6, 5, 4, 3, 2, 1}, 1).set_requires_grad(true);
    const Tensor weight = along_axis({1, 2, 3, 1, 0, -1}, 0).set_requires_grad(true);
    const Tensor y = conv(x, weight, {}, {.stride = 2, .groups = 2});
    backward(sum(y));
    CHECK_THAT(y, close_to(along_axis({14, 26, 2, 2}, 1)));
    CHECK_THAT(x.grad(), close_to(along_axis({1, 2, 4, 2, 3, 0, 1, 0, 0, 0, -1, 0}, 1)));
    CHECK_THAT(weight.grad(), close_to(along_axis({4, 6, 8, 10, 8, 6}, 0)));
  }
}

TEST_CASE("conv in one dimension", "[conv]") {
  check_conv({.x = {2, 2, 7}, .weight = {3, 2, 3}});
  check_conv({.x = {1, 4, 9}, .weight = {2, 2, 2}, .stride = 3, .before = 1, .dilation = 2});
  check_conv({.x = {2, 1, 3}, .weight = {2, 1, 2}, .before = 4, .after = 3});
  check_conv({.x = {2, 2, 1}, .weight = {2, 2, 3}, .before = 0, .after = 2});
}

TEST_CASE("conv in two dimensions", "[conv]") {
  check_conv({.x = {2, 3, 5, 4}, .weight = {2, 3, 3, 3}, .before = 1});
  check_conv({.x = {2, 3, 3, 2}, .weight = {4, 3, 1, 1}});
  check_conv({.x = {2, 4, 2, 3}, .weight = {2, 2, 1, 1}});
  check_conv({.x = {1, 2, 5, 6}, .weight = {3, 2, 1, 1}, .stride = 2});
  check_conv({.x = {2, 3, 4, 5},
              .weight = {6, 1, 2, 3},
              .stride = {1, 2},
              .before = {1, 0},
              .after = {0, 2}});
  check_conv({.x = {1, 2, 6, 7}, .weight = {2, 2, 2, 3}, .before = {0, 1}, .dilation = {3, 2}});
}

TEST_CASE("conv in three dimensions", "[conv]") {
  check_conv({.x = {2, 2, 3, 4, 3}, .weight = {2, 2, 2, 3, 2}, .before = {1, 1, 0}});
  check_conv({.x = {1, 4, 5, 3, 4},
              .weight = {4, 2, 2, 1, 2},
              .stride = {2, 1, 2},
              .before = {0, 0, 1},
              .after = {1, 0, 0},
              .dilation = {2, 1, 1}});
}

TEST_CASE("conv at sizes that take the tuned kernels", "[conv]") {
  check_passes({.x = {6, 1, 28, 28}, .weight = {32, 1, 3, 3}, .before = 1});
  check_passes({.x = {2, 3, 45, 47}, .weight = {10, 3, 5, 5}, .stride = 2, .before = 2});
  check_passes({.x = {3, 32, 9, 7}, .weight = {32, 32, 3, 3}, .before = 1});
  check_passes({.x = {3, 16, 9, 11}, .weight = {24, 16, 3, 3}, .before = 1});
  check_passes({.x = {2, 16, 9, 8}, .weight = {16, 16, 3, 3}, .before = {4, 0}, .after = {0, 5}});
  check_passes({.x = {5, 32, 14, 14}, .weight = {16, 32, 1, 1}});
  check_passes({.x = {2, 19, 12, 13},
                .weight = {21, 19, 3, 2},
                .stride = {2, 1},
                .before = {0, 1},
                .after = {1, 0}});
  check_passes({.x = {2, 16, 17, 17}, .weight = {40, 16, 1, 1}, .stride = 2});
  check_passes({.x = {4, 24, 20, 20}, .weight = {24, 1, 3, 3}, .before = 1});
  check_passes({.x = {2, 12, 16, 15}, .weight = {18, 4, 3, 3}, .before = 2, .dilation = 2});
  check_passes({.x = {3, 20, 90}, .weight = {24, 20, 5}, .stride = 2, .before = 2});
  check_passes({.x = {2, 24, 70}, .weight = {48, 8, 16}, .before = 8, .after = 7});
  check_passes({.x = {2, 32, 90}, .weight = {16, 16, 7}, .stride = 2, .dilation = 3});
  check_passes({.x = {1, 8, 6, 7, 8}, .weight = {8, 8, 3, 3, 3}, .before = 1});
  check_passes({.x = {1, 2, 40000}, .weight = {2, 2, 3}, .before = 1});
}

TEST_CASE("conv with random windows", "[conv]") {
  const auto pick = [](int64_t least, int64_t most) {
    return randint(least, most + 1, {}).item<int64_t>();
  };
  for (int i = 0; i < 60; ++i) {
    const int64_t groups = pick(0, 2) == 0 ? pick(2, 3) : 1;
    const int64_t depth = pick(1, 12);
    Shape x{pick(1, 3), groups * depth}, weight{groups * pick(1, 18), depth};
    Shape stride, before, after, dilation;
    for (int64_t axis = 0, rank = pick(1, 3); axis < rank; ++axis) {
      weight.push_back(pick(1, 3));
      stride.push_back(pick(0, 1) == 0 ? pick(2, 3) : 1);
      dilation.push_back(pick(0, 2) == 0 ? 2 : 1);
      before.push_back(pick(0, 2));
      after.push_back(pick(0, 2));
      x.push_back((weight.back() - 1) * dilation.back() +
                  pick(1, rank == 3 ? 3 : 40 / (rank * rank)));
    }
    CAPTURE(stride, before, after, dilation);
    check_passes({x, weight, stride, before, after, dilation});
  }
}

TEST_CASE("same padding puts its odd cell at the end", "[conv]") {
  const Tensor x = values({1, 2, 3, 4, 5}, {1, 1, 5});
  const Tensor weight = values({1, 10}, {1, 1, 2});
  CHECK_THAT(conv(x, weight, {}, {.padding = Padding::same()}),
             close_to(values({21, 32, 43, 54, 5}, {1, 1, 5})));
  CHECK_THAT(conv(x, weight, {}, {.stride = 2, .padding = Padding::same()}),
             close_to(values({21, 43, 5}, {1, 1, 3})));
}

TEST_CASE("conv of empty tensors", "[conv]") {
  check_conv({.x = {0, 2, 4}, .weight = {3, 2, 2}});
  check_conv({.x = {2, 2, 4}, .weight = {0, 2, 2}});
  check_conv({.x = {2, 2, 0}, .weight = {3, 2, 2}, .before = 1});
  CHECK_THAT(conv(normal({1, 0, 3}), normal({2, 0, 2}), values({5, 7})),
             equals(values({5, 5, 7, 7}, {1, 2, 2})));
}

TEST_CASE("conv reads an input that starts at any address", "[conv]") {
  const Tensor x = reshape(slice(normal({1 + 72}, DType::float32), 0, 1), {2, 4, 3, 3});
  const Tensor weight = reshape(slice(normal({1 + 32}, DType::float32), 0, 1), {2, 4, 2, 2});
  CHECK_THAT(conv(x, weight), equals(conv(clone(x), clone(weight))));
}

TEST_CASE("a NaN stays in its own image", "[conv]") {
  const Layout layout = GENERATE(first, Layout::channels_last);
  const Tensor clean = small_integers({2, 16, 16, 16});
  const Tensor weight = small_integers({16, 16, 3, 3});
  const Tensor x =
      slice_update(clean, select(clean, 0, 0) * values({nan}, {1, 1, 1, 1}, DType::float32), 0, 0);
  const ConvOptions options{.padding = 1, .layout = layout};
  const Tensor y = conv(x, weight, {}, options);
  CHECK_THAT(select(y, 0, 0), equals(select(x, 0, 0)));
  CHECK_THAT(select(y, 0, 1), equals(select(conv(clean, weight, {}, options), 0, 1)));
}

TEST_CASE("on the CPU, an infinity stays infinite and within its windows", "[conv]") {
  const TensorOptions host{.device = Device::cpu()};
  const auto with_center = [&](double value) {
    const Tensor cell = full({1, 1, 1, 1}, value, host);
    return pad(cell, {7, 7}, {8, 8}) + ones({1, 16, 16, 16}, host);
  };
  const Tensor weight = ones({16, 16, 3, 3}, host);
  const Tensor finite = conv(with_center(1e6), weight, {}, {.padding = 1});
  CHECK_THAT(conv(with_center(inf), weight, {}, {.padding = 1}),
             equals(where(finite > 1e6, inf, finite)));
}

TEST_CASE("conv rounds to TF32 only on request", "[conv]") {
  const TensorOptions options{.dtype = DType::float32, .device = device()};
  const Tensor x = full({2, 64, 8, 8}, 1 + 0x1p-13, options);
  const Tensor identity = reshape(eye(64, options), {64, 64, 1, 1});
  set_tf32_allowed(true);
  const Tensor fast = conv(x, identity);
  set_tf32_allowed(false);
  // A real GPU is free to decline.
  if (is_emulated()) CHECK_THAT(fast, equals(ones_like(x)));
  CHECK_THAT(fast, close_to(x, device().is_cpu() ? 0 : 1e-3));
  CHECK_THAT(conv(x, identity), close_to(x));
}

TEST_CASE("conv gives the same bits on every run and from every thread", "[conv]") {
  const Layout layout = GENERATE(first, Layout::channels_last);
  const Tensor x = normal({4, 12, 12, 12}, DType::float32).set_requires_grad(true);
  const Tensor weight = normal({12, 12, 3, 3}, DType::float32).set_requires_grad(true);
  const auto gradients = [&] {
    const Tensor y = conv(x, weight, {}, {.padding = 1, .layout = layout});
    return grad(y, {x, weight}, {.seed = detach(y)});
  };
  const Tensors expected = gradients();
  std::array<Tensors, 3> found;
  {
    std::vector<std::jthread> threads;
    threads.reserve(found.size());
    for (Tensors& result : found) threads.emplace_back([&] { result = gradients(); });
  }
  for (const Tensors& result : found) {
    CHECK_THAT(result[0], equals(expected[0]));
    CHECK_THAT(result[1], equals(expected[1]));
  }
}

TEST_CASE("conv is right however the threads divide it", "[conv]") {
  const Threads threads(device().is_cpu() ? GENERATE(1, 2, 3, 5, 8) : 1);
  check_passes({.x = {5, 16, 8, 8}, .weight = {16, 16, 3, 3}, .before = 1});
  check_passes({.x = {7, 2, 30, 30}, .weight = {8, 2, 3, 3}});
  if (!device().is_cpu()) return;
  // With one image or few, these are cut across the rows, the channels and the groups.
  check_passes({.x = {1, 8, 45, 37}, .weight = {24, 8, 5, 5}, .before = 2});
  check_passes({.x = {3, 12, 33, 30}, .weight = {20, 12, 4, 3}, .stride = {3, 2}, .before = 1});
  check_passes({.x = {1, 50, 4, 6}, .weight = {70, 50, 5, 5}, .before = 2});
  check_passes({.x = {1, 30, 24, 24}, .weight = {40, 6, 3, 3}, .before = 1, .after = 2});
  check_passes({.x = {1, 8, 2000}, .weight = {16, 8, 7}, .before = 9, .dilation = 3});
  check_passes({.x = {1, 6, 11, 12, 13}, .weight = {10, 6, 3, 3, 3}, .before = 1});
}

TEST_CASE("many threads share a conv of few images", "[conv]") {
  if (!device().is_cpu()) return;
  const Threads threads(GENERATE(9, 64));
  // The weight outweighs the images, so threads split its gradient and not the sum.
  check_passes({.x = {1, 70, 7, 9}, .weight = {150, 70, 3, 3}, .before = 1});
  check_passes({.x = {1, 72, 60}, .weight = {96, 36, 9}, .before = 4});
  check_passes({.x = {2, 300, 5, 5}, .weight = {210, 300, 1, 1}});
  // Many partial sums.
  check_passes({.x = {3, 32, 40, 40}, .weight = {24, 32, 3, 3}, .before = 1});
  check_passes({.x = {2, 20, 60, 40}, .weight = {36, 20, 3, 4}, .before = 1});
}

TEST_CASE("many threads share the input's gradient of one image", "[conv]") {
  if (!device().is_cpu()) return;
  // The windows overlap, touch, leave gaps, or lie wholly in the padding.
  const auto [kernel, stride, before, after, dilation] =
      GENERATE(table<int64_t, int64_t, int64_t, int64_t, int64_t>({{3, 1, 1, 1, 1},
                                                                   {7, 2, 3, 0, 1},
                                                                   {2, 2, 0, 0, 1},
                                                                   {2, 5, 1, 0, 1},
                                                                   {3, 2, 19, 20, 9},
                                                                   {2, 3, 7, 8, 1}}));
  const auto [dtype, channels] = GENERATE(
      table<DType, int64_t>({{DType::float32, 20}, {DType::float32, 3}, {DType::float64, 20}}));
  const Layout layout = GENERATE(first, Layout::channels_last);
  CAPTURE(kernel, stride, before, after, dilation, dtype, channels, layout);
  const Case given{
      {1, channels, 61, 300}, {12, channels, kernel, 2}, {stride, 1}, {before, 0}, {after, 0},
      {dilation, 1}};
  const auto integers = [&](const Shape& shape) { return astype(small_integers(shape), dtype); };
  const Tensor x = rearranged(integers(given.x), first, layout).set_requires_grad(true);
  const Tensor y = conv(x, integers(given.weight), {}, given.options(layout));
  const Tensor seed = integers(y.shape());
  const auto gradient_on = [&](int count) {
    const Threads threads(count);
    return grad(y, {x}, {.seed = seed, .retain_graph = true})[0];
  };
  const Tensor expected = gradient_on(1);
  for (const int count : {2, 9, 64}) CHECK_THAT(gradient_on(count), equals(expected));
}

TEST_CASE("the scratch for a weight's gradient does not grow with the threads", "[conv]") {
  if (!device().is_cpu()) return;
  const Threads threads(64);
  const Tensor weight = normal({512, 512, 1, 1}).set_requires_grad(true);
  const Tensor y = conv(normal({64, 512, 2, 2}), weight);
  reset_peak_memory(device());
  const int64_t before = memory_stats(device()).live_bytes;
  grad(y, {weight}, {.seed = detach(y)});
  CHECK(memory_stats(device()).peak_bytes - before < 3 * weight.numel() * size_of(weight.dtype()));
}

TEST_CASE("conv runs inside the caller's parallel region", "[conv]") {
  detail::parallel_for(2, detail::work_per_thread, [](int64_t begin, int64_t /*end*/) {
    // Catch2 is not thread-safe, so only the test's own thread, which has the first part, checks.
    if (begin == 0) check_passes({.x = {4, 16, 16, 16}, .weight = {16, 16, 3, 3}, .before = 1});
  });
}

TEST_CASE("conv explains bad arguments", "[conv]") {
  const Tensor x = normal({1, 4, 5});
  const Tensor weight = normal({2, 4, 3});
  CHECK_THROWS_WITH(conv(normal({4, 5}), weight), mentions({"conv", "[4, 5]", "spatial"}));
  CHECK_THROWS_WITH(conv(x, normal({2, 4, 3, 3})),
                    mentions({"conv", "[2, 4, 3, 3]", "1 kernel axes"}));
  CHECK_THROWS_WITH(conv(x, normal({2, 3, 3})), mentions({"4 channels", "reads 3"}));
  CHECK_THROWS_WITH(conv(x, weight, {}, {.layout = Layout::channels_last}),
                    mentions({"channels_last", "5 channels"}));
  CHECK_THROWS_WITH(conv(x, normal({3, 2, 3}), {}, {.groups = 2}),
                    mentions({"3 filters", "2 groups"}));
  CHECK_THROWS_WITH(conv(x, weight, {}, {.groups = 0}), mentions({"groups is 0"}));
  CHECK_THROWS_WITH(conv(x, weight, {}, {.stride = 0}), mentions({"conv", "stride"}));
  CHECK_THROWS_WITH(conv(x, weight, {}, {.padding = -1}), mentions({"conv", "padding"}));
  CHECK_THROWS_WITH(conv(x, weight, {}, {.dilation = 3}), mentions({"spans 7 cells", "only 5"}));
  CHECK_THROWS_WITH(conv(x, normal({2, 4, 0})), mentions({"conv", "kernel"}));
  CHECK_THROWS_WITH(conv(x, weight, normal({4})), mentions({"bias", "needs [2]"}));
  CHECK_THROWS_WITH(conv(x, astype(weight, DType::float32)), mentions({"float32", "float64"}));
  CHECK_THROWS_WITH(conv(astype(x, DType::int32), weight), mentions({"conv", "int32"}));
  CHECK_THROWS_WITH(conv(x, Tensor()), mentions({"the weight is an unset tensor"}));
}

TEST_CASE("conv_transpose is the gradient of conv for its input", "[conv]") {
  // Each convolution leaves this many cells of x unread, which only output_padding brings back.
  const auto [given, unread] = GENERATE(table<Case, Ints>({
      {{{2, 2, 8}, {3, 2, 3}, 2, 1}, 1},
      {{{1, 4, 5, 7}, {6, 2, 2, 3}, {1, 3}, {0, 1}, {1, 0}, {2, 1}}, {0, 2}},
      {{{1, 2, 4, 2, 4}, {2, 1, 2, 2, 2}, 2}, 0},
  }));
  const bool is_last = GENERATE(false, true);
  const PlainConv plain(given);
  const ConvTransposeOptions options{
      .stride = given.stride,
      .padding = Padding::uneven(given.before, given.after),
      .dilation = given.dilation,
      .groups = given.groups(),
      .layout = is_last ? Layout::channels_last : Layout::channels_first,
      .output_padding = unread};
  const int64_t rank = given.x.rank();
  Shape to_last;
  Shape to_first;
  for (int64_t axis = 0; axis < rank; ++axis) {
    to_last.push_back(is_last && axis > 0 ? axis % (rank - 1) + 1 : axis);
    to_first.push_back(is_last && axis > 0 ? (axis + rank - 3) % (rank - 1) + 1 : axis);
  }
  Shape per_channel = Shape::filled(rank - 1, 1);
  per_channel[0] = given.x[1];
  check_op({.op =
                [&](const Tensors& t) {
                  return permute(conv_transpose(permute(t[0], to_last), t[1], t[2], options),
                                 to_first);
                },
            .inputs = {normal(plain.y_shape()), normal(given.weight) / 2, normal({given.x[1]})},
            .reference =
                [&, shape = given.x](const Tensors& t) {
                  return plain.all_passes(zeros(shape), t[1], t[0])[1] + reshape(t[2], per_channel);
                }});
}

TEST_CASE("conv_transpose pads its result as asked, and refuses what cannot be", "[conv]") {
  const auto line = [](const std::vector<double>& cells) {
    return values(cells, {1, 1, cells.size()});
  };
  const Tensor x = line({1, 10});
  const Tensor w = line({1, 2, 3});
  CHECK_THAT(conv_transpose(x, w, {}, {.stride = 2, .padding = Padding::same()}),
             equals(line({1, 2, 13, 20})));
  CHECK_THAT(conv_transpose(x, line({2}), {}, {.stride = 2, .padding = Padding::same()}),
             equals(line({2, 0, 20, 0})));
  CHECK_THAT(conv_transpose(x, w, {}, {.padding = 1, .dilation = 2, .output_padding = 1}),
             equals(line({10, 2, 20, 3, 30})));
  CHECK_THROWS_WITH(conv_transpose(x, w, {}, {.stride = 2, .output_padding = 2}),
                    mentions({"conv_transpose", "output_padding is [2]"}));
  CHECK_THROWS_WITH(conv_transpose(x, w, {}, {.padding = 2}), mentions({"no result"}));
  CHECK_THROWS_WITH(conv_transpose(x, normal({2, 1, 3})), mentions({"[2, 1, 3]", "[1, filters"}));
  CHECK_THROWS_WITH(conv_transpose(x, w, normal({2})), mentions({"the bias", "needs [1]"}));
}

}  // namespace
}  // namespace spool::test
