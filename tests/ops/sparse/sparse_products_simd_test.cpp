// Sparse products against the dense matmul, with each set of kernels that the device has.
#include <spool/core/cpu/simd.h>

#include <cmath>

#include <spool/core/stream.h>
#include <spool/ops/concat/concat.h>

#include "sparse_support.h"
#include "support/simd_targets.h"

namespace spool::test {
namespace {

/// Those that give the same bits on every run.
std::vector<SparseAlgorithm> deterministic_algorithms() {
  if (device().is_cpu()) return {SparseAlgorithm::native};
  return {SparseAlgorithm::native, SparseAlgorithm::cusparse};
}

/// Only the last two reach cuSPARSE's SpMM in every version of it.
std::vector<SparseAlgorithm> algorithms() {
  using enum SparseAlgorithm;
  if (device().is_cpu()) return {native};
  return {native, cusparse, cusparse_alg2, cusparse_alg3};
}

/// The shape of an operand that is `shape` after its transform.
Shape before(Transform transform, Shape shape) {
  if (transform != Transform::none) std::swap(shape[shape.rank() - 2], shape.back());
  return shape;
}

/// On the CPU, and in double precision until it is done.
Tensor dense_product(const Tensor& a, const Tensor& b, const SparseMatmulOptions& options = {}) {
  const DType wide = promote(a.dtype(), DType::float64);
  Tensor y =
      matmul(astype(on_cpu(a), wide), astype(on_cpu(b), wide), {.a = options.a, .b = options.b});
  if (options.transpose_output) y = transpose(y);
  return astype(options.conjugate_output ? conj(y) : y, a.dtype());
}

void check_sparse_product(const Twin& a, const Twin& b, const SparseMatmulOptions& options = {}) {
  check_matches(matmul(a.s, b.s, options), dense_product(a.dense, b.dense, options),
                dense_product(a.stored, b.stored, options));
}

/// Both products with a dense matrix of `width` columns, and the sampled one.
void check_dense_products(const Twin& a, std::int64_t width) {
  INFO("width " << width << " in " << a.s.dtype());
  // Rounding errors grow with the root of the number of terms.
  const auto terms = static_cast<double>(std::max({a.s.size(0), a.s.size(1), width}));
  const double tolerance = tolerance_of(a.s.dtype()) * std::sqrt(1 + terms / 128);
  const Tensor x = normal({a.s.size(1), width}, a.s.dtype());
  const Tensor y = normal({a.s.size(0), width}, a.s.dtype());
  CHECK_THAT(matmul(a.s, x), close_to(dense_product(a.dense, x), tolerance));
  CHECK_THAT(matmul(a.s, y, {.a = Transform::transpose}),
             close_to(dense_product(transpose(a.dense), y), tolerance));
  CHECK_THAT(to_dense(sampled_matmul(a.s.pattern(), y, x, {.b = Transform::transpose})),
             close_to(where(a.stored, dense_product(y, transpose(x)), 0), tolerance));

  // The two gradients together may take another kernel.
  const CsrMatrix s = detach(a.s).set_requires_grad(true);
  for (const bool is_transposed : {false, true}) {
    const Tensor z = detach(is_transposed ? y : x).set_requires_grad(true);
    const Tensor& seed = is_transposed ? x : y;
    const Tensors both = grad(matmul(s, z, {.a = transforms[is_transposed ? 1 : 0]}),
                              {s.values(), z}, {.seed = seed});
    CHECK_THAT(to_dense(s.with_values(both[0])),
               close_to(where(a.stored, dense_product(y, transpose(x)), 0), tolerance));
    CHECK_THAT(both[1], close_to(dense_product(is_transposed ? a.dense : transpose(a.dense), seed),
                                 tolerance));
  }
}

TEST_CASE("random products match the dense ones", "[cusparse]") {
  const Algorithm algorithm(GENERATE(from_range(algorithms())));
  for (int round = 0; round < (device().is_cpu() ? 300 : 48); ++round) {
    const DType dtype = four_dtypes[round % 4];
    const SparseMatmulOptions options{.a = transforms[draw(0, 2)],
                                      .b = transforms[draw(0, 2)],
                                      .transpose_output = draw(0, 1) == 0,
                                      .conjugate_output = draw(0, 1) == 0};
    // Either operand may lack the batch axis.
    Shape left = any_batch(any_size(), any_size());
    Shape right = left.sub(0, left.rank() - 2);
    right.push_back(left.back());
    right.push_back(any_size());
    if (left.rank() == 3 && round % 5 == 0) left = left.sub(1, 3);
    if (right.rank() == 3 && round % 5 == 1) right = right.sub(1, 3);
    Twin a = any_twin(before(options.a, left), dtype);
    const Twin b = any_twin(before(options.b, right), dtype);
    Tensor x = to(a.dense, device());
    Tensor y = to(b.dense, device());
    if (round % 3 == 0) {
      a.s = a.s.with_values(scrambled(a.s.values()));
      x = scrambled(x);
      y = scrambled(y);
    }
    INFO("round " << round << ": " << a.s.pattern() << " and " << b.s.pattern());

    const Tensor expected = dense_product(x, y, options);
    CHECK_THAT(matmul(a.s, y, options), close_to(expected, tolerance_of(dtype)));
    CHECK_THAT(matmul(x, b.s, options), close_to(expected, tolerance_of(dtype)));
    check_sparse_product(a, b, options);

    const MatmulOptions inner{.a = options.a, .b = options.b};
    const Tensor whole = dense_product(x, y, {.a = options.a, .b = options.b});
    const Twin sample = any_twin(whole.shape(), dtype);
    check_matches(sampled_matmul(sample.s.pattern(), x, y, inner), whole, sample.stored);
    check_matches(sampled_matmul(sample.s.pattern(), a.s, b.s, inner), whole, sample.stored);
  }
}

TEST_CASE("products of small matrices",
          "[tf:testSparseMatrixMatMul][tf:testSparseMatrixMatMulConjugateOutput]"
          "[tf:testSparseMatrixSparseMatMul]") {
  for (const DType dtype : {DType::float32, DType::complex64}) {
    const Twin a = random_twin({5, 6}, dtype);
    for (const int width : {1, 2}) {
      const Tensor x = normal({6, width}, dtype);
      CHECK_THAT(matmul(a.s, x), close_to(dense_product(a.dense, x)));
      CHECK_THAT(matmul(a.s, x, {.conjugate_output = true}),
                 close_to(conj(dense_product(a.dense, x))));
    }
    const Tensor column = normal({6}, dtype);
    const Tensor row = normal({5}, dtype);
    CHECK_THAT(matmul(a.s, column), close_to(dense_product(a.dense, column)));
    CHECK_THAT(matmul(row, a.s), close_to(dense_product(row, a.dense)));
    check_sparse_product(a, random_twin({6, 7}, dtype));
  }
}

TEST_CASE("large batches times dense ones, with every flag",
          "[tf:testLargeBatchSparseMatrixMatMul][tf:testLargeBatchSparseMatrixMatMulTransposed]"
          "[tf:testLargeBatchSparseMatrixMatMulConjugate]") {
  const std::int64_t members = many();
  const std::int64_t m = is_emulated() ? 13 : 127;
  const std::int64_t n = is_emulated() ? 9 : 65;
  for (const DType dtype : {DType::float32, DType::complex64}) {
    for (const auto& [inner, width] :
         {std::pair<std::int64_t, std::int64_t>(n, 1), {1, n}, {n, m}}) {
      const Twin a = random_twin({members, m, inner}, dtype);
      const Tensor b = normal({members, inner, width}, dtype);
      const Tensor expected = to(dense_product(a.dense, b), device());
      const auto check = [&](const Tensor& y) {
        CHECK(max(abs(y - expected) / (1 + abs(expected))).item<double>() <= 1e-5);
      };
      const CsrMatrix lefts[] = {a.s, transpose(a.s), adjoint(a.s)};
      const Tensor rights[] = {b, contiguous(transpose(b)), contiguous(conj(transpose(b)))};
      for (int flags = 0; flags < 9; ++flags) {
        INFO(dtype << ", inner size " << inner << ", width " << width << ", flags " << flags);
        SparseMatmulOptions options{.a = transforms[flags / 3], .b = transforms[flags % 3]};
        check(matmul(lefts[flags / 3], rights[flags % 3], options));
        options.transpose_output = true;
        check(transpose(matmul(lefts[flags / 3], rights[flags % 3], options)));
      }
      check(conj(matmul(a.s, b, {.conjugate_output = true})));
    }
  }
}

TEST_CASE("large batches times sparse ones, with every flag",
          "[tf:testLargeBatchSparseMatrixSparseMatMul]") {
  const std::int64_t rows = is_emulated() ? 9 : 65;
  const Twin a = random_twin({many(), rows, 127}, DType::float32);
  const Twin b = random_twin({many(), 127, rows + 2}, DType::float32);
  const Tensor expected = dense_product(a.dense, b.dense);
  const CsrMatrix lefts[] = {a.s, transpose(a.s), adjoint(a.s)};
  const CsrMatrix rights[] = {b.s, transpose(b.s), adjoint(b.s)};
  for (int flags = 0; flags < 9; ++flags) {
    const CsrMatrix y = matmul(lefts[flags / 3], rights[flags % 3],
                               {.a = transforms[flags / 3], .b = transforms[flags % 3]});
    CHECK_THAT(to_dense(y), close_to(expected, 1e-5));
  }
}

TEST_CASE("a sparse product is sorted, and keeps sums that cancel",
          "[stored-zeros][tf:testSparseMatrixSparseMatMul_NumericZerosNotPruned]") {
  const Algorithm algorithm(GENERATE(from_range(algorithms())));
  const CsrMatrix y = matmul(sparse({1, 2}, {1, 2}), sparse({0, 0, 3, 4, 5, 0}, {2, 3}));
  CHECK(listed(y.pattern().column_indices()) == Integers{0, 1, 2});
  CHECK_THAT(y.values(), equals(values({8, 10, 3})));
  CHECK_THAT(matmul(sparse({2, -1}, {1, 2}), sparse({3, 6}, {2, 1})).values(), equals(values({0})));
  CHECK(matmul(sparse({2, 0}, {1, 2}), sparse({0, 6}, {2, 1})).nnz() == 0);
}

TEST_CASE("a stored zero keeps its gradient", "[stored-zeros]") {
  const Tensor stored = leaf({0, 2});
  const Tensor y = matmul(csr_from_components(integers({0, 2}), integers({0, 2}), stored, {1, 3}),
                          values({3, 5, 7}));
  CHECK_THAT(y, equals(values({14})));
  CHECK_THAT(grad(sum(y), {stored})[0], equals(values({3, 7})));
}

TEST_CASE("nothing square is formed", "[memory]") {
  const std::int64_t n = is_emulated() ? 20'000 : 200'000;
  reset_peak_memory(device());
  const TensorOptions options{.dtype = DType::float64, .device = device(), .requires_grad = true};
  const CsrMatrix s = csr_from_diagonal(full({n}, 2, options));
  const Tensor x = ones({n, 4}, options);
  backward(sum(matmul(s, x)));
  CHECK_THAT(s.grad().values(), equals(full_like(s.values(), 4)));
  CHECK_THAT(x.grad(), equals(full_like(x, 2)));
  CHECK(memory_stats(device()).peak_bytes < 1000 * n);
}

TEST_CASE("no temporary has a row for each entry") {
  const CsrMatrix s = random_twin({40, 40}, DType::float32, 1).s.set_requires_grad(true);
  const Tensor x = normal({40, 256}, DType::float32).set_requires_grad(true);
  reset_peak_memory(device());
  backward(sum(matmul(s, x)));
  CHECK(memory_stats(device()).peak_bytes < s.nnz() * 256 * 4 / 4);
}

TEST_CASE("the dense operand may be any view", "[strides]") {
  const Algorithm algorithm(GENERATE(from_range(algorithms())));
  const CsrMatrix s = sparse({1, 2, 0, 3}, {2, 2});
  CHECK_THAT(matmul(s, transpose(values({1, 2, 3, 4}, {2, 2}))),
             equals(values({5, 11, 6, 12}, {2, 2})));
  const Tensor x = normal({4, 9});
  for (const Tensor& view :
       {slice(x, 0, 0, 4, 2), slice(slice(x, 0, 2), 1, 1), slice(slice(x, 0, 2), 1, 0, 9, 3),
        broadcast_to(select(x, 0, 0), {2, 9}), broadcast_to(normal({2, 1}), {3, 2, 8})}) {
    CHECK_THAT(matmul(s, view), close_to(matmul(s, clone(view)), 1e-14));
    CHECK_THAT(
        sampled_matmul(s.pattern(), view, transpose(view)).values(),
        close_to(sampled_matmul(s.pattern(), clone(view), clone(transpose(view))).values(), 1e-14));
  }
}

TEST_CASE("members may differ in their number of entries", "[ragged-batch]") {
  const CsrMatrix s = sparse({1, 0, 2, 3, 0, 0, 0, 0, 0, 4, 0, 0}, {3, 2, 2});
  CHECK(Integers{s.nnz(0), s.nnz(1), s.nnz(2)} == Integers{3, 0, 1});
  CHECK_THAT(matmul(s, values({1, 10})), equals(values({1, 32, 0, 0, 40, 0}, {3, 2})));
}

TEST_CASE("an absent entry contributes nothing, even beside a NaN") {
  const CsrMatrix s = sparse({2, 0, 0, 3}, {2, 2});
  CHECK_THAT(matmul(s, values({inf, 1, 1, nan}, {2, 2})), equals(values({inf, 2, 3, nan}, {2, 2})));
  // The product's (0, 1) is not sampled, and must reach neither (1, 1) nor a gradient.
  const CsrMatrix a = sparse({1, 0, 0, 1}, {2, 2}).set_requires_grad(true);
  const CsrMatrix y = sampled_matmul(s.pattern(), a, sparse({5, nan, 0, 7}, {2, 2}));
  CHECK_THAT(y.values(), equals(values({5, 7})));
  CHECK_THAT(grad(sum(y), {a.values()})[0], equals(values({5, 7})));
}

TEST_CASE("the vector loops are right at every width, on every SIMD target") {
  on_every_target([&] {
    for (const DType dtype : {DType::float32, DType::float64}) {
      const Twin a = random_twin({7, 11}, dtype);
      for (const int width : {1, 3, 8, 13, 16, 23, 32, 41, 59, 64, 100, 121, 128, 203}) {
        check_dense_products(a, width);
      }

      // Short and long rows of b; few words of columns, more, and many of few or of all.
      for (const auto& [columns, density] :
           {std::pair(40, 0.05), {40, 0.8}, {900, 0.02}, {6000, 0.01}, {70000, 0.0005}}) {
        if (is_emulated() && columns > 900) continue;
        check_sparse_product(a, random_twin({11, columns}, dtype, density));
      }

      // Row i has i entries.
      const Twin steps = twin_of(tril(ones({36, 36}) > 0, -1), dtype);
      const CsrMatrix s = detach(steps.s).set_requires_grad(true);
      const Tensor dense = detach(steps.dense).set_requires_grad(true);
      const Tensor powers = where(steps.stored, exp(dense), 0);
      const Tensor expected = powers / maximum(sum(powers, {.axes = 1, .keepdims = true}), 1e-9);
      const Tensor logs = log(where(steps.stored, expected, 1));
      const CsrMatrix y = softmax(s) + log_softmax(s);
      check_matches(y, detach(expected + logs), steps.stored);
      check_matches(s.with_values(grad(y.values(), {s.values()}, {.seed = steps.s.values()})[0]),
                    grad(expected + logs, {dense}, {.seed = steps.dense})[0], steps.stored);
    }
  });
}

TEST_CASE("threads and blocks share rows that are very long") {
  const Algorithm algorithm(GENERATE(from_range(algorithms())));
  const Threads threads(
      GENERATE(from_range(device().is_cpu() ? std::vector{2, 5} : std::vector{1})));
  const std::int64_t length = is_emulated() ? 1200 : 20000;
  for (const Integers& hubs : {Integers{11}, Integers{0, 1, 23}}) {
    const Twin a = twin_with_hubs({24, length}, hubs, DType::float64);
    for (const int width : {1, 20, 70}) check_dense_products(a, width);
    check_sparse_product(a, a, {.b = Transform::transpose});
    check_sparse_product(random_twin({9, 24}, DType::float64, 0.3), a);
  }
}

TEST_CASE("results may be very wide, or too large for the cache") {
  check_dense_products(random_twin({3, 4}, DType::float32, 0.9), is_emulated() ? 300 : 5000);
  if (!device().is_cpu()) return;
  const Tensor rows = rand({26000, 5}) < 0.5;
  for (const int width : {128, 130}) {
    const Twin a = twin_of(rows, DType::float32);
    const Tensor x = normal({5, width}, DType::float32);
    CHECK_THAT(matmul(a.s, x), close_to(dense_product(a.dense, x), 1e-5));
  }
}

TEST_CASE("a matrix times its transpose is exactly symmetric") {
  for (const double density : {0.03, 0.3}) {
    const CsrMatrix s = random_twin({70, 60}, DType::float32, density).s;
    const Tensor product = to_dense(matmul(s, s, {.b = Transform::transpose}));
    CHECK_THAT(product, equals(transpose(product)));
  }
}

TEST_CASE("cuSPARSE's plans follow new values, widths, layouts and streams", "[cusparse]") {
  const Algorithm algorithm(
      GENERATE(SparseAlgorithm::cusparse_alg2, SparseAlgorithm::cusparse_alg3));
  Twin a = random_twin({9, 7});
  // More kinds of call than a pattern keeps plans for.
  for (const int width : {4, 4, 2, 4, 1, 3, 5, 6, 8, 4}) {
    a.dense = a.dense * 1.5;
    const Tensor shifted = concat({values({0}), a.s.values() * 1.5});
    a.s = a.s.with_values(slice(shifted, 0, 1));
    check_dense_products(a, width);
  }
  const Tensor x = slice(normal({7, 6}), 1, 0, 4);
  const Tensor expected = dense_product(a.dense, x);
  CHECK_THAT(matmul(a.s, x), close_to(expected, 1e-12));
  const StreamGuard guard(Stream::create(device()));
  CHECK_THAT(matmul(a.s, x), close_to(expected, 1e-12));
}

TEST_CASE("sparse products of rows whose work follows a power law") {
  const DType dtype = GENERATE(DType::float32, DType::complex128);
  constexpr std::int64_t n = 300;
  const Tensor weights = 1 / astype(arange(n) + 1, DType::float32);
  const auto make = [&](std::int64_t rows, std::int64_t columns) {
    const Tensor chances =
        4 * (unsqueeze(slice(weights, 0, 0, rows), 1) + slice(weights, 0, 0, columns));
    Twin twin = twin_of(broadcast_to(rand({rows, columns}) < chances, {2, rows, columns}), dtype);
    twin.s = CsrMatrix(repeat(member(twin.s.pattern(), 0), 2), twin.s.values());
    return twin;
  };
  const Twin a = make(12, n);
  const Twin b = make(n, n);
  const double tolerance = 4 * tolerance_of(dtype);
  const Tensor product = dense_product(a.dense, b.dense);
  check_matches(matmul(a.s, b.s), product, dense_product(a.stored, b.stored), tolerance);

  const Twin sample = random_twin({2, 12, n}, dtype, 0.4);
  const CsrMatrix left = detach(a.s).set_requires_grad(true);
  const CsrMatrix y = sampled_matmul(sample.s.pattern(), left, b.s);
  check_matches(detach(y), product, sample.stored, tolerance);
  check_matches(left.with_values(grad(y.values(), {left.values()}, {.seed = sample.s.values()})[0]),
                dense_product(sample.dense, b.dense, {.b = Transform::adjoint}), a.stored,
                tolerance);
}

TEST_CASE("a product may be too large for cuSPARSE") {
  const Algorithm algorithm(SparseAlgorithm::cusparse);
  const CsrPattern column = random_twin({260, 1}, DType::float32, 1).s.pattern();
  CHECK(product_pattern(column, column, {.b = Transform::transpose}) ==
        csr_from_dense(ones({260, 260})).pattern());
}

TEST_CASE("a product may have two billion columns") {
  const Twin a = random_twin({6, 5});
  const Twin b = random_twin({5, 7});
  constexpr std::int64_t gap = INT32_MAX / 7;
  const CsrMatrix wide =
      csr_from_coo(b.s.pattern().indices() * integers({1, gap}), b.s.values(), {5, INT32_MAX});
  reset_peak_memory(device());
  const CsrMatrix left = detach(a.s).set_requires_grad(true);
  const CsrMatrix narrow = matmul(left, b.s);
  const CsrMatrix y = matmul(left, wide);
  CHECK_THAT(y.pattern().indices(), equals(narrow.pattern().indices() * integers({1, gap})));
  CHECK_THAT(y.values(), close_to(narrow.values(), 1e-12));
  CHECK_THAT(grad(sum(y), {left.values()})[0],
             close_to(grad(sum(narrow), {left.values()})[0], 1e-12));
  CHECK(memory_stats(device()).peak_bytes < 1 << 20);
}

TEST_CASE("the pattern of a product does not depend on how far apart its columns are") {
  // Rows of every length from no term to a few thousand, most of which repeat a column.
  const Tensor chances = square(astype(arange(24), DType::float64) / 24);
  const CsrPattern a = twin_of(rand({24, 90}) < unsqueeze(chances, 1), DType::float32).s.pattern();
  const CsrMatrix b = random_twin({90, 400}, DType::float32, GENERATE(0.01, 0.1)).s;
  const Tensor expected = product_pattern(a, b.pattern()).indices();
  for (const std::int64_t gap : {1, 100, 2500, 5'000'000}) {
    CAPTURE(gap);
    const auto spread = [&](const Tensor& entries) {
      return entries * integers({1, gap}) + integers({0, INT32_MAX - 1 - 399 * gap});
    };
    const CsrMatrix wide = csr_from_coo(spread(b.pattern().indices()), b.values(), {90, INT32_MAX});
    CHECK_THAT(product_pattern(a, wide.pattern()).indices(), equals(spread(expected)));
  }
}

TEST_CASE("products have gradients to second order", "[cusparse]") {
  const Algorithm algorithm(GENERATE(from_range(deterministic_algorithms())));
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  // Single matrices, ragged batches, and batches that repeat a pattern.
  const int kind = GENERATE(0, 1, 2);
  const SparseMatmulOptions options{.a = transforms[kind],
                                    .b = transforms[(kind + 2) % 3],
                                    .transpose_output = kind == 1,
                                    .conjugate_output = kind == 2};
  const auto make = [&](Transform transform, std::int64_t rows, std::int64_t columns) {
    const Shape shape = before(transform, {2, rows, columns});
    if (kind == 2) return repeated_twin(shape, dtype, 0.7).s;
    return random_twin(kind == 0 ? shape.sub(1, 3) : shape, dtype, 0.7).s;
  };
  const CsrMatrix a = make(options.a, 2, 3);
  const CsrMatrix b = make(options.b, 3, 4);
  const CsrPattern sample = make(Transform::none, 2, 4).pattern();
  const MatmulOptions inner{.a = options.a, .b = options.b};
  const Tensor x = normal(a.shape(), dtype);
  const Tensor y = normal(b.shape().sub(b.rank() - 2, b.rank()), dtype);
  check_gradients([&](const CsrMatrix& s, const Tensor& t) { return matmul(s, t, options); }, a, y);
  check_gradients([&](const Tensor& t, const CsrMatrix& s) { return matmul(t, s, options); }, x, b);
  check_gradients(
      [&](const Tensor& p, const Tensor& q) { return sampled_matmul(sample, p, q, inner); }, x, y);
  check_gradients(
      [&](const CsrMatrix& p, const CsrMatrix& q) {
        return Matrices{matmul(p, q, options), sampled_matmul(sample, p, q, inner)};
      },
      a, b);
}

TEST_CASE("bad factors are refused") {
  const CsrMatrix s = random_twin({2, 3, 4}).s;
  const Tensor x = normal({2, 4, 5});
  CHECK_THROWS_WITH(matmul(s, x, {.a = Transform::adjoint}),
                    mentions({"matmul", "[2, 3, 4]", "[2, 4, 5]", "3 and 4"}));
  CHECK_THROWS_WITH(matmul(x, s), mentions({"matmul", "5 and 3"}));
  CHECK_THROWS_WITH(matmul(s, s), mentions({"matmul", "4 and 3"}));
  CHECK_THROWS_WITH(matmul(s, normal({3, 4, 5})), mentions({"matmul", "batch sizes 2 and 3"}));
  CHECK_THROWS_WITH(matmul(s, normal({1, 2, 4, 5})), mentions({"matmul", "1 to 3 axes"}));
  CHECK_THROWS_WITH(matmul(s, astype(x, DType::float32)), mentions({"float32", "float64"}));
  CHECK_THROWS_WITH(matmul(astype(s, DType::int64), x), mentions({"matmul", "int64", "astype"}));
  CHECK_THROWS_WITH(matmul(s, Tensor()), mentions({"matmul", "unset"}));
  CHECK_THROWS_WITH(sampled_matmul(s.pattern(), x, transpose(x)),
                    mentions({"sampled_matmul", "[2, 3, 4]", "4 by 4"}));
  CHECK_THROWS_WITH(sampled_matmul(s.pattern(), s, transpose(s)),
                    mentions({"sampled_matmul", "[2, 3, 4]", "[2, 3, 3]"}));
}

}  // namespace
}  // namespace spool::test
