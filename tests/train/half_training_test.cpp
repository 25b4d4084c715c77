// Training with 16-bit weights: master weights, running statistics, and the files that hold them.
#include <memory>

#include <spool/spool.h>

#include "io/scratch.h"
#include "support/testing.h"
#include "train/stored_half_run.h"

namespace spool::test {
namespace {

using Optimizer = std::unique_ptr<optim::Optimizer>;

DType each_half() { return GENERATE(DType::float16, DType::bfloat16); }

/// Each takes steps of about 1e-4, under half the spacing of either type near 1.
Optimizer each_optimizer(int kind, const Tensor& w) {
  using namespace optim;
  const Tensors all{w};
  switch (kind) {
    case 0: return std::make_unique<Sgd>(all, SgdOptions{.learning_rate = 1e-4});
    case 1:
      return std::make_unique<Sgd>(
          all, SgdOptions{.learning_rate = 2e-5, .momentum = 0.8, .weight_decay = 0.1});
    case 2: return std::make_unique<Adam>(all, AdamOptions{.learning_rate = 1e-4});
    case 3:
      return std::make_unique<AdamW>(all, AdamWOptions{.learning_rate = 1e-4, .weight_decay = 0.5});
    default: return std::make_unique<SparseAdam>(all, AdamOptions{.learning_rate = 1e-4});
  }
}
constexpr int optimizer_kinds = 5;

Tensor weights(const Shape& shape, DType dtype) {
  return ones(shape, {.dtype = dtype, .device = device(), .requires_grad = true});
}

/// Steps on a gradient of 1: everywhere, or in the first row alone.
void descend(optim::Optimizer& optimizer, const Tensor& w, int steps, bool by_rows = false) {
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    const Tensor read = by_rows ? gather(w, values({0}, DType::int64), {.sparse_grad = true}) : w;
    backward(read, {.seed = ones_like(read)});
    optimizer.step();
  }
}

void check_same(const TensorMap& actual, const TensorMap& expected) {
  REQUIRE(actual.size() == expected.size());
  for (const auto& [name, tensor] : expected) {
    CAPTURE(name);
    CHECK_THAT(actual.at(name), equals(tensor));
  }
}

TEST_CASE("a 16-bit weight is the float32 one, rounded, under every optimiser") {
  const DType dtype = each_half();
  const int kind = GENERATE(range(0, optimizer_kinds));
  const bool by_rows = GENERATE(false, true);
  CAPTURE(kind, by_rows);
  const Tensor narrow = weights({2, 601}, dtype);
  const Tensor wide = weights({2, 601}, DType::float32);
  descend(*each_optimizer(kind, narrow), narrow, 30, by_rows);
  descend(*each_optimizer(kind, wide), wide, 30, by_rows);
  CHECK(min(narrow).item<double>() < 1);
  CHECK_THAT(narrow, equals(astype(wide, dtype)));
}

TEST_CASE("a write to a 16-bit weight replaces the master weights of the elements it changes") {
  const DType dtype = each_half();
  const Tensor w = weights({3}, dtype);
  optim::Sgd sgd({w}, {.learning_rate = 0x1p-14});
  descend(sgd, w, 1);
  assign(select(detach(w), 0, 0), values({3}, Shape(), dtype));
  assign(wrap(select(w, 0, 1).raw_data(), dtype, {1}, {.device = device()}), values({2}, dtype));
  descend(sgd, w, 1);
  CHECK_THAT(sgd.state().at("0.master_weight"),
             equals(values({3 - 0x1p-14, 2 - 0x1p-14, 1 - 0x1p-13}, DType::float32)));
}

TEST_CASE("a 16-bit run resumes bit for bit, whether the weights or the optimiser load first") {
  const DType dtype = each_half();
  const int kind = GENERATE(range(0, optimizer_kinds));
  const Tensor w = weights({5}, dtype);
  const Optimizer unbroken = each_optimizer(kind, w);
  descend(*unbroken, w, 7);
  const Tensor saved_weights = clone(detach(w));
  const TensorMap saved = unbroken->state();
  descend(*unbroken, w, 7);

  const Tensor again = normal({5}, dtype).set_requires_grad(true);
  const Optimizer resumed = each_optimizer(kind, again);
  for (const bool weights_first : {false, true}) {
    if (weights_first) assign(detach(again), saved_weights);
    resumed->load_state(saved);
    if (!weights_first) assign(detach(again), saved_weights);
    descend(*resumed, again, 7);
    CHECK_THAT(again, equals(w));
    check_same(resumed->state(), unbroken->state());
  }
}

TEST_CASE("L-BFGS keeps steps that 16 bits would lose, follows writes, and resumes") {
  const DType dtype = each_half();
  const optim::LbfgsOptions options{.learning_rate = 1e-4, .max_iterations = 1, .history = 2};
  const auto train = [](optim::Lbfgs& lbfgs, const Tensor& w, int steps) {
    for (int step = 0; step < steps; ++step) {
      lbfgs.step([&] {
        Tensor loss = sum(w);
        backward(loss);
        return loss;
      });
    }
  };
  const Tensor w = weights({1}, dtype);
  optim::Lbfgs lbfgs({w}, options);
  train(lbfgs, w, 15);
  const Tensor again = weights({1}, dtype);
  optim::Lbfgs resumed({again}, options);
  resumed.load_state(lbfgs.state());
  assign(detach(again), detach(w));
  train(lbfgs, w, 15);
  train(resumed, again, 15);
  CHECK_THAT(w, equals(values({1 - 30e-4}, dtype)));
  check_same(resumed.state(), lbfgs.state());

  assign(detach(w), values({2}, dtype));
  train(lbfgs, w, 1);
  CHECK_THAT(lbfgs.state().at("master_weight"), close_to(values({2 - 1e-4}, DType::float32)));
}

TEST_CASE("an optimiser follows its module into and out of 16 bits, and so does a checkpoint") {
  const Scratch scratch;
  nn::Linear layer(1, 1, {.bias = false});
  optim::Sgd sgd(layer.parameters(), {.learning_rate = 0x1p-14});
  const Checkpoint checkpoint{{"layer", layer}, {"sgd", sgd}};
  assign(detach(layer.weight), ones({1, 1}));
  checkpoint.save(scratch.path("wide"));
  layer.cast_to(DType::bfloat16);
  descend(sgd, layer.weight, 30);
  layer.move_to(device());
  descend(sgd, layer.weight, 30);
  CHECK(layer.weight.item<double>() == 1 - 0x1p-8);
  checkpoint.save(scratch.path("narrow"));

  checkpoint.load(scratch.path("wide"));
  CHECK(sgd.state().at("0.master_weight").item<double>() == 1);
  layer.cast_to(DType::float32);
  checkpoint.load(scratch.path("narrow"));
  descend(sgd, layer.weight, 1);
  CHECK(layer.weight.item<double>() == 1 - 0x1p-8 - 0x1p-14);
}

TEST_CASE("batch norm's running statistics stay float32 in a 16-bit module") {
  const DType dtype = each_half();
  nn::BatchNorm norm(1);
  norm.move_to(device());
  norm.cast_to(dtype);
  CHECK(norm.weight.dtype() == dtype);
  for (int step = 0; step < 120; ++step) norm(values({-200, 400}, {2, 1}, dtype));
  CHECK_THAT(norm.running_mean, close_to(values({100}, DType::float32), 1e-5));
  CHECK_THAT(norm.running_var, close_to(values({180000}, DType::float32), 1e-5));

  norm.cast_to(DType::float64);
  CHECK(norm.running_var.dtype() == DType::float64);
  norm.cast_to(dtype);
  CHECK(norm.running_var.dtype() == DType::float32);
}

/// Checks that `state` holds every stored value.
void check_loaded(const TensorMap& state, const TensorMap& stored) {
  for (const auto& [name, tensor] : stored) {
    CAPTURE(name);
    CHECK_THAT(state.at(name), equals(astype(tensor, state.at(name).dtype())));
  }
}

TEST_CASE("a stored 16-bit checkpoint with no master weights loads whole, and trains on") {
  const DType dtype = each_half();
  const Scratch scratch;
  const std::string path = dtype == DType::float16 ? scratch.file({
#include "stored_half/checkpoint_float16.inc"
                                                     })
                                                   : scratch.file({
#include "stored_half/checkpoint_bfloat16.inc"
                                                     });
  StoredHalfRun run(dtype);
  run.step();
  run.checkpoint.load(path);
  run.checkpoint.save(scratch.path("again"));
  check_loaded(load_safetensors(scratch.path("again")), load_safetensors(path));
  CHECK_THAT(run.adam.state().at("0.master_weight"),
             equals(astype(run.model.at<nn::Linear>(0).weight, DType::float32)));

  const auto before = run.loss().item<double>();
  for (int step = 0; step < 6; ++step) run.step();
  CHECK(run.adam.step_count() == 10);
  CHECK(run.loss().item<double>() < 0.9 * before);
}

TEST_CASE("the stored states of a 16-bit model and of its Adam load whole, and train on") {
  const Scratch scratch;
  const TensorMap model = load_safetensors(scratch.file({
#include "stored_half/model.inc"
  }));
  const TensorMap adam = load_safetensors(scratch.file({
#include "stored_half/adam.inc"
  }));
  StoredHalfRun run(DType::bfloat16);
  CHECK(run.adam.load_state(adam).empty());
  CHECK(run.model.load_state(model).empty());
  check_loaded(run.adam.state(), adam);
  check_loaded(run.model.state(), model);

  run.step();
  CHECK(run.adam.step_count() == 5);
  CHECK_THAT(run.model.state().at("0.weight"), !equals(model.at("0.weight")));
  CHECK_THAT(run.model.state().at("0.weight"), close_to(model.at("0.weight"), 0.03));
}

}  // namespace
}  // namespace spool::test
