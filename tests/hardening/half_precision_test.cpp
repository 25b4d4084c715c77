// Every function that takes 16-bit floats computes in float32 and rounds once, and so does its
// gradient: each is as near to float64 as the rounded result of float32 would be.
#include <spool/spool.h>

#include <cmath>

#include "hardening/calls.h"
#include "support/testing.h"

namespace spool::test {
namespace {

Tensor reals(const Shape& shape) { return 0.1 + 0.8 * rand(shape, {.device = device()}); }

/// Other operands than those of function_calls(), and enough terms for a 16-bit sum to stall.
std::vector<Call> further_calls() {
  const Tensor x = reals({2, 3});
  const Tensor row = reals({3});
  const Tensor many = reals({600, 3});
  const auto call = [](const char* name, Tensors arguments, Tensor (*run)(const Tensors&)) {
    return Call{std::move(arguments), name, run};
  };
  using A = const Tensors&;
  return {
      call("times a large number", {x}, [](A a) { return a[0] * 1e5; }),
      call("over a small number", {x}, [](A a) { return a[0] / 1e-6; }),
      call("a number over", {x}, [](A a) { return 1e-6 / a[0]; }),
      call("a power of a number", {x}, [](A a) { return pow(0.999, a[0]); }),
      call("to the power of 3", {x}, [](A a) { return pow(a[0], 3); }),
      call("to the power of -1.7", {x}, [](A a) { return pow(a[0], -1.7); }),
      call("hypot with a number", {x}, [](A a) { return hypot(a[0], 1.001); }),
      call("over a count", {x},
           [](A a) {
             return a[0] / full({3}, 70'001, {.dtype = DType::int64, .device = device()});
           }),
      call("times a float32 scalar", {x},
           [](A a) { return a[0] * full({}, 1e-6, {.device = device()}); }),
      call("broadcast add", {many, row}, [](A a) { return a[0] + a[1]; }),
      call("broadcast subtract", {many, row}, [](A a) { return a[0] - a[1]; }),
      call("broadcast multiply", {many, row}, [](A a) { return a[0] * a[1]; }),
      call("broadcast divide", {many, row}, [](A a) { return a[0] / a[1]; }),
      call("broadcast pow", {many, row}, [](A a) { return pow(a[0], a[1]); }),
      call("broadcast maximum", {many, row}, [](A a) { return maximum(a[0], a[1]); }),
      call("a long mean", {many}, [](A a) { return mean(a[0]); }),
      call("a long var", {many}, [](A a) { return var(a[0]); }),
      call("a long cumsum", {many}, [](A a) { return cumsum(a[0], 0); }),
      call("a long softmax", {many}, [](A a) { return softmax(a[0], 0); }),
      call("a long mse_loss", {many, reals({600, 3})}, [](A a) { return mse_loss(a[0], a[1]); }),
      call("a long linear", {many, x, reals({2})}, [](A a) { return linear(a[0], a[1], a[2]); }),
      call("a long layer_norm", {many, row, row}, [](A a) { return layer_norm(a[0], a[1], a[2]); }),
      call("the 1-norm", {x}, [](A a) { return norm(a[0], {.axes = 1, .p = 1}); }),
      call("the 3-norm", {x}, [](A a) { return norm(a[0], {.axes = 1, .p = 3}); }),
      call("fused cross_entropy", {many},
           [](A a) {
             const Tensor first = zeros({600}, {.dtype = DType::int64, .device = device()});
             return cross_entropy(a[0], first, {.label_smoothing = 0.1});
           }),
      call("overlapping avg_pool", {reals({1, 1, 9, 9})},
           [](A a) { return avg_pool(a[0], {.kernel = 5, .stride = 1}); }),
      call("overlapping max_pool", {reals({1, 1, 9, 9})},
           [](A a) { return max_pool(a[0], {.kernel = 5, .stride = 1}); }),
      call("causal attention", {x, reals({2, 3}), reals({2, 3})},
           [](A a) { return scaled_dot_product_attention(a[0], a[1], a[2], {.causal = true}); }),
  };
}

/// The result, and then the gradient of each floating argument that has one.
Tensors run_in(DType dtype, const Call& call, Tensors arguments, DType stored, bool create_graph) {
  Tensors leaves;
  for (Tensor& x : arguments) {
    if (!is_floating(x.dtype())) continue;
    const bool is_trained = x.requires_grad();
    x = astype(detach(x), dtype);
    if (is_trained) leaves.push_back(x.set_requires_grad(true));
  }
  const RandomScope draws({.seed = 1});
  const Tensor y = call.run(arguments);
  Tensors found{detach(y)};
  if (!y.requires_grad()) return found;
  const Tensor noise = randn(y.shape(), {.device = y.device()});
  const Tensor seed = astype(astype(noise, stored), y.dtype());
  for (const Tensor& gradient :
       grad(y, leaves, {.seed = seed, .create_graph = create_graph, .allow_unused = true})) {
    if (gradient.defined()) found.push_back(detach(gradient));
  }
  return found;
}

std::vector<double> elements_of(const Tensor& x) {
  return (is_complex(x.dtype()) ? stack({real(x), imag(x)}) : x).to_vector<double>();
}

void check_rounded_once(DType dtype, const Tensor& narrow, const Tensor& single,
                        const Tensor& exact) {
  REQUIRE(narrow.shape() == exact.shape());
  const bool is_brain = dtype == DType::bfloat16;
  const auto found = elements_of(narrow);
  const auto in_float32 = elements_of(single);
  const auto expected = elements_of(exact);
  const auto rounded = elements_of(astype(exact, narrow.dtype()));
  double float32_error = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (std::isfinite(expected[i])) {
      float32_error = std::fmax(float32_error, std::abs(in_float32[i] - expected[i]));
    }
  }
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i] == rounded[i] || (std::isnan(found[i]) && std::isnan(expected[i]))) continue;
    const double size = std::max(std::abs(expected[i]), is_brain ? 0x1p-126 : 0x1p-14);
    const double half_ulp = std::exp2(std::floor(std::log2(size))) * (is_brain ? 0x1p-8 : 0x1p-11);
    const double allowed = 1.01 * half_ulp + 4 * float32_error;
    if (std::abs(found[i] - expected[i]) <= allowed) continue;
    // Past the range of float32, or at a jump, both are off alike.
    if (found[i] == in_float32[i] || (std::isnan(found[i]) && std::isnan(in_float32[i]))) continue;
    FAIL_CHECK("element " << i << " is " << found[i] << ", but should be " << expected[i]);
    return;
  }
}

/// False if the function refuses that dtype, or those values in every dtype.
bool check_call(const Call& call, DType dtype, double magnitude, bool create_graph) {
  Tensors arguments = call.arguments;
  for (Tensor& x : arguments) {
    if (!is_floating(x.dtype())) continue;
    x = astype(detach(x) * magnitude, dtype).set_requires_grad(x.requires_grad());
  }
  const auto results_in = [&](DType wanted) {
    return run_in(wanted, call, arguments, dtype, create_graph);
  };
  Tensors narrow;
  try {
    narrow = results_in(dtype);
  } catch (const InvalidArgument& error) {
    if (std::string_view(error.what()).find(to_string(dtype)) == std::string_view::npos) {
      CHECK_THROWS_AS(results_in(DType::float64), InvalidArgument);
    }
    return false;
  } catch (const NoSuchMatrix&) {
    return false;
  }
  const Tensors single = results_in(DType::float32);
  const Tensors exact = results_in(DType::float64);
  REQUIRE(narrow.size() == exact.size());
  for (std::size_t i = 0; i < exact.size(); ++i) {
    INFO((i == 0 ? "the result" : "gradient " + std::to_string(i - 1)));
    check_rounded_once(dtype, narrow[i], single[i], exact[i]);
  }
  return true;
}

TEST_CASE("every 16-bit function and its gradient round once, at any magnitude") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const double extreme = dtype == DType::float16 ? 2e4 : 1e9;
  const double magnitude = GENERATE_COPY(1 / extreme, 1.0, -12.0, 12.0, 300.0, extreme);
  const bool create_graph = GENERATE(false, true);
  if (is_emulated() && (create_graph || magnitude == -12 || magnitude == 1)) return;

  std::vector<Call> calls = function_calls();
  for (Call& call : further_calls()) {
    for (const Tensor& x : call.arguments) x.set_requires_grad(true);
    calls.push_back(std::move(call));
  }
  int checked = 0;
  for (const Call& call : calls) {
    // Their values do not follow from the argument's.
    const std::string_view name = call.name;
    if (name == "empty_like" || name == "rand_like" || name == "randn_like") continue;
    CAPTURE(name, dtype, magnitude, create_graph);
    checked += check_call(call, dtype, magnitude, create_graph) ? 1 : 0;
  }
  CHECK(checked > 200);
}

TEST_CASE("16-bit gradients do not vanish where the result has rounded to its limit") {
  const auto slope = [](double x, Tensor (*f)(const Tensor&)) {
    const Tensor input = values({x}, DType::bfloat16).set_requires_grad(true);
    return grad(sum(f(input)), {input})[0].item<double>();
  };
  CHECK(slope(100, [](const Tensor& x) { return pow(0.999, x); }) ==
        Approx(-9.05e-4).epsilon(4e-3));
  CHECK(slope(7, sigmoid) == Approx(9.1e-4).epsilon(4e-3));
}

TEST_CASE("16-bit attention neither rounds its scores nor overflows in them") {
  const auto brain = [](const std::vector<double>& elements, const Shape& shape) {
    return values(elements, shape, DType::bfloat16);
  };
  CHECK_THAT(scaled_dot_product_attention(brain({16, 1}, {1, 2}), brain({16, 1, 16, 0}, {2, 2}),
                                          brain({1, 0}, {2, 1}), {.scale = 1}),
             equals(brain({1 / (1 + std::exp(-1))}, {1, 1})));
  const Tensor large = full({2, 64}, 100, {.dtype = DType::float16, .device = device()});
  CHECK_THAT(scaled_dot_product_attention(large, large, ones_like(large)),
             equals(ones_like(large)));
}

}  // namespace
}  // namespace spool::test
