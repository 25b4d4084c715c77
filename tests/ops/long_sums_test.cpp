// Sums of many equal float32 terms, whose rounding errors all have one sign and so add up fastest.
#include <cmath>

#include <spool/ops/cholesky/sparse_cholesky.h>
#include <spool/ops/conv/conv.h>
#include <spool/ops/ctc/ctc.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/index.h>
#include <spool/ops/index/resize.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/sparse.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;

constexpr float term = 0.7F;

/// A running sum of this many is off by 1e-4 or more.
int64_t many() { return is_emulated() ? 40'000 : 1'000'003; }

Tensor filled(const Shape& shape, double value = term, DType dtype = DType::float32) {
  return full(shape, value, {.dtype = dtype, .device = device()});
}

Tensor first_rows(const Shape& shape) { return filled(shape, 0, DType::int64); }

/// Every element of `sums` is `count` terms.
void check_sums(const Tensor& sums, int64_t count, double tolerance = 5e-6) {
  const Tensor found = astype(detach(sums), DType::float64) / (double{term} * count);
  CHECK_THAT(found, close_to(ones_like(found), tolerance));
}

TEST_CASE("sparse times dense keeps the digits of a long row or column", "[sparse]") {
  const DType dtype = GENERATE(DType::float32, DType::complex64);
  const int64_t width = dtype == DType::float32 ? GENERATE(1, 20) : 1;
  const int64_t n = many() / (width > 1 ? 4 : 1);
  const CsrMatrix row = csr_from_dense(filled({1, n}, 1, dtype));
  const Tensor x = filled({n, width}, term, dtype);
  check_sums(matmul(row, x), n);
  check_sums(matmul(transpose(row), x, {.a = Transform::transpose}), n);
}

TEST_CASE("a sampled product keeps the digits of a long inner axis", "[sparse]") {
  const int64_t n = 4 * many();
  const CsrPattern one = csr_eye(1, {.device = device()}).pattern();
  check_sums(sampled_matmul(one, filled({1, n}), filled({n, 1}, 1)).values(), n);
}

TEST_CASE("sparse times sparse keeps the digits of long sums", "[sparse]") {
  const int64_t n = many() / 4;
  const CsrMatrix row = csr_from_dense(filled({1, n}));
  const CsrMatrix ones = transpose(row.with_values(filled({n}, 1)));
  check_sums(matmul(row, ones).values(), n);
  // With so many columns, the CPU searches for each term's place.
  const CsrMatrix wide = block_diagonal({ones, csr_zeros({0, 1 << 30}, {.device = device()})});
  check_sums(matmul(row, wide).values(), n);

  const CsrMatrix factor = csr_eye(1, {.device = device()}).set_requires_grad(true);
  check_sums(grad(sum(matmul(factor, row)), {factor.values()})[0], n);
  check_sums(grad(sum(matmul(transpose(row), factor)), {factor.values()})[0], n);
}

TEST_CASE("sparse reductions keep the digits of long sums", "[sparse]") {
  const int64_t n = many();
  const CsrMatrix row = csr_from_dense(filled({1, n}));
  check_sums(sum(row, {.axes = -1}), n);
  check_sums(csr_from_coo(first_rows({n, 2}), filled({n}), {1, 1}).values(), n);
  check_sums(
      add_n(std::vector(is_emulated() ? 500 : 20'000, csr_from_dense(filled({1, 1})))).values(),
      is_emulated() ? 500 : 20'000);

  const Tensor scores = where(arange(n, {.device = device()}) == 0, 0, filled({n}, std::log(term)));
  const Tensor top = select(softmax(row.with_values(scores)).values(), 0, 0);
  check_sums(1 / top - 1, n - 1);
}

TEST_CASE("a dense product keeps the digits of a long inner axis", "[matmul]") {
  const DType dtype = GENERATE(DType::float32, DType::complex64);
  const int64_t k = many();
  const Tensor tall = filled({k, 3}, term, dtype);
  const Tensor flat = filled({2, k}, 1, dtype);
  check_sums(matmul(flat, tall), k);
  check_sums(matmul(tall, filled({k, 2}, 1, dtype), {.a = Transform::adjoint}), k);
  check_sums(linear(transpose(tall), flat, filled({2}, term * 1000, dtype)), k + 1000);
}

TEST_CASE("a long inner axis is cut at the right places", "[matmul]") {
  const auto a = GENERATE(Transform::none, Transform::transpose);
  const auto b = GENERATE(Transform::none, Transform::transpose);
  const int64_t k = a == b ? 36'864 : 33'001;
  const auto operand = [&](Shape shape, Transform transform) {
    if (transform != Transform::none) std::swap(shape[1], shape[2]);
    return astype(to(randint(-4, 5, shape), device()), DType::float64);
  };
  const Tensor x = operand({2, 3, k}, a);
  const Tensor y = operand({a == b ? 2 : 1, k, 2}, b);
  CHECK_THAT(matmul(astype(x, DType::float32), astype(y, DType::float32), {.a = a, .b = b}),
             equals(astype(matmul(x, y, {.a = a, .b = b}), DType::float32)));
}

TEST_CASE("scatter_add keeps the digits of a crowded index", "[index]") {
  const DType dtype = GENERATE(DType::float32, DType::complex64);
  const int64_t n = many() / 8;
  const auto scattered = [&](const Shape& base, const Shape& updates, int64_t axis) {
    return scatter_add(filled(base, 0, dtype), first_rows(updates), filled(updates, term, dtype),
                       axis);
  };
  check_sums(scattered({1}, {n}, 0), n);
  check_sums(scattered({2, 1, 2}, {2, n, 2}, 1), n);
  check_sums(
      index_add(filled({2, 1, 2}, 0, dtype), first_rows({n}), filled({2, n, 2}, term, dtype), 1),
      n);
}

TEST_CASE("crowded and quiet rows each get their own terms", "[index]") {
  const int64_t width = GENERATE(1, 40);
  const int64_t n = is_emulated() ? 1500 : 6000;
  const Tensor spread = to(randint(0, 900, {n}), device());
  const Tensor rows = where(spread < 600, remainder(spread, 3) * 300 + 7, spread);
  const Tensor base = astype(to(randint(-4, 5, {2, 900, width}), device()), DType::float32);
  const Tensor terms = astype(to(randint(-4, 5, {2, n, width}), device()), DType::float32);
  const Tensor expected = astype(
      index_add(astype(base, DType::int64), rows, astype(terms, DType::int64), 1), DType::float32);
  CHECK_THAT(index_add(base, rows, terms, 1), equals(expected));
  CHECK_THAT(scatter_add(base, reshape(rows, {1, n, 1}), terms, 1), equals(expected));
  CHECK_THAT(index_add(select(base, 0, 0), rows, select(terms, 0, 0)),
             equals(select(expected, 0, 0)));
}

TEST_CASE("resize keeps the digits of a cell that stands for many", "[index]") {
  const int64_t n = many() / 4;
  const Tensor cell = filled({1, 1, 1}).set_requires_grad(true);
  check_sums(grad(resize(cell, n), {cell}, {.seed = filled({1, 1, n})})[0], n);
  check_sums(resize(filled({1, 1, n}), 1, {.mode = Interpolation::linear, .antialias = true}), 1);
}

TEST_CASE("the gradients of a conv's weight and bias lose no more digits with more cells",
          "[conv]") {
  struct Case {
    Shape x;
    Shape weight;
  };
  const auto [x, w] =
      GENERATE(Case{{1, 1, 1'000'000}, {1, 1, 3}}, Case{{1, 4, 300'000}, {8, 4, 3}},
               Case{{300, 4, 1000}, {4, 1, 3}}, Case{{40, 4, 160, 160}, {8, 4, 3, 3}},
               Case{{1, 16, 400, 400}, {16, 16, 3, 3}}, Case{{1'000'000, 4, 2}, {8, 4, 2}});
  const Layout layout = GENERATE(Layout::channels_first, Layout::channels_last);
  // cuDNN chooses the order of its own sums, so this concerns the CPU alone.
  const auto filled = [](const Shape& sizes, double value = term) { return full(sizes, value); };
  CAPTURE(x, w, layout);
  Shape shape = x;
  if (layout == Layout::channels_last)
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  const Tensor weight = filled(w).set_requires_grad(true);
  const Tensor bias = filled({w[0]}).set_requires_grad(true);
  const Tensor y = conv(filled(shape, 1), weight, bias, {.groups = x[1] / w[1], .layout = layout});
  for (const Tensor& found : grad(y, {weight, bias}, {.seed = filled(y.shape())})) {
    // oneDNN sums 32,768 terms at a time. All at once, these would be off by 0.3% or more.
    check_sums(found, y.numel() / w[0], 4e-4);
  }
}

TEST_CASE("ctc_loss and logdet keep their digits over long inputs", "[ctc][cholesky]") {
  const int64_t n = is_emulated() ? 600 : 200'000;
  // With no labels, the one path is all blanks.
  const Tensor logits =
      filled({n, 1, 2}, 0) + values({0, std::log(std::expm1(term))}, DType::float32);
  check_sums(ctc_loss(logits, first_rows({1, 0}), tensor<int64_t>({n}), tensor<int64_t>({0})), n);
  check_sums(logdet(cholesky(csr_from_diagonal(filled({n}, std::exp(term))))), n);
}

}  // namespace
}  // namespace spool::test
