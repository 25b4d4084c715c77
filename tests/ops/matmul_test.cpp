#include <spool/ops/matmul/matmul.h>

#include <complex>

#include <spool/core/stream.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;
using Number = std::complex<double>;
constexpr Transform none = Transform::none;
constexpr Transform adjoint = Transform::adjoint;

/// The matrices of an operand after its transform, broadcast to a batch.
class Operand {
 public:
  Operand(const Tensor& x, Transform transform, Shape batch) : transform_(transform) {
    for (const int axis : {-2, -1}) batch.push_back(x.size(axis));
    elements_ = broadcast_to(x, batch).to_vector<Number>();
    rows = x.size(transform == none ? -2 : -1);
    columns = x.size(transform == none ? -1 : -2);
  }

  Number at(int64_t member, int64_t row, int64_t column) const {
    const int64_t within = transform_ == none ? row * columns + column : column * rows + row;
    const Number element = elements_[member * rows * columns + within];
    return transform_ == adjoint ? std::conj(element) : element;
  }

  int64_t rows;
  int64_t columns;

 private:
  Transform transform_;
  std::vector<Number> elements_;
};

/// For operands of rank 2 or more. The result is on the CPU, in a's dtype.
Tensor plain_matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options = {}) {
  Shape shape;
  for (int64_t back = std::max(a.rank(), b.rank()); back > 2; --back) {
    const int64_t of_a = back <= a.rank() ? a.size(-back) : 1;
    shape.push_back(of_a != 1 || back > b.rank() ? of_a : b.size(-back));
  }
  const Operand left(a, options.a, shape);
  const Operand right(b, options.b, shape);
  std::vector<Number> sums;
  for (int64_t member = 0; member < shape.numel(); ++member) {
    for (int64_t i = 0; i < left.rows * right.columns; ++i) {
      Number& sum = sums.emplace_back();
      for (int64_t k = 0; k < left.columns; ++k) {
        sum += left.at(member, i / right.columns, k) * right.at(member, k, i % right.columns);
      }
    }
  }
  shape.push_back(left.rows);
  shape.push_back(right.columns);
  return astype(tensor(sums, shape), a.dtype());
}

void check_matmul(const Shape& a, const Shape& b, const MatmulOptions& options = {},
                  DType dtype = DType::float64) {
  CAPTURE(a, b, options.a, options.b, dtype);
  check_op({.op = [&](const Tensors& x) { return matmul(x[0], x[1], options); },
            .inputs = {normal(a, dtype), normal(b, dtype)},
            .reference = [&](const Tensors& x) { return plain_matmul(x[0], x[1], options); }});
}

/// The shape that `transform` turns into `shape`.
Shape stored(Shape shape, Transform transform) {
  if (transform != none) std::swap(shape.back(), shape[shape.rank() - 2]);
  return shape;
}

/// Sums of their products are exact in any order, so they can be compared for equality.
Tensor small_integers(const Shape& shape, DType dtype = DType::float32) {
  return to(astype(randint(-4, 5, shape), dtype), device());
}

TEST_CASE("matmul takes every pair of transforms", "[matmul]") {
  const Transform a = GENERATE(none, Transform::transpose, adjoint);
  const Transform b = GENERATE(none, Transform::transpose, adjoint);
  for (const DType dtype : {DType::float64, DType::complex128}) {
    check_matmul(stored({3, 4}, a), stored({4, 2}, b), {.a = a, .b = b}, dtype);
    check_matmul(stored({2, 3, 2}, a), stored({2, 4}, b), {.a = a, .b = b}, dtype);
    check_matmul(stored({3, 2}, a), stored({2, 2, 4}, b), {.a = a, .b = b}, dtype);
  }
}

TEST_CASE("matmul broadcasts batches", "[matmul]") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  check_matmul({3, 2, 4}, {3, 4, 2}, {}, dtype);
  check_matmul({2, 1, 2, 3}, {3, 3, 2}, {}, dtype);
  check_matmul({1, 1, 2, 3}, {2, 3, 1}, {}, dtype);
  check_matmul({2, 3, 1, 3}, {1, 3, 2}, {}, dtype);
  check_matmul({2, 2, 1}, {2, 1, 1, 3}, {}, dtype);
}

TEST_CASE("matmul takes vectors as rows and columns", "[matmul]") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  const auto check = [&](const Shape& a, const Shape& b, const Shape& result) {
    const auto reference = [&](const Tensors& x) {
      return reshape(plain_matmul(a.rank() == 1 ? unsqueeze(x[0], 0) : x[0],
                                  b.rank() == 1 ? unsqueeze(x[1], 1) : x[1]),
                     result);
    };
    check_op({.op = [](const Tensors& x) { return matmul(x[0], x[1]); },
              .inputs = {normal(a, dtype), normal(b, dtype)},
              .reference = reference});
  };
  check({4}, {4}, {});
  check({4}, {2, 4, 3}, {2, 3});
  check({2, 3, 4}, {4}, {2, 3});

  const Tensor v = normal({5}, dtype);
  CHECK_THAT(matmul(v, v, {.a = adjoint}), close_to(matmul(conj(v), v)));
  CHECK_THAT(matmul(v, v, {.b = Transform::transpose}), close_to(matmul(v, v)));
}

TEST_CASE("matmul of empty tensors", "[matmul]") {
  check_matmul({3, 0}, {0, 2});
  check_matmul({0, 3}, {3, 2});
  check_matmul({0, 2, 3}, {3, 2});
  check_matmul({2, 3}, {0, 3, 2});
  check_matmul({2, 2, 3}, {3, 0});
}

TEST_CASE("matmul is exact at the edges of its tiles and panels", "[matmul]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const Shape sizes[] = {{1, 1, 1},     {1, 300, 1},  {7, 5, 15},    {6, 16, 16},  {13, 17, 33},
                         {25, 64, 48},  {9, 129, 64}, {30, 260, 65}, {200, 3, 10}, {3, 40, 700},
                         {101, 70, 90}, {2, 3000, 5}, {9, 2500, 37}, {75, 330, 7}, {11, 9, 8},
                         {3, 150, 4},   {23, 6, 2},   {39, 3, 3}};
  for (const Shape& size : sizes) {
    for (const Transform a : {none, Transform::transpose}) {
      for (const Transform b : {none, Transform::transpose}) {
        CAPTURE(size, a, b, dtype);
        const Tensor left = small_integers(stored({size[0], size[1]}, a), dtype);
        const Tensor right = small_integers(stored({size[1], size[2]}, b), dtype);
        const MatmulOptions options{.a = a, .b = b};
        CHECK_THAT(matmul(left, right, options), equals(plain_matmul(left, right, options)));
      }
    }
  }
}

TEST_CASE("many threads share the long sums of a small product", "[matmul]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const Shape size =
      GENERATE(Shape{37, 5003, 50}, Shape{1, 30'000, 19}, Shape{3, 20'481, 3}, Shape{9, 2049, 70});
  const Tensor x = small_integers({size[0], size[1]}, dtype);
  const Tensor weight = small_integers({size[2], size[1]}, dtype);
  const Tensor bias = small_integers({size[2]}, dtype);
  const Tensor expected = plain_matmul(x, weight, {.b = adjoint});
  for (const int count : {2, 9, 64}) {
    CAPTURE(size, dtype, count);
    const Threads threads(count);
    CHECK_THAT(linear(x, weight, bias), equals(to(expected, device()) + bias));
    CHECK_THAT(matmul(contiguous(transpose(x)), contiguous(transpose(weight)), {.a = adjoint}),
               equals(expected));
  }
}

TEST_CASE("large products agree with products of their factors", "[matmul]") {
  const DType dtype = GENERATE(DType::float32, DType::float64, DType::complex64);
  const int64_t batch = GENERATE(1, 3);
  const int64_t depth = GENERATE(301, 531);
  const Tensor a = small_integers({batch, 170, depth}, dtype);
  const Tensor b = small_integers({batch, 197, depth}, dtype);
  const Tensor probe = small_integers({197, 2}, dtype);
  const Tensor expected = plain_matmul(a, plain_matmul(b, probe, {.a = adjoint}));
  CHECK_THAT(plain_matmul(matmul(a, b, {.b = adjoint}), probe), equals(expected));
  const Tensor flipped = matmul(contiguous(transpose(a)), contiguous(transpose(b)), {.a = adjoint});
  CHECK_THAT(plain_matmul(flipped, probe), equals(expected));
}

TEST_CASE("a thin transposed product is right when its rows are 2 KiB apart", "[matmul]") {
  const int64_t columns = GENERATE(512, 170);
  const Tensor a = slice(small_integers({200, 512}, DType::float32), 1, 0, 130);
  const Tensor b = small_integers({200, columns}, DType::float32);
  const Tensor probe = small_integers({columns, 2}, DType::float32);
  CHECK_THAT(plain_matmul(matmul(a, b, {.a = adjoint}), probe),
             equals(plain_matmul(a, plain_matmul(b, probe), {.a = adjoint})));
}

TEST_CASE("matmul reads sliced, transposed and broadcast views", "[matmul]") {
  const DType dtype = GENERATE(DType::float32, DType::float16, DType::complex64);
  const Tensor base = normal({4, 6, 6}, dtype);
  const Tensor square = slice(slice(base, 1, 1, 4), 2, 2, 5);
  const Tensors views = {square,
                         transpose(square),
                         slice(slice(base, 1, 0, 6, 2), 2, 1, 6, 2),
                         permute(slice(slice(base, 0, 1), 1, 2, 6), {1, 0, 2}),
                         broadcast_to(select(square, 0, 1), {4, 3, 3}),
                         broadcast_to(slice(square, 1, 0, 1), {4, 3, 3}),
                         broadcast_to(slice(square, 2, 0, 1), {4, 3, 3})};
  for (const Tensor& view_a : views) {
    for (const Tensor& view_b : views) {
      const Tensor a = slice(view_a, 2, 0, 3);
      const Tensor b = slice(view_b, 2, 0, 3);
      for (const Transform transform : {none, adjoint}) {
        CAPTURE(a.strides(), b.strides(), transform, dtype);
        const MatmulOptions options{.a = transform, .b = transform};
        CHECK_THAT(matmul(a, b, options),
                   close_to(plain_matmul(a, b, options), dtype == DType::float16 ? 2e-3 : 1e-5));
      }
    }
  }
}

TEST_CASE("linear", "[matmul]") {
  const auto reference = [](const Tensors& x) {
    const Tensor rows = x[0].rank() == 1 ? unsqueeze(x[0], 0) : x[0];
    Tensor y = plain_matmul(rows, x[1], {.b = Transform::transpose});
    if (x[0].rank() == 1) y = squeeze(y, 0);
    return x.size() > 2 ? y + x[2] : y;
  };
  const auto op = [](const Tensors& x) {
    return linear(x[0], x[1], x.size() > 2 ? x[2] : Tensor());
  };
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  for (const Shape& input : {Shape{4}, {3, 4}, {2, 3, 4}, {0, 4}, {3, 0}}) {
    CAPTURE(input, dtype);
    const Tensor weight = normal({5, input.back()}, dtype);
    check_op({op, {normal(input, dtype), weight, normal({5}, dtype)}, reference});
    check_op({op, {normal(input, dtype), weight}, reference});
  }
  const Tensors wide = {small_integers({130, 200}, dtype), small_integers({170, 200}, dtype),
                        small_integers({170}, dtype)};
  CHECK_THAT(op(wide), equals(reference({wide[0], wide[1], to(wide[2], Device::cpu())})));
}

TEST_CASE("NaN and infinity reach just their own rows and columns", "[matmul]") {
  const DType dtype = GENERATE(DType::float32, DType::float64, DType::bfloat16);
  const Tensor a = values({inf, 1, 2, 3, 0, 0}, {3, 2}, dtype);
  const Tensor b = values({1, 0, 1, 1, 1, nan}, {2, 3}, dtype);
  CHECK_THAT(matmul(a, b), equals(values({inf, nan, nan, 5, 3, nan, 0, 0, nan}, {3, 3}, dtype)));
}

TEST_CASE("16-bit products accumulate in float32", "[matmul]") {
  const TensorOptions options{.dtype = GENERATE(DType::float16, DType::bfloat16),
                              .device = device()};
  CHECK_THAT(matmul(ones({2, 8192}, options), ones({8192, 2}, options)),
             equals(full({2, 2}, 8192, options)));
}

TEST_CASE("a 16-bit weight is not widened whole, on either side", "[matmul]") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const std::int64_t rows = GENERATE(1, 3, 9, 40);
  const std::int64_t inputs = device().is_cpu() ? 1101 : 70;
  const std::int64_t outputs = device().is_cpu() ? 2131 : 67;
  const Threads threads(3);
  const Tensor x = small_integers({rows, inputs}, dtype);
  const Tensor stored = small_integers({outputs, inputs}, dtype);
  for (const Tensor& weight : {stored, transpose(contiguous(transpose(stored)))}) {
    const Tensor expected =
        astype(linear(astype(x, DType::float32), astype(weight, DType::float32)), dtype);
    reset_peak_memory(device());
    const std::int64_t before = memory_stats(device()).live_bytes;
    const Tensor on_the_right = linear(x, weight);
    const Tensor on_the_left = matmul(weight, transpose(x));
    if (device().is_cpu()) CHECK(memory_stats(device()).peak_bytes - before < 2 * weight.numel());
    CHECK_THAT(on_the_right, equals(expected));
    CHECK_THAT(transpose(on_the_left), equals(expected));
  }
}

TEST_CASE("large 16-bit products take any transposes, pitches and bias", "[matmul]") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const Threads threads(3);
  const auto operand = [&](std::int64_t rows, std::int64_t columns, bool is_transposed) {
    const Tensor x = small_integers({2, 170, 170}, dtype);
    return slice(slice(is_transposed ? transpose(x) : x, 1, 1, 1 + rows), 2, 0, columns);
  };
  const Tensor a = operand(101, 131, GENERATE(false, true));
  const Tensor b = operand(131, 163, GENERATE(false, true));
  const Tensor bias = small_integers({163}, dtype);
  const Tensor wide = matmul(astype(a, DType::float32), astype(b, DType::float32));
  CHECK_THAT(matmul(a, b), equals(astype(wide, dtype)));
  CHECK_THAT(linear(select(a, 0, 0), transpose(select(b, 0, 0)), bias),
             equals(astype(select(wide, 0, 0) + bias, dtype)));
}

TEST_CASE("matmul rounds to TF32 only on request, and only on a GPU", "[matmul]") {
  const TensorOptions options{.dtype = DType::float32, .device = device()};
  const Tensor x = full({256, 256}, 1 + 0x1p-16, options);
  const Tensor identity = eye(256, options);
  set_tf32_allowed(true);
  const Tensor fast = matmul(x, identity);
  set_tf32_allowed(false);
  CHECK_THAT(fast, equals(device().is_cpu() ? x : ones_like(x)));
  CHECK_THAT(matmul(x, identity), equals(x));
}

TEST_CASE("matmul gives the same bits on every run and stream", "[matmul]") {
  const Tensor a = normal({70, 2000}, DType::float32);
  const Tensor first = matmul(a, a, {.b = adjoint});
  synchronize(device());
  const StreamGuard guard(Stream::create(device()));
  CHECK_THAT(matmul(a, a, {.b = adjoint}), equals(first));
}

TEST_CASE("a product saves only what its gradient reads", "[matmul][in-place]") {
  const Tensor x = values({1, 2}, {1, 2});
  const Tensor weight = values({3, 4}, {1, 2}).set_requires_grad(true);
  const Tensor y = linear(x, weight);
  const auto scale = [](const Tensor& target) {
    const NoGrad guard;
    target *= 2;
  };
  scale(weight);
  CHECK_THAT(grad(y, {weight}, {.retain_graph = true})[0], equals(x));
  scale(x);
  CHECK_THROWS_WITH(backward(y), mentions({"linear"}));
}

TEST_CASE("matmul and linear explain bad arguments", "[matmul]") {
  const Tensor a = normal({2, 3});
  CHECK_THROWS_WITH(matmul(a, a), mentions({"matmul", "[2, 3]", "inner sizes 3 and 2"}));
  CHECK_THROWS_WITH(matmul(a, normal({3, 2}), {.b = adjoint}),
                    mentions({"before it is transposed"}));
  CHECK_THROWS_WITH(matmul(normal({2, 2, 2}), normal({3, 2, 2})),
                    mentions({"[2] and [3]", "broadcast"}));
  CHECK_THROWS_WITH(matmul(a, normal({})), mentions({"matmul", "needs an axis"}));
  CHECK_THROWS_WITH(matmul(a, normal({3}, DType::float32)), mentions({"float32", "float64"}));
  CHECK_THROWS_WITH(matmul(values({1}, DType::int64), values({1}, DType::int64)),
                    mentions({"int64", "astype"}));
  CHECK_THROWS_WITH(matmul(a, Tensor()), mentions({"matmul", "b is an unset tensor"}));
  CHECK_THROWS_WITH(linear(a, normal({3, 2})), mentions({"linear", "[2, 3]", "[3, 2]"}));
  CHECK_THROWS_WITH(linear(a, a, normal({3})), mentions({"linear", "bias", "needs [2]"}));
}

}  // namespace
}  // namespace spool::test
