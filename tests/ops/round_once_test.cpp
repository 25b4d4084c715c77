// Products, sparse ops and indexing on 16-bit floats, where a rounded intermediate would show.
#include <spool/ops/conv/conv.h>
#include <spool/ops/ctc/ctc.h>
#include <spool/ops/index/index.h>
#include <spool/ops/index/repeat.h>
#include <spool/ops/index/resize.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/sparse.h>

#include "support/testing.h"

namespace spool::test {
namespace {

Tensor half(const std::vector<double>& elements, const Shape& shape) {
  return values(elements, shape, DType::float16);
}

Tensor filled(const Shape& shape, double value, DType dtype = DType::float16) {
  return full(shape, value, {.dtype = dtype, .device = device()});
}

/// Their sums are exact in float32, but not in 16 bits.
Tensor whole_numbers(const Shape& shape, DType dtype) {
  return to(astype(randint(-2000, 2000, shape), dtype), device());
}

CsrMatrix row(const std::vector<double>& elements) {
  return csr_from_dense(half(elements, {1, elements.size()}));
}

TEST_CASE("a sparse mean of 16-bit floats does not overflow", "[sparse]") {
  const CsrMatrix s = csr_from_dense(filled({1, 100'000}, 1)).set_requires_grad(true);
  CHECK_THAT(mean(s), equals(filled({}, 1)));
  const Tensor y = mean(s, {.axes = -1});
  CHECK_THAT(y, equals(filled({1}, 1)));
  CHECK_THAT(grad(y, {s.values()}, {.seed = filled({1}, 1000)})[0],
             equals(filled({100'000}, 0.01)));
}

TEST_CASE("sparse sums of 16-bit floats round once", "[sparse]") {
  const CsrMatrix large = row({60'000, 1});
  CHECK_THAT(add(large, large, {.alpha = 2, .beta = -1.5}).values(),
             equals(half({30'000, 0.5}, {2})));
  CHECK_THAT(add(large, row({60'000, 0}), {.alpha = 2, .beta = -1}).values(),
             equals(half({60'000, 2}, {2})));
  CHECK_THAT(add_n({large, large, -large}).values(), equals(large.values()));
  CHECK_THAT(add_n({row({2048}), row({1}), row({1})}).values(), equals(half({2050}, {1})));
  CHECK_THAT(add_diagonal(large, -70'000).values(), equals(half({-10'000, 1}, {2})));
  CHECK(add_diagonal(large, values({1}, DType::float32)).dtype() == DType::float32);
  CHECK(add(large, astype(large, DType::int32), {.alpha = 2, .beta = 0.5}).dtype() ==
        DType::float32);
}

TEST_CASE("the gradient of a sparse matrix's 16-bit scale is summed before it is rounded",
          "[sparse]") {
  const Tensor scale = filled({2, 1}, 1).set_requires_grad(true);
  const CsrMatrix s = csr_from_dense(half({1000, -999, 0, 1}, {2, 2}));
  const Tensor seed = filled({3}, 100);
  CHECK_THAT(grad((s * scale).values(), {scale}, {.seed = seed})[0], equals(filled({2, 1}, 100)));
  CHECK_THAT(grad((s / scale).values(), {scale}, {.seed = seed})[0], equals(filled({2, 1}, -100)));
}

TEST_CASE("a 16-bit bias is added before the result is rounded", "[conv][matmul]") {
  const Tensor x = filled({1, 1, 1}, 300);
  const Tensor bias = filled({1}, -60'000);
  CHECK_THAT(conv(x, x, bias), equals(filled({1, 1, 1}, 30'000)));
  CHECK_THAT(conv_transpose(x, x, bias), equals(filled({1, 1, 1}, 30'000)));
  CHECK_THAT(linear(x, filled({1, 1}, 300), bias), equals(filled({1, 1, 1}, 30'000)));
}

TEST_CASE("the gradient of a broadcast 16-bit matrix is summed before it is rounded", "[matmul]") {
  const Tensor shared = filled({1, 1}, 1).set_requires_grad(true);
  const Tensor y = matmul(shared, half({1000, -999}, {2, 1, 1}));
  CHECK_THAT(grad(y, {shared}, {.seed = filled({2, 1, 1}, 100)})[0], equals(filled({1, 1}, 100)));
}

TEST_CASE("repeated 16-bit terms do not stall", "[index]") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  constexpr int count = 4096;
  const Tensor one = filled({1, 1, 1}, 1, dtype).set_requires_grad(true);
  const Tensor first = filled({count}, 0, DType::int64);
  const auto total = equals(filled({1, 1, 1}, count, dtype));
  for (const Tensor& y : {tile(one, count), repeat_interleave(one, count, 0), resize(one, count),
                          gather(one, first)}) {
    CHECK_THAT(grad(sum(y), {one})[0], total);
  }
  CHECK_THAT(index_add(zeros_like(one), first, filled({count, 1, 1}, 1, dtype)), total);
}

TEST_CASE("a few 16-bit updates of a large table are summed in float32", "[index]") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const std::int64_t axis = GENERATE(0, 1);
  const bool by_elements = GENERATE(false, true);
  CAPTURE(dtype, axis, by_elements);
  const auto oriented = [&](const Tensor& x) { return axis == 0 ? x : transpose(x, 0, 1); };
  const Tensor base = oriented(whole_numbers({3000, 5}, dtype)).set_requires_grad(true);
  const Tensor updates = oriented(whole_numbers({40, 5}, dtype));
  const Shape shape = by_elements ? updates.shape() : Shape{40};
  const Tensor places = to(randint(0, 4, shape) * 999, device());
  const auto added = [&](const Tensor& x, const Tensor& terms) {
    return (by_elements ? scatter_add : index_add)(x, places, terms, axis);
  };
  const auto expected = [&](const Tensor& x) {
    return equals(astype(added(astype(x, DType::float32), astype(updates, DType::float32)), dtype));
  };
  CHECK_THAT(added(base, updates), expected(base));
  const Tensor taken =
      by_elements ? take_along_axis(base, places, axis) : gather(base, places, {.axis = axis});
  CHECK_THAT(grad(sum(taken * updates), {base})[0], expected(zeros_like(base)));
}

TEST_CASE("a 16-bit ctc_loss and its gradient are those of float32, rounded", "[ctc]") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const Tensor narrow = astype(normal({40, 1, 4}) * 5, dtype).set_requires_grad(true);
  const Tensor wide = astype(detach(narrow), DType::float32).set_requires_grad(true);
  const auto loss = [](const Tensor& logits) {
    return ctc_loss(logits, tensor<int>({1, 2, 2}), tensor<int>({40}), tensor<int>({3}));
  };
  CHECK_THAT(loss(narrow), equals(astype(detach(loss(wide)), dtype)));
  CHECK_THAT(grad(sum(loss(narrow)), {narrow})[0],
             equals(astype(grad(sum(loss(wide)), {wide})[0], dtype)));
}

}  // namespace
}  // namespace spool::test
