// The program that saved the files in stored_half/ after its fourth step, with a spool whose batch
// norm statistics had 16 bits and whose optimisers had no master weights. Every later spool must
// load those files, so neither they nor the parts listed here may change.
#pragma once

#include <spool/spool.h>

namespace spool::test {

struct StoredHalfRun {
  explicit StoredHalfRun(DType dtype) : scale(ones({1}, {.dtype = dtype, .requires_grad = true})) {
    model.cast_to(dtype);
    table.cast_to(dtype);
  }
  StoredHalfRun(const StoredHalfRun&) = delete;
  StoredHalfRun& operator=(const StoredHalfRun&) = delete;

  Tensor loss() const {
    const Tensor rows = tensor<std::int64_t>({0, 1, 2, 4, 2, 1}, {6});
    const Tensor y = astype(model(table(rows)) * scale, DType::float32);
    return mean(square(y - unsqueeze(sin(astype(rows, DType::float32)), 1)));
  }

  void step() {
    const auto loss_and_gradients = [&] {
      Tensor value = loss();
      backward(value);
      return value;
    };
    model.zero_grad();
    table.zero_grad();
    loss_and_gradients();
    adam.step();
    sgd.step();
    adam_w.step();
    sparse_adam.step();
    lbfgs.step(loss_and_gradients);
  }

  nn::Embedding table{5, 2, {.sparse_grad = true}};
  nn::Sequential model{nn::Linear(2, 3, {.bias = false}), nn::BatchNorm(3), gelu, nn::Linear(3, 1)};
  Tensor scale;
  optim::Adam adam{model.at(0).parameters(), {.learning_rate = 0.01}};
  optim::Sgd sgd{model.at(1).parameters(), {.learning_rate = 0.01, .momentum = 0.9}};
  optim::AdamW adam_w{model.at(3).parameters(), {.learning_rate = 0.01}};
  optim::SparseAdam sparse_adam{table.parameters(), {.learning_rate = 0.01}};
  optim::Lbfgs lbfgs{{scale}, {.learning_rate = 0.1, .max_iterations = 2, .history = 2}};
  Checkpoint checkpoint{
      {"table", table}, {"model", model},   {"scale", scale}, {"adam", adam},
      {"sgd", sgd},     {"adam_w", adam_w}, {"lbfgs", lbfgs}, {"sparse_adam", sparse_adam}};
};

}  // namespace spool::test
