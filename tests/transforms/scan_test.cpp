#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/transforms/scan.h>

#include "support/testing.h"

namespace spool::test {
namespace {

Tensor plus(const Tensor& total, const Tensor& element) { return total + element; }

TEST_CASE("scan runs either way, with or without its initial value", "[scan][tf:testScan]") {
  const Tensor x = values({1, 2, 3});
  const Tensor start = values({20}, Shape{});
  CHECK_THAT(scan(plus, x, start), equals(values({21, 23, 26})));
  CHECK_THAT(scan(plus, x, start, {.inclusive = true}), equals(values({20, 21, 23, 26})));
  CHECK_THAT(scan(plus, x, start, {.reverse = true}), equals(values({26, 25, 23})));
  CHECK_THAT(scan(plus, x, start, {.reverse = true, .inclusive = true}),
             equals(values({26, 25, 23, 20})));

  const Tensor pair = values({10, 20});
  CHECK_THAT(scan(plus, values({0, 1, 2, 3}, {2, 2}), pair),
             equals(values({10, 21, 12, 24}, {2, 2})));
  CHECK(scan(plus, normal({0, 2}), pair).shape() == Shape{0, 2});
  CHECK_THAT(scan(plus, normal({0, 2}), pair, {.inclusive = true}),
             equals(values({10, 20}, {1, 2})));
}

TEST_CASE("scan is differentiable in what it captures too",
          "[scan][tf:testScanCapturesVariables]") {
  const auto op = [](const Tensors& x) {
    const auto step = [&](const Tensor& state, const Tensor& element) {
      return tanh(state * x[2] + element);
    };
    return scan(step, x[0], x[1], {.reverse = true});
  };
  const auto reference = [](const Tensors& x) {
    std::vector<double> states = x[0].to_vector<double>();
    double state = x[1].item<double>();
    for (auto element = states.rbegin(); element != states.rend(); ++element) {
      state = *element = std::tanh(state * x[2].item<double>() + *element);
    }
    return tensor(states);
  };
  check_op({.op = op,
            .inputs = {normal({4}), normal({}), values({0.5}, Shape{})},
            .reference = reference});
}

TEST_CASE("scan takes several accumulators and tensors of elements",
          "[scan][tf:testScanMultipleAccumulators][tf:testScanMultipleElements]") {
  const auto step = [](const Tensors& totals, const Tensors& elements) {
    return Tensors{totals[0] + elements[0], totals[1] * elements[0] + elements[1]};
  };
  const Tensors found = scan(step, {values({1, 2}), values({1, 2, 3, 4}, {2, 2})},
                             {values({5}, Shape{}), values({1, 0})});
  REQUIRE(found.size() == 2);
  CHECK_THAT(found[0], equals(values({6, 8})));
  CHECK_THAT(found[1], equals(values({2, 2, 7, 8}, {2, 2})));
}

TEST_CASE("scan names what is wrong", "[scan]") {
  const Tensor x = values({1, 2});
  const auto first = [](const Tensors& totals, const Tensors&) { return Tensors{totals[0]}; };
  CHECK_THROWS_WITH(scan(plus, sum(x), x), mentions({"scan", "no axis"}));
  CHECK_THROWS_WITH(scan(plus, normal({2, 3}), sum(x)), mentions({"element 0", "[3]", "[]"}));
  CHECK_THROWS_WITH(scan(plus, x, Tensor()), mentions({"initial value", "unset"}));
  CHECK_THROWS_WITH(scan(first, {x, normal({3})}, {x}), mentions({"tensor 1", "[3]", "[2]"}));
  CHECK_THROWS_WITH(scan(first, {x}, {x, x}), mentions({"returned 1", "there are 2"}));
  CHECK_THROWS_WITH(scan(first, Tensors(), {x}), mentions({"0 tensors of elements"}));
}

}  // namespace
}  // namespace spool::test
