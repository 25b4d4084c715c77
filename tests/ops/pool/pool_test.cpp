#include <tuple>
#include <vector>

#include <spool/core/threads.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "ops/pool/pool_case.h"

namespace spool::test {
namespace {

const Padding same = Padding::same();

using Method = Tensor (PoolCase::*)(const Tensor&) const;

/// Checks a channels-last example whose input counts up from 1, and the same channels-first.
void check_example(Method method, PoolCase pool, const Shape& output_size,
                   const std::vector<double>& output) {
  pool.layout = Layout::channels_last;
  INFO(pool);
  const TensorOptions options{.dtype = DType::float32, .device = device()};
  const Tensor x = reshape(arange(1, pool.shape().numel() + 1, 1, options), pool.shape());
  const Tensor expected =
      values(output, full_shape(1, pool.channels, output_size, pool.layout), DType::float32);
  CHECK_THAT((pool.*method)(x), close_to(expected));
  pool.layout = Layout::channels_first;
  CHECK_THAT((pool.*method)(permute(x, {0, 4, 1, 2, 3})),
             close_to(permute(expected, {0, 4, 1, 2, 3})));
}

/// The first and second gradients against finite differences, in float32.
void check_differences(Method method, std::initializer_list<PoolCase> pools) {
  for (PoolCase pool : pools) {
    for (const Layout layout : layouts) {
      pool.layout = layout;
      INFO(pool);
      const auto op = [&](const Tensors& x) { return (pool.*method)(x[0]); };
      CHECK_THAT(gradcheck(op, {astype(distinct(pool.shape()), DType::float32)},
                           {.order = 2, .step = 1.0 / 128, .atol = 1e-3, .rtol = 0}),
                 testing::passes());
    }
  }
}

/// A one-dimensional example, laid along one axis of a larger input and copied across the rest.
struct Line {
  int64_t channels;
  int64_t rank;
  int64_t axis;
  Layout layout;

  /// `value` for the example's axis, and `other` for the rest.
  Ints field(int64_t value, int64_t other) const {
    Shape numbers = Shape::filled(rank, other);
    numbers[axis] = value;
    return numbers;
  }
  Tensor spread(const std::vector<double>& elements) const {
    const int64_t length = std::ssize(elements);
    const Tensor line = values(elements, full_shape(1, 1, field(length, 1), layout));
    return clone(broadcast_to(line, full_shape(1, channels, field(length, 2), layout)));
  }
  PoolCase pool(int64_t kernel, int64_t stride, int64_t padding) const {
    return {.kernel = field(kernel, 1),
            .stride = field(stride, 1),
            .padding = field(padding, 0),
            .layout = layout};
  }
};

template <class Body>
void for_each_line(const Body& body) {
  for (const Layout layout : layouts) {
    for (const int64_t channels : {1, 9}) {
      for (int64_t rank = 1; rank <= 3; ++rank) {
        for (int64_t axis = 0; axis < rank; ++axis) {
          CAPTURE(layout, channels, rank, axis);
          body(Line{channels, rank, axis, layout});
        }
      }
    }
  }
}

Tensor gradient_of_sum(const Tensor& y, const Tensor& x) {
  return grad(y, {x}, {.seed = ones_like(y), .create_graph = true})[0];
}

TEST_CASE("average pooling in three dimensions",
          "[tf:testAvgPool3dValidPadding][tf:testAvgPool3dSamePadding]"
          "[tf:testAvgPool3dSamePaddingDifferentStrides]") {
  const Method average = &PoolCase::average;
  check_example(average, {1, 3, {3, 3, 3}, 2, 2}, {1, 1, 1}, {20.5, 21.5, 22.5});
  check_example(average, {1, 3, {2, 2, 4}, 2, 2, same}, {1, 1, 2},
                {20.5, 21.5, 22.5, 26.5, 27.5, 28.5});
  check_example(average, {1, 1, {5, 8, 1}, {1, 2, 3}, {2, 3, 1}, same}, {3, 3, 1},
                {1.5, 4.5, 7.5, 17.5, 20.5, 23.5, 33.5, 36.5, 39.5});
}

TEST_CASE("max pooling in three dimensions",
          "[tf:testMaxPool3dValidPadding][tf:testMaxPool3dSamePadding]"
          "[tf:testMaxPool3dSamePaddingDifferentStrides]") {
  const Method max = &PoolCase::max;
  check_example(max, {1, 3, {3, 3, 3}, 2, 2}, {1, 1, 1}, {40, 41, 42});
  check_example(max, {1, 3, {2, 2, 3}, 2, 2, same}, {1, 1, 2}, {31, 32, 33, 34, 35, 36});
  check_example(max, {1, 1, {5, 8, 1}, {1, 2, 3}, {2, 3, 1}, same}, {3, 3, 1},
                {2, 5, 8, 18, 21, 24, 34, 37, 40});

  std::vector<double> corners;
  for (int window = 0; window < 5 * 14 * 14; ++window) {
    const int row = window / (14 * 14) * 27 + std::min(window / 14 % 14 * 2 + 1, 26);
    const int cell = row * 27 + std::min(window % 14 * 2 + 1, 26);
    for (int channel = 1; channel <= 64; ++channel) corners.push_back(cell * 64 + channel);
  }
  check_example(max, {1, 64, {5, 27, 27}, {1, 2, 2}, {1, 2, 2}, same}, {5, 14, 14}, corners);
}

TEST_CASE("a stride beyond the kernel skips cells", "[tf:testKernelSmallerThanStride]") {
  for (const Method method : {&PoolCase::max, &PoolCase::average}) {
    check_example(method, {1, 1, {3, 3, 3}, 1, 2, same}, {2, 2, 2}, {1, 3, 7, 9, 19, 21, 25, 27});
  }
  const PoolCase pool{1, 1, {7, 7, 7}, 2, 3};
  check_example(&PoolCase::max, pool, {2, 2, 2}, {58, 61, 79, 82, 205, 208, 226, 229});
  check_example(&PoolCase::average, pool, {2, 2, 2},
                {29.5, 32.5, 50.5, 53.5, 176.5, 179.5, 197.5, 200.5});
}

TEST_CASE("an empty batch or no channels give an empty result",
          "[tf:testMaxPool3DEmptyTensorOutputShape]") {
  for (const Layout layout : layouts) {
    for (const auto& [batch, channels] : {std::pair{0, 64}, {2, 0}}) {
      const PoolCase pool{batch, channels, {112, 112, 112}, 2, 2, {}, 1, false, false, {}, layout};
      const Shape expected = full_shape(batch, channels, {56, 56, 56}, layout);
      const Tensor x = normal(pool.shape()).set_requires_grad(true);
      CHECK(pool.max_with_indices(x).indices.shape() == expected);
      for (const Tensor& y : {pool.max(x), pool.average(x)}) {
        CHECK(y.shape() == expected);
        CHECK(gradient_of_sum(y, x).shape() == x.shape());
      }
    }
  }
}

TEST_CASE("max pooling's gradients with no padding",
          "[tf:testMaxPoolGradValidPadding1_1_3d][tf:testMaxPoolGradValidPadding1_2_3d]"
          "[tf:testMaxPoolGradValidPadding2_1_6_3d][tf:testMaxPoolGradValidPadding2_1_7_3d]"
          "[tf:testMaxPoolGradValidPadding2_2_3d]") {
  check_differences(&PoolCase::max, {{1, 1, {3, 3, 3}, 1, 1},
                                     {1, 1, {3, 3, 3}, 1, 2},
                                     {1, 2, {2, 3, 4}, 2, 1},
                                     {1, 1, {3, 2, 7}, 2, 1},
                                     {2, 1, {2, 2, 2}, 2, 2}});
}

TEST_CASE("max pooling's gradients with same padding",
          "[tf:testMaxPoolGradSamePadding1_1_3d][tf:testMaxPoolGradSamePadding1_2_3d]"
          "[tf:testMaxPoolGradSamePadding2_1_3d][tf:testMaxPoolGradSamePadding2_2_3d]"
          "[tf:testMaxPoolGradSamePadding3_1_3d]") {
  check_differences(&PoolCase::max, {{1, 1, {3, 2, 4}, 1, 1, same},
                                     {1, 1, {3, 2, 4}, 1, 2, same},
                                     {1, 1, {3, 2, 4}, 2, 1, same},
                                     {1, 2, {5, 2, 4}, 2, 2, same},
                                     {1, 1, {3, 4, 2}, 3, 1, same}});
}

TEST_CASE("average pooling's gradients with no padding",
          "[tf:testAvgPoolGradValidPadding1_1_3d][tf:testAvgPoolGradValidPadding1_2_3d]"
          "[tf:testAvgPoolGradValidPadding2_1_3d][tf:testAvgPoolGradValidPadding2_2_3d]") {
  check_differences(&PoolCase::average, {{1, 1, {3, 3, 3}, 1, 1},
                                         {1, 1, {3, 3, 3}, 1, 2},
                                         {1, 2, {3, 3, 3}, 2, 1},
                                         {2, 2, {2, 2, 2}, 2, 2}});
}

TEST_CASE("average pooling's gradients with same padding",
          "[tf:testAvgPoolGradSamePadding1_1_3d][tf:testAvgPoolGradSamePadding1_2_3d]"
          "[tf:testAvgPoolGradSamePadding2_1_3d][tf:testAvgPoolGradSamePadding2_2_3d]"
          "[tf:testAvgPoolGradSamePadding3_1_3d]") {
  check_differences(&PoolCase::average, {{1, 2, {3, 2, 4}, 1, 1, same},
                                         {1, 2, {3, 2, 4}, 1, 2, same},
                                         {1, 1, {2, 2, 2}, 2, 1, same},
                                         {1, 1, {5, 2, 4}, 2, 2, same},
                                         {1, 1, {3, 6, 2}, 3, 1, same}});
}

TEST_CASE("ceil mode adds no window that starts in the padding", "[ceil-mode]") {
  for_each_line([](const Line& line) {
    PoolCase pool = line.pool(2, 2, 1);
    pool.ceil_mode = true;
    CHECK_THAT(pool.max(line.spread({-3, -1, -4, -2, -5})), equals(line.spread({-3, -1, -2})));
  });
}

TEST_CASE("cells that ceil mode adds beyond the padding are never counted", "[ceil-mode]") {
  for_each_line([](const Line& line) {
    PoolCase pool = line.pool(3, 2, 1);
    pool.ceil_mode = true;
    CHECK_THAT(pool.average(line.spread({2, 4, 6, 8})), equals(line.spread({3, 6, 8})));
    pool.count_include_pad = true;
    CHECK_THAT(pool.average(line.spread({2, 4, 6, 8})), equals(line.spread({2, 6, 4})));
  });
}

TEST_CASE("the first NaN is selected, and so is the first of several -inf", "[nan]") {
  for_each_line([](const Line& line) {
    const Tensor x = line.spread({nan, 1, 2, nan, -inf, -inf}).set_requires_grad(true);
    const auto [y, indices] = line.pool(2, 2, 0).max_with_indices(x);
    CHECK_THAT(y, equals(line.spread({nan, nan, -inf})));
    CHECK_THAT(gradient_of_sum(y, x), equals(line.spread({1, 0, 0, 1, 1, 0})));
    std::vector<double> along_line;
    for (const int64_t index : indices.to_vector<int64_t>()) {
      CHECK(index >= 0);
      along_line.push_back((index >> (line.rank - 1 - line.axis)) % 6);
    }
    CHECK_THAT(values(along_line, y.shape()), equals(line.spread({0, 3, 4})));
  });
}

TEST_CASE("an infinite cell or gradient reaches only its own windows") {
  for_each_line([](const Line& line) {
    const Tensor x = line.spread({1, 2, 3, inf, 5, 6, 7}).set_requires_grad(true);
    const PoolCase pool = line.pool(3, 2, 1);
    const Tensor seed = line.spread({inf, 3, 3, 2});
    const Tensor y = pool.average(x);
    CHECK_THAT(y, close_to(line.spread({1.5, inf, inf, 6.5})));
    CHECK_THAT(grad(y, {x}, {.seed = seed})[0], close_to(line.spread({inf, inf, 1, 2, 1, 2, 1})));
    CHECK_THAT(grad(pool.max(x), {x}, {.seed = seed})[0],
               equals(line.spread({0, inf, 0, 6, 0, 0, 2})));
  });
}

TEST_CASE("max pooling passes 2^31 elements", "[large-index][.huge]") {
  const auto last_of = [](const Tensor& x) { return select(flatten(x), 0, x.numel() - 1); };
  const Tensor x = zeros({2049, 1, 1024, 1024}, {.device = device()});
  assign(last_of(x), 7);
  x.set_requires_grad(true);
  Tensor y = max_pool(x, {.kernel = 2});
  CHECK(y.shape() == Shape{2049, 1, 512, 512});
  CHECK(last_of(y).item<float>() == 7);
  CHECK(min(detach(y)).item<float>() == 0);
  y = sum(y);
  CHECK(y.item<float>() == 7);
  const Tensor gradient = grad(y, {x})[0];
  CHECK(last_of(gradient).item<float>() == 1);
  CHECK_THAT(sum(gradient, {.axes = {1, 2, 3}}), equals(full({2049}, 512 * 512)));
}

TEST_CASE("strides do not change the gradient", "[strides]") {
  const Tensor x = permute(normal({1, 3, 3, 2}), {0, 3, 1, 2}).set_requires_grad(true);
  const Tensor y = avg_pool(x, {.kernel = 3, .stride = 2, .padding = 1, .count_include_pad = true});
  const Tensor expected = broadcast_to(values({1, 2, 1, 2, 4, 2, 1, 2, 1}, {3, 3}), x.shape()) / 9;
  for (const Tensor& seed :
       {ones_like(y), scrambled(ones_like(y)), broadcast_to(values({1}), y.shape())}) {
    CHECK_THAT(grad(y, {x}, {.seed = seed, .retain_graph = true})[0], close_to(expected, 1e-15));
  }
}

TEST_CASE("adaptive windows may overlap and may outnumber the cells", "[adaptive]") {
  for_each_line([](const Line& line) {
    const PoolCase pool{.output_size = line.field(3, 2), .layout = line.layout};
    const Tensor x = line.spread({1, 2, 4, 8, 16}).set_requires_grad(true);
    const Tensor y = pool.average(x);
    CHECK_THAT(y, close_to(line.spread({1.5, 4.666667, 12})));
    CHECK_THAT(gradient_of_sum(y, x), close_to(line.spread({0.5, 5. / 6, 1. / 3, 5. / 6, 0.5})));
    CHECK_THAT(pool.average(line.spread({2, 6})), equals(line.spread({2, 4, 6})));
  });
}

TEST_CASE("a second derivative passes through max pooling", "[second-order]") {
  for_each_line([](const Line& line) {
    const Tensor x = line.spread({1, 3, 2, -1}).set_requires_grad(true);
    const Tensor y = line.pool(2, 2, 0).max(x);
    const Tensor first = gradient_of_sum(y * y * y, x);
    CHECK_THAT(first, equals(line.spread({0, 27, 12, 0})));
    CHECK_THAT(gradient_of_sum(first, x), equals(line.spread({0, 18, 12, 0})));
  });
}

TEST_CASE("pooling takes every precision and any view") {
  for (PoolCase pool : {PoolCase{2, 3, {9}, 3, 2, 1}, PoolCase{1, 8, {5, 4}, {2, 3}, {2, 1}, same},
                        PoolCase{1, 2, {3, 4, 5}, 2, 2, Padding::uneven(1, 0), {1, 1, 2}, true},
                        PoolCase{.channels = 2, .size = {5, 3}, .output_size = {3, 4}}}) {
    for (const Layout layout : layouts) {
      pool.layout = layout;
      INFO(pool);
      const PoolReference plain(pool);
      check_op({.op = [&](const Tensors& x) { return pool.max(x[0]); },
                .inputs = {distinct(pool.shape())},
                .reference =
                    [&](const Tensors& x) { return plain.apply(plain.select(x[0]).map, x[0]); }});
      check_op({.op = [&](const Tensors& x) { return pool.average(x[0]); },
                .inputs = {normal(pool.shape())},
                .reference = [&](const Tensors& x) { return plain.apply(plain.average(), x[0]); }});
    }
  }
}

TEST_CASE("pooling takes contiguous views that are not aligned") {
  const PoolCase pool{.channels = 8,
                      .size = {4, 6},
                      .kernel = 3,
                      .stride = 2,
                      .padding = 1,
                      .layout = Layout::channels_last};
  const auto misaligned = [](const Shape& shape) {
    return reshape(slice(normal({shape.numel() + 1}, DType::float32), 0, 1), shape);
  };
  const PoolReference plain(pool);
  const Tensor x = misaligned(pool.shape()).set_requires_grad(true);
  const Tensor seed = misaligned(plain.output_shape());
  for (const auto& [y, map] :
       {std::pair{pool.max(x), plain.select(x).map}, {pool.average(x), plain.average()}}) {
    CHECK_THAT(y, close_to(plain.apply(map, x)));
    CHECK_THAT(grad(y, {x}, {.seed = seed})[0], close_to(plain.apply_adjoint(map, seed)));
  }
}

TEST_CASE("random windows match the definition, or are refused") {
  RandomPools pools;
  for (int i = 0; i < 400; ++i) {
    const PoolCase pool = pools.next();
    if (PoolReference(pool).is_valid()) {
      check_kernels(pool, i % 3 == 0 ? DType::float64 : DType::float32);
    } else {
      INFO(pool);
      CHECK_THROWS_AS(pool.max(normal(pool.shape())), InvalidArgument);
      CHECK_THROWS_AS(pool.average(normal(pool.shape())), InvalidArgument);
    }
  }
}

TEST_CASE("the windows that networks use, on odd and even sizes") {
  const DType dtype = GENERATE(DType::float32, DType::float16, DType::bfloat16, DType::float64);
  for (const Shape& size : {Shape{6, 8}, Shape{3, 5, 7}}) {
    check_kernels({1, 8, size, 2, 2}, dtype);
    for (const int stride : {1, 2}) {
      check_kernels({1, 8, size, 3, stride, 1}, dtype);
      check_kernels({1, 8, size, 3, stride, 0, 1, true}, dtype);
      check_kernels({1, 5, size, 3, stride, same, 1, false, true}, dtype);
    }
  }
}

TEST_CASE("inputs that span many tiles") {
  check_kernels({1, 5, {2, 700}, 2, {1, 3}, same});
  check_kernels({1, 2, {9000}, 3, 2, 1, 2});
  check_kernels({1, 17, {40, 50}, 3, 2, 1});
  check_kernels({1, 4, {40, 12, 14}, {3, 2, 2}, 2, same});
  check_kernels({1, 2100, {3, 4}, 2, 1});
}

TEST_CASE("long rows span many tiles, in every precision") {
  const DType dtype = GENERATE(DType::float32, DType::float16, DType::bfloat16, DType::float64);
  check_kernels({1, 1, {2, 4500}, {2, 3}, 2, {0, 1}}, dtype);
  check_kernels({1, 1, {7000}, 2, 5000}, dtype);
  check_kernels({1, 9, {26, 35}, 2, 2}, dtype);
  check_kernels({1, 17, {3, 20, 33}, 3, 2, 1, 1, true, true}, dtype);
  check_kernels({1, 17, {5, 150}, 2, {2, 5}}, dtype);
}

TEST_CASE("the usual windows on planes of many bands of rows") {
  for (const int kernel : {2, 3}) {
    for (const int stride : {1, 2}) {
      check_kernels({1, 2, {67, 70}, kernel, stride});
      check_kernels({1, 1, {2, 19, 531}, {2, kernel, kernel}, stride, 1, 1, true, true});
    }
  }
  // Slices under no window, and a last band under none.
  check_kernels({1, 2, {9, 10, 31}, {2, 3, 3}, {3, 2, 2}, {1, 0, 1}});
  check_kernels({1, 1, {57, 600}, 2, 2, Padding::uneven({0, 1}, {0, 0})});
}

TEST_CASE("one NaN is selected wherever it lies") {
  for (const int stride : {1, 2}) {
    const PoolCase pool{1, 1, {9, 35}, 3, stride};
    const PoolReference plain(pool);
    for (int64_t cell = 0; cell < pool.size.numel(); ++cell) {
      std::vector<double> cells(pool.size.numel(), 1);
      cells[cell] = nan;
      const Tensor x = values(cells, pool.shape(), DType::float32);
      CHECK_THAT(pool.max(x), equals(plain.apply(plain.select(x).map, x)));
    }
  }
}

TEST_CASE("a plane's bits do not depend on the planes beside it") {
  // On the CPU, vectors run along the rows of one small plane, and across many.
  const PoolCase pool{1, 32, {9, 19}, 3, 2, 1};
  for (const Method method : {&PoolCase::max, &PoolCase::average}) {
    const auto results = [&](const Tensor& planes) {
      const Tensor x = detach(planes).set_requires_grad(true);
      const Tensor y = (pool.*method)(x);
      return Tensors{y, grad(y, {x}, {.seed = detach(y)})[0]};
    };
    const Tensor x = normal(pool.shape(), DType::float32);
    const Tensors together = results(x);
    const Tensors alone = results(slice(x, 1, 0, 1));
    CHECK_THAT(alone[0], equals(slice(together[0], 1, 0, 1)));
    CHECK_THAT(alone[1], equals(slice(together[1], 1, 0, 1)));
  }
}

TEST_CASE("large windows") {
  for (const int channels : {1, 8}) {
    check_kernels({2, channels, {7, 7}, 7});
    check_kernels({1, channels, {17, 16}, 16});
    check_kernels({1, channels, {20, 23}, 17, 5, 3, 1, true});
    check_kernels({1, channels, {9, 9, 9}, 4, 3, 1, 2});
    check_kernels({1, channels, {3, 2}, 41, 1, same});
    check_kernels({.channels = channels, .size = {31, 50}, .output_size = {2, 3}});
  }
}

TEST_CASE("the average of a million cells is accurate in float32") {
  for (const Shape& shape : {Shape{1, 1, 1 << 20}, Shape{1, 1, 1024, 1024}}) {
    const Tensor mean = adaptive_avg_pool(full(shape, 0.1, {.device = device()}), 1);
    CHECK(std::abs(mean.item<double>() - 0.1) < 1e-6);
  }
}

TEST_CASE("a batch too large for the cache gives the bits of its images") {
  // Whole cache lines of channels and not, windows side by side and overlapping, and both layouts.
  const auto [channels, kernel, layout] =
      GENERATE(std::tuple(32, 2, Layout::channels_last), std::tuple(32, 3, Layout::channels_last),
               std::tuple(9, 2, Layout::channels_last), std::tuple(5, 2, Layout::channels_first),
               std::tuple(5, 3, Layout::channels_first));
  const PoolCase pool{
      .channels = channels, .size = {5, 29, 51}, .kernel = kernel, .stride = 2, .layout = layout};
  const Threads threads(3);
  const Tensor image = normal(pool.shape(), DType::float32);
  const int64_t copies = device().is_cpu() ? 9'000'000 / image.numel() + 1 : 2;
  const auto repeated = [&](const Tensor& x) { return concat(Tensors(copies, x)); };
  for (const auto op : {&PoolCase::max, &PoolCase::average}) {
    const auto results = [&](const Tensor& x) {
      const Tensor input = detach(x).set_requires_grad(true);
      const Tensor y = (pool.*op)(input);
      return Tensors{(pool.*op)(x), detach(y), grad(y, {input}, {.seed = detach(y)})[0]};
    };
    const Tensors expected = results(image);
    const Tensors found = results(repeated(image));
    for (std::size_t i = 0; i < found.size(); ++i)
      CHECK(all(found[i] == repeated(expected[i])).item<bool>());
  }
}

TEST_CASE("the number of threads changes no bit") {
  for (const Layout layout : layouts) {
    const PoolCase pool{1, 5, {131, 167}, 3, 1, 1, 1, false, false, {}, layout};
    const Tensor x = normal(pool.shape(), DType::float32).set_requires_grad(true);
    const auto results = [&](Method method, int count) {
      const Threads threads(count);
      const Tensor y = (pool.*method)(x);
      return Tensors{y, grad(y, {x}, {.seed = detach(x)})[0]};
    };
    for (const Method method : {&PoolCase::max, &PoolCase::average}) {
      const Tensors alone = results(method, 1);
      const Tensors shared = results(method, 3);
      CHECK_THAT(shared[0], equals(alone[0]));
      CHECK_THAT(shared[1], equals(alone[1]));
    }
  }
}

TEST_CASE("the stride defaults to the kernel, and writing to the indices is harmless") {
  const Tensor x = values({1, 5, 4, 2, 9}, {1, 1, 5}).set_requires_grad(true);
  const auto [y, indices] = max_pool_with_indices(x, {.kernel = 2});
  CHECK_THAT(y, equals(values({5, 4}, {1, 1, 2})));
  assign(indices, 1000);
  CHECK_THAT(gradient_of_sum(y, x), equals(values({0, 1, 1, 0, 0}, x.shape())));
}

TEST_CASE("pooling refuses bad input") {
  const Tensor x = normal({1, 2, 4, 5});
  CHECK_THROWS_WITH(max_pool(x, {}), mentions({"max_pool", ".kernel"}));
  CHECK_THROWS_WITH(max_pool({}, {.kernel = 2}), mentions({"max_pool", "unset"}));
  CHECK_THROWS_WITH(avg_pool(astype(x, DType::int32), {.kernel = 2}), mentions({"int32"}));
  CHECK_THROWS_WITH(max_pool(normal({4, 5}), {.kernel = 2}), mentions({"[4, 5]", "spatial"}));
  CHECK_THROWS_WITH(max_pool(x, {.kernel = {2, 2, 2}}), mentions({"[2, 2, 2]", "2 spatial"}));
  CHECK_THROWS_WITH(max_pool(x, {.kernel = 0}), mentions({"kernel", "at least 1"}));
  CHECK_THROWS_WITH(max_pool(x, {.kernel = 2, .stride = {1, 0}}), mentions({"stride", "[1, 0]"}));
  CHECK_THROWS_WITH(max_pool(x, {.kernel = 2, .padding = -1}), mentions({"padding", "[-1]"}));
  CHECK_THROWS_WITH(max_pool(x, {.kernel = 2, .dilation = 0}), mentions({"dilation"}));
  CHECK_THROWS_WITH(avg_pool(x, {.kernel = 5}), mentions({"spans 5", "axis 0", "only 4"}));
  CHECK_THROWS_WITH(avg_pool(x, {.kernel = 2, .padding = 2}), mentions({"only padding"}));
  CHECK_THROWS_WITH(max_pool(x, {.kernel = 50'000, .padding = same}), mentions({"2^31"}));
  CHECK_THROWS_WITH(adaptive_avg_pool(x, 0), mentions({"adaptive_avg_pool", "output size"}));
  CHECK_THROWS_WITH(adaptive_max_pool(normal({1, 2, 0}), 1), mentions({"[1, 2, 0]", "empty"}));
  CHECK_THROWS_AS(max_pool(normal({1, 2, 0}), {.kernel = 3, .padding = 2}), InvalidArgument);
}

}  // namespace
}  // namespace spool::test
