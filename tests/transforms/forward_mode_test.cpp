// jvp, and the forward sweeps of jacobian. check_op tests each op's own tangent rule.
#include <spool/spool.h>

#include <future>

#include "support/testing.h"

namespace spool::test {
namespace {

using testing::passes;

Tensor wave(const Tensors& in) { return sum(sin(in[0]) * exp(flip(in[0], 0))); }

/// A custom op x * x whose backward reads the elements, and so cannot be transposed.
template <class Tangent = std::nullptr_t>
Tensor opaque_square(const Tensor& x, Tangent tangent = nullptr) {
  return custom_op(
      "opaque_square", {x},
      [](Context& context, const Tensors& in) {
        context.save(in[0]);
        return square(in[0]);
      },
      [](Context& context, const Tensor& g) {
        const Tensor product = 2 * g * context.saved(0);
        return Tensors{values(product.to_vector<double>(), product.shape())};
      },
      tangent);
}

Tensor right_tangent(Context& context, const Tensors& dx) { return 2 * context.saved(0) * dx[0]; }

TEST_CASE("the memory of jvp does not grow with the length of the function") {
  const Tensor weight = normal({16, 16}).set_requires_grad(true);
  const Tensor x = normal({8, 16});
  const auto peak_of = [&](int steps, bool is_nested) {
    const auto chain = [&](const Tensors& in) {
      Tensor y = in[0];
      for (int i = 0; i < steps; ++i) y = log_softmax(tanh(matmul(y, weight)) * exp(-square(y)));
      return y;
    };
    const auto slope = [&](const Tensors& in) {
      return jvp(chain, in, {x}, {.create_graph = true}).tangent;
    };
    synchronize(device());
    reset_peak_memory(device());
    const std::int64_t before = memory_stats(device()).live_bytes;
    CHECK_FALSE(jvp(is_nested ? TensorFunction(slope) : chain, {x}, {x}).tangent.requires_grad());
    CHECK(memory_stats(device()).live_bytes == before);
    return memory_stats(device()).peak_bytes - before;
  };
  for (const bool is_nested : {false, true}) CHECK(peak_of(20, is_nested) == peak_of(4, is_nested));
}

TEST_CASE("a recorded tangent that reads its own output is freed") {
  const Tensor x = normal({1000}).set_requires_grad(true);
  const std::int64_t before = memory_stats(device()).live_bytes;
  const auto function = [](const Tensors& in) { return log_softmax(exp(in[0])); };
  CHECK(jvp(function, {x}, {x}, {.create_graph = true}).tangent.requires_grad());
  CHECK(memory_stats(device()).live_bytes == before);
}

TEST_CASE("forward and reverse mode nest either way round") {
  const Tensor x = normal({4});
  const Tensor v = normal({4});
  const Tensor expected = hvp(wave, {x}, {v})[0];
  const Tensor one = values({1}, Shape{});
  const DerivativeOptions nested{.create_graph = true};

  int calls = 0;
  const auto by_vjp = [&](const Tensors& in) {
    ++calls;
    return vjp(wave, in, one, nested).gradients[0];
  };
  CHECK_THAT(jvp(by_vjp, {x}, {v}).tangent, close_to(expected, 1e-13));
  CHECK(calls == 1);
  const auto by_grad = [&](const Tensors& in) {
    return grad(wave(in), in, {.create_graph = true})[0];
  };
  CHECK_THAT(jvp(by_grad, {x}, {v}).tangent, close_to(expected, 1e-13));

  const auto slope = [&](const Tensors& in) { return jvp(wave, in, {v}, nested).tangent; };
  CHECK_THAT(vjp(slope, {x}, one).gradients[0], close_to(expected, 1e-13));
  CHECK_THAT(jvp(slope, {x}, {v}).tangent, close_to(sum(expected * v), 1e-13));
  const auto by_both = [&](const Tensors& in) {
    return jvp(wave, {in[0]}, {in[1]}, nested).tangent;
  };
  CHECK_THAT(gradcheck(by_both, {x, v}, {.order = 2, .fast = true}), passes());
}

TEST_CASE("nested calls of jvp keep their tangents apart") {
  // d/dx (x * d/dy (x + y)) is 1, and 2 if the two are confused.
  const Tensor one = values({1});
  const auto outer = [&](const Tensors& x) {
    const auto inner = [&](const Tensors& y) { return x[0] + y[0]; };
    return x[0] * jvp(inner, {x[0]}, {one}, {.create_graph = true}).tangent;
  };
  CHECK_THAT(jvp(outer, {values({3})}, {one}).tangent, equals(one));
}

TEST_CASE("a function that takes a gradient of its parameters sees the same draws under jvp") {
  const Tensor w = leaf({1, 2, 3});
  const auto function = [&](const Tensors& in) {
    return grad(sum(w * square(in[0]) * rand_like(w)), {w}, {.create_graph = true})[0];
  };
  const Tensor x = values({4, 5, 6});
  manual_seed(3);
  const Tensor noise = rand_like(w);
  manual_seed(3);
  CHECK_THAT(jvp(function, {x}, {ones_like(x)}).tangent, close_to(2 * x * noise, 1e-14));
}

TEST_CASE("what stops a gradient stops a tangent") {
  const auto function = [](const Tensors& in) {
    const Tensor fixed = [&] {
      const NoGrad unrecorded;
      return square(in[0]);
    }();
    return recompute([](const Tensor& x) { return 3 * x; }, in[0]) + fixed + detach(in[0]);
  };
  const NoGrad outside;
  CHECK_THAT(jvp(function, {values({2})}, {values({1})}).tangent, equals(values({3})));
  const auto writes = [](const Tensors& in) { return in[0] * 2 += 1; };
  CHECK_THROWS_WITH(jvp(writes, {values({2})}, {values({1})}), mentions({"in-place"}));
}

TEST_CASE("tangents pass through what other threads compute") {
  const Tensor x = values({0.3, 0.7});
  const Tensor v = values({1, 2});
  const auto elsewhere = [](const Tensor& y) {
    return std::async(std::launch::async, [&] { return exp(sin(y)); }).get();
  };
  for (const bool is_last : {false, true}) {
    const auto function = [&](const Tensors& in) {
      return is_last ? elsewhere(2 * in[0]) : in[0] * elsewhere(in[0]);
    };
    const auto slope = [&](const Tensors& in) {
      return jvp(function, in, {v}, {.create_graph = true}).tangent;
    };
    const auto total = [&](const Tensors& in) { return sum(function(in)); };
    CHECK_THAT(jvp(function, {x}, {v}).tangent,
               close_to(vjp(function, {x}, v).gradients[0], 1e-14));
    CHECK_THAT(jvp(slope, {x}, {v}).tangent, close_to(hvp(total, {x}, {v})[0] * v, 1e-14));
  }
}

TEST_CASE("a function that catches errors can still take a gradient under jvp") {
  const auto function = [](const Tensors& in) {
    try {
      return grad(sum(pow(in[0], 3)), in, {.create_graph = true})[0];
    } catch (const Error&) {
      return zeros_like(in[0]);
    }
  };
  CHECK_THAT(jvp(function, {values({2})}, {values({1})}).tangent, equals(values({12})));
}

TEST_CASE("a tensor that leaves jvp says why it has no graph") {
  const Tensor w = leaf({2});
  Tensor inner;
  jvp([&](const Tensors& in) { return inner = w * in[0]; }, {values({1})}, {values({1})});
  CHECK_THROWS_WITH(backward(inner), mentions({"multiply", "jvp", "create_graph"}));
}

TEST_CASE("a custom op's tangent is its own rule, or else the transpose of its backward") {
  const Tensor x = values({1, 2});
  const Tensor v = values({10, 100});
  const auto product = [](const Tensors& in) {
    return custom_op(
        "product", in,
        [](Context& context, const Tensors& factors) {
          context.save(factors);
          return factors[0] * factors[1];
        },
        [](Context& context, const Tensor& g) {
          return Tensors{g * context.saved(1), g * context.saved(0)};
        });
  };
  CHECK_THAT(jvp(product, {x, v}, {v, Tensor()}).tangent, equals(v * v));

  const auto opaque = [](const Tensors& in) { return opaque_square(in[0]); };
  CHECK_THROWS_WITH(jvp(opaque, {x}, {v}), mentions({"jvp", "opaque_square", "tangent rule"}));
  const auto unused = [&](const Tensors& in) { return where(opaque(in) > 2, in[0], 0); };
  CHECK_THAT(jvp(unused, {x}, {v}).tangent, equals(values({0, 100})));
  const GradcheckResult without = gradcheck(opaque, {x});
  CHECK_THAT(without, passes());
  CHECK_THAT(without.report(), mentions({"tangents were not checked", "opaque_square"}));

  const auto ruled = [](const Tensors& in) { return opaque_square(in[0], right_tangent); };
  CHECK_THAT(jvp(ruled, {x}, {v}).tangent, equals(2 * x * v));
  const auto slope = [&](const Tensors& in) {
    return jvp(ruled, in, {v}, {.create_graph = true}).tangent;
  };
  CHECK_THAT(jvp(slope, {x}, {v}).tangent, equals(2 * v * v));
}

TEST_CASE("a tangent rule for several outputs gets zeros for a fixed input") {
  const auto function = [](const Tensors& in) {
    const Tensors results = custom_op(
        "sum_and_mask", {in[0], values({5}), values({1}, DType::int64)},
        [](Context&, const Tensors& x) { return Tensors{x[0] > 0, x[0] + x[1]}; },
        [](Context&, const Tensors& g) { return Tensors{g[1], g[1], Tensor()}; },
        [](Context& context, const Tensors& dx) {
          CHECK((context.needs_grad(0) && !context.needs_grad(1) && !dx[2].defined()));
          return Tensors{Tensor(), dx[0] + dx[1]};
        });
    return results[1];
  };
  CHECK_THAT(jvp(function, {values({2})}, {values({7})}).tangent, equals(values({7})));
}

TEST_CASE("gradcheck fails a wrong tangent rule") {
  const bool fast = GENERATE(false, true);
  const auto with_factor = [&](double factor) {
    const auto tangent = [=](Context& context, const Tensors& dx) {
      return factor * right_tangent(context, dx);
    };
    return gradcheck([=](const Tensors& in) { return opaque_square(in[0], tangent); },
                     {normal({20})}, {.fast = fast});
  };
  CHECK_THAT(with_factor(1), passes());
  for (const double factor : {0.0, -1.0, 1.001}) {
    const GradcheckResult result = with_factor(factor);
    CHECK_THAT(result, !passes());
    CHECK_THAT(result.report(), mentions({"wrong tangent rule"}));
  }
  const auto misshapen = [](const Tensors& in) {
    return opaque_square(in[0], [](Context&, const Tensors& dx) { return sum(dx[0]); });
  };
  CHECK_THROWS_WITH(jvp(misshapen, {normal({2})}, {normal({2})}),
                    mentions({"opaque_square", "[2]", "[]"}));
}

TEST_CASE("a tall Jacobian takes one call, and no backward pass for each row") {
  const std::int64_t columns = GENERATE(3, 140);
  const Tensor a = normal({150, columns});
  const Tensor x = normal({columns}) / 10;
  int calls = 0;
  int backward_passes = 0;
  const auto function = [&](const Tensors& in) {
    ++calls;
    return custom_op(
        "copy", {tanh(matmul(a, in[0])) * in[1]}, [](Context&, const Tensors& y) { return y[0]; },
        [&](Context&, const Tensor& g) {
          ++backward_passes;
          return Tensors{g};
        });
  };
  const Tensors blocks = jacobian(function, {x, values({2}, Shape{})});
  CHECK(calls == 1);
  CHECK(backward_passes <= 5);  // One for each batch of tangents, and a check for each input.
  const Tensor y = tanh(matmul(a, x));
  CHECK_THAT(blocks[0], close_to(2 * unsqueeze(1 - square(y), 1) * a, 1e-13));
  CHECK_THAT(blocks[1], close_to(y, 1e-15));
}

TEST_CASE("a tall Jacobian is what backward passes give, where tangents cannot") {
  const Tensor x = values({-1, 4});
  const auto twice = [](const Tensor& y) { return concat({y, y}); };
  const auto check = [&](const std::function<Tensor(const Tensor&)>& f, const Tensor& slopes) {
    CHECK_THAT(jacobian([&](const Tensors& in) { return twice(f(in[0])); }, {x})[0],
               equals(twice(diag_embed(slopes))));
  };
  check([](const Tensor& y) { return opaque_square(y); }, 2 * x);
  check([](const Tensor& y) { return sqrt(relu(y)); }, values({0, 0.25}));
  const auto reversed = [](const Tensor& y) {
    register_hook(y, [](const Tensor& g) { return -g; });
    return y;
  };
  check(reversed, values({-1, -1}));
  const auto clipped = [](const Tensor& y) {
    return custom_op(
        "clip", {y}, [](Context&, const Tensors& in) { return in[0]; },
        [](Context&, const Tensor& g) { return Tensors{clamp(g, -0.5, 0.5)}; });
  };
  check(clipped, values({0.5, 0.5}));
  const auto tall = [&](const Tensors& in) {
    return jacobian([&](const Tensors& y) { return twice(sin(y[0]) * sum(y[0])); }, in,
                    {.create_graph = true});
  };
  CHECK_THAT(gradcheck(tall, {x}, {.order = 2, .fast = true}), passes());
}

}  // namespace
}  // namespace spool::test
