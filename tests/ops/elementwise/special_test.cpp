#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/elementwise/special.h>
#include <spool/ops/reduce/reduce.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using testing::passes;

Tensor polygamma_20(const Tensor& x) { return polygamma(20, x); }

struct Reference {
  Tensor (*function)(const Tensor&);
  double x;
  std::vector<double> derivatives;  ///< From order 0.
};

TEST_CASE("special functions and their derivatives keep their digits in both tails") {
  const Reference references[] = {
#include "special_reference.inc"
  };
  for (const auto& [function, at, derivatives] : references) {
    const Tensor x = leaf({at});
    Tensor y = function(x);
    for (std::size_t order = 0; order < derivatives.size(); ++order) {
      if (order > 0) y = grad(sum(y), {x}, {.create_graph = true})[0];
      INFO("order " << order << " at " << at << " is " << derivatives[order]);
      CHECK(std::abs(y.item<double>() / derivatives[order] - 1) < 1e-12);
    }
  }
}

TEST_CASE("special functions of floats are the rounded ones of doubles") {
  const Tensor sizes = exp(
      arange(-40, 40, is_emulated() ? 0.5 : 0.01, {.dtype = DType::float32, .device = device()}));
  const Tensor x = concat({sizes, -sizes, 1 + sizes, tanh(sizes)});
  const auto slope_of = [](Tensor (*function)(const Tensor&), const Tensor& at) {
    const Tensor y = function(at.set_requires_grad(true));
    return stack({detach(y), grad(y, {at}, {.seed = ones_like(y)})[0]});
  };
  for (const auto function : {lgamma, digamma, log_ndtr}) {
    const Tensor expected = astype(slope_of(function, astype(x, DType::float64)), DType::float32);
    const Tensor scale = where(logical_and(isfinite(expected), abs(expected) > 1e-37), expected, 1);
    CHECK_THAT(slope_of(function, clone(x)) / scale, close_to(expected / scale, 1.2e-7));
  }
  for (const auto function : {erfc, erfinv}) {
    const Tensor expected = astype(function(astype(x, DType::float64)), DType::float32);
    const Tensor scale = where(logical_and(isfinite(expected), abs(expected) > 1e-37), expected, 1);
    CHECK_THAT(function(x) / scale, close_to(expected / scale, 1.2e-7));
  }
}

TEST_CASE("erfc and erfinv of doubles keep their digits between the references") {
  const TensorOptions options{.dtype = DType::float64, .device = device()};
  const Tensor y = arange(-5.8, 26, 0.01, options);
  std::vector<double> expected = y.to_vector<double>();
  for (double& value : expected) value = std::erfc(value);
  CHECK_THAT(erfc(y) / values(expected), close_to(ones_like(y), 2e-15));

  const Tensor x = tanh(arange(0.001, 18, 0.01, options));
  const std::vector<double> given = x.to_vector<double>();
  const std::vector<double> roots = erfinv(x).to_vector<double>();
  double worst = 0;
  for (std::size_t i = 0; i < given.size(); ++i) {
    const double root = roots[i];
    REQUIRE(std::isfinite(root));
    const double rest =
        given[i] < 0.5 ? given[i] - std::erf(root) : std::erfc(root) - (1 - given[i]);
    const double newton_step = rest * std::exp(root * root) / (2 * std::numbers::inv_sqrtpi);
    worst = std::max(worst, std::abs(newton_step / root));
  }
  CHECK(worst < 2e-15);
}

TEST_CASE("special functions agree with the C library, and pass gradcheck") {
  const auto check = [](Tensor (*op)(const Tensor&), const Tensor& x, double (*plain)(double)) {
    const auto reference = [=](const Tensors& in) {
      std::vector<double> results = in[0].to_vector<double>();
      for (double& value : results) value = plain(value);
      return tensor(results, in[0].shape());
    };
    check_op({.op = [=](const Tensors& in) { return op(in[0]); },
              .inputs = {x},
              .reference = reference,
              .order = 3});
  };
  const Tensor x = values({-1.5, -0.4, 0.3, 0.9, 2.5, 7}, {2, 3});
  check(lgamma, x, [](double v) { return std::lgamma(v); });
  check(erfc, x, [](double v) { return std::erfc(v); });
  check(log_ndtr, x, [](double v) { return std::log(std::erfc(-v / std::numbers::sqrt2) / 2); });
  check(erfinv, values({-0.9, -0.2, 0.4, 0.8}), [](double v) {
    double y = 0;
    for (int halving = 0; halving < 60; ++halving)
      y += std::ldexp(std::erf(y) < v ? 1 : -1, -halving);
    return y;
  });
  CHECK_THAT(digamma(x + 1) - digamma(x), close_to(1 / x, 1e-14));
  CHECK_THAT(polygamma(0, x), equals(digamma(x)));
  CHECK_THAT(polygamma(2, x + 1) - polygamma(2, x), close_to(2 / pow(x, 3), 1e-13));
  CHECK_THAT(gradcheck([](const Tensors& in) { return polygamma(1, in[0]); }, {x}, {.order = 3}),
             passes());
}

TEST_CASE("logaddexp and xlogy broadcast, and pass gradcheck") {
  const Tensor a = values({0, 0.5, 2}, {3, 1});
  const Tensor b = values({0.5, 1.5});
  check_op({.op = [](const Tensors& in) { return logaddexp(in[0], in[1]); },
            .inputs = {a, b},
            .reference = [](const Tensors& in) { return log(exp(in[0]) + exp(in[1])); },
            .order = 3});
  check_op({.op = [](const Tensors& in) { return xlogy(in[0], in[1]); },
            .inputs = {a, b},
            .reference = [](const Tensors& in) { return in[0] * log(in[1]); },
            .order = 3});
  CHECK_THAT(xlogy(2, b) + logaddexp(b, -inf), close_to(2 * log(b) + b, 1e-15));
}

TEST_CASE("special functions have their limits at poles and infinities") {
  CHECK_THAT(lgamma(values({0, -3, inf, nan})), equals(values({inf, inf, inf, nan})));
  CHECK_THAT(digamma(values({0, -0.0, -3, inf, -inf, nan})),
             equals(values({-inf, inf, nan, inf, nan, nan})));
  CHECK_THAT(polygamma(1, values({0, -3, inf, -inf, nan})),
             equals(values({inf, inf, 0, nan, nan})));
  CHECK_THAT(erfinv(values({-1, 0, 1, 1.5, nan})), equals(values({-inf, 0, inf, nan, nan})));
  CHECK_THAT(erfc(values({-inf, inf})), equals(values({2, 0})));
  const Tensor x = leaf({-inf, inf, nan});
  CHECK_THAT(log_ndtr(x), equals(values({-inf, 0, nan})));
  CHECK_THAT(grad(sum(log_ndtr(x)), {x})[0], equals(values({inf, 0, nan})));

  const Tensor a = leaf({-inf, inf, 1000, -inf, nan});
  const Tensor b = leaf({-inf, inf, -1000, 3, 0});
  CHECK_THAT(logaddexp(a, b), equals(values({-inf, inf, 1000, 3, nan})));
  CHECK_THAT(grad(sum(logaddexp(a, b)), {a})[0], equals(values({0.5, 0.5, 1, 0, nan})));

  const Tensor factor = leaf({0, 0, 0, 2});
  const Tensor argument = leaf({0, -1, nan, 0});
  CHECK_THAT(xlogy(factor, argument), equals(values({0, 0, nan, -inf})));
  const Tensors slopes = grad(sum(xlogy(factor, argument)), {factor, argument});
  CHECK_THAT(slopes[0], equals(values({0, 0, nan, -inf})));
  CHECK_THAT(slopes[1], equals(values({0, 0, nan, inf})));
}

TEST_CASE("special functions take integers, and refuse complex numbers and wild orders") {
  CHECK_THAT(lgamma(values({1, 3}, DType::int32)),
             close_to(values({0, std::log(2)}, DType::float32)));
  CHECK_THROWS_WITH(lgamma(normal({2}, DType::complex128)), mentions({"lgamma", "complex128"}));
  CHECK_THROWS_WITH(polygamma(-1, normal({2})), mentions({"polygamma", "-1"}));
}

}  // namespace
}  // namespace spool::test
