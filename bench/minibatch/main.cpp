// spool's side of the minibatch rows. A step samples neighbours at each of two hops around the next
// batch of nodes, gathers their features, and runs Adam on two layers.
#include <spool/spool.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "../../examples/graph_attention/minibatch.h"
#include "../../examples/graph_attention/model.h"
#include "../spool_server.h"

using namespace spool;

namespace {

constexpr std::int64_t features = 64;
constexpr std::int64_t classes = 16;

template <class Layer>
struct TwoLayers : nn::Module {
  TwoLayers(Layer first, Layer second) : hidden(std::move(first)), output(std::move(second)) {}

  Layer hidden, output;

  void list(nn::Members& members) override {
    members.child("hidden", hidden);
    members.child("output", output);
  }
  Tensor operator()(const CsrPattern& first, const CsrPattern& second, const Tensor& x) const {
    return output(relu(hidden(x, first)), second);
  }
};

CsrPattern graph_of(const bench::Array& columns) {
  const Tensor entries = to_tensor(columns);
  return bench::regular_matrix(entries, entries).pattern();
}

/// The inputs are the graph's columns, the batches, the features, the labels, and values from which
/// the parameters are filled in the order of their names.
template <class Model>
class Training {
 public:
  Training(Model model, const bench::Setup& setup, const bench::Arrays& inputs)
      : model_(std::move(model)),
        graph_(graph_of(inputs[0])),
        batches_(unstack(astype(to_tensor(inputs[1]), DType::int64))),
        x_(to_tensor(inputs[2])),
        labels_(astype(to_tensor(inputs[3]), DType::int64)),
        neighbours_(setup.integer("neighbours")) {
    model_.train(!setup.is("dropout", "off"));
    auto named = model_.named_parameters();
    std::ranges::sort(named, {}, &nn::NamedTensor::name);
    const Tensor values = to_tensor(inputs[4]);
    std::int64_t used = 0;
    for (const auto& [name, p] : named) {
      assign(detach(p), reshape(slice(values, 0, used, used + p.numel()), p.shape()));
      used += p.numel();
    }
  }

  /// Returns the logits.
  Tensor step() {
    const Tensor& nodes = batches_[steps_++ % batches_.size()];
    const auto batch = sample_minibatch(graph_, x_, nodes, gather(labels_, nodes), neighbours_);
    adam_.zero_grad();
    const Tensor logits = model_(batch.first, batch.second, batch.features);
    backward(cross_entropy(logits, batch.labels));
    adam_.step();
    return detach(logits);
  }

 private:
  Model model_;
  optim::Adam adam_{model_.parameters()};
  CsrPattern graph_;
  std::vector<Tensor> batches_;
  Tensor x_, labels_;
  std::int64_t neighbours_;
  std::size_t steps_ = 0;
};

bench::Workload prepare(const bench::Setup& setup, const bench::Arrays& inputs) {
  const auto train = [&]<class Model>(Model model) -> bench::Workload {
    const auto training = std::make_shared<Training<Model>>(std::move(model), setup, inputs);
    return {[=] { training->step(); },
            [=] { return bench::Arrays{bench::to_array(training->step())}; }};
  };
  if (setup.is("model", "example")) return train(NodeClassifier(features, classes));
  if (setup.is("model", "attention")) {
    return train(TwoLayers<nn::GraphAttention>({features, 64, {.heads = 4}}, {256, classes}));
  }
  if (setup.is("model", "sage"))
    return train(TwoLayers<nn::GraphSage>({features, 256}, {256, classes}));
  throw std::runtime_error("a minibatch needs model=example, model=attention or model=sage");
}

}  // namespace

int main() { return bench::serve_spool(prepare); }
