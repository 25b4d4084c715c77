// What plans leave out and fuse, what they hold, and how they are cached.
#include "transforms/compile/twins.h"

namespace spool::test {
namespace {

/// Large enough to be fused on any device.
constexpr std::int64_t wide = 5000;

std::int64_t count_of(const std::string& word, const std::string& text) {
  std::int64_t count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

/// The most memory that the call takes beyond what is held before it.
template <class Call>
std::int64_t peak_of(const Call& call) {
  reset_peak_memory(device());
  const std::int64_t before = memory_stats(device()).live_bytes;
  call();
  return memory_stats(device()).peak_bytes - before;
}

TEST_CASE("dead and repeated work is removed, and the rest is one pass", "[compile]") {
  const auto formula = [](const Tensor& x, const Tensor& bias) {
    cos(cumsum(x, 0));
    const Tensor a = exp(x + bias);
    return where(x > 0, a, exp(x + bias) * 0.5) * ones_like(x);
  };
  const auto compiled = compile(formula);
  const DType dtype = GENERATE(DType::float64, DType::float32, DType::float16);
  const Tensor x = normal({wide / 10, 10}, dtype);
  const Tensor bias = normal({10}, dtype);
  warm_up(compiled, normal(x.shape(), dtype), bias);
  CHECK_THAT(compiled(x, bias), equals(formula(x, bias)));
  const std::string plan = to_string(compiled);
  INFO(plan);
  CHECK_THAT(plan, mentions({"it was the first call", "run as 1 step", "fused(add, exp, "}));
  CHECK(count_of("cumsum", plan) + count_of("cos", plan) == 0);
}

TEST_CASE("a repeated op is run again if its input was written in between", "[compile]") {
  const auto twice = [](const Tensor& given, const Tensor& w) {
    const Tensor x = clone(given);
    const Tensor copy = clone(x);
    const Tensors before{sin(x), sin(w), cumsum(w, 0)};
    slice(x, 0, 0, 2) += 1;
    w *= 2;
    return stack({before[0], before[1], before[2], sin(x), sin(w), cumsum(w, 0), copy});
  };
  const auto compiled = compile(twice);
  const Tensor x = normal({GENERATE(std::int64_t{4}, wide)});
  warm_up(compiled, x, clone(x));
  CHECK_THAT(compiled(x, clone(x)), equals(twice(x, clone(x))));
}

TEST_CASE("a run of any length and width is cut into programs that fit", "[compile]") {
  const auto mix = [](const Tensors& in) {
    Tensors out{in[0]};
    for (int i = 0; i < 70; ++i) out.push_back(tanh(out.back() * in[i % in.size()] + i * 0.01));
    return out;
  };
  Tensors inputs(17);
  for (Tensor& x : inputs) x = normal({wide});
  const auto compiled = compile(mix);
  warm_up(compiled, inputs);
  CHECK_THAT(stack(compiled(inputs)), equals(stack(mix(inputs))));
}

TEST_CASE("many threads add up the sums of their tiles", "[compile]") {
  const auto gradients = [](const Tensors& p, const Tensor& x) {
    return grad(sum(tanh(linear(x, p[0], p[1]))), p);
  };
  const Tensors p{(normal({70, 50}) * 0.1).set_requires_grad(true),
                  normal({70}).set_requires_grad(true)};
  const Tensor x = normal({device().is_cpu() ? 20'000 : 200, 50});
  const Tensors expected = gradients(p, x);
  const Threads threads(GENERATE(9, 64));
  const auto compiled = compile(gradients);
  warm_up(compiled, p, x);
  if (device().is_cpu()) CHECK_THAT(to_string(compiled), mentions({"tiles"}));
  const Tensors found = compiled(p, x);
  for (const int i : {0, 1}) CHECK_THAT(found[i], close_to(expected[i], 1e-11));
}

TEST_CASE("products, reductions and normalisations run tile by tile on the CPU", "[compile]") {
  const auto step = [](const Tensors& p, const Tensor& x) {
    const Tensor hidden = layer_norm(gelu(linear(x, p[0], p[1])), p[1], p[1]);
    const Tensor y = softmax(linear(hidden - max(hidden, {.axes = -1, .keepdims = true}), p[2]));
    const Tensor loss = mse_loss(y, x) + mean(square(hidden));
    Tensors results = grad(loss, p);
    results.push_back(detach(loss));
    return results;
  };
  const Threads threads(GENERATE(1, 2, 3));
  const std::int64_t rows = GENERATE(2048, 1531);
  const TensorOptions trained{.dtype = DType::float64, .requires_grad = true};
  const Tensors p{randn({40, 24}, trained), randn({40}, trained), randn({24, 40}, trained)};
  const Tensor x = randn({rows, 24}, {.dtype = DType::float64});
  const auto compiled = compile(step);
  const Tensors traced = compiled(p, x);
  warm_up(compiled, p, x * 2);
  const Tensors replayed = compiled(p, x);
  const Tensors expected = step(p, x);
  INFO(compiled);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    CHECK_THAT(replayed[i], close_to(expected[i], 1e-11));
    CHECK_THAT(replayed[i], equals(traced[i]));
  }
  CHECK_THAT(to_string(compiled), mentions({"tiles, each through:\n    matmul", "    layer_norm",
                                            "    softmax", "    sum"}));
}

TEST_CASE("batch_norm's second pass shares the tiles of the ops beside it", "[compile]") {
  const bool is_training = GENERATE(true, false);
  const auto block = [](const Tensor& x, const Tensor& w, const Tensors& running, bool training) {
    const Tensor y = relu(batch_norm(x * x, w, {}, running[0], running[1], {.training = training}));
    return grad(sum(y * y), {x, w});
  };
  const auto compiled = compile(block);
  const Tensor x = normal({device().is_cpu() ? 64 : 4, 6, 200}).set_requires_grad(true);
  const Tensor w = normal({6}).set_requires_grad(true);
  const Tensors running{normal({6}), exp(normal({6}))};
  const Tensors expected_running{clone(running[0]), clone(running[1])};
  for (int call = 0; call < 6; ++call) {
    const Tensors expected = block(x, w, expected_running, is_training);
    const Tensors found = compiled(x, w, running, is_training);
    for (const int i : {0, 1}) {
      REQUIRE_THAT(found[i], close_to(expected[i], 1e-10));
      REQUIRE_THAT(running[i], close_to(expected_running[i], 1e-12));
    }
  }
  if (device().is_cpu()) CHECK_THAT(to_string(compiled), mentions({"\n    batch_norm"}));
}

TEST_CASE("a replay takes no more memory than an eager call, and keeps none", "[compile]") {
  const auto step = GENERATE(
      +[](const Tensor& w, const Tensor& x) {
        Tensor y = x;
        for (int layer = 0; layer < 4; ++layer) y = gelu(matmul(y, w)) * 0.1 + y;
        return grad(sum(y), {w})[0];
      },
      +[](const Tensor& w, const Tensor& x) {
        Tensor y = x;
        for (int layer = 0; layer < 4; ++layer)
          y = recompute([&](const Tensor& in) { return sin(tanh(matmul(in, w)) * in); }, y);
        return grad(sum(y), {w})[0];
      },
      +[](const Tensor& w, const Tensor& x) {
        Tensor total = x * 0;
        for (int term = 0; term < 12; ++term) total = total + cumsum(x * term, 0);
        return matmul(total, detach(w));
      });
  const Tensor w = normal({16, 16}).set_requires_grad(true);
  const Tensor x = normal({is_emulated() ? 64 : 4096, 16});
  const auto compiled = compile(step);
  const std::int64_t held = memory_stats(device()).live_bytes;
  warm_up(compiled, w, x);
  const std::int64_t kept = memory_stats(device()).live_bytes - held;
  INFO(compiled);
  CHECK((kept == 0 || device().is_cuda()));
  CHECK(kept + peak_of([&] { compiled(w, x); }) <= peak_of([&] { step(w, x); }));
}

TEST_CASE("a long chain of scalars is one loop", "[compile]") {
  const auto decay = [](const Tensor& rate) {
    Tensor y = ones_like(rate);
    for (int i = 0; i < 30'000; ++i) y = y - 1e-4 * rate * y;
    return grad(y, {rate})[0];
  };
  const auto compiled = compile(decay);
  const auto rate = [](double value) {
    return tensor<double>({value}, {}, {.requires_grad = true});
  };
  for (int trace = 0; trace < 2; ++trace) compiled(rate(1));
  CHECK_THAT(compiled(rate(0.5)), equals(decay(rate(0.5))));
  CHECK_THAT(to_string(compiled), mentions({"1 replays", "run as 2 steps"}));
}

TEST_CASE("shapes that never repeat are soon not traced, and push out no plan", "[compile]") {
  const auto compiled = compile([](const Tensor& x) { return x + 1; });
  warm_up(compiled, normal({1}));
  for (std::int64_t size = 2; size < 500; ++size) compiled(empty({size}, {.device = device()}));
  const CompileStats before = compiled.stats();
  CHECK(before.traces < 25);
  CHECK_THAT(to_string(compiled), mentions({"too few traces"}));
  compiled(normal({1}));
  CHECK(compiled.stats().replays == before.replays + 1);
  warm_up(compiled, normal({7, 7}));
}

TEST_CASE("the cache of plans is bounded", "[compile]") {
  const auto compiled = compile([](const Tensor& x) { return x + 1; });
  for (std::int64_t size = 1; size <= 50; ++size) {
    const Tensor x = zeros({size});
    for (int call = 0; call < 30; ++call) compiled(x);
  }
  CHECK(compiled.stats().plans <= 32);
  CHECK(compiled.stats().eager_calls == 0);
}

TEST_CASE("the profiler sees a replay's steps", "[compile]") {
  const auto compiled = compile([](const Tensor& x) { return cumsum(exp(x) + 1, 0); });
  const Tensor x = normal({wide});
  warm_up(compiled, x);
  Profiler profiler;
  compiled(x);
  CHECK_THAT(profiler.stop().table(),
             device().is_cpu() ? mentions({"fused(exp, add)", "cumsum"}) : mentions({"graph"}));
  CHECK(compiled.stats().replays == 3);
}

}  // namespace
}  // namespace spool::test
