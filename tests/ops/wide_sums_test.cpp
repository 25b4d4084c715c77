// float32 sums have the range of double, and nearly its digits, however a device keeps them.
#include <cmath>

#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/norm/norm.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/softmax.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using Function = std::function<Tensor(const Tensor&)>;

/// f(x) in float32 is within one rounding of f(x) in float64, element by element.
void check_rounded_once(const Function& f, const Tensor& wide_x) {
  const Tensor x = astype(wide_x, DType::float32);
  const Tensor exact = astype(f(astype(x, DType::float64)), DType::float32);
  const Tensor unit = where(logical_and(isfinite(exact), exact), abs(exact), 1);
  CHECK_THAT(f(x) / unit, close_to(exact / unit, 1e-7));
}

/// Along rows, whose elements a thread takes in packs, and down columns.
void check_both_ways(const Tensor& x, const std::function<Tensor(const Tensor&, std::int64_t)>& f) {
  check_rounded_once([&](const Tensor& rows) { return f(rows, 1); }, x);
  check_rounded_once([&](const Tensor& columns) { return f(columns, 0); },
                     contiguous(transpose(x)));
}

Tensor sums(const Tensor& x, std::int64_t axis) { return sum(x, {.axes = axis}); }
Tensor running_sums(const Tensor& x, std::int64_t axis) { return cumsum(x, axis); }

Tensor positions(std::int64_t count) { return arange(count, {.device = device()}); }

TEST_CASE("large terms that cancel leave the small ones") {
  const Tensor phase = remainder(positions(3000), 3);
  const Tensor x = where(phase == 1, 1 + square(normal({9, 3000})), (1 - phase) * 3e4);
  check_both_ways(x, sums);
  check_both_ways(x, running_sums);
}

TEST_CASE("a partial sum may pass the largest float32") {
  const std::int64_t size = GENERATE(16, 6000);
  const Tensor x =
      where(positions(size) < size / 2 + 1, 0x1p127, -0x1p127) * ones({9, 1}, {.device = device()});
  check_both_ways(x * 0.5, sums);
  check_both_ways(x, running_sums);
  check_both_ways(x, [](const Tensor& y, std::int64_t axis) { return mean(y, {.axes = axis}); });
}

TEST_CASE("a sum with an infinity is infinite, and not NaN") {
  const Tensor x =
      where(positions(3000) == 1700, GENERATE(1, -1) * inf, 1 + square(normal({9, 3000})));
  check_both_ways(x, sums);
  check_both_ways(x, running_sums);
  check_both_ways(x, [](const Tensor& y, std::int64_t axis) { return norm(y, {.axes = axis}); });
  const Tensor logits = astype(-abs(x), DType::float32);
  const Tensor first = zeros({9}, {.dtype = DType::int64, .device = device()});
  CHECK(cross_entropy(logits, first, {.label_smoothing = 0.1}).item<double>() == inf);
}

TEST_CASE("squares keep their digits at every magnitude") {
  for (const double scale : {0.0, 1e-36, 1e-22, 1e-19, 1e-13, 1.0, 1e18, 1e20, 1e31}) {
    CAPTURE(scale);
    const Tensor x = (normal({9, 200}) + 3e5) * scale;
    check_both_ways(
        x, [](const Tensor& y, std::int64_t axis) { return norm(y * 0.125, {.axes = axis}); });
    check_both_ways(x,
                    [](const Tensor& y, std::int64_t axis) { return stddev(y, {.axes = axis}); });
  }
}

TEST_CASE("a norm's statistics survive a first element that is far from all the others") {
  const Tensor x = where(positions(20'000) == 0, 1e4, 0.3 + zeros({2, 1}, {.device = device()}));
  const std::vector<Function> norms{
      [](const Tensor& y) { return layer_norm(y); },
      [](const Tensor& y) { return batch_norm(unsqueeze(y, 0), {}, {}, {}, {}); }};
  for (const Function& f : norms) {
    CHECK_THAT(astype(f(x), DType::float64) / f(astype(x, DType::float64)),
               close_to(ones_like(f(x), {.dtype = DType::float64}), 2e-7));
  }
}

TEST_CASE("the gradient of layer_norm's weight keeps its digits at every magnitude") {
  const Tensor seed = normal({300, 8}, DType::float32);
  const Function slope = [&](const Tensor& x) {
    const Tensor weight =
        ones({8}, {.dtype = x.dtype(), .device = device(), .requires_grad = true});
    const Tensor y = layer_norm(x, weight, {}, {.eps = 0});
    return grad(y, {weight}, {.seed = astype(seed, x.dtype())})[0];
  };
  for (const double scale : {1e-33, 1.0, 1e33}) {
    CAPTURE(scale);
    const Tensor x = astype((normal({300, 8}) + 1e3) * scale, DType::float32);
    CHECK_THAT(slope(x), close_to(astype(slope(astype(x, DType::float64)), DType::float32), 5e-6));
  }
}

TEST_CASE("softmax keeps the digits of a long row of equal terms") {
  const std::int64_t size = 4'000'000;
  const Tensor x = where(positions(size) == 0, 0, full({size}, -0.375, {.device = device()}));
  const double expected = 1 + std::exp(-0.375) * static_cast<double>(size - 1);
  // The CPU adds longer float32 pieces before it widens them.
  const double tolerance = device().is_cpu() ? 1e-5 : 2e-6;
  CHECK(std::abs(select(softmax(x), 0, 0).item<double>() * expected - 1) < tolerance);
  if (is_emulated()) return;
  // A column has one lane, and so more pieces than a row has with any width of vector.
  const Threads threads(GENERATE(1, 3));
  const Tensor firsts = select(softmax(stack({x, x}, 1), 0), 0, 0);
  CHECK(max(abs(astype(firsts, DType::float64) * expected - 1)).item<double>() < 1e-5);
}

}  // namespace
}  // namespace spool::test
