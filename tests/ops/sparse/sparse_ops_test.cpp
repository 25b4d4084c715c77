// Rearranging, arithmetic, reductions and softmax, against the dense ops.
#include <cmath>

#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/softmax/softmax.h>

#include "sparse_support.h"

namespace spool::test {
namespace {

Twin large(DType dtype = DType::float32) { return random_twin({many(), 65, 127}, dtype); }

void check_softmax(const Twin& twin) {
  const Tensor scores = where(twin.stored, twin.dense, -inf);
  const double tolerance = std::min(1e-6, tolerance_of(scores.dtype()));
  check_matches(softmax(twin.s), softmax(scores, -1), twin.stored, tolerance);
  check_matches(log_softmax(twin.s), log_softmax(scores, -1), twin.stored, tolerance);
}

void check_softmax_gradient(const Twin& y, const Twin& g) {
  const Tensor totals = sum(g.dense * y.dense, {.axes = -1, .keepdims = true});
  check_matches(softmax_gradient(y.s, g.s), y.dense * (g.dense - totals), y.stored);
}

void check_reductions(const Twin& twin, const ReduceOptions& options) {
  const DType dtype = twin.dense.dtype();
  const double tolerance = tolerance_of(dtype);
  const Tensor counts = sum(twin.stored, options);
  const Tensor sums = sum(twin.dense, options);
  CHECK_THAT(sum(twin.s, options), close_to(sums, tolerance));
  CHECK_THAT(mean(twin.s, options), close_to(sums / maximum(counts, 1), tolerance));
  if (is_complex(dtype) || twin.dense.numel() == 0) return;
  CHECK_THAT(max(twin.s, options),
             equals(where(counts > 0, max(where(twin.stored, twin.dense, -inf), options), 0)));
  CHECK_THAT(min(twin.s, options),
             equals(where(counts > 0, min(where(twin.stored, twin.dense, inf), options), 0)));
}

/// Calls `check` on pairs of small matrices of one shape, in each dtype.
template <class Check>
void for_random_pairs(const Check& check) {
  for (int round = 0; round < (device().is_cpu() ? 200 : 32); ++round) {
    const Shape shape = any_batch(any_size(), any_size());
    Twin a = any_twin(shape, four_dtypes[round % 4]);
    const Twin b = any_twin(shape, a.s.dtype());
    if (round % 3 == 0) a.s = a.s.with_values(scrambled(a.s.values()));
    INFO("round " << round << ": " << a.s.pattern() << " and " << b.s.pattern());
    check(a, b);
  }
}

TEST_CASE("random matrices are rearranged as dense ones are") {
  for_random_pairs([](const Twin& a, const Twin& b) {
    check_matches(transpose(a.s), transpose(a.dense), transpose(a.stored), 0);
    check_matches(adjoint(a.s), conj(transpose(a.dense)), transpose(a.stored), 0);
    check_matches(with_pattern(a.s, b.s.pattern()), a.dense, b.stored, 0);
    const std::int64_t offset = draw(-4, 4);
    INFO("offset " << offset);
    check_matches(tril(a.s, offset), a.dense, tril(a.stored, offset), 0);
    check_matches(triu(a.s, offset), a.dense, triu(a.stored, offset), 0);
    CHECK_THAT(diagonal(a.s, offset), equals(diagonal(a.dense, offset)));
  });
}

TEST_CASE("random matrices add and multiply as dense ones do") {
  for_random_pairs([](const Twin& a, const Twin& b) {
    const Tensor either = logical_or(a.stored, b.stored);
    check_matches(add(a.s, b.s, {.alpha = 0.5, .beta = -3}), 0.5 * a.dense - 3 * b.dense, either);
    check_matches(add_n({a.s, b.s, a.s}), 2 * a.dense + b.dense, either);
    check_matches(a.s - clone(a.s), zeros_like(a.dense), a.stored);
    check_matches(a.s * b.s, a.dense * b.dense, logical_and(a.stored, b.stored));

    // A factor with any of the last axes, each whole or of size 1.
    const std::int64_t rank = a.s.rank();
    Shape shape = a.s.shape().sub(draw(0, rank), rank);
    for (std::int64_t& size : shape) size = draw(0, 1) == 0 ? 1 : size;
    INFO("the factor has shape " << shape);
    const Tensor factor = normal(shape, a.s.dtype());
    check_matches(a.s * scrambled(factor), a.dense * on_cpu(factor), a.stored);
    check_matches(a.s / factor, a.dense / on_cpu(factor), a.stored);

    const Tensor shifted = clone(a.dense);
    const Tensor stored = clone(a.stored);
    const Tensor addend = normal(diagonal(shifted).shape(), a.s.dtype());
    diagonal(shifted) += on_cpu(addend);
    assign(diagonal(stored), true);
    check_matches(add_diagonal(a.s, addend), shifted, stored);

    const Tensor rows = normal(a.s.shape().sub(0, rank - 1), a.s.dtype());
    const Tensor columns = normal({a.s.size(-1)}, a.s.dtype());
    check_matches(sampled_add(a.s.pattern(), rows, columns), on_cpu(unsqueeze(rows, -1) + columns),
                  a.stored);
  });
}

TEST_CASE("random matrices are reduced as dense ones are") {
  for_random_pairs([](const Twin& a, const Twin& b) {
    for (const Ints& axes : {Ints(), Ints(-1), Ints(-2), Ints{-1, -2}}) {
      INFO("axes " << Shape(axes));
      check_reductions(a, {.axes = axes, .keepdims = draw(0, 1) == 0});
    }
    if (is_complex(a.s.dtype())) return;
    check_softmax(a);
    check_softmax_gradient(a, b);
  });
}

TEST_CASE("sums keep entries that cancel", "[tf:testSparseMatrixAdd]") {
  const CsrMatrix a = csr_from_coo(integers({0, 0, 2, 3}, {2, 2}), values({1, 5}), {5, 6});
  const CsrMatrix b = csr_from_coo(integers({1, 0, 2, 3}, {2, 2}), values({2, 5}), {5, 6});
  for (const auto& [alpha, beta] : {std::pair(1.0, 1.0), {1, -1}, {0.25, 0.5}}) {
    const CsrMatrix y = add(a, b, {.alpha = alpha, .beta = beta});
    CHECK(listed(y.pattern().indices()) == Integers{0, 0, 1, 0, 2, 3});
    CHECK_THAT(y.values(), equals(values({alpha, 2 * beta, 5 * (alpha + beta)})));
  }
  CHECK((astype(a, DType::float32) + astype(b, DType::complex64)).dtype() == DType::complex64);
  CHECK_THAT((a - astype(b, DType::uint8)).values(), equals(values({1, -2, 0})));
}

TEST_CASE("large batches add",
          "[tf:testLargeBatchSparseMatrixAdd][tf:testLargeBatchRegisteredAddN]") {
  const Twin a = large();
  const Twin b = large();
  for (const auto& [alpha, beta] : {std::pair(1.0, 1.0), {1, -1}, {0.25, 0.5}}) {
    check_matches(add(a.s, b.s, {.alpha = alpha, .beta = beta}), alpha * a.dense + beta * b.dense,
                  logical_or(a.stored, b.stored), 1e-6);
  }

  Matrices terms;
  Tensor total = zeros({});
  for (int i = 0; i < 16; ++i) {
    const Twin term = is_emulated() ? random_twin({2, 9, 31}, DType::float32) : large();
    terms.push_back(term.s);
    total = total + term.dense;
  }
  CHECK_THAT(to_dense(add_n(terms)), close_to(total, 1e-5));
}

TEST_CASE("large batches are scaled",
          "[tf:testLargeBatchSparseMatrixMulScalar][tf:testLargeBatchSparseMatrixMulVec]") {
  const Twin a = large();
  check_matches(3.5 * a.s, 3.5 * a.dense, a.stored, 0);
  CHECK((a.s * 0).nnz() == a.s.nnz());
  const Tensor factors = normal({many(), 1, 1}, DType::float32);
  check_matches(a.s * factors, a.dense * on_cpu(factors), a.stored, 0);
}

TEST_CASE("large matrices are transposed and conjugated",
          "[tf:testTranspose][tf:testLargeBatchTranspose][tf:testLargeBatchConj]") {
  for (const DType dtype : four_dtypes) {
    for (const Twin& a : {random_twin({127, 65}, dtype), large(dtype)}) {
      CHECK_THAT(to_dense(transpose(a.s)), equals(transpose(a.dense)));
      CHECK_THAT(to_dense(adjoint(a.s)), equals(conj(transpose(a.dense))));
      CHECK_THAT(to_dense(conj(a.s)), equals(conj(a.dense)));
    }
  }
}

TEST_CASE("softmax of large matrices",
          "[tf:testSoftmax][tf:testLargeBatchSoftmax][tf:testSoftmaxGrad]"
          "[tf:testLargeBatchSoftmaxGrad]") {
  for (const DType dtype : {DType::float32, DType::float64}) {
    for (const Shape& shape : {Shape{127, 65}, Shape{many(), 127, 65}}) {
      const Twin a = random_twin(shape, dtype);
      check_softmax(a);
      check_softmax_gradient(a, random_twin(shape, dtype));
    }
  }
}

TEST_CASE("softmax of no entries",
          "[tf:testLargeBatchSoftmaxEmpty][tf:testLargeBatchSoftmaxGradEmpty]") {
  const CsrMatrix some = large().s;
  const CsrMatrix none = zeros_like(some);
  CHECK(softmax(none).nnz() == 0);
  CHECK(softmax_gradient(none, some).nnz() == 0);
  CHECK(softmax_gradient(none, none).nnz() == 0);
  CHECK_THAT(softmax_gradient(some, none).values(), equals(zeros_like(some.values())));
}

TEST_CASE("softmax takes stored zeros and extreme scores", "[stored-zeros]") {
  const Tensor x = leaf({0, std::log(3), 1000, -inf, -1000, -1000});
  const CsrMatrix y = softmax(
      csr_from_components(integers({0, 2, 2, 4, 6}), integers({0, 1, 0, 2, 1, 2}), x, {4, 3}));
  CHECK_THAT(y.values(), close_to(values({.25, .75, 1, 0, .5, .5})));
  CHECK_THAT(grad(y.values(), {x}, {.seed = values({1, 0, 1, 0, 1, 0})})[0],
             close_to(values({.1875, -.1875, 0, 0, .25, -.25})));
}

TEST_CASE("a NaN stays in its row") {
  const CsrMatrix s = sparse({1, nan, 2, 2, inf, 1, -inf, -inf, 3, 0}, {5, 2});
  CHECK_THAT(softmax(s).values(), close_to(values({nan, nan, .5, .5, nan, nan, nan, nan, 1})));
  CHECK_THAT(max(s, {.axes = -1}), equals(values({nan, 2, inf, -inf, 3})));
  CHECK_THAT(min(s, {.axes = -2}), equals(values({-inf, nan})));
}

TEST_CASE("ties share the gradient of a maximum") {
  const CsrMatrix s = sparse({-2, -2, -5, 0, 0, 0, 1, 0, 4}, {3, 3}).set_requires_grad(true);
  const Tensor y = max(s, {.axes = 1});
  CHECK_THAT(y, equals(values({-2, 0, 4})));
  CHECK_THAT(grad(sum(y), {s.values()})[0], equals(values({.5, .5, 0, 0, 1})));
}

TEST_CASE("softmax of rows whose length is a power of two") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  for (std::int64_t length = 2; length <= 256; length *= 2) {
    CAPTURE(length);
    const Twin a = random_twin({3000 / length, length}, dtype, 1);
    check_softmax(a);
    check_softmax_gradient(a, a);
  }
}

TEST_CASE("a float32 sum has the range of double, and nearly its digits") {
  const std::int64_t length = GENERATE(6, 300, 6000);
  const Tensor positions = arange(length);
  const Tensor phase = remainder(positions, 3);
  const Tensor rows = astype(
      stack({where(phase == 1, 1 + square(randn({length})), (1 - phase) * 3e4),
             where(positions < length / 2 + 1, 0x1p126, -0x1p126), where(positions == 4, inf, 1)}),
      DType::float32);
  const Tensor exact = astype(sum(astype(rows, DType::float64), {.axes = 1}), DType::float32);
  CHECK_THAT(sum(to(csr_from_dense(rows), device()), {.axes = 1}), close_to(exact, 1e-7));
}

TEST_CASE("a few rows may hold nearly all the entries") {
  const Threads threads(3);
  for (const DType dtype : {DType::float32, DType::float64}) {
    const Twin a = twin_with_hubs({40, is_emulated() ? 2500 : 12000}, {0, 17, 18, 39}, dtype);
    check_softmax(a);
    check_softmax_gradient(a, a);
    check_reductions(a, {.axes = -1});
  }
}

TEST_CASE("the softmax of a very long row may be masked, dominated or spoilt in any part of it") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  // The threads share a row of the second length.
  const std::int64_t n = is_emulated() ? 4500 : GENERATE(4500, 70'000);
  const Threads threads(8);
  const Tensor at = arange(n);
  const Tensor plain = randn({n}, {.dtype = dtype});
  const Tensor scores =
      reshape(stack({where(at < 3500, -inf, plain), where(at == 77, 25, plain),
                     where(remainder(at, 1500) == 9, 6, plain), where(at == n - 1, nan, plain),
                     where(at == 5, inf, plain), full_like(plain, -inf)}),
              {2, 3, n});
  const CsrPattern pattern =
      repeat(csr_from_dense(ones({3, n}, {.device = device()})).pattern(), 2);
  const Tensor seed = randn({2, 3, n}, {.dtype = dtype});
  for (const bool is_log : {false, true}) {
    const Tensor dense = detach(astype(scores, DType::float64)).set_requires_grad(true);
    const Tensor expected = is_log ? log_softmax(dense, -1) : softmax(dense, -1);
    const Tensor wanted = grad(expected, {dense}, {.seed = astype(seed, DType::float64)})[0];
    const Tensor x = to(detach(flatten(scores)), device()).set_requires_grad(true);
    const CsrMatrix s(pattern, x);
    const Tensor y = (is_log ? log_softmax(s) : softmax(s)).values();
    const Tensor dx = grad(y, {x}, {.seed = to(flatten(seed), device())})[0];
    CHECK_THAT(y, close_to(astype(flatten(expected), dtype), tolerance_of(dtype)));
    CHECK_THAT(dx, close_to(astype(flatten(wanted), dtype), tolerance_of(dtype)));
    // The dominant entry's softmax is 1 but for 1e-7, and its results keep their digits.
    const auto dominant = [n](const Tensor& all) {
      return select(flatten(all), 0, n + 77).item<double>();
    };
    CHECK(std::abs(dominant(y) / dominant(expected) - 1) < 1e-3);
    CHECK(std::abs(dominant(dx) / dominant(wanted) - 1) < 1e-3);
  }
}

TEST_CASE("every op has gradients to second order") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  const bool is_repeated = GENERATE(false, true);
  const Shape shape{2, 3, 4};
  const CsrMatrix a = (is_repeated ? repeated_twin(shape, dtype) : random_twin(shape, dtype)).s;
  const CsrMatrix b = random_twin(shape, dtype).s;
  // Squares give the second order of a linear op something to check.
  const auto squares = [](const Matrices& results) {
    Tensors squared;
    for (const CsrMatrix& s : results) squared.push_back(square(s.values()));
    return squared;
  };
  check_gradients(
      [&](const CsrMatrix& p, const CsrMatrix& q) {
        return squares({add(p, q, {.alpha = 2, .beta = -0.5}), add_n({p, q, p}), p * q, adjoint(p),
                        tril(p), triu(p, 1), with_pattern(p, q.pattern())});
      },
      a, b);
  check_gradients(
      [&](const CsrMatrix& p, const Tensor& x) {
        const Tensor rows = select(x, 2, 0);
        const Tensor columns = select(select(x, 0, 0), 0, 1);
        return squares({p * x, p * select(x, 0, 1), p * unsqueeze(rows, 2), p / (columns + 9),
                        p * slice(unsqueeze(rows, 2), 1, 0, 1), p * sum(x), add_diagonal(p, rows),
                        sampled_add(p.pattern(), rows, columns)});
      },
      a, normal(shape, dtype));
  check_gradients(
      [](const CsrMatrix& p) {
        Tensors results = {square(diagonal(p, 1))};
        for (const Ints& axes : {Ints(), Ints(1), Ints(2), Ints{1, 2}}) {
          results.push_back(sum(p, {.axes = axes}) * mean(p, {.axes = axes}));
          if (is_complex(p.dtype())) continue;
          results.push_back(max(p, {.axes = axes}) * min(p, {.axes = axes}));
        }
        return results;
      },
      a);
  if (is_complex(dtype)) return;
  check_gradients(
      [](const CsrMatrix& p, const CsrMatrix& q) {
        return Matrices{softmax(p), log_softmax(p), softmax_gradient(p, q)};
      },
      a, b);
}

TEST_CASE("bad operands are refused") {
  const CsrMatrix s = random_twin({2, 3, 4}).s;
  CHECK_THROWS_WITH(s + transpose(s), mentions({"add", "operand 1", "[2, 4, 3]", "[2, 3, 4]"}));
  CHECK_THROWS_WITH(s * member(s, 0), mentions({"multiply", "do not broadcast"}));
  CHECK_THROWS_WITH(add_n({s, CsrMatrix()}), mentions({"add_n", "operand 1", "unset"}));
  CHECK_THROWS_WITH(s * normal({3, 1, 1}), mentions({"multiply", "[3, 1, 1]", "[2, 3, 4]"}));
  CHECK_THROWS_WITH(add_diagonal(s, normal({4})), mentions({"add_diagonal", "[4]", "[2, 3]"}));
  CHECK_THROWS_WITH(sampled_add(s.pattern(), normal({4}), normal({4})),
                    mentions({"sampled_add", "row vector", "[4]", "[3]"}));
  CHECK_THROWS_WITH(sampled_add(s.pattern(), normal({3, 3}), normal({4})),
                    mentions({"sampled_add", "batch sizes 2 and 3"}));
  CHECK_THROWS_WITH(with_pattern(s, transpose(s.pattern())),
                    mentions({"with_pattern", "[2, 4, 3]"}));
  CHECK_THROWS_WITH(softmax(astype(s, DType::complex64)), mentions({"softmax", "complex64"}));
  CHECK_THROWS_WITH(softmax_gradient(s, transpose(s)), mentions({"softmax_gradient", "[2, 4, 3]"}));
  CHECK_THROWS_WITH(max(astype(s, DType::int32)), mentions({"max", "int32"}));
  CHECK_THROWS_WITH(sum(s, {.axes = 0}), mentions({"sum", "[0]", "last two axes"}));
  CHECK_THROWS_WITH(mean(s, {.axes = 3}), mentions({"mean", "axis 3"}));
}

}  // namespace
}  // namespace spool::test
