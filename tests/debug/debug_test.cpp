#include <algorithm>
#include <atomic>
#include <nlohmann/json.hpp>
#include <thread>

#include <spool/autograd/custom_op.h>
#include <spool/autograd/hooks.h>
#include <spool/autograd/recompute.h>
#include <spool/core/stream.h>
#include <spool/debug/anomaly.h>
#include <spool/debug/graphviz.h>
#include <spool/debug/profiler.h>
#include <spool/ops/cholesky/cholesky.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/conv/conv.h>
#include <spool/ops/ctc/ctc.h>
#include <spool/ops/elementwise/activation.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/index.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/norm/norm.h>
#include <spool/ops/pool/pool.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/softmax/softmax.h>
#include <spool/ops/sparse/sparse.h>

#include "io/scratch.h"
#include "support/testing.h"

namespace spool::test {
namespace {

using testing::passes;

Tensor parameter(const Shape& shape) { return normal(shape).set_requires_grad(true); }

Tensor identity(const std::string& name, const Tensor& x, double slope = 1) {
  return custom_op(
      name, {x}, [](Context&, const Tensors& in) { return in[0] * 1; },
      [slope](Context&, const Tensor& gradient) { return Tensors{gradient * slope}; });
}

TEST_CASE("anomaly mode names the first op to give NaN, recorded or not") {
  const Tensor x = values({1, 2, 3, -4, 5, -6}, {2, 3});
  {
    const AnomalyMode checked;
    CHECK_THROWS_AS(log(x), Anomaly);
    CHECK_THROWS_WITH(sum(exp(log(x * 2))),
                      mentions({"NaN in the result of log", "2 of the 6", "float64 [2, 3]",
                                "first at [1, 0]", "input 0 is float64 [2, 3] from -12 to 10"}));
    CHECK_THROWS_WITH(sqrt(astype(transpose(x), DType::float16)),
                      mentions({"sqrt", "first at [0, 1]"}));
    CHECK_THROWS_WITH(sqrt(leaf({-1})), mentions({"result of sqrt"}));
    CHECK_THROWS_WITH(x * values({nan}), mentions({"input 1 is float64 [1] and already held NaN"}));
    CHECK_THROWS_WITH(values({inf}) -= inf, mentions({"operator-="}));
    CHECK_THROWS_WITH(values({0}, DType::complex64) * inf, mentions({"multiply", "complex64"}));
    {
      const AnomalyMode unchecked({.enabled = false});
      CHECK(any(isnan(log(x))).item<bool>());
    }
    CHECK_THROWS_AS(log(x), Anomaly);
    bool is_nan_elsewhere = false;
    std::thread([&] { is_nan_elsewhere = any(isnan(log(x))).item<bool>(); }).join();
    CHECK(is_nan_elsewhere);
  }
  CHECK_NOTHROW(log(x));
}

TEST_CASE("anomaly mode and the profiler know an op by the name that the user called") {
  const Tensor row = values({inf, -inf}, {1, 2});
  const Tensor image = reshape(row, {1, 1, 2});
  const Tensor label = values({0}, DType::int64);
  const Tensor one = values({1}, DType::int64);
  const std::pair<std::string, std::function<Tensor()>> calls[] = {
      {"sum", [&] { return sum(row); }},
      {"mean", [&] { return mean(row); }},
      {"cumsum", [&] { return cumsum(row, 1); }},
      {"stddev", [&] { return stddev(row); }},
      {"matmul", [&] { return matmul(row, ones_like(transpose(row))); }},
      {"linear", [&] { return linear(row, ones_like(row), {}); }},
      {"softmax", [&] { return softmax(row, 1); }},
      {"cross_entropy", [&] { return cross_entropy(row, label); }},
      {"avg_pool", [&] { return avg_pool(image, {.kernel = 2}); }},
      {"conv", [&] { return conv(image, ones_like(image), {}); }},
      {"layer_norm", [&] { return layer_norm(row, {}, {}); }},
      {"batch_norm", [&] { return batch_norm(image, {}, {}, {}, {}); }},
      {"mse_loss", [&] { return mse_loss(row, row); }},
      {"index_add", [&] { return index_add(row, label, -row, 0); }},
      {"ctc_loss", [&] { return ctc_loss(image, reshape(one, {1, 1}), one, one); }},
      {"matmul", [&] { return matmul(csr_from_dense(row), values({1, 1})); }},
      {"softmax", [&] { return softmax(csr_from_dense(row)).values(); }},
      {"triangular_solve", [&] { return triangular_solve(values({0}, {1, 1}), values({0})); }},
      {"dropout", [&] { return dropout(row, 1); }},
      {"mine", [&] { return identity("mine", values({nan})); }},
  };
  for (const auto& [name, call] : calls) {
    Profiler profiler;
    call();
    CHECK(profiler.stop().events.back().name == name);
    const AnomalyMode checked;
    CHECK_THROWS_WITH(call(), mentions({"NaN in the result of " + name + ":"}));
  }
}

TEST_CASE("anomaly mode names the derivative that gave NaN, and changes no leaf") {
  const Tensor x = leaf({0, 0});
  const Tensor w = leaf({3});
  const AnomalyMode checked;
  CHECK_THROWS_WITH(backward(sqrt(sum(square(x))) * w),
                    mentions({"NaN", "backward of square", "input 0, a leaf"}));
  CHECK_FALSE(w.has_grad());
  {
    const AnomalyMode stricter({.infinities = true});
    CHECK_THROWS_WITH(backward(sqrt(sum(square(x)))),
                      mentions({"an infinity", "backward of sqrt", "sum(square(a leaf))"}));
    CHECK_THROWS_WITH(astype(w * 1e6, DType::float16), mentions({"an infinity", "astype"}));
  }
  CHECK_THROWS_WITH(backward(identity("mine", w, nan)), mentions({"backward of mine"}));
  CHECK_THROWS_WITH(backward(identity("up", w, inf) + identity("down", w, -inf)),
                    mentions({"sum of earlier gradients"}));
  CHECK_THROWS_WITH(backward(w * 2, {.seed = values({nan})}), mentions({"seed of backward"}));
  CHECK_THROWS_WITH(backward(recompute([](const Tensor& v) { return sqrt(sum(square(v))); }, x)),
                    mentions({"backward of square"}));
}

TEST_CASE("anomaly mode passes sound work, and leaves its results alone") {
  const Tensor table = parameter({5, 3});
  const auto gradient = [&] {
    const Tensor rows = gather(table, values({1, 1, 4}, DType::int64), {.sparse_grad = true});
    const Tensor masked = where(rows > 0, rows, -inf);
    table.zero_grad();
    backward(logsumexp(masked) + norm(rows * 0) + sum(slice(rows, 0, 0, 0)));
    CHECK(table.has_sparse_grad());
    return table.grad();
  };
  const Tensor expected = gradient();
  const AnomalyMode checked;
  CHECK_THAT(gradient(), equals(expected));
}

ProfileRow row_named(const Profile& profile, const std::string& name) {
  const std::vector<ProfileRow> rows = profile.rows();
  const auto row = std::ranges::find(rows, name, &ProfileRow::name);
  return row != rows.end() ? *row : ProfileRow();
}

TEST_CASE("a profile counts the calls and memory of each op and range") {
  const Tensor x = parameter({100, 10});
  constexpr std::int64_t bytes = 8000;
  const ProfileRange before_the_start("early");
  Profiler profiler;
  for (int step = 0; step < 3; ++step) {
    const ProfileRange range("step");
    backward(sum(tanh(x)));
  }
  {
    const ProfileRange range("temporaries");
    const NoGrad unrecorded;
    for (int i = 0; i < 4; ++i) exp(exp(x));
  }
  const Profile profile = profiler.stop();
  tanh(x);

  CHECK(row_named(profile, "tanh").calls == 3);
  CHECK(row_named(profile, "tanh").allocated_bytes == 3 * bytes);
  CHECK(row_named(profile, "tanh").peak_bytes == bytes);
  CHECK(row_named(profile, "tanh backward").calls == 3);
  CHECK(row_named(profile, "exp").calls == 8);
  CHECK(row_named(profile, "early").calls == 0);
  CHECK(row_named(profile, "step").is_range);
  CHECK(row_named(profile, "step").seconds >= row_named(profile, "tanh").seconds);
  CHECK(row_named(profile, "temporaries").allocated_bytes == 8 * bytes);
  CHECK(row_named(profile, "temporaries").peak_bytes == 2 * bytes);
  CHECK(profile.events.back().live_bytes == memory_stats(device()).live_bytes + 2 * bytes);
  CHECK(profile.events.back().device == device());
  CHECK_THAT(profile.table(), mentions({"calls", "tanh backward", "24.0 kB", "\nrange", "in all"}));
  CHECK((profile.table().find("GPU time") != std::string::npos) == device().is_cuda());

  CHECK_THROWS_WITH(profiler.stop(), mentions({"already stopped"}));
  const Profiler next;
  CHECK_THROWS_WITH(Profiler(), mentions({"another profiler"}));
}

TEST_CASE("a profile follows threads and streams, and survives errors") {
  const Tensor x = normal({50});
  synchronize(device());
  const Stream side = Stream::create(device());
  Profiler profiler;
  CHECK_THROWS(matmul(x, normal({3})));
  std::thread([&] {
    const StreamGuard guard(side);
    sin(x);
  }).join();
  cos(x);
  const Profile profile = profiler.stop();
  const ProfileEvent& other = profile.events.end()[-2];
  CHECK(other.name == "sin");
  CHECK(other.thread == 1);
  CHECK(other.stream == (device().is_cuda() ? side.id() : 0));
  CHECK(profile.events.back().name == "cos");
  CHECK(profile.events.back().thread == 0);
}

TEST_CASE("profilers may start and stop while another thread runs ops") {
  std::atomic<bool> is_done = false;
  std::thread worker([&] {
    while (!is_done) {
      const ProfileRange range("work");
      exp(ones({4}));
    }
  });
  std::int64_t seen = 0;
  double earliest = 0;
  while (seen < 100) {
    Profiler profiler;
    std::this_thread::yield();
    for (const ProfileEvent& event : profiler.stop().events) {
      earliest = std::min(earliest, event.start);
      ++seen;
    }
  }
  is_done = true;
  worker.join();
  CHECK(earliest == 0);
}

TEST_CASE("a Chrome trace is JSON, whatever the names") {
  const std::string name = "a \"quoted\\\" \n name";
  Profiler profiler;
  {
    const ProfileRange range("not UTF-8: \xff");
    identity(name, normal({3}));
  }
  const Profile profile = profiler.stop();
  const Scratch scratch;
  profile.save_chrome_trace(scratch.path("trace.json"));

  const auto trace = nlohmann::json::parse(bytes_of(scratch.path("trace.json")));
  std::vector<double> starts;
  for (const auto& event : trace.at("traceEvents")) {
    if (event.at("ph") == "X" && event.at("name") == name) starts.push_back(event.at("ts"));
  }
  REQUIRE(starts.size() == (device().is_cuda() ? 2 : 1));
  CHECK(std::abs(starts[0] - 1e6 * profile.events.back().start) < 1e-3);
  CHECK_THROWS_AS(profile.save_chrome_trace(scratch.path("no/such/folder")), FileError);

  Profiler().stop().save_chrome_trace(scratch.path("empty.json"));
  CHECK(nlohmann::json::parse(bytes_of(scratch.path("empty.json"))).at("traceEvents").empty());
}

TEST_CASE("the tape as Graphviz has each node once, and an arrow for each use") {
  const Tensor w = ones({2}, {.requires_grad = true});
  const Tensor h = identity("say \"hi\\\" &lt;", w);
  const Tensor y = sum(h * h + ones({2}) * ones({1}, {.requires_grad = true}));
  backward(y);
  CHECK(to_graphviz(y, {{"weight", w}, {"hidden", h}}) == R"(digraph tape {
  node [shape=box];
  edge [fontsize=10];
  output0 [shape=plaintext, label="output 0"];
  n0 -> output0 [label="float32 []"];
  n0 [label="sum"];
  n1 -> n0 [label="float32 [2]"];
  n1 [label="add"];
  n2 -> n1 [label="float32 [2]"];
  n3 -> n1 [label="float32 [2]"];
  n2 [label="multiply"];
  n4 -> n2 [label="hidden\nfloat32 [2]"];
  n4 -> n2 [label="hidden\nfloat32 [2]"];
  n3 [label="multiply"];
  n5 -> n3 [label="float32 [1]"];
  n4 [label="say \"hi\\\" &amp;lt;"];
  n6 -> n4 [label="float32 [2]"];
  n5 [shape=ellipse, label="leaf"];
  n6 [shape=ellipse, label="weight"];
}
)");
  CHECK_THROWS_WITH(to_graphviz({y, ones({1})}), mentions({"output 1 has no graph"}));

  Tensor chain = w;
  for (int i = 0; i < 100'000; ++i) chain = -chain;
  CHECK(to_graphviz(chain).find("n100000 [shape=ellipse") != std::string::npos);
}

TEST_CASE("recompute gives the same bits as a direct call, with dropout") {
  const Tensor x = parameter({6, 5});
  const Tensor w = parameter({5, 5});
  const auto block = [&](const Tensor& h) { return h + dropout(tanh(matmul(h, w)), 0.5); };
  const auto run = [&](const auto& call) {
    manual_seed(7);
    const Tensor y = call(call(dropout(x, 0.2)));
    Tensors results = grad(sum(y * randn_like(y)), {x, w});
    results.insert(results.end(), {y, normal({3})});
    return results;
  };
  const Tensors expected = run(block);
  const auto once = [&](const Tensor& h) { return recompute(block, h); };
  const auto nested = [&](const Tensor& h) { return recompute(once, h); };
  for (const Tensors& actual : {run(once), run(nested)}) {
    for (std::size_t i = 0; i < actual.size(); ++i) CHECK_THAT(actual[i], equals(expected[i]));
  }
}

TEST_CASE("recompute replays its draws though another thread drew between them") {
  const Tensor x = ones({64}, {.device = device(), .requires_grad = true});
  const Tensor y = recompute(
      [](const Tensor& h) {
        if (!is_recomputing()) std::thread([] { rand({1}); }).join();
        return dropout(h, 0.5);
      },
      x);
  CHECK_THAT(grad(sum(y), {x})[0], equals(y));
}

TEST_CASE("recompute updates batch_norm's running statistics once") {
  const Tensor x = parameter({4, 3});
  const auto run = [&](bool is_recomputed) {
    const Tensor mean = values({0, 0, 0});
    const Tensor variance = values({1, 1, 1});
    const auto layer = [&](const Tensor& h) {
      return exp(batch_norm(h, {}, {}, mean, variance, {.training = true}));
    };
    return Tensors{grad(sum(is_recomputed ? recompute(layer, x) : layer(x)), {x})[0], mean,
                   variance};
  };
  const Tensors expected = run(false);
  const Tensors actual = run(true);
  for (std::size_t i = 0; i < actual.size(); ++i) CHECK_THAT(actual[i], equals(expected[i]));
}

TEST_CASE("recompute keeps only its inputs") {
  const Tensor x = parameter({1000});
  constexpr std::int64_t bytes = 8000;
  const auto deep = [](Tensor h) {
    for (int i = 0; i < 10; ++i) h = tanh(h);
    return h;
  };
  const std::int64_t before = memory_stats(device()).live_bytes;
  reset_peak_memory(device());
  {
    Tensor y = x;
    for (int i = 0; i < 10; ++i) y = recompute(deep, y);
    CHECK(memory_stats(device()).live_bytes - before == 10 * bytes);
    grad(sum(y), {x});
    CHECK(memory_stats(device()).peak_bytes - before < 25 * bytes);
  }
  CHECK(memory_stats(device()).live_bytes == before);
}

TEST_CASE("recompute has every order, for inputs, captures and several results") {
  const auto function = [](const Tensors& in) {
    const Tensor captured = sin(in[1]);  // It depends on another capture.
    const auto segment = [captured, w = in[1]](const Tensor& a, const Tensor& b) {
      const Tensors halves = split(dropout(a * b * captured, 0.3) * w, {2, 2}, 0);
      return Tensors{exp(halves[0]), argmax(a), halves[1], b, cos(a), halves[1]};
    };
    const Tensors out = recompute(segment, in[0], in[0]);
    return sum(out[0] * out[2] * out[5]) * out[3] * captured;
  };
  CHECK_THAT(gradcheck(function, {normal({4}), normal({4})}, {.order = 3}), passes());
}

TEST_CASE("captures of recompute keep hooks and row-sparse gradients") {
  const Tensor table = parameter({5, 2});
  const Tensor w = leaf({2});
  int hook_calls = 0;
  register_hook(w, [&](const Tensor&) { ++hook_calls; });
  int calls = 0;
  const auto segment = [&](const Tensor& rows) {
    ++calls;
    const Tensor local = leaf({1});
    return sum(gather(table, rows, {.sparse_grad = true})) * w * local;
  };
  const Tensor rows = values({3}, DType::int64);
  const Tensor y = recompute(segment, rows) + w;
  backward(y, {.retain_graph = true});
  CHECK(hook_calls == 1);
  CHECK_THAT(table.sparse_grad().values, equals(values({2, 2}, {1, 2})));
  backward(y);
  CHECK(calls == 3);
  CHECK_THROWS_WITH(backward(y), mentions({"recompute", "retain_graph"}));

  const NoGrad unrecorded;
  CHECK_FALSE(recompute(segment, rows).requires_grad());
}

TEST_CASE("recompute refuses to replay what has changed") {
  const Tensor x = leaf({1, 2});
  Tensor bias = leaf({3, 4});
  const auto segment = [&](const Tensor& h) { return tanh(h + bias); };
  const auto change = [](const Tensor& t) {
    const NoGrad unrecorded;
    t += 1;
  };
  Tensor y = sum(recompute(segment, x));
  change(bias);
  CHECK_THROWS_WITH(backward(y), mentions({"recompute", "changed in place"}));

  y = sum(recompute([&](const Tensor& h) { return recompute(segment, h); }, x));
  change(bias);
  CHECK_THROWS_WITH(backward(y), mentions({"recompute", "changed in place"}));

  y = sum(recompute(segment, x));
  change(x);
  CHECK_THROWS_WITH(backward(y), mentions({"recompute", "changed in place"}));

  bias = bias * 2;
  y = sum(recompute(segment, x));
  bias = bias * 2;
  CHECK_THROWS_WITH(backward(y), mentions({"recompute", "other tensors"}));

  y = sum(recompute([](const Tensor& h) { return is_recomputing() ? sum(h) : -h; }, x));
  CHECK_THROWS_WITH(backward(y), mentions({"recompute", "other shapes"}));
  CHECK_FALSE(x.has_grad());
  CHECK_FALSE(is_recomputing());
}

TEST_CASE("recompute refuses to replay with another constant, number, index or mode") {
  // With a weight of 0, most of these changes leave the result as it was.
  const Tensor w = leaf({0, 0});
  const Tensor x = values({1, 2});
  Tensor mask;
  double scale = 0;
  std::int64_t position = 0;
  const auto set = [&](double value) {
    mask = values({value, 0});
    scale = value;
    position = static_cast<std::int64_t>(value);
  };
  const std::function<Tensor()> segments[] = {[&] { return w * mask; },
                                              [&] { return w * (mask + x); },
                                              [&] { return where(mask > 0, w, 0); },
                                              [&] { return gather(w, astype(mask, DType::int64)); },
                                              [&] { return w * scale; },
                                              [&] { return scale > 0 ? sin(w) : -w; },
                                              [&] { return select(w + x, 0, position); }};
  for (const auto& segment : segments) {
    for (const bool is_nested : {false, true}) {
      const auto record = [&] {
        set(1);
        return sum(is_nested ? recompute([&] { return -recompute(segment); }) : recompute(segment));
      };
      const Tensor unchanged = record();
      set(1);
      CHECK_NOTHROW(grad(unchanged, {w}));
      const Tensor changed = record();
      set(0);
      CHECK_THROWS_WITH(grad(changed, {w}), mentions({"recompute", "called it again"}));
    }
  }

  const Tensor batch = normal({8, 2}).set_requires_grad(true);
  const Tensor mean = values({0, 0});
  const Tensor variance = values({1, 1});
  bool training = true;
  const Tensor y =
      recompute([&] { return batch_norm(batch, {}, {}, mean, variance, {.training = training}); });
  training = false;
  CHECK_THROWS_WITH(backward(sum(y)), mentions({"recompute", "another mode"}));
}

}  // namespace
}  // namespace spool::test
