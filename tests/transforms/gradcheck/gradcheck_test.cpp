// How sharp gradcheck is, at any scale and size. derivatives_test.cpp has its interface.
#include <spool/spool.h>

#include <cmath>

#include "planted_faults.h"
#include "support/testing.h"

namespace spool::test {
namespace {

using testing::passes;
using Rule = std::function<Tensor(const Tensor& x, const Tensor& gradient)>;

constexpr DType float32 = DType::float32;
constexpr DType float64 = DType::float64;

bool fails(const GradcheckResult& result) {
  UNSCOPED_INFO(result.report());
  return !result && !result.inconclusive();
}

Tensor op_with(const Tensor& x, const std::function<Tensor(const Tensor&)>& forward,
               const Rule& rule) {
  return custom_op(
      "mine", {x},
      [&](Context& context, const Tensors& in) {
        context.save(in[0]);
        return forward(in[0]);
      },
      [rule](Context& context, const Tensor& g) { return Tensors{rule(context.saved(0), g)}; });
}

/// What a kernel sees if it takes x to be contiguous.
Tensor ignoring_strides(const Tensor& x) {
  return clone(wrap(x.raw_data(), x.dtype(), x.shape(), {.device = x.device()}));
}

TEST_CASE("gradcheck catches planted faults at every scale, and passes the right gradient") {
  Trial trial{.dtype = GENERATE(float32, float64), .fast = GENERATE(false, true)};
  trial.device = device();
  for (const auto& [size, scale] : {std::pair{10, 1e8}, {10, 1e-8}, {2000, 1e-8}, {2000, 1.0}}) {
    if (size > 10 && is_emulated() && (!trial.fast || scale != 1)) continue;
    INFO(trial.dtype << ", fast " << trial.fast << ", " << size << " elements, scale " << scale);
    trial.fault = Fault::none;
    ++trial.seed;
    CHECK_THAT(check_mean(trial, size, scale).result, passes());
    for (const Fault fault : wrong_gradients) {
      INFO(name_of(fault));
      trial.fault = fault;
      CHECK(fails(check_mean(trial, size, scale).result));
    }
  }
}

TEST_CASE("a pass states a resolution that covers the faults which rounding hid") {
  const std::int64_t size = is_emulated() ? 500 : 100'000;
  for (const Fault fault : {Fault::one_element, Fault::off_by_one}) {
    const Outcome outcome =
        check_mean({.fault = fault, .fast = true, .seed = 1, .device = device()}, size, 1);
    INFO(outcome.result.report());
    CHECK((!outcome.result || outcome.is_below_resolution));
  }
  const GradcheckResult right = check_mean({.fast = true, .device = device()}, size, 1).result;
  CHECK_THAT(right.report(), mentions({"passed", "smallest error that it could have seen"}));
  CHECK(right.resolution().scale > 0);
  CHECK(right.resolution().scale < 1e-4);
}

TEST_CASE("gradcheck passes networks, kinks and all, and catches a tenth off their gradient") {
  for (const Network network : networks) {
    if (is_emulated() && network != Network::relu_mlp) continue;
    for (const DType dtype : {float32, float64}) {
      INFO(name_of(network) << " in " << dtype);
      Trial trial{.dtype = dtype, .fast = is_emulated() || dtype == float64, .device = device()};
      CHECK_THAT(check_network(trial, network), passes());
      trial.fast = true;
      trial.fault = Fault::nine_tenths;
      CHECK(fails(check_network(trial, network)));
    }
  }
}

TEST_CASE("gradcheck holds each input and each output to its own scale") {
  const bool fast = GENERATE(false, true);
  for (const Fault fault : {Fault::none, Fault::zero, Fault::nine_tenths}) {
    INFO(name_of(fault));
    const auto outputs = [&](const Tensors& x) {
      return Tensors{1e8 * sin(x[0]), 1e-8 * sin(with_fault(x[0], fault))};
    };
    const auto inputs = [&](const Tensors& x) {
      return sin(1e-6 * with_fault(x[0], fault)) * sin(1e6 * x[1]);
    };
    const auto terms = [&](const Tensors& x) {
      return sum(sin(x[0])) + 1e-9 * sum(sin(with_fault(x[1], fault)));
    };
    const Tensor x = normal({4}, float32);
    for (const GradcheckResult& result :
         {gradcheck(outputs, {x}, {.fast = fast}),
          gradcheck(inputs, {1e6 * x, 1e-6 * x}, {.fast = fast}),
          gradcheck(terms, {normal({4}), normal({4})}, {.fast = fast})}) {
      INFO(result.report());
      CHECK((fault == Fault::none ? static_cast<bool>(result) : fails(result)));
    }
  }
}

TEST_CASE("gradcheck finds steps that suit the function") {
  const GradcheckOptions options{.fast = GENERATE(false, true)};
  const std::pair<TensorFunction, Tensor> cases[] = {
      {[](auto& x) { return log(x[0]); }, values({1e-9, 1e-3, 1, 1e6})},
      {[](auto& x) { return sin(x[0]); }, 1e5 + normal({4})},
      {[](auto& x) { return sin(1e4 * x[0]); }, normal({4})},
      {[](auto& x) { return exp(x[0]) - 1; }, 1e-9 * normal({4}, float32)},
      {[](auto& x) { return (x[0] + 1000) - 1000; }, normal({4}, float32)},
      {[](auto& x) { return astype(sin(astype(x[0], float32)), float64); }, normal({4})},
      {[](auto& x) { return softmax(x[0]); }, values({1, 2, -inf, -1e30})},
      {[](auto& x) { return relu(x[0]); }, values({1e-9, -1e-9, 1, -1})},
  };
  for (const auto& [function, x] : cases) {
    INFO(x);
    CHECK_THAT(gradcheck(function, {x}, options), passes());
    const auto halved = [&f = function](const Tensors& in) {
      return f({with_fault(in[0], Fault::half)});
    };
    CHECK(fails(gradcheck(halved, {x}, options)));
  }
}

TEST_CASE("gradcheck says that it cannot tell where a constant hides the slope") {
  const GradcheckOptions options{.fast = GENERATE(false, true)};
  const Tensor x = normal({20}, float32);
  for (const Fault fault : {Fault::none, Fault::zero, Fault::sign}) {
    const auto check = [&](double offset) {
      return gradcheck([&](auto& in) { return offset + mean(sin(with_fault(in[0], fault))); }, {x},
                       options);
    };
    INFO(name_of(fault));
    CHECK((fault == Fault::none ? static_cast<bool>(check(100)) : fails(check(100))));
    const GradcheckResult hidden = check(1e8);
    CHECK_THAT(hidden, !passes());
    CHECK(hidden.inconclusive());
    CHECK_THAT(hidden.report(), mentions({"cannot tell", "rounding in float32", "smallest error"}));
  }
  const auto lost_term = [](const Tensors& in) { return sum(sin(in[0])) + 1e-9 * sum(in[1]); };
  CHECK(gradcheck(lost_term, {x, x}, options).inconclusive());
}

TEST_CASE("gradcheck passes a gradient that is truly zero, and fails one that should be") {
  const GradcheckOptions options{.order = 2, .fast = GENERATE(false, true)};
  const DType dtype = GENERATE(float32, float64);
  const Tensor x = astype(distinct({3, 2}), dtype);
  const TensorFunction functions[] = {
      [](auto& in) { return sum(softmax(in[0])); },
      [](auto& in) { return floor(in[0] + 0.01); },
      [](auto& in) { return relu(in[0] - 3); },
      [](auto& in) { return sin(in[0]); },
      [](auto& in) { return sin(softmax(in[0] + in[1])); },
  };
  for (const TensorFunction& function : functions) {
    CHECK_THAT(gradcheck(function, {x, normal({3, 1}, dtype)}, options), passes());
  }
  const auto leaks = [](const Tensors& in) {
    return op_with(in[0] - 3, relu, [](auto&, auto& g) { return 1e-3 * g; });
  };
  CHECK(fails(gradcheck(leaks, {x}, options)));
}

TEST_CASE("at a minimum, gradcheck still tells a right gradient from a wrong one") {
  const GradcheckOptions options{.fast = GENERATE(false, true)};
  const DType dtype = GENERATE(float32, float64);
  const Tensor a = normal({16, 3}, dtype);
  const Tensor w = normal({3, 1}, dtype);
  const Tensor y = matmul(a, w);
  for (const double distance : {0.0, 1e-5}) {
    for (const Fault fault : {Fault::none, Fault::zero, Fault::half}) {
      const auto loss = [&](auto& in) {
        return mean(square(matmul(a, with_fault(in[0], fault)) - y));
      };
      const GradcheckResult result = gradcheck(loss, {w + distance}, options);
      INFO(name_of(fault) << " at " << distance << ": " << result.report());
      CHECK((fault == Fault::none ? static_cast<bool>(result) : fails(result)));
    }
  }
}

TEST_CASE("gradcheck catches coarse faults in 16-bit, complex and sparse inputs of any scale") {
  const GradcheckOptions options{.fast = GENERATE(false, true)};
  for (const Fault fault : {Fault::none, Fault::zero, Fault::sign, Fault::half}) {
    INFO(name_of(fault));
    const auto dense = [&](auto& in) { return 0x1p-7 * square(with_fault(in[0], fault)); };
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::complex64}) {
      const GradcheckResult result = gradcheck(dense, {normal({6}, dtype)}, options);
      INFO(dtype << ": " << result.report());
      CHECK(static_cast<bool>(result) == (fault == Fault::none));
    }
    const auto sparse = [&](const std::vector<CsrMatrix>& in) {
      return in[0].with_values(1e-8 * sin(with_fault(in[0].values(), fault)));
    };
    const GradcheckResult result =
        gradcheck(sparse, {csr_from_dense(relu(distinct({3, 3})))}, options);
    CHECK((fault == Fault::none ? static_cast<bool>(result) : fails(result)));
  }
}

TEST_CASE("gradcheck catches a wrong second derivative of a small function") {
  const bool fast = GENERATE(false, true);
  const auto function = [](const Tensors& in) {
    const Rule rule = [](auto& x, auto& g) { return 1e-8 * g * cos(with_fault(x, Fault::half)); };
    return op_with(in[0], [](const Tensor& x) { return 1e-8 * sin(x); }, rule);
  };
  const Tensor x = normal({5}, float32);
  CHECK_THAT(gradcheck(function, {x}, {.fast = fast}), passes());
  CHECK_THAT(gradcheck(function, {x}, {.order = 2, .fast = fast}).report(),
             mentions({"failed at order 2", "0.5 times"}));
}

TEST_CASE("gradcheck names the half of a custom op that ignores strides") {
  const GradcheckOptions options{.fast = GENERATE(false, true)};
  const Tensor x = normal(GENERATE(Shape{300}, Shape{4, 5}));
  const auto forward = [](const Tensor& h) { return sin(h); };
  const Rule right = [](auto& h, auto& g) { return g * cos(h); };
  const auto report = [&](const TensorFunction& function) {
    const GradcheckResult result = gradcheck(function, {x}, options);
    CHECK(fails(result));
    return result.report();
  };

  const Rule misreads_gradient = [](auto& h, auto& g) { return ignoring_strides(g) * cos(h); };
  const auto op = [&](const Tensors& in) { return op_with(in[0], forward, misreads_gradient); };
  const auto in_backward = mentions({"backward ignores the strides of its gradient"});
  CHECK_THAT(report(op), in_backward);
  // A sum's gradient has the memory of one element, and a product's is always contiguous.
  CHECK_THAT(report([&](const Tensors& in) { return sum(op(in)); }), in_backward);
  CHECK_THAT(report([&](const Tensors& in) { return op(in) * x; }), in_backward);

  const Rule misreads_saved = [](auto& h, auto& g) { return g * cos(ignoring_strides(h)); };
  CHECK_THAT(report([&](const Tensors& in) { return op_with(in[0], forward, misreads_saved); }),
             mentions({"backward ignores the strides of a saved input"}));

  const auto misreads = [](const Tensor& h) { return sin(ignoring_strides(h)); };
  const auto in_forward = mentions({"forward ignores the strides"});
  CHECK_THAT(report([&](const Tensors& in) { return op_with(in[0], misreads, right); }),
             in_forward);
  CHECK_THAT(report([&](const Tensors& in) {
               return op_with(broadcast_to(sum(in[0]), {300}), misreads, right);
             }),
             in_forward);
}

TEST_CASE("a kernel may rely on an input that was made contiguous, or refuse any other") {
  const Rule rule = [](auto& h, auto& g) { return g * cos(ignoring_strides(h)); };
  const auto packs = [&](const Tensors& in) {
    return op_with(contiguous(in[0]), [](auto& h) { return sin(ignoring_strides(h)); }, rule);
  };
  CHECK_THAT(gradcheck(packs, {normal({2, 3})}), passes());

  const auto refuses = [&](const Tensors& in) {
    if (!in[0].is_contiguous()) throw Error("not contiguous");
    return packs(in);
  };
  CHECK_THAT(gradcheck(refuses, {normal({2, 3})}).report(),
             mentions({"passed", "refuses strided inputs: not contiguous"}));
}

TEST_CASE("gradcheck keeps to a tolerance or a step that is given") {
  const bool fast = GENERATE(false, true);
  const Tensor x = distinct({6});
  const auto rough = [](const Tensors& in) {
    return op_with(
        in[0], [](auto& h) { return sin(h); }, [](auto& h, auto& g) { return 1.001 * g * cos(h); });
  };
  CHECK(fails(gradcheck(rough, {x}, {.fast = fast})));
  CHECK_THAT(gradcheck(rough, {x}, {.fast = fast, .rtol = 2e-3}), passes());
  CHECK_THAT(gradcheck(rough, {x}, {.fast = fast, .atol = 2e-3}), passes());
  CHECK_THAT(gradcheck(rough, {x}, {.fast = fast, .step = 1e-4, .atol = 2e-3, .rtol = 0}),
             passes());
  CHECK(fails(gradcheck(rough, {x}, {.fast = fast, .atol = 1e-5, .rtol = 1e-4})));

  double furthest = 0;
  const auto watched = [&](const Tensors& in) {
    furthest = std::max(furthest, max(abs(in[0] - x)).item<double>());
    return exp(in[0]);
  };
  CHECK_THAT(gradcheck(watched, {x}, {.fast = fast, .step = 0.01}), passes());
  CHECK(furthest < 0.0101);
  CHECK(gradcheck(watched, {x}, {.fast = fast, .step = 1e-20}).inconclusive());
}

TEST_CASE("a right gradient in double costs two calls an element, or a few in fast mode") {
  int calls = 0;
  const auto counted = [&](const Tensors& in) {
    ++calls;
    return sum(sin(in[0]));
  };
  CHECK_THAT(gradcheck(counted, {normal({100})}, {.fast = true}), passes());
  CHECK(std::exchange(calls, 0) <= 20);
  CHECK_THAT(gradcheck(counted, {normal({100})}), passes());
  CHECK(calls <= 230);
}

}  // namespace
}  // namespace spool::test
