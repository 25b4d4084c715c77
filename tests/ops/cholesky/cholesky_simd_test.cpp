// The CPU's kernels on every instruction set, at sizes that leave every kind of partial tile.
#include <cstdint>
#include <vector>

#include <spool/spool.h>

#include "matrices.h"
#include "support/simd_targets.h"
#include "support/testing.h"

namespace spool::test {
namespace {

/// By residuals, which need only matmul.
void check_residuals(const CsrMatrix& a) {
  const double tolerance = a.dtype() == DType::float32 ? 2e-5 : 1e-12;
  const Tensor whole = to_dense(a);
  const Tensor scale = max(abs(whole));
  const Tensor l = cholesky(whole);
  CHECK_THAT(triu(l, 1), equals(zeros_like(l)));
  CHECK_THAT(matmul(l, transpose(l)) / scale, close_to(whole / scale, tolerance));

  const SparseCholesky f = cholesky(a);
  for (const std::int64_t count : {1, 5, 37}) {
    const Tensor x = normal({a.size(0), count}, a.dtype());
    CHECK_THAT(solve(f, matmul(a, x)), close_to(x, tolerance));
    CHECK_THAT(cholesky_solve(l, matmul(a, x)), close_to(x, tolerance));
  }
  const Tensor diagonal_of_product = sum(a * selected_inverse(f), {.axes = -1});
  CHECK_THAT(diagonal_of_product, close_to(ones_like(diagonal_of_product), tolerance));
}

}  // namespace

TEST_CASE("every instruction set factors and solves", "[cholesky]") {
  std::vector<Edges> graphs = {grid(7, 9), scattered(101, 6, 1), blocks_with_border(35, 50)};
  if (device().is_cpu()) {
    graphs.insert(graphs.end(), {grid(27, 25), scattered(700, 1, 2), blocks_with_border(211, 305)});
  }
  on_every_target([&] {
    for (const DType dtype : {DType::float32, DType::float64}) {
      for (const Edges& edges : graphs) {
        CAPTURE(dtype, edges.size);
        check_residuals(dominant(edges, dtype));
      }
    }
  });
}

}  // namespace spool::test
