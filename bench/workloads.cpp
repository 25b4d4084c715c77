#include "workloads.h"

#include <algorithm>
#include <memory>

#include <spool/spool.h>

#include "../examples/graph_attention/model.h"
#include "arrays.h"
#include "cholesky.h"
#include "gat_layout.h"
#include "sweep/ops.h"
#include "sweep/tasks.h"

namespace bench {
namespace {

using spool::Layout;
using spool::Tensor;

Tensor leaf(const Tensor& x) { return detach(x).set_requires_grad(true); }

bool is_forward(const Setup& setup) { return setup.is("pass", "forward"); }

Layout layout_of(const Setup& setup) {
  return setup.is("layout", "last") ? Layout::channels_last : Layout::channels_first;
}

spool::SparseAlgorithm sparse_algorithm_of(const Setup& setup) {
  using enum spool::SparseAlgorithm;
  if (setup.is("kernels", "cusparse_alg2")) return cusparse_alg2;
  if (setup.is("kernels", "cusparse_alg3")) return cusparse_alg3;
  return setup.is("kernels", "cusparse") ? cusparse : native;
}

Tensors gradients_and_value(const Tensor& y, spool::TensorList inputs, const Tensor& seed) {
  Tensors outputs = grad(y, inputs, {.seed = seed});
  outputs.push_back(detach(y));
  return outputs;
}

/// function(arguments...), which is compiled if the setup says so.
template <class Function, class... Args>
Step step_of(const Setup& setup, Function function, Args... arguments) {
  const auto kept = std::make_shared<std::tuple<Args...>>(std::move(arguments)...);
  if (!setup.is("compiled", "on")) return [=] { return std::apply(function, *kept); };
  return [kept, compiled = spool::compile(function)] { return std::apply(compiled, *kept); };
}

Step chain(const Setup& setup, const Tensors& inputs) {
  const auto function = [](std::int64_t length, const Tensor& x, const Tensor& w,
                           const Tensor& seed) {
    Tensor y = x;
    for (std::int64_t i = 0; i < length; ++i) y = tanh(y * w + x);
    return gradients_and_value(y, {x, w}, seed);
  };
  return step_of(setup, function, setup.integer("length"), leaf(inputs[0]), leaf(inputs[1]),
                 inputs[2]);
}

/// Euler steps of the Lotka-Volterra equations, and the gradient for their four rates.
Step ode(const Setup& setup, const Tensors& inputs) {
  const auto function = [](std::int64_t length, const Tensor& rates) {
    const Tensors rate = unstack(rates);
    Tensor prey = ones_like(rate[0]);
    Tensor predators = prey * 0.5;
    for (std::int64_t i = 0; i < length; ++i) {
      const Tensor meetings = prey * predators;
      prey = prey + 1e-3 * (rate[0] * prey - rate[1] * meetings);
      predators = predators + 1e-3 * (rate[2] * meetings - rate[3] * predators);
    }
    return gradients_and_value(square(prey - 1) + square(predators - 2), {rates}, {});
  };
  return step_of(setup, function, setup.integer("length"), leaf(inputs[0]));
}

/// Ten elementwise ops.
Step formula(const Setup& setup, const Tensors& inputs) {
  const auto function = [](const Tensor& a, const Tensor& b) {
    return Tensors{tanh(a * b + 1) * sigmoid(a - b) + sqrt(abs(a)) * 0.5};
  };
  return step_of(setup, function, inputs[0], inputs[1]);
}

Step concat(const Setup& setup, const Tensors& inputs) {
  Tensors parts(inputs.begin(), inputs.end() - 1);
  if (is_forward(setup)) {
    return [parts, axis = setup.integer("axis")] { return Tensors{spool::concat(parts, axis)}; };
  }
  std::ranges::transform(parts, parts.begin(), leaf);
  return [parts, axis = setup.integer("axis"), seed = inputs.back()] {
    return gradients_and_value(spool::concat(parts, axis), parts, seed);
  };
}

template <class Options>
Step pool(Tensor (*op)(const Tensor&, const Options&), const Setup& setup, const Tensors& inputs) {
  const Options options{.kernel = setup.integer("kernel"),
                        .stride = setup.integer("stride"),
                        .padding = setup.integer("padding"),
                        .layout = layout_of(setup)};
  if (is_forward(setup)) return [op, options, x = inputs[0]] { return Tensors{op(x, options)}; };
  return [op, options, x = leaf(inputs[0]), seed = inputs[1]] {
    return gradients_and_value(op(x, options), {x}, seed);
  };
}

Tensor causal_attention(const Tensors& qkv) {
  return scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {.causal = true});
}

/// The inputs are the queries, the keys, the values and the seed.
Step attention(const Setup& setup, const Tensors& inputs) {
  if (is_forward(setup)) return [inputs] { return Tensors{causal_attention(inputs)}; };
  return [qkv = Tensors{leaf(inputs[0]), leaf(inputs[1]), leaf(inputs[2])}, seed = inputs[3]] {
    return gradients_and_value(causal_attention(qkv), qkv, seed);
  };
}

/// The inputs are the logits, the labels and the seed. Every sample has the full lengths.
Step ctc(const Tensors& inputs) {
  const auto lengths = [&](std::int64_t length) {
    return spool::full(inputs[2].shape(), length, {.dtype = spool::DType::int64});
  };
  return
      [x = leaf(inputs[0]),
       labels = astype(to(inputs[1], spool::Device::cpu()), spool::DType::int64),
       frames = lengths(inputs[0].size(0)), counts = lengths(inputs[1].size(1)), seed = inputs[2]] {
        return gradients_and_value(ctc_loss(x, labels, frames, counts), {x}, seed);
      };
}

/// The inputs start with the rows, the columns and the values of a square matrix. If the setup has
/// members, those are its diagonal blocks, and the result is a batch of them.
spool::CsrMatrix sparse_matrix(const Setup& setup, const Tensors& inputs) {
  const Tensor rows = astype(inputs[0], spool::DType::int64);
  const Tensor columns = astype(inputs[1], spool::DType::int64);
  const std::int64_t nodes = setup.integer("nodes");
  const std::int64_t members = setup.integer("members");
  if (members == 0)
    return csr_from_coo(spool::stack({rows, columns}, 1), inputs[2], {nodes, nodes});
  const std::int64_t size = nodes / members;
  return csr_from_coo(
      spool::stack({floor_divide(rows, size), remainder(rows, size), remainder(columns, size)}, 1),
      inputs[2], {members, size, size});
}

Step sparse_softmax(const Setup& setup, const Tensors& inputs) {
  return [s = sparse_matrix(setup, inputs).set_requires_grad(true), seed = inputs[3]] {
    return gradients_and_value(softmax(s).values(), {s.values()}, seed);
  };
}

Step spmm_forward(const Setup& setup, const Tensors& inputs) {
  return [s = sparse_matrix(setup, inputs), x = inputs[3]] { return Tensors{matmul(s, x)}; };
}

Step spmm(const Setup& setup, const Tensors& inputs) {
  const spool::CsrMatrix s = sparse_matrix(setup, inputs).set_requires_grad(true);
  spool::Shape features = s.shape();
  features.back() = -1;
  return [s, features, x = leaf(inputs[3]), seed = inputs[4]] {
    const Tensor y = reshape(matmul(s, reshape(x, features)), x.shape());
    return gradients_and_value(y, {s.values(), x}, seed);
  };
}

/// Each node's maximum over its neighbours. Only the features have a gradient.
Step aggregate_max(const Setup& setup, const Tensors& inputs) {
  const spool::CsrMatrix s = sparse_matrix(setup, {inputs[0], inputs[1], ones_like(inputs[0])});
  return [s, x = leaf(inputs[2]), seed = inputs[3]] {
    return gradients_and_value(matmul(s, x, {.reduce = spool::Aggregation::max}), {x}, seed);
  };
}

/// The inputs are those of sampling_inputs, and the values. Each step takes the next batch of rows.
Step select_rows(const Tensors& inputs) {
  return
      [s = regular_matrix(inputs[0], inputs[2]),
       batches = unstack(astype(inputs[1], spool::DType::int64)), next = std::size_t{0}]() mutable {
        return Tensors{gather(s, batches[next++ % batches.size()]).values()};
      };
}

/// Both halves of matmul(s, s), which would remember the first.
Step spgemm(const Setup& setup, const Tensors& inputs) {
  return [s = sparse_matrix(setup, inputs)] {
    return Tensors{sampled_matmul(product_pattern(s.pattern(), s.pattern()), s, s).values()};
  };
}

/// The inputs are x, the seed, and a weight and a bias for x and then for the state.
Step recurrent(const Setup& setup, const Tensors& inputs) {
  return [is_lstm = setup.workload() == "lstm", seed = inputs[1],
          t = Tensors{leaf(inputs[0]), leaf(inputs[2]), leaf(inputs[4]), leaf(inputs[3]),
                      leaf(inputs[5])}] {
    const spool::RecurrentWeights weights{t[1], t[2], t[3], t[4]};
    const Tensor y = is_lstm ? lstm(t[0], weights).output : gru(t[0], weights).output;
    return gradients_and_value(y, t, seed);
  };
}

Step ordering(const Setup& setup, const Tensors& inputs) {
  return [k = setup.integer("k"), x = inputs[0]] {
    return Tensors{(k == 0 ? sort(x) : topk(x, k)).values};
  };
}

/// In float64. The inputs are symmetric matrices and right-hand sides.
Step linear_algebra(const Setup& setup, const Tensors& inputs) {
  const Tensor a = astype(inputs[0], spool::DType::float64);
  if (setup.workload() == "cholesky_dense") return [a] { return Tensors{try_cholesky(a).factor}; };
  return
      [l = tril(a), b = astype(inputs[1], a.dtype())] { return Tensors{triangular_solve(l, b)}; };
}

/// A model's inputs are a batch, its labels, and then each layer's weight and bias.
Tensors parameters_in(const Tensors& inputs) {
  Tensors parameters;
  for (std::size_t i = 2; i < inputs.size(); ++i) parameters.push_back(leaf(clone(inputs[i])));
  return parameters;
}

/// The arguments of `model` are the parameters, and then `others`. It gives the loss and the
/// output.
template <class Model, class... Args>
Step training(const Setup& setup, const spool::optim::AdamOptions& options, Model /*model*/,
              const Tensors& parameters, Args... others) {
  const auto function = [](spool::optim::Adam& adam, const Tensors& p, Args&... rest) {
    adam.zero_grad();
    const auto [loss, output] = Model()(p, rest...);
    backward(loss);
    adam.step();
    return Tensors{detach(output)};
  };
  return step_of(setup, function, spool::optim::Adam(parameters, options), parameters,
                 std::move(others)...);
}

std::pair<Tensor, Tensor> classified(const Tensor& logits, const Tensor& labels) {
  return {cross_entropy(logits, labels), logits};
}

Tensor as_labels(const Tensor& x) { return astype(x, spool::DType::int64); }

Tensor perceptron(const Tensors& p, const Tensor& x, Tensor (*activation)(const Tensor&)) {
  Tensor y = linear(x, p[0], p[1]);
  for (std::size_t i = 2; i < p.size(); i += 2) y = linear(activation(y), p[i], p[i + 1]);
  return y;
}

Step mlp(const Setup& setup, const Tensors& inputs) {
  const auto model = [](const Tensors& p, const Tensor& x, const Tensor& labels) {
    return classified(perceptron(p, x, spool::relu), labels);
  };
  return training(setup, {.learning_rate = 1e-3}, model, parameters_in(inputs), inputs[0],
                  as_labels(inputs[1]));
}

/// The squared residual of Poisson's equation. The inputs start with the points and the source.
Step pinn_step(const Setup& setup, const Tensors& inputs) {
  const auto model = [](const Tensors& p, const Tensor& points, const Tensor& source) {
    const Tensor x = leaf(points);
    const auto slope_of = [&](const Tensor& y) {
      return grad(sum(y), {x}, {.create_graph = true})[0];
    };
    const Tensor slope = slope_of(perceptron(p, x, spool::tanh));
    const auto curvature = [&](int axis) {
      return select(slope_of(select(slope, 1, axis)), 1, axis);
    };
    const Tensor laplacian = curvature(0) + curvature(1);
    return std::pair(mse_loss(laplacian, source), laplacian);
  };
  return training(setup, {.learning_rate = 1e-3}, model, parameters_in(inputs), inputs[0],
                  inputs[1]);
}

/// One causal pre-norm block. The inputs start with a batch and its target.
Step transformer_step(const Setup& setup, const Tensors& inputs) {
  const auto model = [](const Tensors& p, std::int64_t heads, const Tensor& x,
                        const Tensor& target) {
    const Tensor packed = linear(layer_norm(x, p[0], p[1]), p[2], p[3]);
    const Tensor by_head = reshape(packed, {x.size(0), x.size(1), 3, heads, -1});
    const Tensor mixed = causal_attention(unstack(permute(by_head, {2, 0, 3, 1, 4})));
    Tensor y = x + linear(flatten(transpose(mixed, 1, 2), 2), p[4], p[5]);
    y = y + perceptron({p.begin() + 8, p.end()}, layer_norm(y, p[6], p[7]), spool::gelu);
    return std::pair(mse_loss(y, target), y);
  };
  return training(setup, {.learning_rate = 1e-3}, model, parameters_in(inputs),
                  setup.integer("heads"), inputs[0], inputs[1]);
}

Step image_step(const Setup& setup, const Tensors& inputs) {
  // Where each layer's weight is among the parameters.
  enum : std::uint8_t { stem = 0, norm1 = 2, point = 4, wide = 6, pooled = 8, norm2 = 10 };
  enum : std::uint8_t { hidden = 12, head = 14 };
  const Layout layout = layout_of(setup);
  const bool last = layout == Layout::channels_last;
  const auto arranged = [&](const Tensor& x) { return last ? clone(permute(x, {0, 2, 3, 1})) : x; };

  Tensors p = parameters_in(inputs);
  p[hidden] = leaf(flatten(arranged(p[hidden]), 1));
  std::map<int, std::pair<Tensor, Tensor>> running;
  for (const int norm : {norm1, norm2}) running[norm] = {zeros_like(p[norm]), ones_like(p[norm])};

  const auto model = [](const Tensors& w, const decltype(running)& statistics, Layout order,
                        const Tensor& images, const Tensor& labels) {
    const auto convolve = [&](const Tensor& x, int layer) {
      return conv(x, w[layer], w[layer + 1], {.padding = spool::Padding::same(), .layout = order});
    };
    const auto shrink = [&](const Tensor& x, int norm) {
      const auto& [mean, variance] = statistics.at(norm);
      const Tensor y = batch_norm(x, w[norm], w[norm + 1], mean, variance, {.layout = order});
      return max_pool(relu(y), {.kernel = 2, .layout = order});
    };
    Tensor y = shrink(convolve(images, stem), norm1);
    const Tensor near = max_pool(y, {.kernel = 3, .stride = 1, .padding = 1, .layout = order});
    y = spool::concat({convolve(y, point), convolve(y, wide), convolve(near, pooled)},
                      order == Layout::channels_last ? -1 : 1);
    y = linear(flatten(shrink(y, norm2), 1), w[hidden], w[hidden + 1]);
    return classified(linear(relu(y), w[head], w[head + 1]), labels);
  };
  return training(setup, {.learning_rate = 2e-3}, model, p, running, layout, arranged(inputs[0]),
                  as_labels(inputs[1]));
}

Step gat_step(const Setup& setup, const Tensors& inputs) {
  enum : std::uint8_t { edges = 0, features = 2, values = 4, labels = 5, first_parameter = 6 };
  const std::int64_t nodes = setup.integer("nodes");
  const auto matrix = [&](int first, const Tensor& entries, std::int64_t columns) {
    const Tensor at = spool::stack({inputs[first], inputs[first + 1]}, 1);
    return csr_from_coo(astype(at, spool::DType::int64), entries, {nodes, columns});
  };
  const spool::CsrPattern graph = matrix(edges, inputs[edges], nodes).pattern();
  const spool::CsrMatrix x = matrix(features, inputs[values], inputs[first_parameter].size(0));

  NodeClassifier model(x.size(1), inputs.back().size(0));
  model.move_to(x.device());
  model.train(!setup.is("dropout", "off"));
  const Tensors p = model.parameters();
  const Tensors views = in_peer_layout(model);
  for (std::size_t i = 0; i < views.size(); ++i) assign(views[i], inputs[first_parameter + i]);
  const auto classify = [](const Tensors& /*p*/, const NodeClassifier& own,
                           const spool::CsrPattern& links, const spool::CsrMatrix& words,
                           const Tensor& known) {
    return classified(slice(own(links, words), 0, 0, known.size(0)), known);
  };
  return training(setup, {.learning_rate = 5e-3, .weight_decay = 5e-4}, classify, p, model, graph,
                  x, as_labels(inputs[labels]));
}

Step step_named(const Setup& setup, const Tensors& inputs) {
  const std::string& name = setup.workload();
  if (name == "sweep") return sweep_step(setup, inputs);
  if (name == "copy") return [x = inputs[0]] { return Tensors{clone(x)}; };
  if (name == "matmul") return [inputs] { return Tensors{matmul(inputs[0], inputs[1])}; };
  set_sparse_algorithm(sparse_algorithm_of(setup));
  if (name == "chain") return chain(setup, inputs);
  if (name == "concat") return concat(setup, inputs);
  if (name == "max_pool") return pool(spool::max_pool, setup, inputs);
  if (name == "avg_pool") return pool(spool::avg_pool, setup, inputs);
  if (name == "attention") return attention(setup, inputs);
  if (name == "aggregate_max") return aggregate_max(setup, inputs);
  if (name == "select_rows") return select_rows(inputs);
  if (name == "transformer_step") return transformer_step(setup, inputs);
  if (name == "ctc") return ctc(inputs);
  if (name == "sparse_softmax") return sparse_softmax(setup, inputs);
  if (name == "spmm_forward") return spmm_forward(setup, inputs);
  if (name == "spmm") return spmm(setup, inputs);
  if (name == "spgemm") return spgemm(setup, inputs);
  if (name == "lstm" || name == "gru") return recurrent(setup, inputs);
  if (name == "sort" || name == "topk") return ordering(setup, inputs);
  if (name == "cholesky_dense" || name == "triangular_solve") return linear_algebra(setup, inputs);
  if (name == "ode") return ode(setup, inputs);
  if (name == "formula") return formula(setup, inputs);
  if (name == "mlp") return mlp(setup, inputs);
  if (name == "pinn_step") return pinn_step(setup, inputs);
  if (name == "image_step") return image_step(setup, inputs);
  if (name == "gat_step") return gat_step(setup, inputs);
  throw std::runtime_error("no workload is named " + name);
}

}  // namespace

Work prepare(const Setup& setup, const Tensors& inputs) {
  if (setup.workload() == "cholesky") return cholesky_work(setup, inputs);
  if (setup.workload() == "task") {
    return task_named(setup.text("op"))->prepare(setup, constant_operands(setup, inputs));
  }
  return {step_named(setup, inputs)};
}

}  // namespace bench
