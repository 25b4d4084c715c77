#include <spool/ops/shape/shape.h>

#include <algorithm>
#include <complex>
#include <optional>

#include <spool/core/device.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/reduce/reduce.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using In = const Tensor&;
using Index = const Shape&;
/// Which element of the input an element of the result holds, if it holds one.
using Source = std::function<std::optional<Shape>(Index)>;

constexpr DType all_dtypes[] = {DType::boolean,   DType::uint8,   DType::int16,   DType::int32,
                                DType::int64,     DType::uint32,  DType::uint64,  DType::float16,
                                DType::bfloat16,  DType::float32, DType::float64, DType::complex64,
                                DType::complex128};

Shape index_at(std::int64_t position, Shape shape) {
  for (std::int64_t axis = shape.rank() - 1; axis >= 0; --axis) {
    const std::int64_t size = shape[axis];
    shape[axis] = position % size;
    position /= size;
  }
  return shape;
}

std::int64_t position_of(Index index, const Shape& shape) {
  std::int64_t position = 0;
  for (std::int64_t axis = 0; axis < shape.rank(); ++axis) {
    position = position * shape[axis] + index[axis];
  }
  return position;
}

Tensor rearranged(In x, const Shape& shape, const Source& source, double background) {
  const auto own = x.to_vector<std::complex<double>>();
  std::vector<std::complex<double>> result;
  for (std::int64_t position = 0; position < shape.numel(); ++position) {
    const std::optional<Shape> index = source(index_at(position, shape));
    result.push_back(index ? own.at(position_of(*index, x.shape())) : background);
  }
  return tensor(result, shape, {.dtype = x.dtype()});
}

/// Checks an op from shape `from` to shape `to`: its values in every dtype, and its gradients.
void check_moves(const std::function<Tensor(In)>& op, const Shape& from, const Shape& to,
                 const Source& source, double background = 0) {
  INFO("from " << from << " to " << to);
  check_op(
      {.op = [&](const Tensors& x) { return op(x[0]); },
       .inputs = {normal(from)},
       .reference = [&](const Tensors& x) { return rearranged(x[0], to, source, background); }});
  for (const DType dtype : all_dtypes) {
    const Tensor x =
        astype(rand(from, {.dtype = DType::complex128, .device = device()}) * 100, dtype);
    CHECK_THAT(op(x), equals(rearranged(x, to, source, background)));
  }
}

/// The same for an op that keeps the order of the elements.
void check_keeps_order(const std::function<Tensor(In)>& op, const Shape& from, const Shape& to) {
  check_moves(op, from, to, [&](Index i) { return index_at(position_of(i, to), from); });
}

std::optional<Shape> only_if(bool holds, Shape index) {
  if (!holds) return std::nullopt;
  return index;
}

Tensor counting(const Shape& shape) {
  return reshape(arange(shape.numel(), {.dtype = DType::float64, .device = device()}), shape);
}

TEST_CASE("reshape, flatten, squeeze and unsqueeze keep the order of the elements") {
  check_keeps_order([](In x) { return reshape(x, {4, -1}); }, {2, 3, 4}, {4, 6});
  check_keeps_order([](In x) { return reshape(x, {}); }, {1, 1}, {});
  check_keeps_order([](In x) { return reshape(x, {-1, 5}); }, {3, 0}, {0, 5});
  check_keeps_order([](In x) { return reshape(x, {1, 2, 1, 1, 3, 1, 2, 1}); }, {6, 2},
                    {1, 2, 1, 1, 3, 1, 2, 1});
  check_keeps_order([](In x) { return flatten(x); }, {}, {1});
  check_keeps_order([](In x) { return flatten(x, 1); }, {0, 3, 2}, {0, 6});
  check_keeps_order([](In x) { return flatten(x, 1, -2); }, {2, 3, 2, 2}, {2, 6, 2});
  check_keeps_order([](In x) { return squeeze(x, -2); }, {2, 1, 3}, {2, 3});
  check_keeps_order([](In x) { return unsqueeze(x, -1); }, {2, 3}, {2, 3, 1});
  check_keeps_order([](In x) { return unsqueeze(x, 0); }, {}, {1});
}

TEST_CASE("reshape is right for every split of every view") {
  const Tensor whole = counting({4, 3, 4});
  const Tensor views[] = {transpose(slice(whole, 0, 0, 2)),
                          permute(slice(whole, 2, 0, 2), {1, 0, 2}),
                          slice(whole, 0, 0, 4, 2),
                          slice(whole, 2, 1, 4, 2),
                          broadcast_to(counting({3, 1}), {2, 3, 4}),
                          broadcast_to(counting({}), {4, 6})};
  for (const Tensor& x : views) {
    for (const std::int64_t first : {1, 2, 3, 4, 6, 8, 12, 24}) {
      for (const std::int64_t second : {1, 2, 3, 4, 6, 8, 12, 24}) {
        if (24 % (first * second) != 0) continue;
        INFO("strides " << x.strides() << " as " << first << " by " << second);
        CHECK(reshape(x, {first, second, -1}).to_vector<double>() == x.to_vector<double>());
      }
    }
  }
}

TEST_CASE("Views share their input's memory, and the other ops never do") {
  const Tensor x = counting({4, 1, 6});
  const Tensor gappy = slice(x, 2, 0, 4);
  for (const Tensor& y :
       {reshape(x, {-1}), reshape(gappy, {2, 2, 2, 2}), flatten(x), squeeze(gappy, 1),
        unsqueeze(gappy, 3), permute(x, {2, 0, 1}), transpose(x), gappy,
        broadcast_to(x, {2, 4, 5, 6}), select(x, 0, 0), diagonal(x)}) {
    CHECK(y.raw_data() == x.raw_data());
  }
  for (const Tensor& y :
       {reshape(gappy, {-1}), flip(x, {}), pad(x, 0, 0), triu(x), slice_update(x, x, 0, 0)}) {
    CHECK(y.raw_data() != x.raw_data());
    CHECK(y.is_contiguous());
  }
}

TEST_CASE("permute, transpose, broadcast_to and flip") {
  check_moves([](In x) { return permute(x, {-1, 0, 1}); }, {2, 3, 4}, {4, 2, 3},
              [](Index i) { return Shape{i[1], i[2], i[0]}; });
  check_keeps_order([](In x) { return permute(x, {}); }, {}, {});
  check_moves([](In x) { return transpose(x); }, {2, 3, 4}, {2, 4, 3},
              [](Index i) { return Shape{i[0], i[2], i[1]}; });
  check_moves([](In x) { return transpose(x, 0, -1); }, {2, 3, 4}, {4, 3, 2},
              [](Index i) { return Shape{i[2], i[1], i[0]}; });
  check_moves([](In x) { return broadcast_to(x, {2, 3, 2}); }, {3, 1}, {2, 3, 2},
              [](Index i) { return Shape{i[1], 0}; });
  check_keeps_order([](In x) { return broadcast_to(x, {0, 3}); }, {1, 3}, {0, 3});
  check_moves([](In x) { return flip(x, {0, -1}); }, {2, 3, 4}, {2, 3, 4},
              [](Index i) { return Shape{1 - i[0], i[1], 3 - i[2]}; });
  check_keeps_order([](In x) { return flip(x, 1); }, {2, 0}, {2, 0});
}

TEST_CASE("flip reverses each set of axes of a tensor that is split into tiles and threads") {
  const Shape shape = {is_emulated() ? 2 : 17, 65, 68};
  const Tensor x = astype(counting(shape), DType::float32);
  for (const Shape& axes : {Shape{0}, Shape{1}, Shape{2}, Shape{1, 2}, Shape{0, 1, 2}}) {
    for (const Tensor& input : {x, transpose(x)}) {
      INFO(axes << " of " << input.shape());
      const auto mirrored = [&](Shape i) {
        for (const std::int64_t axis : axes) i[axis] = input.size(axis) - 1 - i[axis];
        return i;
      };
      CHECK_THAT(flip(input, axes), equals(rearranged(input, input.shape(), mirrored, 0)));
    }
  }
}

TEST_CASE("slice and select") {
  check_moves([](In x) { return slice(x, 1, 1, 6, 2); }, {2, 7}, {2, 3},
              [](Index i) { return Shape{i[0], 1 + 2 * i[1]}; });
  check_moves([](In x) { return slice(x, -2, -2); }, {4, 3}, {2, 3},
              [](Index i) { return Shape{i[0] + 2, i[1]}; });
  check_keeps_order([](In x) { return slice(x, 0, 3, 1); }, {4, 3}, {0, 3});
  check_moves([](In x) { return select(x, 1, -1); }, {2, 3, 2}, {2, 2},
              [](Index i) { return Shape{i[0], 2, i[1]}; });
  check_moves([](In x) { return select(x, 0, 1); }, {3}, {}, [](Index) { return Shape{1}; });

  SECTION("bounds are clipped as in Python") {
    const Tensor x = counting({5});
    CHECK_THAT(slice(x, 0, -100, 100), equals(x));
    CHECK_THAT(slice(x, 0, INT64_MIN, -3), equals(values({0, 1})));
    CHECK_THAT(slice(x, 0, 1, INT64_MAX, INT64_MAX), equals(values({1})));
    CHECK(slice(x, 0, 5).shape() == Shape{0});
  }
}

TEST_CASE("Diagonals and triangles") {
  for (const std::int64_t offset : {-4, -1, 0, 2}) {
    CAPTURE(offset);
    const std::int64_t top = std::max<std::int64_t>(-offset, 0);
    const std::int64_t left = std::max<std::int64_t>(offset, 0);
    const std::int64_t length = std::max<std::int64_t>(std::min(3 - top, 4 - left), 0);
    const std::int64_t side = 2 + top + left;
    check_moves([=](In x) { return diagonal(x, offset); }, {2, 3, 4}, {2, length},
                [=](Index i) { return Shape{i[0], top + i[1], left + i[1]}; });
    check_moves([=](In x) { return diag_embed(x, offset); }, {2, 2}, {2, side, side},
                [=](Index i) { return only_if(i[2] - i[1] == offset, {i[0], i[1] - top}); });
    check_moves([=](In x) { return tril(x, offset); }, {2, 3, 4}, {2, 3, 4},
                [=](Index i) { return only_if(i[2] - i[1] <= offset, i); });
    check_moves([=](In x) { return triu(x, offset); }, {4, 3}, {4, 3},
                [=](Index i) { return only_if(i[1] - i[0] >= offset, i); });
  }
  const Tensor x = values({1, nan, inf, 4}, {2, 2});
  CHECK_THAT(tril(x), equals(values({1, 0, inf, 4}, {2, 2})));
  CHECK_THAT(tril(x, INT64_MAX), equals(x));
  CHECK_THAT(triu(x, INT64_MIN), equals(x));
  CHECK(diagonal(x, INT64_MIN).shape() == Shape{0});
  CHECK(tril(normal({2, 0, 3})).shape() == Shape{2, 0, 3});
}

TEST_CASE("pad") {
  check_moves([](In x) { return pad(x, {1, 0}, {0, 2}, {.value = 7}); }, {2, 2, 3}, {2, 3, 5},
              [](Index i) { return only_if(i[1] >= 1 && i[2] < 3, {i[0], i[1] - 1, i[2]}); }, 7);
  check_moves([](In x) { return pad(x, 2, 1); }, {2}, {5},
              [](Index i) { return only_if(i[0] == 2 || i[0] == 3, {i[0] - 2}); });
  check_moves([](In x) { return pad(x, 1, 1, {.value = 3}); }, {2, 0}, {2, 2},
              [](Index) { return std::nullopt; }, 3);
}

TEST_CASE("slice_update") {
  for (const std::int64_t start : {0, 1, -2}) {
    const std::int64_t first = start < 0 ? start + 5 : start;
    const auto reference = [=](const Tensors& x) {
      std::vector<double> result = x[0].to_vector<double>();
      const std::vector<double> update = x[1].to_vector<double>();
      for (std::int64_t i = 0; i < 6; ++i) result[i / 2 * 5 + first + i % 2] = update[i];
      return tensor(result, {3, 5});
    };
    check_op({.op = [=](const Tensors& x) { return slice_update(x[0], x[1], -1, start); },
              .inputs = {normal({3, 5}), normal({3, 2})},
              .reference = reference});
  }
  const Tensor x = leaf({1, 2, 3});
  CHECK_THAT(slice_update(x, normal({0}), 0, 3), equals(x));

  SECTION("from a view of its own input, leaving that and the seed alone") {
    const Tensor y = slice_update(x, slice(x, 0, 0, 2), 0, 1);
    const Tensor seed = values({1, 10, 100});
    CHECK_THAT(y, equals(values({1, 1, 2})));
    CHECK_THAT(grad(y, {x}, {.seed = seed})[0], equals(values({11, 100, 0})));
    CHECK_THAT(x, equals(values({1, 2, 3})));
    CHECK_THAT(seed, equals(values({1, 10, 100})));
  }
}

TEST_CASE("A long chain of updates overflows no stack and leaks nothing", "[deep-graph]") {
  const bool differentiates = GENERATE(false, true);
  const std::int64_t steps = device().is_cpu() ? 1'000'000 : (is_emulated() ? 400 : 20'000);
  const Tensor x = leaf({0, 0, 0, 0, 0});
  const Tensor update = leaf({1});
  const std::int64_t live = memory_stats(device()).live_bytes;
  {
    Tensor y = x;
    for (std::int64_t i = 0; i < steps; ++i) y = slice_update(y, update, 0, i % 4);
    if (differentiates) {
      const Tensors found = grad(sum(y), {x, update});
      CHECK_THAT(found[0], equals(values({0, 0, 0, 0, 1})));
      CHECK_THAT(found[1], equals(values({4})));
    }
  }
  CHECK(memory_stats(device()).live_bytes == live);
}

TEST_CASE("Bad shapes and axes are refused by name") {
  const Tensor x = normal({2, 3});
  const Tensor row = normal({3});
  CHECK_THROWS_WITH(reshape(x, {4, -1}), mentions({"reshape", "[4, -1]", "[2, 3]"}));
  CHECK_THROWS_WITH(reshape(x, {-1, -1}), mentions({"reshape", "[-1, -1]"}));
  CHECK_THROWS_WITH(reshape(x, {-2, -3}), mentions({"reshape", "negative"}));
  CHECK_THROWS_WITH(reshape(normal({0}), {0, -1}), mentions({"reshape", "inferred"}));
  CHECK_THROWS_WITH(reshape(normal({0}), {INT64_MAX, 4, 0}), mentions({"reshape"}));
  CHECK_THROWS_WITH(reshape(normal({0}), {0, INT64_MAX, 4}), mentions({"reshape", "too many"}));
  CHECK_THROWS_WITH(flatten(x, 1, 0), mentions({"flatten", "comes after"}));
  CHECK_THROWS_WITH(squeeze(x, 0), mentions({"squeeze", "axis 0", "[2, 3]"}));
  CHECK_THROWS_WITH(unsqueeze(x, 3), mentions({"unsqueeze", "axis 3"}));
  CHECK_THROWS_WITH(permute(x, {0}), mentions({"permute", "[0]", "[2, 3]"}));
  CHECK_THROWS_WITH(permute(x, {1, -1}), mentions({"permute", "twice"}));
  CHECK_THROWS_WITH(transpose(row), mentions({"transpose", "two axes", "[3]"}));
  CHECK_THROWS_WITH(broadcast_to(x, {2, 6}), mentions({"broadcast_to", "[2, 3]", "[2, 6]"}));
  CHECK_THROWS_WITH(broadcast_to(x, {-1, 2, 3}), mentions({"broadcast_to", "negative"}));
  CHECK_THROWS_WITH(flip(x, {0, 0}), mentions({"flip", "twice"}));
  CHECK_THROWS_WITH(slice(x, 2, 0), mentions({"slice", "axis 2"}));
  CHECK_THROWS_WITH(slice(x, 0, 1, 0, -1), mentions({"slice", "step", "flip"}));
  CHECK_THROWS_WITH(select(x, 1, -4), mentions({"select", "-4", "[2, 3]"}));
  CHECK_THROWS_WITH(diagonal(row), mentions({"diagonal", "two axes"}));
  CHECK_THROWS_WITH(tril(row), mentions({"tril", "two axes"}));
  CHECK_THROWS_WITH(diag_embed(normal({})), mentions({"diag_embed", "axis"}));
  CHECK_THROWS_WITH(diag_embed(row, INT64_MIN), mentions({"diag_embed", "too large"}));
  CHECK_THROWS_WITH(pad(x, {1, 1}, 1), mentions({"pad", "[1, 1]", "[1]"}));
  CHECK_THROWS_WITH(pad(x, -1, 0), mentions({"pad", "negative"}));
  CHECK_THROWS_WITH(pad(x, INT64_MAX, 0), mentions({"pad", "too large"}));
  CHECK_THROWS_WITH(slice_update(x, row, 0, 0), mentions({"slice_update", "[3]", "[2, 3]"}));
  CHECK_THROWS_WITH(slice_update(x, x, 1, 1), mentions({"slice_update", "does not fit"}));
  CHECK_THROWS_WITH(slice_update(x, astype(x, DType::float32), 0, 0),
                    mentions({"slice_update", "float32", "float64"}));
  CHECK_THROWS_WITH(reshape(Tensor(), {}), mentions({"reshape", "unset"}));
}

}  // namespace
}  // namespace spool::test
