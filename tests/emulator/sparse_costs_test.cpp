// What sparse ops cost on a GPU when a few rows hold much of the work.
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>

#include <spool/core/stream.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/arithmetic.h>

#include "../ops/sparse/sparse_support.h"
#include "cuda/memory.h"
#include "support/costs.h"

namespace spool::test {
namespace {

/// A symmetric graph whose degrees follow a power law, with the hubs first.
CsrMatrix power_law(std::int64_t nodes) {
  const Tensor ends = astype(pow(rand({7 * nodes, 2}), 3) * (nodes - 1), DType::int64);
  const Tensor edges = concat({ends, flip(ends, {1})});
  return to(csr_from_coo(edges, randn({edges.size(0)}), {nodes, nodes}), device());
}

/// One row has every column, and one column every row.
CsrMatrix arrow(std::int64_t nodes) {
  const Tensor spokes = stack({arange(nodes), arange(nodes) * 0}, 1);
  const Tensor edges = concat({spokes, flip(spokes, {1})});
  return to(csr_from_coo(edges, randn({edges.size(0)}), {nodes, nodes}), device());
}

void check_cost(const char* what, std::int64_t launches, const std::function<void()>& call) {
  const Costs cost = cost_of(call, 1);
  CAPTURE(what, cost);
  CHECK(cost.launches <= launches);
  CHECK(cost.waits == 0);
  CHECK(cost.skew() <= 2);
}

TEST_CASE_METHOD(FreshCache, "blocks share long rows evenly") {
  const CsrMatrix s = GENERATE(false, true) ? arrow(8192) : power_law(4096);
  for (const int width : {1, 8, 64}) {
    CAPTURE(width);
    const Tensor x = normal({s.size(1), width}, DType::float32);
    check_cost("SpMM", 2, [&] { matmul(s, x); });
    check_cost("transposed", 2, [&] { matmul(s, x, {.a = Transform::transpose}); });
  }
  const CsrMatrix leaf = detach(s).set_requires_grad(true);
  const Tensor x = normal({s.size(1), 16}, DType::float32).set_requires_grad(true);
  check_cost("max and its gradients", 6, [&] {
    grad(matmul(leaf, x, {.reduce = Aggregation::max}), {leaf.values(), x}, {.seed = detach(x)});
  });
  check_cost("softmax and its gradient", 4,
             [&] { grad(softmax(leaf).values(), {leaf.values()}, {.seed = s.values()}); });
  check_cost("sums of columns", 2, [&] { sum(s, {.axes = -2}); });
  check_cost("maxima of rows", 2, [&] { max(s, {.axes = -1}); });
}

TEST_CASE_METHOD(FreshCache, "blocks share the work of SpGEMM evenly") {
  const CsrMatrix s = power_law(1024);
  CsrPattern pattern;
  const Costs symbolic = cost_of([&] { pattern = product_pattern(s.pattern(), s.pattern()); }, 0);
  CAPTURE(symbolic);
  CHECK(symbolic.launches <= 9);
  CHECK(symbolic.waits == 1);
  CHECK(symbolic.skew() <= 2);

  const CsrMatrix left = detach(s).set_requires_grad(true);
  check_cost("the product and its gradient", 9, [&] {
    const Tensor y = sampled_matmul(pattern, left, s).values();
    grad(y, {left.values()}, {.seed = detach(y)});
  });
}

TEST_CASE_METHOD(FreshCache,
                 "a short row of SpGEMM costs little more when its columns are far apart") {
  constexpr std::int64_t rows = 512;
  const std::int64_t length = GENERATE(10, 20);
  const auto random_rows = [&](std::int64_t columns) {
    const Tensor row_of = floor_divide(arange(rows * length), length);
    const Tensor entries = stack({row_of, randint(0, columns, row_of.shape())}, 1);
    return to(csr_from_coo(entries, ones(row_of.shape()), {rows, columns}), device()).pattern();
  };
  const CsrPattern a = random_rows(rows);
  const auto ticks = [&](std::int64_t columns) {
    const CsrPattern b = random_rows(columns);
    synchronize(device());
    const std::int64_t before = emulator_counts().ticks;
    product_pattern(a, b);
    synchronize(device());
    return emulator_counts().ticks - before;
  };
  const std::int64_t in_one_window = ticks(32'000);
  REQUIRE(in_one_window > 0);
  CHECK(ticks(1'000'000) <= 4 * in_one_window);
  CHECK(ticks(2'000'000'000) <= 4 * in_one_window);
}

bool has_deterministic_cusparse() {
  const char* version = std::getenv("SPOOL_EMULATOR_CUSPARSE_VERSION");
  return version == nullptr || std::stoi(version) >= 12700;
}

TEST_CASE_METHOD(FreshCache, "cuSPARSE gets SpMM by default only if it is deterministic",
                 "[cusparse]") {
  const Algorithm algorithm(SparseAlgorithm::cusparse);
  const CsrMatrix s = power_law(64);
  const Tensor x = normal({64, 8}, DType::float32);
  // The library's first call also narrows the offsets and preprocesses them.
  const std::int64_t first = cost_of([&] { matmul(s, x); }, 0).launches;
  CHECK(first - cost_of([&] { matmul(s, x); }, 0).launches ==
        (has_deterministic_cusparse() ? 2 : 0));
  CHECK_THAT(matmul(s, x), equals(matmul(s, x)));
}

TEST_CASE_METHOD(FreshCache, "cuSPARSE analyses a pattern once", "[cusparse]") {
  const Algorithm algorithm(
      GENERATE(SparseAlgorithm::cusparse_alg2, SparseAlgorithm::cusparse_alg3));
  const CsrMatrix s = power_law(64);
  const Tensor x = normal({64, 8}, DType::float32);
  // Zeroing the result is the other launch, and a transpose also reorders its values.
  CHECK(cost_of([&] { matmul(s, x); }, 0).launches == 4);
  check_cost("SpMM", 2, [&] { matmul(s, x); });
  check_cost("transposed", 3, [&] { matmul(s, x, {.a = Transform::transpose}); });
  check_cost("SDDMM", 2, [&] { sampled_matmul(s.pattern(), x, x, {.b = Transform::transpose}); });
}

}  // namespace
}  // namespace spool::test
