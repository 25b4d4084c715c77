#include <complex>

#include <spool/ops/cholesky/cholesky.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using Number = std::complex<double>;
using testing::passes;

constexpr CholeskyOptions by_lower = {.gradient = CholeskyGradient::lower};

Tensor adjoint_of(const Tensor& x) { return conj(transpose(x)); }

Tensor identity(std::int64_t n, DType dtype) {
  return eye(n, {.dtype = dtype, .device = device()});
}

/// Well conditioned, and not exactly Hermitian only by rounding.
Tensor positive_definite(const Shape& shape, DType dtype) {
  const Tensor x = normal(shape, dtype);
  return matmul(x, adjoint_of(x)) / (shape.back() + 1) + identity(shape.back(), dtype);
}

/// Either triangle is well conditioned.
Tensor triangles(const Shape& shape, DType dtype) {
  return normal(shape, dtype) / (shape.back() + 1) + 2 * identity(shape.back(), dtype);
}

Tensor plain_cholesky(const Tensors& inputs) {
  const std::int64_t n = inputs[0].size(-1);
  std::vector<Number> all = inputs[0].to_vector<Number>();
  for (Number* a = all.data(); a != all.data() + all.size(); a += n * n) {
    for (std::int64_t i = 0; i < n; ++i) {
      for (std::int64_t j = 0; j <= i; ++j) {
        Number rest = a[i * n + j];
        for (std::int64_t p = 0; p < j; ++p) rest -= a[i * n + p] * std::conj(a[j * n + p]);
        a[i * n + j] = i == j ? std::sqrt(rest.real()) : rest / a[j * n + j];
      }
      for (std::int64_t j = i + 1; j < n; ++j) a[i * n + j] = 0;
    }
  }
  return tensor(all, inputs[0].shape(), {.dtype = inputs[0].dtype()});
}

/// For operands with equal batches.
Tensor plain_solve(const Tensor& a, const Tensor& b, const TriangularSolveOptions& options) {
  const std::int64_t n = a.size(-1);
  const std::int64_t k = b.size(-1);
  const std::vector<Number> t = (options.adjoint ? adjoint_of(a) : a).to_vector<Number>();
  std::vector<Number> x = b.to_vector<Number>();
  const bool runs_down = options.lower != options.adjoint;
  for (std::int64_t step = 0; step < b.numel(); ++step) {
    const std::int64_t first = step / (n * k) * n;
    const std::int64_t done = step / k % n;
    const std::int64_t i = first + (runs_down ? done : n - 1 - done);
    Number& unknown = x[i * k + step % k];
    for (std::int64_t known = 0; known < done; ++known) {
      const std::int64_t j = runs_down ? known : n - 1 - known;
      unknown -= t[i * n + j] * x[(first + j) * k + step % k];
    }
    if (!options.unit_diagonal) unknown /= t[i * n + i - first];
  }
  return tensor(x, b.shape(), {.dtype = b.dtype()});
}

TEST_CASE("cholesky matches plain loops", "[cholesky]") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  // Sizes above 48 go through LAPACK or cuSOLVER.
  for (const Shape& shape :
       {Shape{1, 1}, {2, 3, 3}, {2, 1, 9, 9}, {2, 53, 53}, {0, 0}, {0, 2, 2}}) {
    CAPTURE(dtype, shape);
    check_op({.op = [](const Tensors& x) { return cholesky(x[0], by_lower); },
              .inputs = {positive_definite(shape, dtype)},
              .reference = plain_cholesky,
              .half = false});
  }
}

TEST_CASE("logdet is twice the logarithm of the factor's diagonal", "[cholesky]") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  const auto reference = [](const Tensors& x) {
    return 2 * log(prod(real(diagonal(plain_cholesky(x))), {.axes = -1}));
  };
  for (const Shape& shape : {Shape{3, 3}, {2, 2, 4, 4}, {2, 0, 0}}) {
    check_op({.op = [](const Tensors& x) { return logdet(x[0], by_lower); },
              .inputs = {positive_definite(shape, dtype)},
              .reference = reference,
              .half = false});
  }
}

TEST_CASE("the default gradient is Hermitian", "[cholesky][hermitian-gradient]") {
  const Tensor g = values({4, 2, 2, 5}, {2, 2}).set_requires_grad(true);
  const Tensor y = 2 * sum(log(diagonal(cholesky(g))));
  CHECK_THAT(y, close_to(values({2.772589}, Shape{})));
  CHECK_THAT(grad(y, {g})[0], close_to(values({.3125, -.125, -.125, .25}, {2, 2})));
  CHECK_THAT(grad(logdet(g, by_lower), {g})[0], close_to(values({.3125, 0, -.25, .25}, {2, 2})));

  const Tensor a = positive_definite({3, 3}, GENERATE(DType::float64, DType::complex128));
  const auto shared = [](const Tensors& x) { return cholesky(x[0]); };
  const auto lower = [](const Tensors& x) { return cholesky(x[0], by_lower); };
  CHECK_THAT(gradcheck(shared, {a}, {.order = 2, .hermitian = {0}}), passes());
  CHECK_THAT(gradcheck(shared, {a}, {.order = 3, .fast = true, .hermitian = {0}}), passes());
  // Each check accepts only its own form.
  for (const bool fast : {false, true}) {
    CHECK_FALSE(gradcheck(shared, {a}, {.fast = fast}));
    CHECK_FALSE(gradcheck(lower, {a}, {.fast = fast, .hermitian = {0}}));
  }
  CHECK_THROWS_WITH(gradcheck(shared, {a}, {.hermitian = {1}}), mentions({"hermitian", "input 1"}));
  CHECK_THROWS_WITH(gradcheck(shared, {normal({2, 3})}, {.hermitian = {0}}),
                    mentions({"[2, 3]", "Hermitian"}));
}

TEST_CASE("only the lower triangle is read", "[cholesky][lower-triangle]") {
  for (const double above : {99.0, nan}) {
    CHECK_THAT(cholesky(values({4, above, 2, 5}, {2, 2})), equals(values({2, 0, 1, 2}, {2, 2})));
    const Tensor l = values({2, above, 1, 2}, {2, 2});
    CHECK_THAT(cholesky_solve(l, values({8, 12})), close_to(values({1, 2})));
  }

  // At this size the libraries do the work.
  const Tensor x = normal({70, 70});
  const Tensor a = matmul(x, transpose(x)) + 70 * eye(70, {.device = device()});
  const Tensor junk_above = triu(full_like(a, nan), 1);
  const Tensor l = cholesky(a);
  CHECK_THAT(cholesky(a + junk_above), equals(l));
  CHECK_THAT(cholesky_solve(l + junk_above, x), equals(cholesky_solve(l, x)));
}

TEST_CASE("a failure names the member and the pivot",
          "[cholesky][not-positive-definite][failed-pivot]") {
  const Tensor batch = values({4, 2, 2, 5, 1, 3, 3, 1, 4, 2, 2, 5}, {3, 2, 2});
  CHECK_THROWS_WITH(cholesky(batch), mentions({"cholesky", "member 1", "pivot 1"}));
  CHECK_THROWS_WITH(logdet(batch), mentions({"logdet", "member 1", "pivot 1"}));
  const auto [l, failed_pivot] = try_cholesky(batch);
  CHECK_THAT(failed_pivot, equals(values({-1, 1, -1}, DType::int64)));
  CHECK_THAT(slice(l, 0, 0, 3, 2), equals(values({2, 0, 1, 2, 2, 0, 1, 2}, {2, 2, 2})));
  CHECK(any(isnan(select(l, 0, 1))).item<bool>());

  const DType dtype = GENERATE(DType::float32, DType::float64, DType::complex64);
  for (const std::vector<double>& entries : {std::vector<double>{4, nan, nan, 5},
                                             {4, 0, inf, 5},
                                             {4, 0, 0, inf},
                                             {1, 0, 0, 0},
                                             {2, -2, -2, 2},
                                             {3, -3, -3, 3}}) {
    CAPTURE(dtype, entries);
    CHECK_THROWS_WITH(cholesky(values(entries, {2, 2}, dtype)),
                      mentions({"the matrix", "pivot 1"}));
  }

  for (const double bad : {-1.0, nan}) {
    const Tensor large = positive_definite({2, 2, 70, 70}, dtype);
    assign(select(diagonal(select(select(large, 0, 1), 0, 0)), 0, 55), bad);
    CHECK_THAT(try_cholesky(large).failed_pivot,
               equals(values({-1, -1, 55, -1}, {2, 2}, DType::int64)));
    try {
      cholesky(large);
      FAIL("no error");
    } catch (const NotPositiveDefinite& error) {
      CHECK(error.member() == 2);
      CHECK(error.pivot() == 55);
    }
  }
}

TEST_CASE("pivots are judged whatever the scale of their rows", "[cholesky]") {
  const Tensor scales = values({1e-15, 1, 1e15}, DType::float32);
  const Tensor a = positive_definite({3, 3}, DType::float32);
  CHECK_THAT(cholesky(a * scales * unsqueeze(scales, 1)) / unsqueeze(scales, 1),
             close_to(cholesky(a), 1e-5));
}

TEST_CASE("triangular_solve matches plain loops in every form", "[cholesky]") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  const int form = GENERATE(range(0, 8));
  const TriangularSolveOptions options{
      .lower = (form & 1) != 0, .adjoint = (form & 2) != 0, .unit_diagonal = (form & 4) != 0};
  const std::int64_t n = form == 1 || form == 4 ? 50 : 4;
  CAPTURE(dtype, form);
  check_op({.op = [&](const Tensors& x) { return triangular_solve(x[0], x[1], options); },
            .inputs = {triangles({2, n, n}, dtype), normal({2, n, form == 3 ? 19 : 3}, dtype)},
            .reference = [&](const Tensors& x) { return plain_solve(x[0], x[1], options); },
            .half = false});
}

TEST_CASE("triangular_solve reads one triangle of a large matrix in either layout", "[cholesky]") {
  const DType dtype = GENERATE(DType::float64, DType::complex128);
  const std::int64_t n = is_emulated() ? 70 : 301;
  const std::int64_t columns = is_emulated() ? 3 : GENERATE(1, 7, 97);
  const Tensor a = triangles({n, n}, dtype);
  const Tensor x = normal({n, columns}, dtype);
  for (const bool lower : {false, true}) {
    const Tensor triangle = lower ? tril(a) : triu(a);
    const Tensor stored = contiguous(where(triangle == 0, NAN, triangle));
    for (const Tensor& view : {stored, transpose(contiguous(transpose(stored)))}) {
      for (const bool adjoint : {false, true}) {
        CAPTURE(dtype, columns, lower, view.is_contiguous(), adjoint);
        const Tensor b = matmul(adjoint ? adjoint_of(triangle) : triangle, x);
        CHECK_THAT(triangular_solve(view, b, {.lower = lower, .adjoint = adjoint}),
                   close_to(x, 1e-12));
      }
    }
  }
}

TEST_CASE("cholesky_solve broadcasts, and takes a vector", "[cholesky]") {
  struct Case {
    Shape l, b, x;
  };
  const auto [l, b, x] =
      GENERATE(Case{{3, 3}, {3}, {3}}, Case{{2, 3, 3}, {3}, {2, 3}},
               Case{{3, 3}, {2, 2, 3, 2}, {2, 2, 3, 2}},
               Case{{2, 1, 3, 3}, {2, 3, 1}, {2, 2, 3, 1}}, Case{{1, 3, 3}, {2, 3, 2}, {2, 3, 2}},
               Case{{3, 3}, {3, 0}, {3, 0}}, Case{{0, 0}, {2, 0, 2}, {2, 0, 2}});
  CAPTURE(l, b);
  const auto reference = [shape = x](const Tensors& in) {
    Shape sides = shape;
    if (in[1].rank() == 1) sides.push_back(1);
    Shape matrices = sides;
    matrices.back() = in[0].size(-1);
    const Tensor a = broadcast_to(in[0], matrices);
    const Tensor columns = broadcast_to(in[1].rank() == 1 ? unsqueeze(in[1], 1) : in[1], sides);
    return reshape(plain_solve(a, plain_solve(a, columns, {}), {.adjoint = true}), shape);
  };
  check_op({.op = [](const Tensors& in) { return cholesky_solve(in[0], in[1]); },
            .inputs = {triangles(l, DType::complex128), normal(b, DType::complex128)},
            .reference = reference,
            .half = false});
}

TEST_CASE("large matrices and batches have small residuals", "[cholesky]") {
  const Shape shape = is_emulated() ? GENERATE(Shape{130, 130}, Shape{16, 49, 49})
                                    : GENERATE(Shape{700, 700}, Shape{300, 60, 60});
  const Tensor a = positive_definite(shape, DType::float32);
  const Tensor b = normal({shape.back(), 5}, DType::float32);
  const Tensor l = cholesky(a);
  CHECK_THAT(matmul(l, adjoint_of(l)), close_to(a, 2e-6));
  const Tensor product = matmul(a, cholesky_solve(l, b));
  CHECK_THAT(product, close_to(broadcast_to(b, product.shape()), 2e-5));
}

TEST_CASE("the dense factorisation and solves refuse bad arguments", "[cholesky]") {
  const Tensor a = identity(3, DType::float64);
  CHECK_THROWS_WITH(cholesky(Tensor()), mentions({"cholesky", "unset"}));
  CHECK_THROWS_WITH(cholesky(normal({2, 3})), mentions({"[2, 3]", "square"}));
  CHECK_THROWS_WITH(try_cholesky(normal({3})), mentions({"try_cholesky", "[3]", "square"}));
  CHECK_THROWS_WITH(cholesky(astype(a, DType::int32)), mentions({"int32", "astype"}));
  CHECK_THROWS_WITH(logdet(astype(a, DType::float16)), mentions({"logdet", "float16"}));
  CHECK_THROWS_WITH(triangular_solve(a, normal({2, 3})),
                    mentions({"triangular_solve", "[..., 3, K]", "[2, 3]"}));
  CHECK_THROWS_WITH(cholesky_solve(a, normal({})), mentions({"cholesky_solve", "right-hand side"}));
  CHECK_THROWS_WITH(cholesky_solve(a, normal({3}, DType::float32)),
                    mentions({"float32", "float64"}));
  CHECK_THROWS_WITH(cholesky_solve(normal({2, 3, 3}), normal({4, 3, 1})), mentions({"[2]", "[4]"}));
}

}  // namespace
}  // namespace spool::test
