#include <complex>

#include <spool/core/layout.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/index/index.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using Numbers = std::vector<std::complex<double>>;
using Positions = std::vector<std::int64_t>;

/// For each element of the values, the row-major position in the table that its index names.
/// `indices` is shared by all rows and columns, or has an entry for each element.
Positions positions_in(const Shape& table, std::int64_t axis, const Tensor& indices, bool shared) {
  const auto [outer, size, inner] = detail::split_at(table, axis);
  const Positions index = indices.to_vector<std::int64_t>();
  const std::int64_t count = shared ? indices.numel() : indices.size(axis);
  Positions positions;
  for (std::int64_t i = 0; i < outer * count * inner; ++i) {
    const std::int64_t row = index[shared ? i / inner % count : i];
    positions.push_back((i / inner / count * size + row) * inner + i % inner);
  }
  return positions;
}

Tensor read_at(const Tensor& table, const Positions& positions, const Shape& shape) {
  const Numbers elements = table.to_vector<std::complex<double>>();
  Numbers found;
  for (const std::int64_t position : positions) found.push_back(elements[position]);
  return tensor(found, shape, {.dtype = table.dtype()});
}

Tensor add_at(const Tensor& base, const Positions& positions, const Tensor& updates) {
  Numbers sums = base.to_vector<std::complex<double>>();
  const Numbers terms = updates.to_vector<std::complex<double>>();
  for (std::size_t i = 0; i < positions.size(); ++i) sums[positions[i]] += terms[i];
  return tensor(sums, base.shape(), {.dtype = base.dtype()});
}

Shape gathered(const Shape& table, std::int64_t axis, const Shape& indices) {
  Shape shape = table.sub(0, axis);
  for (const std::int64_t size : indices) shape.push_back(size);
  for (std::int64_t i = axis + 1; i < table.rank(); ++i) shape.push_back(table[i]);
  return shape;
}

Tensor indices_below(std::int64_t limit, const Shape& shape, DType dtype = DType::int64) {
  return to(astype(randint(0, limit, shape), dtype), device());
}

Tensor indices(const std::vector<double>& elements, const Shape& shape) {
  return values(elements, shape, DType::int64);
}
Tensor indices(const std::vector<double>& elements) { return values(elements, DType::int64); }

}  // namespace

TEST_CASE("gather and index_add match plain loops") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  const std::int64_t axis = GENERATE(0, 1, 2);
  const Shape table{2, 3, 4};
  for (const Shape& shape : {Shape{5}, Shape{2, 2}, Shape{}, Shape{0}}) {
    INFO(dtype << ", axis " << axis << ", indices " << shape);
    const Tensor index = indices_below(table[axis], shape, DType::int32);
    const Positions positions = positions_in(table, axis, index, true);
    const Shape result = gathered(table, axis, shape);
    check_op({.op = [&](const Tensors& x) { return gather(x[0], x[1], {.axis = axis}); },
              .inputs = {normal(table, dtype), index},
              .reference = [&](const Tensors& x) { return read_at(x[0], positions, result); }});
    check_op({.op = [&](const Tensors& x) { return index_add(x[0], x[1], x[2], axis - 3); },
              .inputs = {normal(table, dtype), index, normal(result, dtype)},
              .reference = [&](const Tensors& x) { return add_at(x[0], positions, x[2]); }});
  }
}

TEST_CASE("take_along_axis and scatter_add match plain loops") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  const std::int64_t axis = GENERATE(0, 1, 2);
  const Shape table{2, 3, 4};
  for (const std::int64_t count : {5, 1, 0}) {
    INFO(dtype << ", axis " << axis << ", count " << count);
    Shape shape = table;
    shape[axis] = count;
    const Tensor index = indices_below(table[axis], shape);
    const Positions positions = positions_in(table, axis, index, false);
    check_op({.op = [&](const Tensors& x) { return take_along_axis(x[0], x[1], axis); },
              .inputs = {normal(table, dtype), index},
              .reference = [&](const Tensors& x) { return read_at(x[0], positions, shape); }});
    check_op({.op = [&](const Tensors& x) { return scatter_add(x[0], x[1], x[2], axis); },
              .inputs = {normal(table, dtype), index, normal(shape, dtype)},
              .reference = [&](const Tensors& x) { return add_at(x[0], positions, x[2]); }});
  }
}

TEST_CASE("take_along_axis and scatter_add broadcast off the axis") {
  const Tensor index = indices_below(3, {1, 4, 2});
  const Shape shape{2, 4, 2};
  const Shape table{2, 3, 2};
  const Positions positions = positions_in(table, 1, broadcast_to(index, shape), false);
  check_op(
      {.op = [](const Tensors& x) { return take_along_axis(x[0], x[1], 1); },
       .inputs = {normal({2, 3, 1}), index},
       .reference =
           [&](const Tensors& x) { return read_at(broadcast_to(x[0], table), positions, shape); }});
  check_op(
      {.op = [](const Tensors& x) { return scatter_add(x[0], x[1], x[2], 1); },
       .inputs = {normal(table), index, normal({4, 1})},
       .reference =
           [&](const Tensors& x) { return add_at(x[0], positions, broadcast_to(x[2], shape)); }});
}

TEST_CASE("large lookups are exact in every dtype and alignment") {
  // Few long columns, many short ones, and rows that do and do not fill wide words.
  const auto [table, count] =
      GENERATE(std::pair{Shape{1, 7, 1}, 9001}, std::pair{Shape{3, 50, 8}, 300},
               std::pair{Shape{1, 40, 6}, 700}, std::pair{Shape{2, 3, 4101}, 5});
  const Shape shape{table[0], count, table[2]};
  const bool shared = GENERATE(true, false);
  const Tensor index = indices_below(table[1], shared ? Shape{count} : shape);
  const Positions positions = positions_in(table, 1, index, shared);
  const Tensor base = indices_below(100, table);
  const Tensor updates = indices_below(2, shape);
  const Tensor taken = read_at(base, positions, shape);
  const Tensor added = add_at(base, positions, updates);
  std::int64_t offset = 0;
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::complex128, DType::int64,
                            DType::uint8, DType::boolean}) {
    INFO(table << ", " << dtype << (shared ? ", shared indices" : ""));
    const Tensor memory = zeros({table.numel() + offset}, {.dtype = dtype, .device = device()});
    const Tensor x = assign(reshape(slice(memory, 0, offset), table), base);
    offset = 1 - offset;
    CHECK_THAT(shared ? gather(x, index, {.axis = 1}) : take_along_axis(x, index, 1),
               equals(astype(taken, dtype)));
    CHECK_THAT((shared ? index_add : scatter_add)(x, index, astype(updates, dtype), 1),
               equals(astype(added, dtype)));
  }
}

TEST_CASE("repeated indices add up to the same bits each time") {
  const Tensor index = indices_below(5, {2, 6000});
  const Tensor updates = normal({2, 6000}, DType::float32);
  const Tensor base = normal({2, 5}, DType::float32);
  CHECK_THAT(scatter_add(base, index, updates, 1), equals(scatter_add(base, index, updates, 1)));
}

TEST_CASE("gather can give a row-sparse gradient") {
  Tensor table = normal({4, 2}).set_requires_grad(true);
  const Tensor rows = indices({3, 0, 3}, {3, 1});
  const Tensor seed = values({1, 2, 3, 4, 5, 6}, {3, 1, 2});
  const auto sparse = [&](const Tensor& x) { return gather(x, rows, {.sparse_grad = true}); };
  const Tensor dense = values({3, 4, 0, 0, 0, 0, 6, 8}, {4, 2});

  SECTION("which names the rows that were read") {
    backward(sparse(table), {.seed = seed});
    REQUIRE(table.has_sparse_grad());
    const RowSparse gradient = table.sparse_grad();
    CHECK(gradient.shape == table.shape());
    CHECK_THAT(index_add(zeros_like(table), gradient.rows, gradient.values), equals(dense));
    CHECK(gradient.rows.numel() <= 3);
    CHECK_THAT(table.grad(), equals(dense));
  }
  SECTION("which stays sparse as it accumulates, until a dense one joins") {
    backward(sparse(table) + sparse(table), {.seed = seed});
    backward(sparse(table), {.seed = scrambled(seed)});
    CHECK(table.has_sparse_grad());
    CHECK_THAT(table.grad(), equals(3 * dense));
    backward(gather(table, rows), {.seed = seed});
    CHECK_FALSE(table.has_sparse_grad());
    CHECK_THAT(table.grad(), equals(4 * dense));
  }
  SECTION("which shares no memory with the indices or the seed") {
    backward(sparse(table), {.seed = seed});
    assign(rows, 1);
    assign(seed, 0);
    CHECK_THAT(table.grad(), equals(dense));
  }
  SECTION("of no rows") {
    backward(sum(gather(table, indices({}), {.sparse_grad = true})));
    CHECK_THAT(table.grad(), equals(zeros_like(table)));
  }
  SECTION("which other ops, and second derivatives, receive dense") {
    CHECK_THAT(
        gradcheck([&](const Tensors& x) { return sparse(x[0] * x[0]); }, {table}, {.order = 2}),
        testing::passes());
  }
}

TEST_CASE("backward refuses indices that have been changed", "[in-place]") {
  const Tensor table = leaf({1, 2, 3});
  const Tensor index = indices({0, 2});
  const Tensor y = sum(gather(table, index));
  const Tensor z = sum(take_along_axis(table, index, 0));
  assign(index, 99);
  CHECK_THROWS_WITH(backward(y), mentions({"gather"}));
  CHECK_THROWS_WITH(backward(z), mentions({"take_along_axis"}));
}

TEST_CASE("one_hot marks each index") {
  CHECK_THAT(one_hot(indices({2, 0}), 3),
             equals(values({0, 0, 1, 1, 0, 0}, {2, 3}, DType::float32)));
  CHECK_THAT(one_hot(values({1}, {}, DType::uint8), 2, {.dtype = DType::boolean}),
             equals(values({0, 1}, DType::boolean)));
  CHECK(one_hot(indices({}), 4).shape() == Shape{0, 4});
}

TEST_CASE("an index out of range is named with its position") {
  const Tensor x = normal({3, 2});
  const Tensor bad = indices({0, 1, 3, -1}, {2, 2});
  const auto names_it = [](const char* op) {
    return mentions({op, "index 3", "[1, 0]", "[0, 3)"});
  };
  CHECK_THROWS_WITH(gather(x, bad), names_it("gather"));
  CHECK_THROWS_WITH(index_add(x, bad, normal({2, 2, 2})), names_it("index_add"));
  CHECK_THROWS_WITH(take_along_axis(x, bad, 0), names_it("take_along_axis"));
  CHECK_THROWS_WITH(scatter_add(x, bad, normal({2, 2}), 0), names_it("scatter_add"));
  CHECK_THROWS_WITH(one_hot(bad, 3), names_it("one_hot"));
  CHECK_THROWS_WITH(gather(x, indices({-1})), mentions({"index -1"}));
  CHECK_THROWS_WITH(gather(x, values({0x1p63}, DType::uint64)), mentions({"9223372036854775808"}));
  CHECK_THROWS_WITH(gather(normal({0, 2}), indices({0})), mentions({"[0, 0)"}));
  CHECK_THROWS_WITH(gather(normal({3, 0}), indices({3})), mentions({"index 3"}));

  std::vector<double> many(100'000, 2);
  many[70'001] = 7;
  many[99'999] = 8;
  CHECK_THROWS_WITH(gather(x, indices(many)), mentions({"index 7", "[70001]"}));
  // The device is still usable.
  CHECK_THAT(gather(x, indices({2}, {})), equals(select(x, 0, 2)));
}

TEST_CASE("lookups explain bad shapes and dtypes") {
  const Tensor x = normal({3, 2});
  const Tensor index = indices({0, 1});
  CHECK_THROWS_WITH(gather(x, values({0})), mentions({"gather", "float64"}));
  CHECK_THROWS_WITH(gather(x, values({0}, DType::boolean)), mentions({"gather", "bool"}));
  CHECK_THROWS_WITH(gather(x, Tensor()), mentions({"gather", "index"}));
  CHECK_THROWS_WITH(gather(x, index, {.axis = 2}), mentions({"gather", "axis 2"}));
  CHECK_THROWS_WITH(gather(x, index, {.axis = 1, .sparse_grad = true}), mentions({"sparse_grad"}));
  CHECK_THROWS_WITH(index_add(x, index, normal({3, 2})), mentions({"[3, 2]", "need [2, 2]"}));
  CHECK_THROWS_WITH(index_add(x, index, normal({2, 2}, DType::float32)),
                    mentions({"float32", "float64"}));
  CHECK_THROWS_WITH(take_along_axis(x, index, 0), mentions({"take_along_axis", "[2]", "[3, 2]"}));
  CHECK_THROWS_WITH(scatter_add(normal({3, 1}), indices({0, 1}, {1, 2}), normal({1, 2}), 0),
                    mentions({"scatter_add", "[1, 2]", "[3, 1]"}));
  CHECK_THROWS_WITH(scatter_add(x, indices({0, 1}, {1, 2}), normal({3}), 0),
                    mentions({"scatter_add", "[3]", "[1, 2]"}));
  CHECK_THROWS_WITH(one_hot(index, -1), mentions({"one_hot", "-1"}));
  if (!device().is_cpu()) {
    CHECK_THROWS_WITH(gather(x, to(index, Device::cpu())), mentions({"gather", "cpu", "cuda"}));
  }
}

}  // namespace spool::test
