// Matrices that would give a factor, but not a meaningful one: singular and unsymmetric.
#include <limits>

#include <spool/ops/cholesky/sparse_cholesky.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/shape/shape.h>

#include "matrices.h"

namespace spool::test {
namespace {

using std::int64_t;

DType each_dtype() {
  return GENERATE(DType::float32, DType::float64, DType::complex64, DType::complex128);
}

double epsilon_of(DType dtype) {
  return real_dtype(dtype) == DType::float32 ? std::numeric_limits<float>::epsilon()
                                             : std::numeric_limits<double>::epsilon();
}

/// In float64. The logarithms of its weights have the deviation `spread`.
CsrMatrix laplacian(const Edges& edges, double spread = 0) {
  const CsrMatrix lower = lower_triangle(edges, exp(spread * normal({edges.ends.size() / 2})));
  const CsrMatrix both = lower + transpose(lower);
  return add_diagonal(-both, sum(both, {.axes = -1}));
}

/// D A adjoint(D) for a random diagonal D, which changes no condition number that counts.
CsrMatrix rescaled(const CsrMatrix& a, DType dtype) {
  const Tensor scales = normal({a.size(0)}, dtype) * exp(3 * normal({a.size(0)}));
  return astype(a * unsqueeze(scales, 1) * conj(scales), dtype);
}

void check_singular(const CsrMatrix& a) {
  CHECK_THROWS_AS(cholesky(a), NotPositiveDefinite);
  if (a.size(0) < 500) CHECK_THROWS_AS(cholesky(to_dense(a)), NotPositiveDefinite);
}

TEST_CASE("the Laplacian of a grid is singular at every size", "[cholesky]") {
  const DType dtype = each_dtype();
  const int64_t largest = is_emulated() ? 5 : (is_complex(dtype) ? 12 : 21);
  for (int64_t n = 2; n <= largest; ++n) {
    CAPTURE(dtype, n);
    check_singular(astype(laplacian(grid(n, n)), dtype));
    check_singular(astype(laplacian(grid(n, n), 2), dtype));
    check_singular(tril(rescaled(laplacian(grid(n, n), 1), dtype)));
  }
  if (!is_emulated()) check_singular(astype(laplacian(grid(120, 120)), dtype));
}

TEST_CASE("a matrix with a condition number under 0.1 / epsilon is factored", "[cholesky]") {
  const DType dtype = each_dtype();
  for (const int64_t n : {2, 5, is_emulated() ? 6 : 16}) {
    CAPTURE(dtype, n);
    // Scaled to a unit diagonal, its eigenvalues run from `shift` to 2.
    const double shift = 22 * epsilon_of(dtype);
    const CsrMatrix singular = laplacian(grid(n, n), 1);
    const CsrMatrix a = rescaled(add_diagonal(singular, shift * diagonal(singular)), dtype);
    CHECK_NOTHROW(cholesky(a));
    CHECK_NOTHROW(cholesky(to_dense(a)));
  }
}

TEST_CASE("a singular member of a batch holds NaN, and leaves the others alone", "[cholesky]") {
  const DType dtype = GENERATE(DType::float32, DType::complex128);
  const bool shares_pattern = GENERATE(false, true);
  // Whether rounding makes the last pivot positive is a matter of chance.
  for (int attempt = 0; attempt < (is_emulated() ? 2 : 8); ++attempt) {
    const int64_t side = is_emulated() ? 5 : 12;
    const CsrMatrix bad = astype(laplacian(grid(side, side), 1), dtype);
    const CsrMatrix good =
        shares_pattern ? add_diagonal(bad, 1) : dominant(grid(1, side * side), dtype);
    const CsrMatrix batch = stack({good, bad, good});
    const Tensor b = normal({side * side}, dtype);
    const Tensor is_bad = values({0, 1, 0}, DType::boolean);

    const auto [f, sparse_pivots] = try_cholesky(batch);
    const auto [l, dense_pivots] = try_cholesky(to_dense(batch));
    for (const Tensor& pivots : {sparse_pivots, dense_pivots})
      CHECK_THAT(pivots >= 0, equals(is_bad));
    CHECK_THAT(isnan(logdet(f)), equals(is_bad));
    for (const Tensor& x : {solve(f, b), cholesky_solve(l, b)}) {
      CHECK_THAT(any(isnan(abs(x)), {.axes = -1}), equals(is_bad));
      CHECK_THAT(matmul(good, select(x, 0, 2)), close_to(b, 1e-4));
    }
    CHECK_THROWS_WITH(cholesky(batch), mentions({"member 1", "not positive definite"}));
    CHECK_THROWS_WITH(logdet(to_dense(batch)), mentions({"member 1", "not positive definite"}));
  }
}

TEST_CASE("a sparse matrix whose triangles disagree is refused by entry", "[cholesky]") {
  const DType dtype = each_dtype();
  const CsrMatrix a = sparse({4, -3, -1, 4}, {2, 2}, dtype);
  CHECK_THROWS_AS(cholesky(a), InvalidArgument);
  CHECK_THROWS_WITH(cholesky(a),
                    mentions({"(1, 0) is -1", "(0, 1) is -3", "CholeskyGradient::lower"}));
  CHECK_THAT(cholesky(a, {.gradient = CholeskyGradient::lower}).l().values(),
             equals(cholesky(tril(a)).l().values()));
  CHECK_THAT(cholesky(to_dense(a)), equals(cholesky(tril(to_dense(a)))));
  CHECK_THROWS_WITH(cholesky(sparse({4, nan, -1, 4}, {2, 2}, dtype)), mentions({"(0, 1) is nan"}));
  CHECK_THROWS_WITH(cholesky(sparse({4, 0, 1, 2, 4, 0, 1, 0, 4}, {3, 3}, dtype)),
                    mentions({"(1, 0) is 2", "(0, 1) is not stored"}));

  const CsrMatrix repeated = a.with_values(values({4, -1, -1, 4}, dtype));
  for (const CsrMatrix& good : {repeated, tril(a)}) {
    CHECK_THROWS_WITH(cholesky(stack({good, a})), mentions({"member 1", "(1, 0)"}));
    const auto [f, failed_pivot] = try_cholesky(stack({good, a}));
    CHECK_THAT(failed_pivot >= 0, equals(values({0, 1}, DType::boolean)));
    CHECK_THAT(isnan(logdet(f)), equals(values({0, 1}, DType::boolean)));
  }
}

TEST_CASE("a complex symmetric matrix is not taken for a Hermitian one", "[cholesky]") {
  const auto matrix = [](const std::vector<double>& imaginary) {
    return csr_from_dense(make_complex(values({4, 1, 1, 4}, {2, 2}), values(imaginary, {2, 2})));
  };
  CHECK_NOTHROW(cholesky(matrix({0, 1, -1, 0})));
  CHECK_THROWS_WITH(cholesky(matrix({0, 1, 1, 0})), mentions({"not Hermitian", "(1, 0) is 1+1i"}));
  CHECK_THROWS_WITH(cholesky(matrix({0, 0, 0, 2})), mentions({"(1, 1) is 4+2i", "must be real"}));
}

TEST_CASE("triangles may differ by rounding, even in entries that cancel", "[cholesky]") {
  const DType dtype = each_dtype();
  const CsrMatrix b =
      csr_from_dense(normal({60, 12}, dtype) * exp(4 * astype(normal({12}), real_dtype(dtype))));
  const Tensor weights = astype(exp(normal({60, 1})), dtype);
  CHECK_NOTHROW(cholesky(matmul(b, b * weights, {.a = Transform::adjoint})));

  const double noise = 1e3 * epsilon_of(dtype);
  const CsrMatrix cancelled =
      sparse({1e6, noise, 1, -noise, 1, 0, 1, noise / 1e3, 1}, {3, 3}, dtype);
  CHECK_NOTHROW(cholesky(stack({csr_eye(3, {.dtype = dtype, .device = device()}), cancelled})));
}

}  // namespace
}  // namespace spool::test
