#include <fmt/format.h>

#include <cmath>
#include <map>
#include <memory>

#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using Optimizer = std::unique_ptr<optim::Optimizer>;

struct Recipe {
  std::string name;
  std::function<Optimizer(const Tensors&)> make;
  /// Where PyTorch gets to in four steps on w sin(w), from 1 and from -2.
  std::vector<double> reached;
};

template <class Kind, class Options>
std::function<Optimizer(const Tensors&)> maker(const Options& options) {
  return [options](const Tensors& weights) { return std::make_unique<Kind>(weights, options); };
}

std::vector<Recipe> recipes() {
  using namespace optim;
  return {
      {"Sgd", maker<Sgd>(SgdOptions{.learning_rate = 0.1}), {0.501621404470, -1.954774029655}},
      {"Sgd with momentum and decay",
       maker<Sgd>(SgdOptions{.learning_rate = 0.1, .momentum = 0.9, .weight_decay = 0.2}),
       {-0.192935057026, -1.404285765849}},
      {"Nesterov",
       maker<Sgd>(SgdOptions{.learning_rate = 0.1, .momentum = 0.8, .nesterov = true}),
       {-0.080694414016, -1.844670777377}},
      {"Adam", maker<Adam>(AdamOptions{.learning_rate = 0.1}), {0.601274747025, -1.629784944103}},
      {"Adam with every option",
       maker<Adam>(AdamOptions{
           .learning_rate = 0.1, .beta1 = 0.7, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.2}),
       {0.605759194324, -1.600328555017}},
      {"AdamW",
       maker<AdamW>(AdamWOptions{.learning_rate = 0.1}),
       {0.597902973599, -1.622639587465}},
      {"AdamW with every option",
       maker<AdamW>(AdamWOptions{
           .learning_rate = 0.1, .beta1 = 0.7, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.2}),
       {0.540703849389, -1.486564666021}}};
}

void set_gradient(const Tensor& weight, const Tensor& gradient) {
  weight.zero_grad();
  backward(weight, {.seed = astype(to(gradient, weight.device()), weight.dtype())});
}

/// Steps down w sin(w), whose slope is worked out on the host.
void descend(optim::Optimizer& optimizer, const Tensors& weights, int steps) {
  for (int step = 0; step < steps; ++step) {
    for (const Tensor& weight : weights) {
      std::vector<double> slopes = weight.to_vector<double>();
      for (double& w : slopes) w = std::sin(w) + w * std::cos(w);
      set_gradient(weight, tensor(slopes, weight.shape()));
    }
    optimizer.step();
  }
}

/// The two values, over and over.
Tensor alternating(const std::vector<double>& pair, const Shape& shape, DType dtype) {
  std::vector<double> elements(shape.numel());
  for (std::size_t i = 0; i < elements.size(); ++i) elements[i] = pair[i % 2];
  return values(elements, shape, dtype);
}

Tensor start(const Shape& shape, DType dtype = DType::float64) {
  return alternating({1, -2}, shape, dtype).set_requires_grad(true);
}

void check_reached(const Recipe& recipe, const Tensors& weights) {
  descend(*recipe.make(weights), weights, 4);
  for (const Tensor& w : weights) {
    // Each of the four steps rounds the weight.
    const double tolerance = w.dtype() == DType::float64   ? 1e-11
                             : w.dtype() == DType::float32 ? 1e-6
                             : w.dtype() == DType::float16 ? 2e-3
                                                           : 2e-2;
    CAPTURE(recipe.name, w.shape(), w.strides());
    CHECK_THAT(w, close_to(alternating(recipe.reached, w.shape(), w.dtype()), tolerance));
  }
}

/// What the function of optim_reference.py that gives this name found.
Tensor pytorch(const std::string& name) {
  static const std::map<std::string, std::vector<double>> results{
#include "train/optim_reference.inc"
  };
  return values(results.at(name));
}

Tensor wave(std::int64_t count, double phase) {
  const Tensor angles = arange(count, {.dtype = DType::float64, .device = device()}) + phase;
  return (2 * sin(angles)).set_requires_grad(true);
}

Tensor bumps(const Tensor& w) { return sum(w * sin(w)); }

Tensor rows_of(const Tensor& table, const std::vector<double>& rows) {
  return gather(table, values(rows, DType::int64), {.sparse_grad = true});
}

TEST_CASE("optimisers take PyTorch's steps, for any mix of dtypes, sizes, views and devices") {
  for (const Recipe& recipe : recipes()) {
    Tensors weights{to(alternating({1, -2}, {5}, DType::float32), Device::cpu())};
    for (const DType dtype : {DType::float64, DType::float16, DType::float32, DType::bfloat16}) {
      for (const Shape& shape : {Shape(), Shape{0, 2}, Shape{37}, Shape{3, 701}}) {
        weights.push_back(alternating({1, -2}, shape, dtype));
      }
      weights.push_back(scrambled(alternating({1, -2}, {3, 4}, dtype)));
      weights.push_back(slice(alternating({-2, 1}, {1100}, dtype), 0, 1));  // Not aligned.
    }
    for (const Tensor& weight : weights) weight.set_requires_grad(true);
    check_reached(recipe, weights);
  }
}

TEST_CASE("a step covers hundreds of parameters, and those that threads share") {
  Tensors weights;
  for (int i = 0; i < 300; ++i) weights.push_back(start({i == 20 ? 70001 : 1 + i % 7}));
  check_reached(recipes()[3], weights);
}

TEST_CASE("the parts of a complex parameter are stepped as two reals") {
  for (const Recipe& recipe : recipes()) {
    const Tensor z = normal({9}, DType::complex128).set_requires_grad(true);
    const Tensors parts{clone(real(detach(z))).set_requires_grad(true),
                        clone(imag(detach(z))).set_requires_grad(true)};
    const Optimizer optimizer = recipe.make({z, parts[0], parts[1]});
    for (int step = 0; step < 2; ++step) {
      const Tensor gradient = normal({9}, DType::complex128);
      set_gradient(z, gradient);
      set_gradient(parts[0], real(gradient));
      set_gradient(parts[1], imag(gradient));
      optimizer->step();
    }
    CHECK_THAT(real(z), close_to(parts[0], 1e-14));
    CHECK_THAT(imag(z), close_to(parts[1], 1e-14));
  }
}

TEST_CASE("a parameter with no gradient stands still, and counts its own steps") {
  for (const Recipe& recipe : recipes()) {
    CAPTURE(recipe.name);
    const Tensor early = start({2});
    const Tensor late = start({2});
    const Optimizer optimizer = recipe.make({early, late, early});
    descend(*optimizer, {early}, 2);
    CHECK_THAT(late, equals(start({2})));
    descend(*optimizer, {early, late}, 2);
    optimizer->zero_grad();
    CHECK(!early.has_grad());
    descend(*optimizer, {late}, 2);
    CHECK_THAT(early, close_to(values(recipe.reached), 1e-11));
    CHECK_THAT(late, close_to(values(recipe.reached), 1e-11));
    CHECK(optimizer->step_count() == 6);
  }
}

TEST_CASE("a step takes row-sparse gradients, and spreads no infinity or NaN") {
  const Tensor table = leaf({1, inf, 3, 4});
  optim::Sgd sgd({table}, {.learning_rate = 0.5});
  const Tensor rows = gather(table, values({2, 2, 0}, DType::int64), {.sparse_grad = true});
  backward(rows, {.seed = values({1, 1, nan})});
  sgd.step();
  CHECK_THAT(table, equals(values({nan, inf, 2, 4})));
}

TEST_CASE("groups have their own options, and inherit the rest") {
  const auto check = [](const std::string& name, const auto& make, const auto& add_last) {
    const Tensors w{wave(3, 1), wave(3, 2), wave(3, 3)};
    auto optimizer = make(Tensors{w[0], w[1]});  // The second moves on to group 1.
    CHECK(optimizer.add_group({w[1], w[1]}, {.learning_rate = 0.05, .weight_decay = 0}) == 1);
    add_last(optimizer, w[2]);
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      backward(bumps(concat(w)));
      optimizer.step();
    }
    CHECK_THAT(concat(w), close_to(pytorch("groups " + name), 1e-11));
  };
  using namespace optim;
  const Schedule rate = exponential_decay(0.1, 0.5);
  const auto with_betas = [](auto& adam, const Tensor& w) {
    adam.add_group({w}, {.beta1 = 0.7, .beta2 = 0.9});
  };
  const auto sgd = [&](const Tensors& w) {
    return Sgd(w, {.learning_rate = rate, .weight_decay = 0.2});
  };
  const auto adam = [&](const Tensors& w) {
    return Adam(w, {.learning_rate = rate, .eps = 0.01, .weight_decay = 0.2});
  };
  const auto adam_w = [&](const Tensors& w) {
    return AdamW(w, {.learning_rate = rate, .eps = 0.01, .weight_decay = 0.2});
  };
  check("Sgd", sgd,
        [](Sgd& s, const Tensor& w) { s.add_group({w}, {.momentum = 0.8, .nesterov = true}); });
  check("Adam", adam, with_betas);
  check("AdamW", adam_w, with_betas);
}

TEST_CASE("a rate that was fixed by hand is part of the state") {
  const Tensors w{leaf({1}), leaf({2})};
  optim::Sgd sgd({w[0]}, {.learning_rate = optim::exponential_decay(1, 0.5)});
  sgd.add_group({w[1]});
  sgd.step();
  sgd.set_learning_rate(3, 1);
  const TensorMap state = sgd.state();
  sgd.set_learning_rate(7);
  sgd.load_state(state);
  CHECK(sgd.learning_rate(0) == 0.5);
  CHECK(sgd.learning_rate(1) == 3);
}

TEST_CASE("row-sparse steps are PyTorch's") {
  using namespace optim;
  const std::map<std::string, std::function<test::Optimizer(const Tensors&)>> kinds{
      {"Sgd", maker<Sgd>(SgdOptions{.learning_rate = 0.1})},
      {"momentum", maker<Sgd>(SgdOptions{.learning_rate = 0.1, .momentum = 0.9})},
      {"SparseAdam", maker<SparseAdam>(AdamOptions{.learning_rate = 0.1, .eps = 0.01})}};
  const std::vector<std::vector<double>> lookups{{4, 1, 4, 4}, {0}, {}, {1, 0, 1}, {5, 4}};
  for (const auto& [name, make] : kinds) {
    const Tensor table = clone(reshape(detach(wave(12, 1)), {6, 2})).set_requires_grad(true);
    const auto optimizer = make({table});
    for (const std::vector<double>& rows : lookups) {
      optimizer->zero_grad();
      backward(bumps(rows_of(table, rows)));
      optimizer->step();
    }
    CHECK_THAT(flatten(table), close_to(pytorch("rows " + name), 1e-11));
  }
}

TEST_CASE("a step on rows is the dense step there, and leaves the others alone") {
  const DType dtype = GENERATE(DType::float32, DType::float16, DType::bfloat16, DType::complex128);
  const Shape shape = GENERATE(Shape{700}, Shape{700, 3, 7});
  const Tensor before = normal(shape, dtype);
  const Tensor sparse = scrambled(before).set_requires_grad(true);
  const Tensor dense = clone(before).set_requires_grad(true);
  const Tensor rows = 2 * randint(0, 350, {1800}, {.device = device()});
  const Tensor looked_up = gather(sparse, rows, {.sparse_grad = true});
  backward(looked_up, {.seed = normal(looked_up.shape(), dtype)});
  set_gradient(dense, sparse.grad());
  optim::SparseAdam({sparse, dense}, {.learning_rate = 0.1, .weight_decay = 0.5}).step();
  const double rounding = size_of(dtype) == 2 ? 1e-2 : 1e-6;
  CHECK_THAT(gather(sparse, rows), close_to(gather(dense, rows), rounding));
  CHECK_THAT(slice(sparse, 0, 1, 700, 2), equals(slice(before, 0, 1, 700, 2)));
}

TEST_CASE("clipping and stepping a row-sparse gradient never make it dense") {
  const Tensor table = zeros({100'000, 8}, {.device = device(), .requires_grad = true});
  backward(sum(rows_of(table, {7, 99'999, 7})));
  const auto live = memory_stats(device()).live_bytes;
  reset_peak_memory(device());
  optim::clip_grad_value({table}, 1.5);
  CHECK_THAT(optim::clip_grad_norm({table}, 5, {.p = 1}),
             close_to(values({20}, {}, DType::float32)));
  optim::Sgd({table}, {.learning_rate = 4}).step();
  CHECK(memory_stats(device()).peak_bytes < live + 100'000);
  CHECK_THAT(sum(rows_of(table, {7, 8, 99'999}), {.axes = 1}),
             close_to(values({-12, 0, -8}, DType::float32)));
}

TEST_CASE("clipping by norm is PyTorch's") {
  for (const double p : {2.0, 1.0, 3.5, inf}) {
    const Tensors w{wave(3, 1), wave(2, 5)};
    backward(bumps(concat(w)));
    const Tensor total = optim::clip_grad_norm({w[0], leaf({1}), w[1], w[0]}, 0.5, {.p = p});
    const Tensor clipped = concat({w[0].grad(), w[1].grad()});
    CHECK_THAT(concat({reshape(total, {1}), clipped}),
               close_to(pytorch(fmt::format("clip {}", p)), 1e-11));
    optim::clip_grad_norm(w, 0.6, {.p = p});
    CHECK_THAT(concat({w[0].grad(), w[1].grad()}), equals(clipped));
  }
}

TEST_CASE("clipping takes any mix of dtypes and devices") {
  const Tensor half = start({2}, DType::float16);
  const Tensor z = make_complex(values({0}), values({0})).set_requires_grad(true);
  const Tensor host = zeros({}, {.requires_grad = true});
  const Tensor none = start({0});
  set_gradient(half, values({6e4, 6e4}));
  set_gradient(z, make_complex(values({6e4}), values({-6e4})));
  set_gradient(host, values({9e4}, Shape()));
  set_gradient(none, none);
  CHECK_THAT(optim::clip_grad_norm({half, z, host, none}, 0.0025),
             close_to(values({15e4}, Shape())));
  CHECK_THAT(half.grad() * 1000, close_to(values({1, 1}, DType::float16), 1e-3));
  CHECK_THAT(host.grad() * 1000, close_to(values({1.5}, {}, DType::float32)));
  optim::clip_grad_value({z}, 5e-4);
  CHECK_THAT(z.grad(), equals(make_complex(values({5e-4}), values({-5e-4}))));

  set_gradient(half, values({inf, 1}));
  CHECK_THROWS_WITH(optim::clip_grad_norm({half}, 1, {.error_if_nonfinite = true}),
                    mentions({"clip_grad_norm", "is inf"}));
  CHECK_THAT(half.grad(), equals(values({inf, 1}, DType::float16)));
  CHECK(optim::clip_grad_norm({leaf({1})}, 1).item<double>() == 0);
}

TEST_CASE("a compiled step clips each gradient that it finds") {
  const Tensor w = leaf({0, 0, 0});
  optim::Sgd sgd({w}, {.learning_rate = 1});
  auto step = compile([](optim::Sgd& own, const Tensor& weights, const Tensor& slopes) {
    own.zero_grad();
    backward(sum(weights * slopes));
    optim::clip_grad_value({weights}, 2);
    own.step();
  });
  for (int i = 0; i < 7; ++i) step(sgd, w, values({1.0 * i, -0.25 * i, -9}));
  CHECK_THAT(detach(w), equals(values({-11, 5.25, 14})));
}

/// Where two steps lead, and how many evaluations they take. In between, the state is moved to a
/// new optimiser.
Tensor descend_valley(double phase, const optim::LbfgsOptions& options) {
  const Tensors w{wave(3, phase), wave(1, -phase)};
  double evaluations = 0;
  const auto evaluate = [&] {
    const Tensor x = concat(w);
    Tensor loss = bumps(2 * x) + sum(3 * square(slice(x, 0, 1) - square(slice(x, 0, 0, -1))));
    backward(loss);
    ++evaluations;
    return loss;
  };
  optim::Lbfgs first({w[0], w[1], w[0]}, options);
  first.step(evaluate);
  optim::Lbfgs second(w, options);
  second.load_state(first.state());
  second.step(evaluate);
  CHECK(second.step_count() == 2);
  return concat({w[0], w[1], values({evaluations})});
}

TEST_CASE("L-BFGS takes PyTorch's steps, with as many evaluations") {
  constexpr auto wolfe = optim::LineSearch::strong_wolfe;
  CHECK_THAT(descend_valley(1, {.learning_rate = 0.5, .max_iterations = 6, .history = 3}),
             close_to(pytorch("Lbfgs"), 1e-9));
  CHECK_THAT(descend_valley(1, {.max_iterations = 100, .line_search = wolfe}),
             close_to(pytorch("Lbfgs converged"), 1e-9));
  for (const double rate : {0.001, 1.0, 30.0}) {
    Tensors runs;
    for (int phase = 1; phase <= 6; ++phase) {
      runs.push_back(descend_valley(phase, {.learning_rate = rate,
                                            .max_iterations = 4,
                                            .max_evaluations = 11,
                                            .history = 3,
                                            .line_search = wolfe}));
    }
    CHECK_THAT(concat(runs), close_to(pytorch(fmt::format("Lbfgs {:g}", rate)), 1e-9));
  }
}

TEST_CASE("L-BFGS backs away from a NaN, and from an evaluation that throws") {
  const Tensor w = leaf({3});
  optim::Lbfgs lbfgs(
      {w},
      {.learning_rate = 20, .max_iterations = 50, .line_search = optim::LineSearch::strong_wolfe});
  const auto evaluate = [&] {
    Tensor loss = sum(w - log(w));
    backward(loss);
    return loss;
  };
  const auto refuse_negative = [&] {
    return w.item<double>() > 0 ? evaluate() : throw Error("negative");
  };
  CHECK_THROWS_WITH(lbfgs.step(refuse_negative), "negative");
  CHECK(w.item<double>() == 3);
  CHECK_THAT(lbfgs.step(evaluate), close_to(values({3 - std::log(3)}, Shape())));
  CHECK_THAT(w, close_to(values({1}), 1e-4));
}

TEST_CASE("L-BFGS takes complex and unused parameters, and follows a module that moves") {
  nn::Linear layer(3, 1);
  const Tensor z = zeros({2}, {.dtype = DType::complex64, .requires_grad = true});
  const Tensor target = randn({2}, {.dtype = DType::complex64});
  const Tensor bias = clone(detach(layer.bias));
  optim::Lbfgs lbfgs({layer.weight, layer.bias, z}, {.max_iterations = 3});
  const auto evaluate = [&] {
    Tensor loss =
        to(sum(square(layer.weight - 2)), Device::cpu()) + 3 * sum(square(abs(z - target)));
    backward(loss);
    return loss;
  };
  lbfgs.step(evaluate);
  layer.move_to(device());
  layer.cast_to(DType::float64);
  for (int step = 0; step < 4; ++step) lbfgs.step(evaluate);
  CHECK_THAT(layer.weight, close_to(values({2, 2, 2}, {1, 3}), 1e-4));
  CHECK_THAT(z, close_to(target, 1e-4));
  CHECK_THAT(astype(layer.bias, DType::float32), equals(bias));
}

TEST_CASE("a graph that saved a parameter refuses it after a step") {
  const Tensor w = leaf({1});
  optim::Sgd sgd({w});
  const Tensor loss = sum(w * w);
  backward(loss, {.retain_graph = true});
  sgd.step();
  CHECK_THROWS_AS(backward(loss), Error);
}

TEST_CASE("an optimiser's state is a copy, and one that does not fit changes nothing") {
  const Tensor w = start({2});
  optim::Adam adam({w}, {.learning_rate = 0.1});
  descend(adam, {w}, 2);
  TensorMap state = adam.state();
  state.at("0.exp_avg") += 1;
  state.at("0.step") -= 5;
  CHECK_THROWS_WITH(adam.load_state(state), mentions({"'0.step' is -3"}));
  CHECK_THROWS_WITH(adam.load_state(optim::Sgd({w}, {.momentum = 0.9}).state()),
                    mentions({"'0.exp_avg' is missing", "'0.momentum_buffer' is unexpected"}));
  CHECK(adam.load_state({}, {.strict = false}).missing.size() == 5);
  descend(adam, {w}, 2);
  CHECK_THAT(w, close_to(values(recipes()[3].reached), 1e-11));
}

TEST_CASE("the averages follow a module that moves") {
  nn::Linear layer(2, 1, {.bias = false});
  layer.load_state({{"weight", start({1, 2})}});
  const Recipe recipe = recipes()[3];
  const Optimizer adam = recipe.make(layer.parameters());
  descend(*adam, layer.parameters(), 2);
  layer.move_to(device());
  layer.cast_to(DType::float64);
  descend(*adam, layer.parameters(), 2);
  CHECK_THAT(layer.weight, close_to(values(recipe.reached, {1, 2})));
}

TEST_CASE("schedules give the rates that they promise") {
  const auto check = [](const optim::Schedule& schedule, const std::vector<double>& expected) {
    std::vector<double> rates(expected.size());
    for (int step = 0; step < std::ssize(rates); ++step) rates[step] = schedule(step);
    CHECK_THAT(values(rates), close_to(values(expected), 1e-9));
  };
  check(optim::step_decay(1, 2, 0.5), {1, 1, 0.5, 0.5, 0.25});
  check(optim::linear_warmup(4, optim::step_decay(2, 1, 0.5)), {0.5, 1, 1.5, 2, 2, 1});
  check(optim::linear_warmup(0, 3), {3, 3});
  // Until they end, these are the rates of PyTorch's CosineAnnealingLR and OneCycleLR.
  check(optim::cosine_decay(1, 4, 0.2), {1, 0.8828427125, 0.6, 0.3171572875, 0.2, 0.2});
  check(optim::one_cycle(1, 10), {0.04, 0.52, 1, 0.950484632, 0.8117456539, 0.6112620219,
                                  0.3887419781, 0.1882583461, 0.049519368, 4e-6, 4e-6});
  check(optim::one_cycle(1, 3, {.warmup_fraction = 1}), {0.04, 0.52, 1, 1});
}

TEST_CASE("schedules give PyTorch's rates") {
  using namespace optim;
  const std::map<std::string, Schedule> schedules{
      {"multi_step_decay", multi_step_decay(2, {5, 2, 5}, 0.5)},
      {"exponential_decay", exponential_decay(2, 0.9)},
      {"linear_decay", linear_decay(2, 6, 0.5)},
      {"polynomial_decay", polynomial_decay(2, 7, 1.5)},
      {"cosine_restarts", cosine_restarts(2, 4)},
      {"growing restarts", cosine_restarts(2, 2, {.growth = 3, .final_rate = 0.1})},
      {"linear_warmup", linear_warmup(4, cosine_decay(2, 8))}};
  for (const auto& [name, schedule] : schedules) {
    std::vector<double> rates(12);
    for (int step = 0; step < 12; ++step) rates[step] = schedule(step);
    CHECK_THAT(values(rates), close_to(pytorch(name), 1e-11));
  }
}

TEST_CASE("rates are cut on a plateau as in PyTorch, even if the run resumes at every report") {
  for (const bool maximize : {false, true}) {
    const optim::PlateauOptions options{.factor = 0.5,
                                        .patience = 1,
                                        .threshold = 0.1,
                                        .cooldown = 2,
                                        .min_rate = 0.2,
                                        .maximize = maximize};
    TensorMap sgd_state;
    TensorMap plateau_state;
    std::vector<double> rates;
    for (const double metric : {5., 4., 3.9, 6., nan, 2., 6.5, 7., 1., 1., 1., 9., 1., 1., 1.}) {
      optim::Sgd sgd({leaf({0})}, {.learning_rate = 2});
      sgd.add_group({leaf({0})}, {.learning_rate = 0.5});
      optim::ReduceOnPlateau plateau(sgd, options);
      sgd.load_state(sgd_state, {.strict = !rates.empty()});
      plateau.load_state(plateau_state, {.strict = !rates.empty()});
      plateau.step(metric);
      rates.insert(rates.end(), {sgd.learning_rate(0), sgd.learning_rate(1)});
      sgd_state = sgd.state();
      plateau_state = plateau.state();
    }
    CHECK_THAT(values(rates), equals(pytorch(maximize ? "plateau max" : "plateau min")));
  }
}

TEST_CASE("each step uses the rate of its number") {
  const Tensor w = leaf({0});
  optim::Sgd sgd({w}, {.learning_rate = [](std::int64_t step) { return 1 + 9. * step; }});
  set_gradient(w, values({-1}));
  sgd.step();
  CHECK(sgd.learning_rate() == 10);
  sgd.step();
  sgd.set_learning_rate(100);
  sgd.step();
  CHECK(w.item<double>() == 111);

  sgd.set_learning_rate([](std::int64_t) { return nan; });
  CHECK_THROWS_WITH(sgd.step(), mentions({"step 3", "nan"}));
  CHECK(w.item<double>() == 111);
}

TEST_CASE("optimisers and schedules refuse what they cannot use") {
  using namespace optim;
  const Tensor w = leaf({1});
  CHECK_THROWS_WITH(Sgd(Tensors()), mentions({"Sgd", "no parameters"}));
  CHECK_THROWS_WITH(Adam({w, Tensor()}), mentions({"Adam", "parameter 1", "unset"}));
  CHECK_THROWS_WITH(Adam({arange(3)}), mentions({"parameter 0", "int64"}));
  CHECK_THROWS_WITH(Adam({w * 2}), mentions({"parameter 0", "recorded op"}));
  CHECK_THROWS_WITH(Adam({broadcast_to(values({1}), {3})}), mentions({"broadcast"}));
  CHECK_THROWS_WITH(Sgd({w}, {.learning_rate = -1}), mentions({"learning rate", "-1"}));
  CHECK_THROWS_WITH(Sgd({w}, {.nesterov = true}), mentions({"nesterov", "momentum"}));
  CHECK_THROWS_WITH(Adam({w}, {.beta2 = 1}), mentions({"beta2 is 1"}));
  CHECK_THROWS_WITH(AdamW({w}, {.weight_decay = nan}), mentions({"AdamW", "weight_decay"}));
  CHECK_THROWS_WITH(cosine_decay(1, 0), mentions({"cosine_decay", "steps is 0"}));
  CHECK_THROWS_WITH(step_decay(1, 0, 0.5), mentions({"step_decay", "period is 0"}));
  CHECK_THROWS_WITH(one_cycle(1, 9, {.warmup_fraction = 2}), mentions({"warmup_fraction is 2"}));
  CHECK_THROWS_WITH(multi_step_decay(1, {3, -1}, 0.5), mentions({"milestone is -1"}));
  CHECK_THROWS_WITH(cosine_restarts(1, 5, {.growth = 0}), mentions({"growth is 0"}));

  Adam adam({w});
  CHECK_THROWS_WITH(adam.add_group({w}, {.beta1 = 2}), mentions({"Adam", "beta1 is 2"}));
  CHECK_THROWS_WITH(adam.add_group({w, w * 2}), mentions({"parameter 1", "recorded op"}));
  CHECK_THROWS_WITH(adam.set_learning_rate(1, 1), mentions({"group is 1", "0 to 0"}));
  CHECK_THROWS_WITH(ReduceOnPlateau(adam, {.factor = 1}), mentions({"factor is 1"}));
  CHECK_THROWS_WITH(clip_grad_norm({w}, -1), mentions({"clip_grad_norm", "max_norm is -1"}));
  CHECK_THROWS_WITH(clip_grad_norm({w}, 1, {.p = 0}), mentions({"p is 0"}));
  CHECK_THROWS_WITH(clip_grad_value({w}, nan), mentions({"clip_grad_value", "nan"}));
  CHECK_THROWS_WITH(Lbfgs({w}, {.history = 0}), mentions({"Lbfgs", "history is 0"}));
  CHECK_THROWS_WITH(Lbfgs({w}).step([&] { return sum(w); }), mentions({"call backward"}));
  CHECK_THROWS_WITH(Lbfgs({w}).step([] { return ones({2}); }), mentions({"shape [2]"}));
}

TEST_CASE("each of a thousand parameters may have a group of its own") {
  Tensors weights;
  while (weights.size() < 1000) weights.push_back(leaf({0}));
  optim::Sgd sgd(weights);
  for (int i = 999; i >= 0; --i) sgd.add_group({weights[i]}, {.learning_rate = i});
  backward(sum(concat(weights)));
  sgd.step();
  CHECK_THAT(concat(weights), equals(-arange(1000, {.dtype = DType::float64, .device = device()})));
}

TEST_CASE("two leaves in one memory, and an optimiser that was moved, are errors") {
  const Tensor w = leaf({1});
  const Tensor twin = detach(w).set_requires_grad(true);
  CHECK_THROWS_WITH(optim::Sgd({w, twin}), mentions({"0 and 1", "same memory"}));
  CHECK_THROWS_WITH(optim::Lbfgs({w, twin}), mentions({"0 and 1", "same memory"}));

  const auto first = std::make_unique<optim::Sgd>(Tensors{w});
  optim::ReduceOnPlateau plateau(*first);
  const optim::Sgd second = std::move(*first);
  CHECK_THROWS_WITH(plateau.step(1), mentions({"moved"}));
}

}  // namespace
}  // namespace spool::test
