#include <atomic>
#include <cmath>
#include <complex>
#include <thread>

#include <spool/autograd/custom_op.h>
#include <spool/autograd/hooks.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/index.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using testing::passes;

std::int64_t live_bytes() { return memory_stats(device()).live_bytes; }

Tensor rows_of(const Tensor& table, const std::vector<double>& rows) {
  return gather(table, values(rows, DType::int64), {.sparse_grad = true});
}

TEST_CASE("backward sums over every path, and adds to what is stored") {
  const Tensor x = leaf({1, 2});
  const Tensor h = x * x;
  backward(sum(h * x + h));
  CHECK_THAT(x.grad(), equals(values({5, 16})));
  CHECK_FALSE(x.grad().requires_grad());
  backward(sum(x));
  CHECK_THAT(x.grad(), equals(values({6, 17})));

  x.zero_grad();
  CHECK_FALSE(x.has_grad());
  CHECK_THROWS_WITH(x.grad(), mentions({"no backward pass"}));
  CHECK_THROWS_WITH(h.grad(), mentions({"only leaves", "multiply"}));
}

TEST_CASE("seeds are checked") {
  const Tensor y = leaf({1, 2}) * 2;
  CHECK_THROWS_WITH(backward(y), mentions({"[2]", "seed"}));
  CHECK_THROWS_WITH(backward(y, {.seed = values({1})}), mentions({"seed", "[1]", "[2]"}));
  CHECK_THROWS_WITH(backward(y, {.seed = values({1, 1}, DType::float32)}),
                    mentions({"float32", "float64"}));
  CHECK_THROWS_WITH(backward(values({1})), mentions({"no graph"}));
}

TEST_CASE("several outputs run in one pass, even if one feeds another") {
  const Tensor x = leaf({3});
  const Tensor a = x * x;
  const Tensor b = a * x;
  backward({a, b, x}, {values({1}), values({10}), values({100})}, {});
  CHECK(x.grad().item<double>() == 6 + 270 + 100);
}

TEST_CASE("saved tensors are freed by the pass unless it retains them") {
  const Tensor x = normal({1000}).set_requires_grad(true);
  const std::int64_t start = live_bytes();
  const Tensor y = sum(exp(exp(x)));
  grad(y, {x}, {.retain_graph = true});
  CHECK(live_bytes() == start + 16'008);
  grad(y, {x});
  CHECK(live_bytes() == start + 8);
  CHECK_THROWS_WITH(grad(y, {x}), mentions({"exp", "retain_graph"}));
}

TEST_CASE("grad stores nothing, and takes any tensor of the graph") {
  const Tensor x = leaf({2});
  const Tensor unused = leaf({1});
  const Tensor h = x * x;
  const Tensor y = h * h;
  const Tensors found = grad(y, {h, x, h, y}, {.retain_graph = true});
  CHECK(found[0].item<double>() == 8);
  CHECK(found[1].item<double>() == 32);
  CHECK(found[2].item<double>() == 8);
  CHECK(found[3].item<double>() == 1);
  CHECK_FALSE(x.has_grad());

  CHECK_THROWS_WITH(grad(y, {x, unused}), mentions({"input 1", "allow_unused"}));
  CHECK_THROWS_WITH(grad(y, {values({1})}), mentions({"input 0", "does not require"}));
  CHECK_FALSE(grad(y, {x, unused}, {.allow_unused = true})[1].defined());
}

TEST_CASE("create_graph gives derivatives of any order") {
  const Tensor x = leaf({2});
  Tensor y = x * x * x * x;
  for (const double expected : {32, 48, 48, 24}) {
    y = grad(y, {x}, {.create_graph = true})[0];
    CHECK(y.item<double>() == expected);
  }
}

TEST_CASE("the gradient for a complex tensor is the direction of steepest ascent") {
  const Tensor z = to(tensor<std::complex<double>>({{3, -4}}), device()).set_requires_grad(true);
  backward(real(z * conj(z)));
  CHECK(z.grad().item<std::complex<double>>() == std::complex(6.0, -8.0));
  CHECK_THROWS_WITH(backward(z * z), mentions({"complex128", "seed"}));
}

TEST_CASE("a gradient returns to its input's dtype and device") {
  const Tensor x = ones({2}, {.requires_grad = true});
  backward(sum(astype(to(x, device()), DType::float64) * 3));
  CHECK(x.grad().device() == Device::cpu());
  CHECK_THAT(x.grad(), equals(full({2}, 3)));
}

TEST_CASE("NoGrad and detach stop recording") {
  const Tensor x = leaf({1});
  {
    const NoGrad outer;
    CHECK_FALSE((x * x).requires_grad());
    const GradMode inner(true);
    CHECK((x * x).requires_grad());
  }
  CHECK(grad_enabled());
  backward(x * detach(x * 5));
  CHECK(x.grad().item<double>() == 5);
  CHECK_THROWS_WITH((x * x).set_requires_grad(false), mentions({"detach"}));
}

TEST_CASE("a long chain needs no stack", "[deep-graph]") {
  // The tape is the same everywhere, so the slow ways of running get a shorter one.
#ifdef __SANITIZE_THREAD__
  const int steps = 20'000;
#else
  const int steps = device().is_cpu() ? 1'000'000 : 20'000;
#endif
  const bool runs_backward = GENERATE(true, false);
  const Tensor x = leaf({0, 0});
  const std::int64_t start = live_bytes();
  SECTION("of additions") {
    Tensor y = x;
    for (int i = 0; i < steps; ++i) y = y + 1;
    if (runs_backward) CHECK_THAT(grad(sum(y), {x})[0], equals(values({1, 1})));
  }
  SECTION("of products, which save their inputs") {
    Tensor y = x + 1;
    for (int i = 0; i < steps / 4; ++i) y = y * exp(x * 0);
    if (runs_backward) CHECK_THAT(grad(sum(y), {x})[0], equals(values({1, 1})));
  }
  SECTION("of updates") {
    const Tensor update = values({5});
    Tensor y = x;
    for (int i = 0; i < steps; ++i) y = slice_update(y, update, 0, 0);
    if (runs_backward) CHECK_THAT(grad(sum(y), {x})[0], equals(values({0, 1})));
  }
  SECTION("of views") {
    Tensor y = x;
    for (int i = 0; i < steps; ++i) y = reshape(y, i % 2 == 0 ? Shape{1, 2} : Shape{2});
    if (runs_backward) CHECK_THAT(grad(sum(y), {x})[0], equals(values({1, 1})));
  }
  CHECK(live_bytes() == start);
}

TEST_CASE("a write to a saved tensor is refused or reported", "[in-place]") {
  const Tensor x = leaf({1, 2});
  const Tensor h = x * 1;
  const Tensor y = sum(h * h);
  CHECK_THROWS_WITH(slice(h, 0, 0, 1) += 10, mentions({"slice_update"}));
  Tensor first;
  {
    const NoGrad unrecorded;
    first = slice(h, 0, 0, 1);
  }
  CHECK_THROWS_WITH(first += 10, mentions({"view of a tensor that needs"}));
  {
    const NoGrad unrecorded;
    first += 10;
  }
  CHECK_THROWS_WITH(backward(y), mentions({"multiply", "changed in place"}));
  CHECK_FALSE(x.has_grad());
}

TEST_CASE("a recorded gradient forms no cycle", "[leaks]") {
  const std::int64_t start = live_bytes();
  for (int i = 0; i < (is_emulated() ? 100 : 10'000); ++i) {
    const Tensor x = leaf({1, 2});
    grad(sum(exp(x)), {x}, {.create_graph = true});
  }
  CHECK(live_bytes() == start);
}

TEST_CASE("threads accumulate into one leaf, each in its own mode", "[threads]") {
  const Tensor w = leaf({1});
  const NoGrad unrecorded;
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 250; ++i) backward(3 * w);
      });
    }
  }
  CHECK(w.grad().item<double>() == 3000);
}

TEST_CASE("stored gradients share memory with nothing", "[aliasing]") {
  const Tensor a = leaf({0, 0});
  const Tensor b = leaf({0, 0});
  const Tensor seed = values({1, 2});
  backward(a + b, {.seed = seed});
  backward(sum(5 * a));
  CHECK_THAT(a.grad(), equals(values({6, 7})));
  CHECK_THAT(b.grad(), equals(values({1, 2})));
  CHECK_THAT(seed, equals(values({1, 2})));

  b.zero_grad();
  backward(sum(b));
  CHECK(b.grad().is_contiguous());
}

TEST_CASE("a gradient stays row-sparse while every contribution is") {
  const Tensor table = zeros({4, 2}, {.device = device(), .requires_grad = true});
  const auto by_row = [&] { return sum(table.grad(), {.axes = 1}).to_vector<int>(); };
  backward(sum(rows_of(table, {3, 1})) + sum(rows_of(table, {3})));
  backward(sum(rows_of(table, {0})));
  REQUIRE(table.has_sparse_grad());
  CHECK(table.sparse_grad().values.shape() == Shape{4, 2});
  CHECK(by_row() == std::vector{2, 2, 0, 4});
  CHECK_THAT(to_dense(table.sparse_grad()), equals(table.grad()));

  SECTION("a dense contribution ends that") {
    backward(sum(table) + sum(rows_of(table, {2})));
    CHECK(by_row() == std::vector{4, 4, 4, 6});
  }
  SECTION("and so does a write to the dense form") {
    table.grad() *= 2;
    CHECK(by_row() == std::vector{4, 4, 0, 8});
  }
  CHECK_FALSE(table.has_sparse_grad());
  CHECK_THROWS_WITH(table.sparse_grad(), mentions({"dense"}));
}

TEST_CASE("repeated rows of 16-bit floats add up in float32") {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const RowSparse repeated{.rows = ones({4096}, {.dtype = DType::int64, .device = device()}),
                             .values = ones({4096, 2}, {.dtype = dtype, .device = device()}),
                             .shape = {2, 2}};
    CHECK(to_dense(repeated).to_vector<int>() == std::vector{0, 0, 4096, 4096});
  }
  CHECK_THROWS_WITH(to_dense({values({2}, DType::int64), values({1}), {2}}), mentions({"row 2"}));
}

TEST_CASE("hooks see the whole gradient, in order, and may replace it") {
  const Tensor x = leaf({1});
  const Tensor h = x * 2;
  std::vector<double> seen;
  const auto observe = [&](const Tensor& gradient) { seen.push_back(gradient.item<double>()); };
  register_hook(h, observe);
  const HookId scaling = register_hook(h, [](const Tensor& gradient) { return gradient * 10; });
  register_hook(x, observe);
  const Tensor y = h + h * 2;
  backward(y, {.retain_graph = true});
  remove_hook(h, scaling);
  backward(y);
  CHECK(seen == std::vector<double>{3, 60, 3, 6});
  CHECK(x.grad().item<double>() == 66);
  CHECK_THROWS_WITH(remove_hook(h, scaling), mentions({"no such hook"}));
}

TEST_CASE("a pass that throws changes no leaf") {
  const Tensor a = leaf({1});
  const Tensor b = leaf({1});
  register_hook(a, [](const Tensor&) { return values({1, 2}); });
  CHECK_THROWS_WITH(backward(a * b), mentions({"hook", "[2]", "[1]"}));
  CHECK_FALSE(b.has_grad());
  CHECK(grad_enabled());
}

TEST_CASE("a custom op made of recorded ops has every order") {
  const auto scaled_exp = [](const Tensors& inputs) {
    return custom_op(
        "scaled_exp", inputs,
        [](Context& context, const Tensors& x) {
          Tensor y = x[1] * exp(x[0]);
          context.save({x[0], y});
          return y;
        },
        [](Context& context, const Tensor& g) {
          return Tensors{g * context.saved(1), g * exp(context.saved(0))};
        });
  };
  CHECK_THAT(gradcheck(scaled_exp, {normal({2}), normal({2})}, {.order = 3}), passes());

  const std::int64_t start = live_bytes();
  scaled_exp({leaf({1}), leaf({2})});
  CHECK(live_bytes() == start);
}

TEST_CASE("a custom op may have several outputs, and is told what is needed") {
  const Tensor a = leaf({3});
  std::vector<bool> needed;
  const Tensors y = custom_op(
      "twice", {a, leaf({1}), values({1})},
      [](Context&, const Tensors& x) { return Tensors{x[0], x[0] > 0, x[0] * 2}; },
      [&](Context& context, const Tensors& g) {
        needed = {context.needs_grad(0), context.needs_grad(1), context.needs_grad(2)};
        return Tensors{g[0] + 2 * g[2], {}, {}};
      });
  CHECK(a.is_leaf());
  CHECK_FALSE(y[1].requires_grad());
  CHECK(grad(y[2], {a})[0].item<double>() == 2);
  CHECK(needed == std::vector{true, false, false});
}

TEST_CASE("a custom op that leaves the tape has no second derivative", "[second-order]") {
  const Tensor x = leaf({3});
  const bool saves_intermediate = GENERATE(true, false);
  const Tensor y = custom_op(
      "opaque_square", {x},
      [&](Context& context, const Tensors& inputs) {
        context.save(saves_intermediate ? clone(inputs[0]) : inputs[0]);
        return square(inputs[0]);
      },
      [&](Context& context, const Tensor& g) {
        const Tensor gradient = 2 * g * context.saved(0);
        return Tensors{saves_intermediate ? gradient : detach(gradient)};
      });
  const Tensor first = grad(y + x * x, {x}, {.create_graph = true})[0];
  CHECK(first.item<double>() == 12);
  CHECK_THROWS_WITH(grad(first, {x}), mentions({"opaque_square", "only once"}));
}

TEST_CASE("a custom op's mistakes are named") {
  const auto with_gradients = [](const Tensors& gradients) {
    backward(custom_op(
        "mine", {leaf({1})}, [](Context&, const Tensors& x) { return x[0]; },
        [&](Context&, const Tensor&) { return gradients; }));
  };
  CHECK_THROWS_WITH(with_gradients({}), mentions({"mine", "0 gradients", "1 inputs"}));
  CHECK_THROWS_WITH(with_gradients({values({1, 2})}), mentions({"mine", "input 0", "[2]"}));
}

/// A sine whose backward multiplies by `cosine` of its input.
Tensor sine_with(const Tensor& x, const std::function<Tensor(const Tensor&)>& cosine) {
  return custom_op(
      "sine", {x},
      [](Context& context, const Tensors& inputs) {
        context.save(inputs[0]);
        return sin(inputs[0]);
      },
      [=](Context& context, const Tensor& g) { return Tensors{g * cosine(context.saved(0))}; });
}

Tensor raw_cosine(const Tensor& x) { return values({std::cos(x.item<double>())}); }

Tensor off_tape(const std::function<Tensor()>& function) {
  const NoGrad unrecorded;
  return function();
}

TEST_CASE("a backward that computes one factor off the tape has no second derivative") {
  const std::function<Tensor(const Tensor&)> cosines[] = {
      raw_cosine,
      [](const Tensor& x) { return cos(detach(x)); },
      [](const Tensor& x) { return (cos(x) + raw_cosine(x)) / 2; },
      [](const Tensor& x) { return values({std::cos(to(x, Device::cpu()).data<double>()[0])}); },
      [](const Tensor& x) {
        const NoGrad unrecorded;
        return cos(x);
      },
      [](const Tensor& x) { return cos(off_tape([&] { return clone(x); })); },
      [](const Tensor& x) { return cos(off_tape([&] { return reshape(x, {1}); })); }};
  for (const auto& cosine : cosines) {
    const Tensor x = leaf({1});
    const Tensor slope = grad(sine_with(x, cosine) + x * x, {x}, {.create_graph = true})[0];
    CHECK_THAT(slope, close_to(values({2 + std::cos(1)})));
    CHECK_THROWS_WITH(grad(slope, {x}), mentions({"sine", "only once"}));
  }
}

TEST_CASE("a backward may use masks, other custom ops and passes of its own") {
  const std::function<Tensor(const Tensor&)> cosines[] = {
      [](const Tensor& x) { return cos(x) * (x > 0); },
      [](const Tensor& x) {
        return grad(sin(x) + 0 * select(x, 0, 0), {x}, {.create_graph = true})[0];
      },
      [](const Tensor& x) {
        return custom_op(
            "cosine", {x},
            [](Context& context, const Tensors& inputs) {
              context.save(inputs[0]);
              return raw_cosine(inputs[0]);
            },
            [](Context& context, const Tensor& g) { return Tensors{-g * sin(context.saved(0))}; });
      }};
  for (const auto& cosine : cosines) {
    const Tensor x = leaf({1});
    const Tensor slope = grad(sine_with(x, cosine), {x}, {.create_graph = true})[0];
    CHECK_THAT(grad(slope, {x})[0], close_to(values({-std::sin(1)})));
  }
}

}  // namespace
}  // namespace spool::test
