// Loops that are cut differently on a large machine, run there whatever the number of cores.
#include <cmath>
#include <functional>

#include <spool/spool.h>

#include "ops/cholesky/matrices.h"
#include "support/testing.h"

namespace spool::test {
namespace {

void check_on_many_threads(const std::function<Tensor()>& compute, double tolerance) {
  const auto on = [&](int count) {
    const Threads threads(count);
    return detach(compute());
  };
  const Tensor expected = on(1);
  for (const int count : {9, 64}) {
    CAPTURE(count);
    CHECK_THAT(on(count), close_to(expected, tolerance));
  }
}

}  // namespace

TEST_CASE("many threads sort the entries of a pattern") {
  const std::int64_t size = GENERATE(300, 3'000'000);
  const Tensor indices = randint(0, size, {400'000, 2});
  const Tensor entries = randn({400'000}, {.dtype = DType::float64});
  const Tensor x = randn({size}, {.dtype = DType::float64});
  check_on_many_threads(
      [&] { return matmul(transpose(csr_from_coo(indices, entries, {size, size})), x); }, 1e-12);
}

TEST_CASE("many threads share a batch of large products") {
  const Tensor a = randn({GENERATE(5, 13), 210, 210}, {.dtype = DType::float64});
  check_on_many_threads([&] { return matmul(a, a); }, 1e-12);
}

TEST_CASE("many threads each copy the bias of their part of a product") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const Tensor x = randn({700, 300}, {.dtype = dtype});
  const Tensor weight = randn({900, 300}, {.dtype = dtype}) / 20;
  const Tensor bias = randn({900}, {.dtype = dtype});
  const Threads threads(GENERATE(1, 9, 64));
  CHECK_THAT(linear(x, weight, bias), close_to(linear(x, weight) + bias));
}

TEST_CASE("many threads share the long rows of a sparse softmax, and those between them") {
  constexpr std::int64_t columns = 150'000;
  const Tensor lengths =
      tensor<std::int64_t>({columns, 3, 0, 90'000, 80'000, 5000, 1, 70'000}, {8, 1});
  const CsrPattern one =
      csr_from_dense(astype(arange(columns) < lengths, DType::float64)).pattern();
  const CsrPattern pattern = GENERATE(false, true) ? repeat(one, 2) : one;
  const Tensor x = randn({pattern.nnz()}, {.dtype = DType::float64, .requires_grad = true});
  const Tensor seed = randn({pattern.nnz()}, {.dtype = DType::float64});
  const bool is_log = GENERATE(false, true);
  check_on_many_threads(
      [&] {
        const CsrMatrix s(pattern, x);
        const Tensor y = (is_log ? log_softmax(s) : softmax(s)).values();
        return stack({y, grad(y, {x}, {.seed = seed})[0]});
      },
      1e-12);
}

TEST_CASE("many threads find the extremes of a few crowded rows, and keep a NaN") {
  const Tensor base = randn({6, 5});
  const Tensor indices = randint(0, 5, {200'000});
  const Tensor at = unsqueeze(arange(200'000), 1) * 5 + arange(5);
  const Tensor updates = where(at == 500'001, NAN, round(randn({200'000, 5})) - 9);
  const ScatterOptions options{.reduce = GENERATE(Aggregation::max, Aggregation::min),
                               .include_self = GENERATE(false, true)};
  check_on_many_threads(
      [&] {
        const Tensor leaf = detach(updates).set_requires_grad(true);
        const Tensor y = index_reduce(base, indices, leaf, 0, options);
        return concat({y, grad(y, {leaf}, {.seed = base})[0]});
      },
      0);
}

TEST_CASE("many threads add up the gradient of a norm's weight") {
  const Tensor x = randn({512, 4096}, {.dtype = DType::float64});
  const Tensor weight = ones({4096}, {.dtype = DType::float64, .requires_grad = true});
  check_on_many_threads([&] { return grad(layer_norm(x, weight, {}), {weight}, {.seed = x})[0]; },
                        1e-12);
}

TEST_CASE("many threads add up the rows of a 16-bit gradient, and round each once") {
  const Tensor table = zeros({500, 64}, {.dtype = DType::bfloat16, .requires_grad = true});
  const Tensor ids = minimum(randint(0, 1000, {20'000}), 499);
  const Tensor seed = randn({20'000, 64}, {.dtype = DType::bfloat16});
  check_on_many_threads(
      [&] {
        const Tensor leaf = detach(table).set_requires_grad(true);
        backward(sum(gather(leaf, ids, {.sparse_grad = true}) * seed));
        return to_dense(leaf.sparse_grad());
      },
      0);
}

TEST_CASE("many threads factor a matrix, and solve with it") {
  const CsrMatrix a = dominant(GENERATE(grid(150, 150), crossed(1500, 1, 30, 500)));
  const Tensor b = normal({a.size(0), GENERATE(1, 40)});
  check_on_many_threads(
      [&] {
        const SparseCholesky f = cholesky(a);
        return solve(f, b) * unsqueeze(diagonal(selected_inverse(f)), 1);
      },
      1e-12);
}

}  // namespace spool::test
