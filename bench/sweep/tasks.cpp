#include "tasks.h"

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <system_error>
#include <utility>

#include <spool/spool.h>

#include "ops.h"
#include "words.h"

namespace bench {
namespace {

using namespace spool;
using X = const Tensors&;
using Path = const std::string&;

/// One tensor for each index of the first axis.
Tensors separate(const Tensor& x) {
  Tensors parts = unstack(x);
  for (Tensor& part : parts) part = clone(part);
  return parts;
}

/// The parts of the operand as leaves, whose gradients are their values. With a second operand
/// there is one table, and its gradient is sparse, in the rows that those indices name.
Tensors parameters_of(X x) {
  Tensors parameters = x.size() == 1 ? separate(x[0]) : Tensors{x[0]};
  for (const Tensor& p : parameters) {
    p.set_requires_grad(true);
    const Tensor used = x.size() == 1 ? p : gather(p, x[1], {.sparse_grad = true});
    backward(used, {.seed = clone(detach(used))});
  }
  return parameters;
}

template <class Optimizer>
Work stepping(const Setup& setup, X x) {
  const Tensors parameters = parameters_of(x);
  std::shared_ptr<Optimizer> optimizer;
  if constexpr (std::same_as<Optimizer, optim::Sgd>) {
    const optim::SgdOptions options{.learning_rate = 0.1, .momentum = number_of(setup, "momentum")};
    optimizer = std::make_shared<Optimizer>(parameters, options);
  } else {
    optimizer = std::make_shared<Optimizer>(Optimizer(parameters, {.learning_rate = 0.1}));
  }
  // The gradients are used again, so the scale stays at 1.
  const auto scaler = std::make_shared<optim::LossScaler>(optim::LossScalerOptions{
      .initial_scale = 1, .growth_interval = 1 << 30, .enabled = setup.is("scaler", "on")});
  const auto step = [=] {
    scaler->step(*optimizer);
    scaler->update();
    return Tensors();
  };
  return {step, [=] { return Tensors{stack(parameters)}; }};
}

/// The limit shrinks, so that every step has something to clip.
template <class Clip>
Work clipping(X x, Clip clip) {
  const Tensors parameters = parameters_of(x);
  const auto step = [=, limit = std::make_shared<double>(1)] {
    clip(parameters, *limit *= 0.999);
    return Tensors();
  };
  return {step, [=] { return Tensors{parameters.front().grad(), parameters.back().grad()}; }};
}

Work clip_norm(const Setup& /*setup*/, X x) {
  return clipping(x, [](X parameters, double limit) { optim::clip_grad_norm(parameters, limit); });
}

Work clip_value(const Setup& /*setup*/, X x) { return clipping(x, optim::clip_grad_value); }

/// Twenty iterations on a quadratic, whose curvatures the operand gives.
Work lbfgs(const Setup& /*setup*/, X x) {
  return {[=] {
    const Tensor w = zeros_like(x[0], {.requires_grad = true});
    optim::Lbfgs({w}, {.gradient_tolerance = 0, .change_tolerance = 0}).step([&] {
      w.zero_grad();
      const Tensor loss = sum(square(w * x[0] - 1));
      backward(loss);
      return loss;
    });
    return Tensors{detach(w)};
  }};
}

/// A step is one pass. The sides shuffle differently, so they compare its total.
template <class Batch, class Values>
Work passes(const Setup& setup, data::Dataset<Batch> batches, Values values_of) {
  if (setup.integer("prefetch") > 0) batches = batches.prefetch(setup.integer("prefetch"));
  const auto step = [=] {
    for (auto reader = batches.start(); reader.next();) {
    }
    return Tensors();
  };
  const auto total = [=] {
    Tensors sums;
    for (const Batch& batch : batches) {
      sums.push_back(sum(square(astype(values_of(batch), DType::float64))));
    }
    return Tensors{sum(stack(sums))};
  };
  return {step, total};
}

Work batches(const Setup& setup, X x) {
  const auto augment = [](const Tensor& image, const Tensor& label) {
    return std::tuple(flip(image, -1) * 0.5 + 1, label);
  };
  const data::MapOptions map{.workers = setup.integer("workers")};
  auto examples = data::from_tensors(x[0], arange(x[0].size(0))).shuffle();
  if (setup.is("map", "each")) examples = examples.map(augment, map);
  auto joined = examples.batch(required(setup, "batch"));
  if (setup.is("map", "batch")) joined = joined.map(augment, map);
  return passes(setup, joined, [](const auto& batch) { return std::get<0>(batch); });
}

/// The second operand says how far each sequence falls short of the longest.
Work padded_batches(const Setup& setup, X x) {
  Tensors sequences = unstack(x[0]);
  const std::vector<std::int64_t> cuts = x[1].to_vector<std::int64_t>();
  for (std::size_t i = 0; i < cuts.size(); ++i) {
    sequences[i] = clone(slice(sequences[i], 0, cuts[i]));
  }
  return passes(setup,
                data::from_vector(sequences).shuffle().padded_batch(required(setup, "batch")),
                [](const data::Padded& batch) { return batch.values; });
}

/// A folder among the temporary files, which goes with its owner.
class Folder {
 public:
  Folder() : path_(std::filesystem::temp_directory_path() / "spool_bench_XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string file() const { return path_ + "/file"; }

 private:
  std::string path_;
};

/// Times one of the two. What is compared has been through both.
Work file_work(const Setup& setup, const std::function<void(Path)>& save,
               const std::function<Tensors(Path)>& load) {
  const auto folder = std::make_shared<Folder>();
  save(folder->file());
  const Step read = [=] { return load(folder->file()); };
  const Step write = [=] {
    save(folder->file());
    return Tensors();
  };
  return {setup.is("pass", "save") ? write : read, [=] { return Tensors{stack(read())}; }};
}

/// The names sort as the tensors do.
TensorMap named(X tensors) {
  TensorMap map;
  for (const Tensor& x : tensors) map.emplace("weight" + std::to_string(1'000'000 + map.size()), x);
  return map;
}

Tensors values_of(const TensorMap& map) {
  Tensors tensors;
  for (const auto& [name, x] : map) tensors.push_back(x);
  return tensors;
}

Work npy(const Setup& setup, X x) {
  return file_work(
      setup, [=](Path path) { save_npy(path, x[0]); },
      [](Path path) { return Tensors{load_npy(path)}; });
}

Work npz(const Setup& setup, X x) {
  const NpzOptions options{.compress = setup.is("compress", "on")};
  return file_work(
      setup, [=, map = named(separate(x[0]))](Path path) { save_npz(path, map, options); },
      [](Path path) { return values_of(load_npz(path)); });
}

Work safetensors(const Setup& setup, X x) {
  return file_work(
      setup, [map = named(separate(x[0]))](Path path) { save_safetensors(path, map); },
      [](Path path) { return values_of(load_safetensors(path)); });
}

struct Model : nn::Module {
  explicit Model(X parameters) : weights(named(parameters)) {}
  void list(nn::Members& members) override {
    for (const auto& [name, weight] : weights) members.parameter(name, weight);
  }
  TensorMap weights;
};

/// Into a float32 model, whatever the file's dtype.
Work model_file(const Setup& setup, X x) {
  const auto model = std::make_shared<Model>(separate(zeros(x[0].shape())));
  const auto load = [=](Path path) {
    load_model(*model, path);
    return values_of(model->weights);
  };
  return file_work(
      setup, [map = named(separate(x[0]))](Path path) { save_safetensors(path, map); }, load);
}

/// Of a model and its Adam.
Work checkpoint(const Setup& setup, X x) {
  struct Run {
    explicit Run(X parameters) : model(parameters), adam(parameters) { adam.step(); }
    Model model;
    optim::Adam adam;
    Checkpoint checkpoint{{"model", model}, {"adam", adam}};
  };
  const auto run = std::make_shared<Run>(parameters_of(x));
  const auto load = [=](Path path) {
    run->checkpoint.load(path);
    return values_of(run->model.weights);
  };
  return file_work(setup, [=](Path path) { run->checkpoint.save(path); }, load);
}

/// A square matrix with the columns that a row of the operand names, and values that vary.
CsrMatrix matrix_of(const Setup& setup, const Tensor& columns) {
  const std::int64_t size = columns.size(0);
  const Tensor rows = broadcast_to(unsqueeze(arange(size), 1), columns.shape());
  const Tensor values = sin(arange(columns.numel(), {.dtype = DType::float64}));
  return csr_from_coo(stack({flatten(rows), flatten(columns)}, 1),
                      astype(values, dtype_named(setup.text("dtype"))), {size, size});
}

Work matrix_market(const Setup& setup, X x) {
  return file_work(
      setup, [a = matrix_of(setup, x[0])](Path path) { save_matrix_market(path, a); },
      [](Path path) { return Tensors{load_matrix_market(path).values()}; });
}

/// A function of a sparse matrix, the operands and an axis, which gives another matrix.
Task rearranging(CsrMatrix (*f)(const CsrMatrix&, X, std::int64_t)) {
  const auto prepare = [f](const Setup& setup, X x) -> Work {
    return {[=, a = matrix_of(setup, x[0]), axis = setup.integer("axis")] {
      return Tensors{f(a, x, axis).values()};
    }};
  };
  return {prepare, {"tasks"}};
}

Work sparse_kron(const Setup& setup, X x) {
  return {[a = matrix_of(setup, x[0]), b = matrix_of(setup, x[1])] {
    return Tensors{kron(a, b).values()};
  }};
}

/// With the gradient of the dense factor.
Work sparse_reduce(const Setup& setup, X x) {
  const SparseMatmulOptions options{.reduce = aggregation_named(setup.text("reduce"))};
  x[1].set_requires_grad(true);
  return {[=, a = matrix_of(setup, x[0])] {
    const Tensor y = matmul(a, x[1], options);
    return Tensors{y, grad(y, {x[1]}, {.seed = detach(x[1])})[0]};
  }};
}

/// On the features x[1], with the weight x[2], and with the gradients of both.
Work graph_conv(const Setup& setup, X x) {
  nn::GraphConv layer(x[2].size(1), x[2].size(0));
  layer.cast_to(x[2].dtype());
  assign(detach(layer.lin.weight), x[2]);
  x[1].set_requires_grad(true);
  return {[=, graph = matrix_of(setup, x[0]).pattern()] {
    const Tensor y = layer(x[1], graph);
    return grad(y, {x[1], layer.lin.weight, layer.bias}, {.seed = detach(y)});
  }};
}

}  // namespace

const Task* task_named(const std::string& name) {
  static const Variants optimizers = {"tasks way=fused", "tasks way=foreach"};
  static const Variants loops = {"tasks way=foreach", "tasks way=loop"};
  static const Variants loaders = {"tasks_unbound way=indexing", "tasks_unbound way=loader"};
  static const Variants formats = {"tasks_unbound way=mmap", "tasks_unbound way=pread",
                                   "tasks_unbound way=pickle"};
  using Matrix = const CsrMatrix&;
  static const std::map<std::string, Task> tasks = {
      {"sgd", {stepping<optim::Sgd>, optimizers}},
      {"adam", {stepping<optim::Adam>, optimizers}},
      {"adamw", {stepping<optim::AdamW>, optimizers}},
      {"sparse_sgd", {stepping<optim::Sgd>, loops}},
      {"sparse_adam", {stepping<optim::SparseAdam>, {"tasks"}}},
      {"clip_grad_norm", {clip_norm, loops}},
      {"clip_grad_value", {clip_value, loops}},
      {"lbfgs", {lbfgs, {"tasks"}}},

      {"batches", {batches, loaders}},
      {"padded_batches", {padded_batches, loaders}},

      {"npy", {npy, {"tasks"}}},
      {"npz", {npz, {"tasks"}}},
      {"safetensors", {safetensors, formats}},
      {"load_model", {model_file, formats}},
      {"checkpoint", {checkpoint, formats}},
      {"matrix_market", {matrix_market, {"tasks_unbound"}}},

      {"sparse_concat",
       rearranging([](Matrix a, X, std::int64_t axis) { return concat({a, a}, axis); })},
      {"sparse_slice", rearranging([](Matrix a, X, std::int64_t axis) {
         return slice(a, axis, a.size(0) / 4, a.size(0) / 2);
       })},
      {"sparse_gather", rearranging([](Matrix a, X x, std::int64_t axis) {
         return gather(a, x[1], {.axis = axis});
       })},
      {"sparse_kron", {sparse_kron, {"tasks"}}},
      {"sparse_reduce", {sparse_reduce, {"tasks"}}},
      {"graph_conv", {graph_conv, {"tasks"}}},
  };
  return tasks.contains(name) ? &tasks.at(name) : nullptr;
}

}  // namespace bench
