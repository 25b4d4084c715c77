// Long rows and crowded indices, which the CPU's threads share, run on many threads whatever the
// number of cores.
#include <functional>
#include <utility>
#include <vector>

#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;

constexpr TensorOptions doubles{.dtype = DType::float64};

/// The result is as expected, and has the same bits on any number of threads.
void check_on_any_threads(const std::function<Tensor()>& compute, const Tensor& expected,
                          double tolerance, std::initializer_list<int> counts = {1, 2, 9, 64}) {
  Tensor first;
  for (const int count : counts) {
    CAPTURE(count);
    const Threads threads(count);
    const Tensor result = detach(compute());
    if (first.defined()) {
      CHECK_THAT(result, equals(first));
    } else {
      first = result;
      CHECK_THAT(astype(result, expected.dtype()), close_to(expected, tolerance));
    }
  }
}

TEST_CASE("threads share the running sums of a few long slices") {
  const Shape shape = GENERATE(Shape{1, 400'003, 1}, Shape{2, 50'001, 3}, Shape{1, 500, 1030});
  const bool exclusive = GENERATE(false, true);
  const bool reverse = GENERATE(false, true);
  CAPTURE(shape, exclusive, reverse);
  const Tensor x = randn(shape);
  std::vector<double> sums = x.to_vector<double>();
  for (int64_t slice = 0; slice < shape[0] * shape[2]; ++slice) {
    double total = 0;
    for (int64_t i = 0; i < shape[1]; ++i) {
      const int64_t row = slice / shape[2] * shape[1] + (reverse ? shape[1] - 1 - i : i);
      double& element = sums[row * shape[2] + slice % shape[2]];
      const double before = total;
      total += element;
      element = exclusive ? before : total;
    }
  }
  for (const DType dtype : {DType::float32, DType::float64}) {
    check_on_any_threads(
        [&] { return cumsum(astype(x, dtype), 1, {.exclusive = exclusive, .reverse = reverse}); },
        tensor(sums, shape), dtype == DType::float32 ? 1e-7 : 1e-11);
  }
}

TEST_CASE("threads take bands of the rows of a 16-bit reduction") {
  const Tensor x = slice(randn({1201, 1003}, {.dtype = DType::bfloat16}), 1, 2);
  const Tensor wide = astype(x, DType::float64);
  const ReduceOptions rows{.axes = 1};
  check_on_any_threads([&] { return max(x, rows); }, max(wide, rows), 0);
  check_on_any_threads([&] { return argmin(x, rows); }, argmin(wide, rows), 0);
  check_on_any_threads([&] { return var(x, {.axes = 1}); }, var(wide, {.axes = 1}), 4e-3);
}

TEST_CASE("shared running sums of tiny and zero terms never fall") {
  const Threads threads(64);
  const Tensor sums =
      cumsum(relu(randn({400'000}, doubles)) * exp(20 * randn({400'000}, doubles)), 0);
  CHECK(all(slice(sums, 0, 1) >= slice(sums, 0, 0, -1)).item<bool>());
}

TEST_CASE("threads share the softmax of a few long slices, and its gradient") {
  const Shape shape = GENERATE(Shape{2, 150'001, 1}, Shape{1, 10'001, 3}, Shape{1, 13'000, 19});
  const bool is_log = GENERATE(false, true);
  const DType dtype = GENERATE(DType::float32, DType::float64);
  CAPTURE(shape, is_log, dtype);
  const Tensor x = astype(randn(shape) * 3, DType::float64).set_requires_grad(true);
  const Tensor seed = astype(randn(shape), DType::float64);
  const auto with_gradient = [&](const Tensor& logits, const Tensor& y) {
    // Scaled, so that the probabilities are not lost in the tolerance.
    return stack({y, grad(y, {logits}, {.seed = astype(seed, y.dtype())})[0]}) * (is_log ? 1 : 1e4);
  };
  const Tensor plain = exp(x) / sum(exp(x), {.axes = 1, .keepdims = true});
  check_on_any_threads(
      [&] {
        const Tensor logits = astype(detach(x), dtype).set_requires_grad(true);
        return with_gradient(logits, is_log ? log_softmax(logits, 1) : softmax(logits, 1));
      },
      detach(with_gradient(x, is_log ? log(plain) : plain)),
      dtype == DType::float32 ? 2e-4 : 1e-11);
}

TEST_CASE("threads share the logsumexp of a few long slices, or of many short rows") {
  const Shape shape = GENERATE(Shape{2, 150'001, 1}, Shape{2, 10'001, 3}, Shape{1, 3000, 19},
                               Shape{5001, 3, 1}, Shape{1001, 24, 1});
  CAPTURE(shape);
  const Tensor x = randn(shape) * 3;
  const Tensor expected = log(sum(exp(astype(x, DType::float64)), {.axes = 1}));
  for (const DType dtype : {DType::float32, DType::float64}) {
    check_on_any_threads([&] { return logsumexp(astype(x, dtype), {.axes = 1}); }, expected,
                         dtype == DType::float32 ? 1e-6 : 1e-14);
  }
}

TEST_CASE("threads take tiles of a 16-bit softmax, which is that of float32 rounded") {
  const Shape shape = GENERATE(Shape{1001, 50, 1}, Shape{3, 40'001, 1}, Shape{3, 300, 193},
                               Shape{70, 21, 33}, Shape{2, 3, 9001}, Shape{1, 1, 1});
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  CAPTURE(shape, dtype);
  const Tensor x = randn(shape, {.dtype = dtype});
  const Tensor wide = astype(x, DType::float32);
  check_on_any_threads([&] { return softmax(x, 1); }, astype(softmax(wide, 1), dtype), 0);
  check_on_any_threads([&] { return log_softmax(x, 1); }, astype(log_softmax(wide, 1), dtype), 0);
}

/// The softmax along axis 1, stacked on its gradient.
Tensor softmax_and_gradient(bool is_log, const Tensor& logits, const Tensor& seed) {
  const Tensor x = detach(logits).set_requires_grad(true);
  const Tensor y = is_log ? log_softmax(x, 1) : softmax(x, 1);
  return stack({y, grad(y, {x}, {.seed = seed})[0]});
}

TEST_CASE("the gradient of a 16-bit softmax is that of float32 rounded") {
  const Shape shape = GENERATE(Shape{1001, 50, 1}, Shape{3, 40'001, 1}, Shape{1, 300'001, 1},
                               Shape{3, 300, 193}, Shape{70, 21, 33}, Shape{1, 1, 1});
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const bool is_log = GENERATE(false, true);
  CAPTURE(shape, dtype, is_log);
  const Tensor x = transpose(randn({shape[1], shape[0], shape[2]}, {.dtype = dtype}), 0, 1) * 4;
  const Tensor seed = randn(shape, {.dtype = dtype});
  const Tensor wide =
      softmax_and_gradient(is_log, astype(x, DType::float32), astype(seed, DType::float32));
  check_on_any_threads([&] { return softmax_and_gradient(is_log, x, seed); }, astype(wide, dtype),
                       0);
}

TEST_CASE("columns a power of two apart have the same softmax as any others") {
  const Shape shape = GENERATE(Shape{3, 21, 1024}, Shape{1, 300, 256}, Shape{2, 33, 3072});
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const bool is_log = GENERATE(false, true);
  CAPTURE(shape, dtype, is_log);
  const Tensor x = randn({shape[0], shape[1], shape[2] + 1}, {.dtype = dtype}) * 4;
  const Tensor seed = randn(x.shape(), {.dtype = dtype});
  check_on_any_threads(
      [&] { return softmax_and_gradient(is_log, slice(x, 2, 1), slice(seed, 2, 1)); },
      detach(slice(softmax_and_gradient(is_log, x, seed), 3, 1)), 0);
}

/// Row 0 gets half of the terms, the next rows a few hundred each, and the others a few.
Tensor crowded_indices(int64_t count) {
  const Tensor kind = rand({count});
  return where(
      kind < 0.5, 0,
      where(kind < 0.75, randint(0, count / 1024 + 1, {count}), randint(0, count / 8, {count})));
}

Tensor added_in_order(const Tensor& indices, const Tensor& terms, int64_t height) {
  const int64_t width = terms.size(1);
  const std::vector<double> elements = terms.to_vector<double>();
  std::vector<double> sums(height * width);
  for (int64_t i = 0; const int64_t row : indices.to_vector<int64_t>()) {
    for (int64_t j = 0; j < width; ++j) sums[row * width + j] += elements[i++];
  }
  return tensor(sums, {height, width});
}

TEST_CASE("threads share the terms of a crowded row") {
  const auto [count, width] =
      GENERATE(std::pair{257, 4096}, std::pair{16'384, 33}, std::pair{300'001, 8});
  CAPTURE(count, width);
  const Tensor indices =
      count == 257 ? zeros({count}, {.dtype = DType::int64}) : crowded_indices(count);
  const Tensor terms = rand({count, width});
  const Tensor expected = added_in_order(indices, terms, count / 8);
  for (const DType dtype : {DType::float32, DType::float64}) {
    check_on_any_threads(
        [&] {
          return index_add(zeros(expected.shape(), {.dtype = dtype}), indices,
                           astype(terms, dtype));
        },
        expected, dtype == DType::float32 ? 2e-6 : 1e-12, {9, 13, 64});
  }
  check_on_any_threads(
      [&] {
        const Tensor table = zeros(expected.shape(), {.requires_grad = true});
        backward(sum(gather(table, indices, {.sparse_grad = true}) * terms));
        return to_dense(table.sparse_grad());
      },
      expected, 2e-6, {9, 13, 64});
}

TEST_CASE("threads share scattered rows of 16-bit floats, which are summed in float32") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const Tensor indices = crowded_indices(16'384);
  // Sums of these integers are exact in float32.
  const Tensor terms = astype(randint(-8, 9, {16'384, 33}), dtype);
  const Tensor expected = astype(added_in_order(indices, terms, 2048), dtype);
  check_on_any_threads([&] { return index_add(zeros_like(expected), indices, terms); }, expected,
                       0);
}

TEST_CASE("threads share a sparse gradient that has no crowded row") {
  const DType dtype = GENERATE(DType::float32, DType::float64, DType::complex64);
  const Tensor indices = randint(0, 3000, {10'000});
  const Tensor terms = randn({10'000, 33}, {.dtype = dtype});
  const RowSparse gradient{indices, terms, {3000, 33}};
  check_on_any_threads([&] { return to_dense(gradient); },
                       index_add(zeros({3000, 33}, {.dtype = dtype}), indices, terms), 0);
}

TEST_CASE("threads share the numbering of a large sample") {
  const int64_t size = GENERATE(3000, 400'000);
  const CsrMatrix graph =
      csr_from_coo(randint(0, size, {600'000, 2}), rand({600'000}), {size, size});
  const Tensor seeds = randint(0, size, {30'000});
  const Threads threads(GENERATE(1, 64));
  const auto [block, nodes, entries] = sample_neighbors(graph, seeds, 10);
  CHECK_THAT(gather(nodes, block.pattern().column_indices()),
             equals(gather(graph.pattern().column_indices(), entries)));
  const Tensor others = slice(nodes, 0, seeds.numel());
  CHECK(unique(nodes).numel() == unique(seeds).numel() + others.numel());
  // This refuses rows that are not strictly sorted.
  CHECK_NOTHROW(csr_from_components(block.pattern().row_offsets(), block.pattern().column_indices(),
                                    block.values(), block.shape()));
}

}  // namespace
}  // namespace spool::test
