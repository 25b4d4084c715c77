// What Cholesky factorisations cost on a GPU, as the emulator counts it.
#include <cstdint>
#include <vector>

#include <spool/spool.h>

#include "cuda/memory.h"
#include "ops/cholesky/matrices.h"
#include "support/costs.h"
#include "support/testing.h"

namespace spool::test {

TEST_CASE_METHOD(FreshCache, "a sweep takes a launch for each level, whatever the batch") {
  const CsrMatrix one = dominant(grid(40, 40));
  std::vector<std::vector<std::int64_t>> launches;
  for (const std::int64_t copies : {2, 4}) {
    const CsrMatrix a = repeat(one, copies);
    const CholeskyPlan plan = analyze_cholesky(a.pattern(), {.ordering = Ordering::amd});
    const SparseCholesky f = cholesky(a, plan);
    const Tensor b = normal({copies, a.size(1), 1});
    const Costs factor = cost_of([&] { cholesky(a, plan); }, 0);
    const Costs solved = cost_of([&] { solve(f, b); }, 0);
    const Costs inverse = cost_of([&] { selected_inverse(f); }, 0);
    CAPTURE(factor, solved, inverse);
    CHECK(factor.launches <= 8);
    CHECK(solved.launches <= 10);
    CHECK(inverse.launches <= 6);
    CHECK(factor.waits == 1);
    CHECK(solved.waits + inverse.waits == 0);
    launches.push_back({factor.launches, solved.launches, inverse.launches});
  }
  CHECK(launches[0] == launches[1]);
}

TEST_CASE_METHOD(FreshCache, "a large front is one launch of many blocks") {
  const CsrMatrix a = dominant(blocks_with_border(130, 200));
  const CholeskyPlan plan = analyze_cholesky(a.pattern(), {.ordering = Ordering::natural});
  const SparseCholesky f = cholesky(a, plan);
  const Costs cost = cost_of([&] { selected_inverse(f); }, 0);
  CAPTURE(cost);
  CHECK(cost.launches == 1 + plan.supernodes());
  CHECK(cost.balance.blocks >= 16);
}

TEST_CASE_METHOD(FreshCache, "a batch of dense matrices takes a constant number of launches") {
  const auto [members, n] =
      GENERATE(table<std::int64_t, std::int64_t>({{300, 3}, {5, 40}, {3, 130}}));
  const Tensor a = to_dense(repeat(dominant(grid(1, n)), members));
  const Tensor l = cholesky(a);
  const Tensor b = normal({members, n, 5});
  const Costs factor = cost_of([&] { cholesky(a); }, 0);
  const Costs solved = cost_of([&] { triangular_solve(l, b); }, 0);
  CAPTURE(members, n, factor, solved);
  CHECK(factor.launches <= 5);
  CHECK(solved.launches <= 3);
}

}  // namespace spool::test
