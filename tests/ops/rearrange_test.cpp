// The ops that are built on indexing: sorting, masks, repetition and resizing.
#include <algorithm>
#include <cmath>
#include <numeric>

#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/mask.h>
#include <spool/ops/index/repeat.h>
#include <spool/ops/index/resize.h>
#include <spool/ops/index/sort.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;
using Numbers = std::vector<double>;

Tensor positions(const Numbers& elements) { return values(elements, DType::int64); }

/// The first `count` of each row of a matrix, by the standard library's stable sort.
Sorted plain_sort(const Tensor& x, int64_t count, bool descending) {
  const Numbers all = x.to_vector<double>();
  Numbers chosen;
  std::vector<int64_t> indices;
  for (const double* row = all.data(); row < all.data() + all.size(); row += x.size(1)) {
    std::vector<int64_t> order(x.size(1));
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      if (descending) std::swap(a, b);
      return row[a] < row[b] || (std::isnan(row[b]) && !std::isnan(row[a]));
    });
    for (int64_t i = 0; i < count; ++i) {
      indices.push_back(order[i]);
      chosen.push_back(row[order[i]]);
    }
  }
  const Shape shape{x.size(0), count};
  return {tensor(chosen, shape, {.dtype = x.dtype()}), tensor(indices, shape)};
}

TEST_CASE("sort and topk pass gradients to the elements that they chose", "[sort]") {
  check_op({.op = [](const Tensors& x) { return sort(x[0]).values; },
            .inputs = {distinct({3, 5})},
            .reference = [](const Tensors& x) { return plain_sort(x[0], 5, false).values; }});
  check_op({.op = [](const Tensors& x) { return topk(x[0], 2, {.axis = 0}).values; },
            .inputs = {distinct({5, 3})},
            .reference =
                [](const Tensors& x) {
                  return transpose(plain_sort(transpose(x[0]), 2, true).values);
                }});
}

TEST_CASE("NaN sorts last, and equal elements keep their order", "[sort]") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16, DType::float32, DType::float64);
  const Tensor x = values({nan, 0.0, inf, -0.0, -nan, -inf, 1, -1, 1}, dtype);
  CHECK_THAT(argsort(x), equals(positions({5, 7, 1, 3, 6, 8, 2, 0, 4})));
  CHECK_THAT(argsort(x, {.descending = true}), equals(positions({0, 4, 2, 6, 8, 1, 3, 7, 5})));
  CHECK_THAT(topk(x, 3, {.largest = false}).values, equals(values({-inf, -1, 0}, dtype)));
}

TEST_CASE("integers sort exactly", "[sort]") {
  const auto order_of = [](const Tensor& x) { return argsort(to(x, device())); };
  const Tensor expected = positions({2, 1, 0});
  CHECK_THAT(order_of(tensor<int64_t>({INT64_MAX, INT64_MAX - 1, INT64_MIN})), equals(expected));
  CHECK_THAT(order_of(tensor<std::uint64_t>({UINT64_MAX, 1ULL << 63, 1})), equals(expected));
  CHECK_THAT(order_of(tensor<std::uint32_t>({UINT32_MAX, UINT32_MAX - 1, 0})), equals(expected));
  CHECK_THAT(order_of(tensor<std::int16_t>({5, -1, -300})), equals(expected));
  CHECK_THAT(order_of(tensor<bool>({true, false, true})), equals(positions({1, 0, 2})));
}

TEST_CASE("every method of sorting is stable, at any length", "[sort]") {
  const auto [rows, size, count] = GENERATE(table<int64_t, int64_t, int64_t>(
      {{70, 1, 1}, {300, 5, 5}, {3, 700, 700}, {2, 2100, 2100}, {2, 4100, 7}, {1, 9000, 512}}));
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const bool largest = dtype == DType::float32;
  CAPTURE(rows, size, count, dtype);
  // Many ties, and in double also values that differ only in their last bits.
  const Tensor coarse = round(normal({rows, size}) * 20) + round(normal({rows, size})) * 1e-12;
  const Tensor x = astype(where(coarse > 50, nan, coarse), dtype);
  const Sorted found = topk(x, count, {.largest = largest});
  const Sorted expected = plain_sort(x, count, largest);
  CHECK_THAT(found.indices, equals(expected.indices));
  CHECK_THAT(found.values, equals(expected.values));
}

TEST_CASE("topk keeps up with input that improves all the way", "[sort]") {
  CHECK_THAT(topk(arange(500, {.device = device()}), 2).indices, equals(positions({499, 498})));
}

TEST_CASE("sorting takes empty tensors, and refuses what has no order", "[sort]") {
  CHECK(sort(normal({0, 3})).indices.shape() == Shape{0, 3});
  CHECK(sort(normal({3, 0})).values.shape() == Shape{3, 0});
  CHECK(topk(normal({2, 3}), 0).values.shape() == Shape{2, 0});
  CHECK_THROWS_WITH(topk(normal({2, 3}), 4), mentions({"topk", "k is 4", "[2, 3]"}));
  CHECK_THROWS_WITH(sort(normal({2}, DType::complex64)), mentions({"sort", "no order"}));
  CHECK_THROWS_WITH(argsort(normal({2}), {.axis = 1}), mentions({"argsort", "axis 1"}));
}

TEST_CASE("masks fill and select, and gradients go where the values came from", "[mask]") {
  const Tensor x = leaf({1, 2, 3, 4, 5, 6});
  const Tensor matrix = reshape(x, {2, 3});
  const Tensor mask = values({1, 0, 1}, DType::boolean);
  const Tensor filled = masked_fill(matrix, mask, -inf);
  CHECK_THAT(filled, equals(values({-inf, 2, -inf, -inf, 5, -inf}, {2, 3})));
  CHECK_THAT(grad(sum(filled), {x})[0], equals(values({0, 1, 0, 0, 1, 0})));
  const Tensor chosen = masked_select(matrix, mask);
  CHECK_THAT(chosen, equals(values({1, 3, 4, 6})));
  CHECK_THAT(grad(sum(square(chosen)), {x})[0], equals(values({2, 0, 6, 8, 0, 12})));
  CHECK_THAT(masked_fill(values({1, 2, 3}, DType::uint8), mask, 7.0),
             equals(values({7, 2, 7}, DType::uint8)));
  CHECK_THROWS_WITH(masked_fill(values({1, 2, 3}, DType::uint8), mask, 300),
                    mentions({"masked_fill", "300", "uint8"}));

  CHECK_THAT(nonzero(values({0, nan, 0, -2, 0, 3}, {2, 3})),
             equals(values({0, 1, 1, 0, 1, 2}, {3, 2}, DType::int64)));
  CHECK(nonzero(values({0, 0})).shape() == Shape{0, 1});
  CHECK(nonzero(normal({2, 0})).shape() == Shape{0, 2});
  CHECK(nonzero(normal({})).shape() == Shape{1, 0});

  CHECK_THROWS_WITH(masked_fill(x, x, 0), mentions({"masked_fill", "boolean"}));
  CHECK_THROWS_WITH(masked_select(x, mask), mentions({"masked_select", "[3]", "[6]"}));
  CHECK_THROWS_WITH(masked_fill(positions({1, 2, 3}), mask, -inf), mentions({"-inf", "int64"}));
}

/// Checks an op on a [2, 3] input, whose result holds the elements at `sources`.
void check_copies(Tensor (*op)(const Tensor&), const Shape& shape,
                  const std::vector<int>& sources) {
  check_op({.op = [op](const Tensors& x) { return op(x[0]); },
            .inputs = {normal({2, 3})},
            .reference =
                [&](const Tensors& x) {
                  Numbers y(sources.size());
                  std::ranges::transform(sources, y.begin(),
                                         [&](int i) { return x[0].data<double>()[i]; });
                  return tensor(y, shape);
                }});
}

TEST_CASE("tile, repeat_interleave, roll and pad copy the right elements", "[repeat]") {
  using In = const Tensor&;
  check_copies([](In x) { return tile(x, 2); }, {2, 6}, {0, 1, 2, 0, 1, 2, 3, 4, 5, 3, 4, 5});
  check_copies([](In x) { return tile(x, {2, 1}); }, {4, 3}, {0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 5});
  check_copies([](In x) { return repeat_interleave(x, 2, -1); }, {2, 6},
               {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5});
  check_copies([](In x) { return roll(x, -5, 1); }, {2, 3}, {2, 0, 1, 5, 3, 4});
  check_copies([](In x) { return pad(x, {1, 0}, {0, 1}, {.mode = PadMode::reflect}); }, {3, 4},
               {3, 4, 5, 4, 0, 1, 2, 1, 3, 4, 5, 4});
  check_copies([](In x) { return pad(x, {1, 1}, {1, 2}, {.mode = PadMode::replicate}); }, {4, 6},
               {0, 0, 1, 2, 2, 2, 0, 0, 1, 2, 2, 2, 3, 3, 4, 5, 5, 5, 3, 3, 4, 5, 5, 5});

  const Tensor row = positions({1, 2, 3});
  CHECK_THAT(pad(row, 2, 1, {.mode = PadMode::replicate}), equals(positions({1, 1, 1, 2, 3, 3})));
  CHECK_THAT(pad(row, 4, 1, {.mode = PadMode::circular}),
             equals(positions({3, 1, 2, 3, 1, 2, 3, 1})));
  CHECK_THAT(pad(row, 4, 1, {.mode = PadMode::reflect}),
             equals(positions({1, 2, 3, 2, 1, 2, 3, 2})));
  CHECK(tile(row, 0).shape() == Shape{0});
  CHECK(tile(row, 1).raw_data() != row.raw_data());
  CHECK(roll(normal({0}), 3, 0).shape() == Shape{0});
  CHECK_THROWS_WITH(tile(row, {1, 2}), mentions({"tile", "[1, 2]", "[3]"}));
  CHECK_THROWS_WITH(repeat_interleave(row, -1, 0), mentions({"repeat_interleave", "-1"}));
  CHECK_THROWS_WITH(pad(normal({0}), 1, 1, {.mode = PadMode::reflect}),
                    mentions({"pad", "no cells"}));
  CHECK_THROWS_WITH(pad(row, -1, 1, {.mode = PadMode::reflect}), mentions({"pad", "[-1]"}));
}

Tensor line(const Numbers& cells, DType dtype = DType::float64) {
  return values(cells, {1, 1, cells.size()}, dtype);
}

TEST_CASE("resize gives PyTorch's values", "[resize]") {
  using enum Interpolation;
  const Tensor x = line({1, 2, 4, 8, 16});
  const auto gives = [&](const ResizeOptions& options, const Numbers& expected) {
    CHECK_THAT(resize(x, expected.size(), options), close_to(line(expected)));
  };
  gives({}, {1, 2, 8});
  gives({}, {1, 1, 2, 4, 4, 8, 16});
  gives({.mode = nearest_exact}, {1, 4, 16});
  gives({.mode = linear}, {1, 1.4375, 2.125, 3.375, 5.25, 7.75, 12.5, 16});
  gives({.mode = linear}, {1.75, 10});
  gives({.mode = linear, .align_corners = true}, {1, 2.6666667, 6.6666667, 16});
  gives({.mode = linear, .align_corners = true}, {1});
  gives({.mode = linear, .antialias = true}, {2.4090909, 9.3636364});
  gives({.mode = cubic}, {0.94748264, 1.5625, 2.8375289, 5.2311921, 10.234375, 16.420139});
  gives({.mode = cubic, .align_corners = true}, {1, 2.5185185, 5.962963, 16});
  gives({.mode = cubic, .antialias = true}, {1.2307692, 4.1581395, 12.861538});
  gives({.mode = cubic, .antialias = true},
        {0.96308725, 1.6412214, 2.9742477, 5.322338, 10.045802, 16.295302});
}

TEST_CASE("resize works on each axis in turn, in both layouts", "[resize]") {
  const ResizeOptions options =
      GENERATE(ResizeOptions{}, ResizeOptions{.mode = Interpolation::cubic},
               ResizeOptions{.mode = Interpolation::linear, .antialias = true});
  const auto matrix = [&](int64_t from, int64_t to) {
    return resize(unsqueeze(eye(from, {.dtype = DType::float64}), 0), to, options);
  };
  const auto plain = [&](const Tensors& x) {
    return matmul(matrix(2, 5), matmul(x[0], matrix(5, 3)), {.a = Transform::transpose});
  };
  check_op({.op = [&](const Tensors& x) { return resize(x[0], {5, 3}, options); },
            .inputs = {normal({2, 1, 2, 5})},
            .reference = plain});

  ResizeOptions last = options;
  last.layout = Layout::channels_last;
  const Tensor volume = normal({2, 3, 4, 2, 5});
  CHECK_THAT(resize(permute(volume, {0, 2, 3, 4, 1}), {2, 7, 5}, last),
             close_to(permute(resize(volume, {2, 7, 5}, options), {0, 2, 3, 4, 1}), 1e-12));
}

TEST_CASE("resize gives each of many lines what it gives that line alone", "[resize]") {
  const Threads threads(3);
  const std::int64_t channels = GENERATE(1, 3, 9, 70);
  const ResizeOptions options{.mode = Interpolation::cubic, .layout = Layout::channels_last};
  const Tensor x = astype(normal({53, is_emulated() ? 5 : 500, channels}), DType::float32);
  for (const std::int64_t size : {std::int64_t{3}, 2 * x.size(1) + 1}) {
    Tensors lines;
    for (const Tensor& one : unstack(x)) lines.push_back(resize(unsqueeze(one, 0), size, options));
    CHECK_THAT(resize(x, size, options), close_to(concat(lines)));
  }
}

TEST_CASE("resize keeps labels exact, and infinities in their place", "[resize]") {
  CHECK_THAT(resize(line({7, 9}, DType::uint8), 4), equals(line({7, 7, 9, 9}, DType::uint8)));
  CHECK_THAT(resize(line({1, inf, 3}), 5, {.mode = Interpolation::linear, .align_corners = true}),
             equals(line({1, inf, inf, inf, 3})));
  CHECK(resize(normal({0, 2, 3}), 5).shape() == Shape{0, 2, 5});

  const Tensor x = normal({1, 1, 2, 2});
  CHECK_THROWS_WITH(resize(x, {2, 0}), mentions({"resize", "[2, 0]"}));
  CHECK_THROWS_WITH(resize(x, {2, 2, 2}), mentions({"resize", "2 spatial axes"}));
  CHECK_THROWS_WITH(resize(normal({1, 1, 0}), 2), mentions({"resize", "empty"}));
  CHECK_THROWS_WITH(resize(x, 3, {.align_corners = true}), mentions({"align_corners", "linear"}));
  CHECK_THROWS_WITH(resize(astype(x, DType::int32), 3, {.mode = Interpolation::linear}),
                    mentions({"resize", "int32"}));
}

}  // namespace
}  // namespace spool::test
