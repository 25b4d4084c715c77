// gradcheck, shown planted faults, and the derivatives of functions.
#include <spool/autograd/custom_op.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/transforms/derivatives.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using testing::passes;
using Rule = std::function<Tensor(const Tensor& x, const Tensor& gradient)>;

/// x * x, with `rule` as its derivative.
TensorFunction square_with(const Rule& rule) {
  return [rule](const Tensors& inputs) {
    return custom_op(
        "square", inputs,
        [](Context& context, const Tensors& x) {
          context.save(x[0]);
          return x[0] * x[0];
        },
        [rule](Context& context, const Tensor& g) { return Tensors{rule(context.saved(0), g)}; });
  };
}

Tensor right_rule(const Tensor& x, const Tensor& g) { return 2 * g * conj(x); }

TEST_CASE("gradcheck passes a right gradient in every dtype and mode") {
  const bool fast = GENERATE(false, true);
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32, DType::float64,
                            DType::complex64, DType::complex128}) {
    INFO(dtype);
    CHECK_THAT(gradcheck(square_with(right_rule), {normal({3}, dtype)}, {.order = 2, .fast = fast}),
               passes());
  }
}

TEST_CASE("gradcheck fails planted faults") {
  struct Fault {
    const char* cause;
    Rule rule;
    DType dtype = DType::float64;
  };
  const Fault faults[] = {
      {"sign is wrong", [](auto& x, auto& g) { return -2 * g * x; }},
      {"0.5 times", [](auto& x, auto& g) { return g * x; }},
      {"1.001 times", [](auto& x, auto& g) { return 2.002 * g * x; }},
      {"wrong places", [](auto& x, auto& g) { return transpose(2 * g * x); }},
      {"conjugate is missing", [](auto& x, auto& g) { return 2 * g * x; }, DType::complex128},
      {"NaN or infinity", [](auto& x, auto& g) { return g * x * nan; }},
      {"no gradient reaches", [](auto&, auto&) { return Tensor(); }},
  };
  for (const Fault& fault : faults) {
    INFO(fault.cause);
    const Tensor x = normal({3, 3}, fault.dtype);
    const GradcheckResult full = gradcheck(square_with(fault.rule), {x});
    CHECK_THAT(full, !passes());
    CHECK_THAT(full.report(), mentions({fault.cause}));
    CHECK_THAT(gradcheck(square_with(fault.rule), {x}, {.fast = true}), !passes());
  }
}

TEST_CASE("gradcheck names the input, the element and both values") {
  const bool fast = GENERATE(false, true);
  const Tensor slip = values({1, 1, 1, 1, 1, 1.5}, {2, 3});
  const TensorFunction wrong = square_with([&](auto& x, auto& g) { return 2 * g * x * slip; });
  const GradcheckResult result =
      gradcheck([&](const Tensors& x) { return wrong({x[1]}) + x[0]; },
                {normal({3}), values({1, 2, 3, 4, 5, 6}, {2, 3})}, {.fast = fast});
  REQUIRE(result.mismatch());
  CHECK(result.mismatch()->input == 1);
  CHECK(result.mismatch()->input_index == Shape{1, 2});
  CHECK(result.mismatch()->analytic == 18);
  CHECK(std::abs(result.mismatch()->numeric - 12) < 1e-6);
  CHECK_THAT(result.report(),
             mentions({"input 1, element [1, 2]", "analytic: 18", "numeric:  12"}));
}

TEST_CASE("gradcheck finds a fault of the second order only") {
  const bool fast = GENERATE(false, true);
  const TensorFunction cut = square_with([](auto& x, auto& g) { return 2 * g * detach(x); });
  const Tensor x = distinct({3});
  CHECK_THAT(gradcheck(cut, {x}, {.fast = fast}), passes());
  const GradcheckResult second = gradcheck(cut, {x}, {.order = 2, .fast = fast});
  REQUIRE(second.mismatch());
  CHECK(second.mismatch()->order == 2);
}

TEST_CASE("gradcheck fails a backward that is not repeatable, or not linear") {
  int calls = 0;
  const TensorFunction drifts =
      square_with([&](auto& x, auto& g) { return 2 * g * x * (1 + 1e-12 * ++calls); });
  CHECK_THAT(gradcheck(drifts, {distinct({2})}).report(), mentions({"second backward pass"}));
  CHECK_THAT(gradcheck(drifts, {distinct({2})}, {.repeat_tolerance = 1e-9}), passes());

  const TensorFunction drops_sign = square_with([](auto& x, auto& g) { return 2 * abs(g) * x; });
  CHECK_THAT(gradcheck(drops_sign, {distinct({2})}).report(), mentions({"not linear"}));
}

TEST_CASE("gradcheck does not pass what it cannot check") {
  const auto logarithm = [](const Tensors& x) { return log(x[0]); };
  CHECK_THAT(gradcheck(logarithm, {values({1, -1})}).report(), mentions({"not finite", "[1]"}));
  CHECK_THAT(gradcheck(logarithm, {values({1}, DType::int64)}).report(), mentions({"nothing"}));
  CHECK_THAT(gradcheck(logarithm, {values({})}), !passes());
  CHECK_THAT(gradcheck([](const Tensors& x) { return x[0] > 0; }, {values({1})}), !passes());
  CHECK_THAT(gradcheck([](const Tensors& x) { return detach(x[0]); }, {values({1})}), !passes());
  CHECK_THAT(gradcheck([](const Tensors& x) { return clamp(x[0], 0, 9); }, {values({0})}).report(),
             mentions({"not smooth"}));
  CHECK_THROWS_WITH(gradcheck(logarithm, {values({1})}, {.order = 0}), mentions({"order"}));
}

TEST_CASE("gradcheck replays the random state, and leaves all as it was") {
  const Tensor w = leaf({0.1, 0.2});
  const Tensor frozen = values({0.3, 0.4});
  backward(sum(w));
  const RandomState state = random_state();
  const NoGrad unrecorded;
  CHECK_THAT(gradcheck([&] { return w * w * frozen * rand_like(w); }, {w, frozen}, {.order = 2}),
             passes());
  CHECK(random_state() == state);
  CHECK_THAT(w, equals(values({0.1, 0.2})));
  CHECK_THAT(w.grad(), equals(values({1, 1})));
  CHECK_FALSE(frozen.requires_grad());
  CHECK_FALSE(grad_enabled());
}

TEST_CASE("gradcheck restores a captured tensor when the function throws") {
  const Tensor w = leaf({0.1});
  const auto fragile = [&] {
    if (w.item<double>() != 0.1) throw Error("moved");
    return w * w;
  };
  CHECK_THROWS_WITH(gradcheck(fragile, {w}), "moved");
  CHECK(w.item<double>() == 0.1);
}

TEST_CASE("gradcheck takes several outputs, and inputs that have no gradient") {
  const auto function = [](const Tensors& x) { return Tensors{x[0] * x[1], x[0] > 0, sum(x[0])}; };
  CHECK_THAT(gradcheck(function, {distinct({2}), values({2, 3}, DType::int32)}), passes());
}

// f(x, y) = [x0 * x1 * y, x0 * x0], at x = [2, 3] and y = 5.
Tensor f(const Tensors& in) {
  const Tensor x0 = select(in[0], 0, 0);
  return values({1, 0}) * x0 * select(in[0], 0, 1) * in[1] + values({0, 1}) * x0 * x0;
}
Tensor sum_of_f(const Tensors& in) { return sum(f(in)); }
Tensors point() { return {values({2, 3}), values({5}, Shape{})}; }

TEST_CASE("jacobian, jvp and vjp agree with the derivative by hand") {
  const Tensors blocks = jacobian(f, point());
  CHECK_THAT(blocks[0], equals(values({15, 10, 4, 0}, {2, 2})));
  CHECK_THAT(blocks[1], equals(values({6, 0})));

  const JvpResult forward = jvp(f, point(), {values({1, 10}), Tensor()});
  CHECK_THAT(forward.output, equals(values({30, 4})));
  CHECK_THAT(forward.tangent, equals(values({115, 4})));

  const VjpResult reverse = vjp(f, point(), values({1, 10}));
  CHECK_THAT(reverse.gradients[0], equals(values({55, 10})));
  CHECK(reverse.gradients[1].item<double>() == 6);
  CHECK_FALSE(reverse.output.requires_grad());
}

TEST_CASE("hessian and hvp agree with the derivative by hand") {
  const std::vector<Tensors> blocks = hessian(sum_of_f, point());
  CHECK_THAT(blocks[0][0], equals(values({2, 5, 5, 0}, {2, 2})));
  CHECK_THAT(blocks[0][1], equals(values({3, 2})));
  CHECK_THAT(blocks[1][0], equals(values({3, 2})));
  CHECK(blocks[1][1].item<double>() == 0);

  const Tensors products = hvp(sum_of_f, point(), {values({1, 10}), values({100}, Shape{})});
  CHECK_THAT(products[0], equals(values({352, 205})));
  CHECK(products[1].item<double>() == 23);
}

TEST_CASE("the jvp of a complex function is its complex derivative") {
  const Tensor z = normal({2, 2}, DType::complex128);
  const Tensor dz = normal({2, 2}, DType::complex128);
  CHECK_THAT(jvp([](const Tensors& x) { return matmul(x[0], conj(x[0])); }, {z}, {dz}).tangent,
             close_to(matmul(dz, conj(z)) + matmul(z, conj(dz)), 1e-12));
}

TEST_CASE("derivatives nest with create_graph") {
  const auto first = [](const Tensors& x) { return jacobian(f, x, {.create_graph = true}); };
  CHECK_THAT(gradcheck(first, point()), passes());
}

TEST_CASE("a function that is constant or linear has derivatives of zero") {
  const Tensors x{values({1, 2})};
  CHECK_THAT(jacobian([](const Tensors&) { return values({7}); }, x)[0],
             equals(values({0, 0}, {1, 2})));
  CHECK_THAT(hvp([](const Tensors& in) { return sum(in[0]); }, x, x)[0], equals(values({0, 0})));
}

TEST_CASE("derivatives refuse what does not fit") {
  CHECK_THROWS_WITH(hessian(f, point()), mentions({"hessian", "[2]", "one real number"}));
  CHECK_THROWS_WITH(jvp(f, point(), {values({1})}), mentions({"jvp", "2 inputs", "1 tangent"}));
  CHECK_THROWS_WITH(vjp(f, point(), values({1})), mentions({"vjp", "[1]", "[2]"}));
}

}  // namespace
}  // namespace spool::test
