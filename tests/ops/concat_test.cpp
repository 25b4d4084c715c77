#include <array>
#include <complex>
#include <random>

#include <spool/ops/concat/concat.h>
#include <spool/ops/conv/conv.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/index/index.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;

template <class T>
Tensor join_elements(const Tensors& parts, int64_t axis) {
  Shape shape = parts[0].shape();
  shape[axis] = 0;
  std::vector<std::vector<T>> elements;
  for (const Tensor& part : parts) {
    shape[axis] += part.size(axis);
    elements.push_back(part.to_vector<T>());
  }
  const int64_t rows = shape.sub(0, axis).numel();
  std::vector<T> joined;
  for (int64_t row = 0; row < rows; ++row) {
    for (const std::vector<T>& part : elements) {
      const int64_t length = std::ssize(part) / rows;
      joined.insert(joined.end(), part.begin() + row * length, part.begin() + (row + 1) * length);
    }
  }
  return tensor(joined, shape, {.dtype = parts[0].dtype()});
}

Tensor reference(const Tensors& parts, int64_t axis) {
  if (axis < 0) axis += parts[0].rank();
  return is_differentiable(parts[0].dtype()) ? join_elements<std::complex<double>>(parts, axis)
                                             : join_elements<int64_t>(parts, axis);
}

Tensor random_tensor(const Shape& shape, DType dtype) {
  if (is_differentiable(dtype)) return normal(shape, dtype);
  return to(astype(randint(0, dtype == DType::boolean ? 2 : 250, shape), dtype), device());
}

/// Tensors of `shape`, but with these sizes on the axis.
Tensors parts_of(Shape shape, int64_t axis, const Shape& sizes, DType dtype = DType::float64) {
  Tensors parts;
  for (const int64_t size : sizes) {
    shape[axis < 0 ? axis + shape.rank() : axis] = size;
    parts.push_back(random_tensor(shape, dtype));
  }
  return parts;
}

Tensors as_leaves(Tensors parts) {
  for (Tensor& part : parts) part = detach(part).set_requires_grad(true);
  return parts;
}

void check_values(const Tensors& parts, int64_t axis) {
  INFO(parts.size() << " of " << parts[0].dtype() << parts[0].shape() << " on axis " << axis);
  const Tensor joined = concat(parts, axis);
  CHECK(joined.is_contiguous());
  CHECK(joined.device() == device());
  CHECK_THAT(joined, equals(reference(parts, axis)));
}

/// The gradients have the inputs' shapes and, joined, are the upstream one.
void check_gradients(const Tensors& parts, int64_t axis) {
  const Tensors leaves = as_leaves(parts);
  const Tensor joined = concat(leaves, axis);
  const Tensor seed = normal(joined.shape(), joined.dtype());
  const Tensors gradients = grad(joined, leaves, {.seed = seed});
  for (std::size_t i = 0; i < parts.size(); ++i) CHECK(gradients[i].shape() == parts[i].shape());
  CHECK_THAT(reference(gradients, axis), equals(seed));
}

void check_concat(const Tensors& parts, int64_t axis) {
  check_op({.op = [=](const Tensors& x) { return concat(x, axis); },
            .inputs = parts,
            .reference = [=](const Tensors& x) { return reference(x, axis); }});
}

/// The op is linear, so a large step costs nothing and keeps rounding out of the differences.
template <class Function>
void check_jacobian(const Function& function, const Tensors& parts) {
  CHECK_THAT(
      gradcheck(function, parts, {.fast = is_emulated(), .step = 1, .atol = 1e-11, .rtol = 0}),
      testing::passes());
}

class Dice {
 public:
  int64_t between(int64_t least, int64_t most) { return least + bits_() % (most - least + 1); }
  Shape several(int64_t count, int64_t least, int64_t most) {
    Shape numbers;
    while (numbers.rank() < count) numbers.push_back(between(least, most));
    return numbers;
  }

 private:
  std::mt19937 bits_;
};

Tensor indices(const std::vector<double>& rows) { return values(rows, DType::int64); }

TEST_CASE("concat places its inputs one after another",
          "[tf:testHStack][tf:testVStack][tf:test4DStack][tf:testConcatNegativeAxis]") {
  const Tensor a = values({1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensor b = values({7, 8, 9, 10, 11, 12}, {2, 3});
  CHECK_THAT(concat({a, b}, -2), equals(values({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, {4, 3})));
  CHECK_THAT(concat({a, b}, -1), equals(values({1, 2, 3, 7, 8, 9, 4, 5, 6, 10, 11, 12}, {2, 6})));
  check_concat(parts_of({4, 4}, 0, {4, 4}), 0);
  check_concat(parts_of({4, 4}, 1, {4, 4}), 1);
  check_concat(parts_of({2, 3, 0, 1}, 2, {1, 4}), 2);
  check_concat(parts_of({2, 0}, 1, {1, 3}, DType::complex128), -1);
  check_concat({normal({3, 2})}, 0);
}

TEST_CASE("concat takes every dtype", "[tf:testRandom][tf:testInt32GPU]") {
  Dice dice;
  for (const DType dtype : {DType::boolean, DType::uint8, DType::int16, DType::int32, DType::int64,
                            DType::uint32, DType::uint64, DType::float16, DType::bfloat16,
                            DType::float32, DType::float64, DType::complex64, DType::complex128}) {
    for (int64_t axis = 0; axis < 5; ++axis) {
      const Shape sizes = dice.several(dice.between(2, 9), 1, 4);
      check_values(parts_of(dice.several(5, 1, 4), axis, sizes, dtype), axis);
    }
  }
}

template <class T>
void check_extremes() {
  const std::vector<T> all = {std::numeric_limits<T>::min(), 1, std::numeric_limits<T>::max()};
  const TensorOptions options{.device = device()};
  const Tensor joined =
      concat({tensor<T>({all[0], all[1]}, {2}, options), tensor<T>({all[2]}, {1}, options)});
  CHECK(joined.dtype() == dtype_of<T>);
  CHECK(joined.to_vector<T>() == all);
}

TEST_CASE("concat keeps an integer's type and value", "[tf:testConcatDtype]") {
  check_extremes<std::int32_t>();
  check_extremes<int64_t>();
  check_extremes<std::uint32_t>();
  check_extremes<std::uint64_t>();
}

TEST_CASE("concat copies rows of any length and alignment") {
  for (const int64_t length : {1, 2, 3, 4, 7, 8, 15, 16, 17, 48, 63, 64, 65, 256, 257}) {
    Tensors parts = parts_of({3, 0}, 1, {length, 2 * length, length + 16}, DType::uint8);
    check_values(parts, 1);
    parts[2] = slice(parts[2], 1, 1, length + 1);
    check_values(parts, 1);
  }
}

TEST_CASE("concat shares large results among threads by rows or by columns") {
  check_values(parts_of({700, 0}, 1, {100, 1, 33}, DType::float32), 1);
  check_values(parts_of({11, 0}, 1, {5001, 3, 0, 2999}, DType::float32), 1);
  check_values(parts_of({0}, 0, {70'001, 5, 30'000}, DType::float32), 0);
}

TEST_CASE("concat takes any container and any integer as the axis",
          "[tf:testConcatTuple][tf:testConcatAxisType]") {
  const Tensors parts = parts_of({2, 0}, 1, {1, 3});
  const Tensor expected = reference(parts, 1);
  CHECK_THAT(concat(parts, std::int32_t{1}), equals(expected));
  CHECK_THAT(concat(std::array{parts[0], parts[1]}, int64_t{1}), equals(expected));
  CHECK_THAT(concat({parts[0], parts[1]}, std::size_t{1}), equals(expected));
  CHECK_THAT(concat(std::span(parts), 1U), equals(expected));
}

TEST_CASE("concat reads a parameter's current value into new memory", "[tf:testRefType]") {
  const Tensor w = leaf({1, 2});
  const Tensor before = concat({w});
  {
    const NoGrad unrecorded;
    w += 10;
  }
  CHECK_THAT(concat({before, w}), equals(values({1, 2, 11, 12})));
}

TEST_CASE("concat takes empty inputs", "[tf:testConcatEmpty][tf:testZeroSize][empty]") {
  for (const Shape& outer : {Shape{}, Shape{2}, Shape{0}}) {
    for (const Shape& inner : {Shape{}, Shape{3}, Shape{0}}) {
      Shape shape = outer;
      shape.push_back(0);
      for (const int64_t size : inner) shape.push_back(size);
      for (int pairing = 0; pairing < 9; ++pairing) {
        const Tensors parts = parts_of(shape, outer.rank(), {pairing / 3, pairing % 3});
        check_values(parts, outer.rank());
        check_gradients(parts, outer.rank());
      }
    }
  }
  check_concat(parts_of({2, 0}, 1, {0, 3, 0}), 1);
  CHECK_THROWS_WITH(concat({normal({0}), normal({0})}, 5), mentions({"concat", "axis 5"}));
  CHECK_THROWS_WITH(concat({normal({2, 3}), normal({0, 4})}), mentions({"[0, 4]", "[2, 3]"}));
}

TEST_CASE("concat takes thousands of inputs", "[tf:testConcatLargeNumberOfTensors]") {
  const Tensors parts = unstack(normal({is_emulated() ? 1000 : 5000, 7, 13}, DType::float32));
  check_values(parts, 0);
  check_values(parts, 1);
}

TEST_CASE("concat takes any mixture of views") {
  for (const int count : {2, 12, 40}) {
    Tensors parts;
    for (int i = 0; i < count; ++i) {
      parts.push_back(normal({3, 1, 4}));
      parts.push_back(scrambled(normal({3, 2, 4})));
      parts.push_back(normal({3, 0, 4}));
      parts.push_back(broadcast_to(normal({2, 4}), {3, 2, 4}));
      parts.push_back(slice(normal({6, 3, 4}), 0, 1, 6, 2));
    }
    check_values(parts, 1);
  }
}

TEST_CASE("concat takes small slices of large results", "[tf:testCreateMemDecBlockedFormat]") {
  const Shape shape = is_emulated() ? Shape{1, 81, 40, 1} : Shape{1, 8178, 4082, 1};
  const Tensor image = ones(shape, {.device = device()});
  const auto corner = [&](double weight) {
    const Tensor scaled = conv(image, values({weight}, {1, 1, 1, 1}, DType::float32), {},
                               {.layout = Layout::channels_last});
    return slice(slice(scaled, 1, shape[1] - 2), 2, shape[2] - 2);
  };
  CHECK_THAT(concat({corner(2), corner(3)}, 3),
             equals(values({2, 3, 2, 3, 2, 3, 2, 3}, {1, 2, 2, 2}, DType::float32)));
}

TEST_CASE("concat passes 2^31 elements", "[.huge]") {
  const TensorOptions bytes{.dtype = DType::uint8, .device = device()};
  const int64_t half = (int64_t{1} << 30) + 1;
  const Tensor joined = concat({full({2, half}, 1, bytes), full({2, 1}, 2, bytes)}, 1);
  CHECK_THAT(slice(joined, 1, half - 1), equals(values({1, 2, 1, 2}, {2, 2}, DType::uint8)));
}

TEST_CASE("concat refuses bad input",
          "[tf:testInvalidConcatDimTypeAndShape][tf:testConcatInvalidAxis][tf:testConcatNoScalars]"
          "[tf:testShapeError][tf:testShapeWithUnknownConcatDim][bad-input]") {
  STATIC_REQUIRE(!std::is_convertible_v<double, Int>);
  STATIC_REQUIRE(!std::is_convertible_v<Shape, Int>);
  CHECK_THROWS_AS(concat(Tensors{}), InvalidArgument);
  CHECK_THROWS_WITH(concat({normal({2}), Tensor()}), mentions({"input 1", "unset"}));
  CHECK_THROWS_WITH(concat({normal({2}), normal({2})}, 1), mentions({"axis 1", "rank 1"}));
  CHECK_THROWS_WITH(concat({normal({}), normal({})}), mentions({"rank 0", "stack"}));

  const Tensor cube = normal({4, 4, 4});
  CHECK_THROWS_WITH(concat({cube, cube}, 3), mentions({"axis 3", "rank 3"}));
  CHECK_THROWS_WITH(concat({cube, cube}, -4), mentions({"axis -4", "rank 3"}));
  CHECK_THROWS_WITH(concat({cube, cube, normal({4, 4, 5})}, 1),
                    mentions({"concat: input 2", "[4, 4, 5]", "[4, 4, 4]", "only on axis 1"}));
  for (int axis = 0; axis < 3; ++axis) {
    CHECK(concat({cube, cube}, axis).rank() == 3);
    CHECK_THROWS_WITH(concat({cube, normal({4, 4})}, axis), mentions({"[4, 4]", "rank 3"}));
  }

  const Tensor real = values({1.5}, DType::float32);
  CHECK_THROWS_WITH(concat({real, indices({7})}), mentions({"float32", "int64"}));
  CHECK_THROWS_WITH(concat({indices({7}), real}), mentions({"float32", "int64"}));
  if (!device().is_cpu()) CHECK_THROWS_WITH(concat({real, ones({1})}), mentions({"cpu", "cuda"}));
}

TEST_CASE("each gradient is a slice of the upstream one",
          "[tf:testGradientsSimple][tf:testGradientsFirstDim][tf:testGradientsLastDim]"
          "[tf:testGradientWithUnknownInputDim][tf:testGradientsNegativeAxis]") {
  for (const DType dtype : {DType::float32, DType::complex64}) {
    for (const int axis : {1, -2}) check_gradients(parts_of({10, 0, 2}, 1, {1, 2, 6}, dtype), axis);
    check_gradients(parts_of({0, 10, 2}, 0, {1, 2, 6}, dtype), 0);
    for (const int axis : {2, -1}) check_gradients(parts_of({10, 2, 0}, 2, {1, 2, 6}, dtype), axis);
  }
  check_gradients(parts_of({10, 2, 0}, 2, {3, 6}), 2);
}

TEST_CASE("so it is for many inputs of rank 5", "[tf:testGradientsRandom]") {
  Dice dice;
  for (int64_t axis = 0; axis < 5; ++axis) {
    const Shape sizes = dice.several(dice.between(12, 19), 1, 4);
    check_gradients(parts_of(dice.several(5, 1, 4), axis, sizes, DType::float32), axis);
  }
}

TEST_CASE("concat's Jacobian is exact",
          "[tf:testTensorConcatDim0Grad][tf:testTensorConcatDim1Grad]") {
  check_jacobian([](const Tensors& x) { return concat(x, 0); },
                 parts_of({0, 7, 3}, 0, {20, 10, 14}));
  check_jacobian([](const Tensors& x) { return concat(x, 1); }, parts_of({20, 0, 3}, 1, {7, 3, 1}));
}

TEST_CASE("an input that is given many times collects every slice", "[repeated-input]") {
  const Tensor x = leaf({1, 2});
  const Tensor joined = concat(Tensors(5000, x));
  CHECK(joined.shape() == Shape{10'000});
  backward(joined, {.seed = arange(10'000, {.dtype = DType::float64, .device = device()})});
  CHECK_THAT(x.grad(), equals(values({24'995'000, 25'000'000})));
}

TEST_CASE("a row-sparse gradient passes through concat",
          "[tf:testIndexedSlicesConcatDim0Grad][tf:testIndexedSlicesConcatDim1Grad]"
          "[tf:testIndexedSlicesConcatDim2Grad][tf:testIndexedSlicesConcatDim1Grad_UnknownInputDim]"
          "[tf:testGradientsNegativeAxis]") {
  const int axis = GENERATE(0, 1, 2, -3, -2, -1);
  CAPTURE(axis);
  const auto lookup = [&](const Tensors& x) {
    return gather(concat(x, axis), indices({1, 2, 0, 5}), {.sparse_grad = true});
  };
  const Tensors parts = as_leaves(parts_of({6, 3, 2}, axis, {4, 3, 1}));
  check_jacobian(lookup, parts);
  CHECK_THAT(gradcheck(lookup, parts, {.order = 2, .fast = true}), testing::passes());
  backward(sum(lookup(parts)));
  for (const Tensor& part : parts) CHECK(part.has_sparse_grad());
}

TEST_CASE("on axis 0 an input receives the rows in its own range") {
  const Tensors parts = as_leaves(parts_of({0, 1}, 0, {2, 0, 3, 4}));
  backward(gather(concat(parts), indices({4, 1, 2, 4, 0}), {.sparse_grad = true}),
           {.seed = values({10, 20, 30, 40, 50}, {5, 1})});
  CHECK_THAT(parts[0].sparse_grad().rows, equals(indices({1, 0})));
  CHECK_THAT(parts[0].sparse_grad().values, equals(values({20, 50}, {2, 1})));
  CHECK(parts[1].sparse_grad().rows.numel() == 0);
  CHECK_THAT(parts[2].sparse_grad().rows, equals(indices({2, 0, 2})));
  CHECK(parts[3].sparse_grad().rows.numel() == 0);
  CHECK_THAT(parts[2].grad(), equals(values({30, 0, 50}, {3, 1})));
  CHECK_THAT(parts[3].grad(), equals(values({0, 0, 0, 0}, {4, 1})));
}

TEST_CASE("on another axis an input receives every row, and nothing dense is formed") {
  const Tensors parts = as_leaves(parts_of({10'000, 0}, 1, {1, 2}));
  const Tensor rows = gather(concat(parts, 1), indices({7, 3}), {.sparse_grad = true});
  const int64_t before = memory_stats(device()).live_bytes;
  reset_peak_memory(device());
  backward(rows, {.seed = values({1, 2, 3, 4, 5, 6}, {2, 3})});
  CHECK(memory_stats(device()).peak_bytes - before < 10'000);
  CHECK_THAT(parts[0].sparse_grad().values, equals(values({1, 4}, {2, 1})));
  CHECK_THAT(parts[1].sparse_grad().rows, equals(indices({7, 3})));
  CHECK_THAT(parts[1].sparse_grad().values, equals(values({2, 3, 5, 6}, {2, 2})));
}

TEST_CASE("a gradient with no rows passes through concat") {
  const Tensors parts = as_leaves(parts_of({0, 2}, 0, {1, 2}));
  backward(gather(concat(parts), indices({}), {.sparse_grad = true}), {.seed = normal({0, 2})});
  CHECK_THAT(parts[0].grad(), equals(values({0, 0}, {1, 2})));
}

TEST_CASE("stack joins along a new axis") {
  for (const int axis : {0, 1, 2, -1}) {
    check_op({.op = [=](const Tensors& x) { return stack(x, axis); },
              .inputs = {normal({2, 3}), normal({2, 3}), normal({2, 3})},
              .reference =
                  [=](Tensors x) {
                    for (Tensor& part : x) part = unsqueeze(part, axis);
                    return reference(x, axis);
                  }});
  }
  CHECK_THAT(stack({values({1}, Shape{}), values({2}, Shape{})}), equals(values({1, 2})));
  CHECK(stack({normal({0, 2}), normal({0, 2})}, 1).shape() == Shape{0, 2, 2});
  CHECK_THROWS_WITH(stack({normal({2}), normal({3})}), mentions({"stack: input 1", "[3]", "[2]"}));
  CHECK_THROWS_WITH(stack({normal({2})}, 2), mentions({"stack", "axis 2"}));
}

TEST_CASE("split and unstack give views, and unused ones have gradient zero") {
  const Tensor x = values({1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensors parts = split(x, {1, 0, 2}, -1);
  REQUIRE(parts.size() == 3);
  CHECK_THAT(parts[0], equals(values({1, 4}, {2, 1})));
  CHECK(parts[1].shape() == Shape{2, 0});
  CHECK_THAT(parts[2], equals(values({2, 3, 5, 6}, {2, 2})));
  CHECK(parts[2].data<double>() == x.data<double>() + 1);
  CHECK_THAT(unstack(x, 1).at(2), equals(values({3, 6})));
  CHECK(unstack(normal({0, 2})).empty());

  const auto uses_some = [](const Tensors& whole) {
    const Tensors columns = unstack(split(whole[0], {1, 3, 1}, 1)[1], 1);
    return columns[0] * columns[2];
  };
  CHECK_THAT(gradcheck(uses_some, {normal({2, 5})}, {.order = 2}), testing::passes());

  CHECK_THROWS_WITH(split(x, {1, 1}, 1), mentions({"split", "[1, 1]", "add up to 3"}));
  CHECK_THROWS_WITH(split(x, {4, -1}, 1), mentions({"split", "negative"}));
  CHECK_THROWS_WITH(unstack(x, 2), mentions({"unstack", "axis 2"}));
}

TEST_CASE("concat_offset gives each input's start", "[tf:testBasic][tf:testNegativeDim]") {
  for (const int axis : {1, -2}) {
    CHECK(concat_offset({{2, 3, 5}, {2, 7, 5}, {2, 20, 5}}, axis) ==
          std::vector<Shape>{{0, 0, 0}, {0, 3, 0}, {0, 10, 0}});
  }
  CHECK(concat_offset({{2, 3, 5}, {1, 3, 5}, {3, 3, 5}}, -3) ==
        std::vector<Shape>{{0, 0, 0}, {2, 0, 0}, {3, 0, 0}});
}

TEST_CASE(
    "concat_offset refuses what concat does",
    "[tf:testNotVector][tf:testConcatDimOutOfRange][tf:testDimMismatch][tf:testSizeMismatch]") {
  STATIC_REQUIRE(!std::is_convertible_v<std::vector<std::vector<int>>, Shape>);
  CHECK_THROWS_WITH(concat_offset({{2, 3, 5}, {2, 7, 5}}, 4), mentions({"axis 4", "rank 3"}));
  CHECK_THROWS_WITH(concat_offset({{2, 3, 5}, {2, 7, 5, 10}}, 1), mentions({"rank 3"}));
  CHECK_THROWS_WITH(concat_offset({{2, 3, 5}, {2, 7, 10}}, 1),
                    mentions({"concat_offset: input 1", "axis 1", "[2, 7, 10]", "[2, 3, 5]"}));
  CHECK_THROWS_WITH(concat_offset({Shape{2}, Shape{-1}}, 0), mentions({"concat_offset", "[-1]"}));
  CHECK_THROWS_AS(concat_offset(std::vector<Shape>{}, 0), InvalidArgument);
}

}  // namespace
}  // namespace spool::test
