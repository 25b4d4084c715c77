#include "../../examples/graph_attention/minibatch.h"
#include "../../examples/graph_attention/model.h"
#include "../../examples/image_classifier/model.h"
#include "support/testing.h"

namespace spool::test {
namespace {

/// The example's loop on made-up images, the same on every device and in both layouts.
void train(Device target, Layout layout, int steps, bool prefetches,
           const std::function<void(const Tensor& loss)>& after_step) {
  constexpr int batch = 4;
  manual_seed(1);
  const Shape shape =
      layout == Layout::channels_last ? Shape{2 * batch, 28, 28, 1} : Shape{2 * batch, 1, 28, 28};
  const Tensor images = randn(shape);
  const Tensor labels = randint(0, 10, {2 * batch});
  ImageClassifier model(layout);
  model.move_to(target);
  optim::Adam adam(model.parameters(), {.learning_rate = optim::cosine_decay(2e-3, steps)});

  const auto epoch = data::from_tensors(images, labels).shuffle().batch(batch);
  const auto batches = epoch.repeat().take(steps).copy_to(target);
  for (const auto& [x, y] : prefetches ? batches.prefetch(2) : batches) {
    adam.zero_grad();
    const Tensor loss = cross_entropy(model(x), y);
    backward(loss);
    adam.step();
    after_step(loss);
  }
}

TEST_CASE("the image model's losses on the test device are the CPU's") {
  const Layout layout = GENERATE(Layout::channels_last, Layout::channels_first);
  const auto losses_on = [&](Device target) {
    std::vector<double> losses;
    train(target, layout, 4, /*prefetches=*/true, [&](const Tensor& loss) {
      CHECK(loss.device() == target);
      losses.push_back(loss.item<double>());
    });
    return tensor(losses);
  };
  // The same device gives the same bits.
  CHECK_THAT(losses_on(device()), close_to(losses_on(Device::cpu()), device().is_cpu() ? 0 : 1e-3));
}

TEST_CASE("training memory stays flat from step to step, and is all given back") {
  const Threads threads(GENERATE(1, 3));
  const bool prefetches = thread_count() > 1 || GENERATE(false, true);
  const std::int64_t live_before = memory_stats(device()).live_bytes;
  std::vector<MemoryStats> stats;
  train(device(), Layout::channels_last, is_emulated() ? 6 : 30, prefetches,
        [&](const Tensor& /*loss*/) {
          stats.push_back(memory_stats(device()));
          reset_peak_memory(device());
        });
  // The pipeline's thread may hold two batches, and be making one.
  constexpr std::int64_t in_flight = std::int64_t{3} * 4 * (28 * 28 * 4 + 16);
  const MemoryStats& settled = stats[1];  // The first step makes Adam's averages.
  // The cache may take one step more to settle.
  const std::int64_t settled_held = stats[2].live_bytes + stats[2].cached_bytes;
  for (std::size_t step = 2; step < stats.size(); ++step) {
    CAPTURE(step);
    const MemoryStats& now = stats[step];
    CHECK(now.live_bytes <= settled.live_bytes + in_flight);
    // Whether several threads hold their scratch at the same moment is up to the scheduler.
    if (thread_count() > 1) continue;
    CHECK(now.peak_bytes <= settled.peak_bytes + in_flight);
    // So is whether a batch that is made early splits a free block that the step needs whole.
    if (prefetches) continue;
    CHECK(now.live_bytes + now.cached_bytes <= settled_held + 2 * in_flight);
  }
  CHECK(memory_stats(device()).live_bytes == live_before);
}

/// A random directed graph with self-loops.
CsrPattern random_edges(std::int64_t nodes) {
  return add_diagonal(csr_from_dense(astype(rand({nodes, nodes}) < 0.3, DType::float32)), 1)
      .pattern();
}

TEST_CASE("a minibatch with every neighbour gives its nodes' logits in the whole graph") {
  const CsrPattern edges = to(random_edges(12), device());
  const Tensor x = relu(normal({12, 5}));
  const Tensor nodes = tensor<std::int64_t>({7, 2}, {2}, {.device = device()});
  NodeClassifier model(5, 3);
  model.move_to(device());
  model.cast_to(DType::float64);
  model.eval();
  const Minibatch batch = sample_minibatch(edges, csr_from_dense(x), nodes, Tensor(), -1);
  CHECK_THAT(model(batch.first, batch.second, batch.features),
             close_to(gather(model(edges, x), nodes), 1e-12));
}

TEST_CASE("the graph model's gradients, with dropout, are right and are the CPU's") {
  const CsrPattern edges = random_edges(12);
  const CsrMatrix features = csr_from_dense(relu(randn({12, 6}, {.dtype = DType::float64})));
  const Tensor labels = randint(0, 3, {12});
  NodeClassifier model(6, 3);
  model.cast_to(DType::float64);
  const auto loss_on = [&](Device target) {
    const RandomScope same_masks({.seed = 5});
    return cross_entropy(model(to(edges, target), to(features, target)), to(labels, target));
  };
  const GradcheckResult result =
      gradcheck([&] { return loss_on(Device::cpu()); }, model.parameters());
  INFO(result.report());
  CHECK(result);

  const Tensors expected = grad(loss_on(Device::cpu()), model.parameters());
  model.move_to(device());
  const Tensors actual = grad(loss_on(device()), model.parameters());
  for (std::size_t i = 0; i < actual.size(); ++i)
    CHECK_THAT(actual[i], close_to(expected[i], 1e-10));
}

}  // namespace
}  // namespace spool::test
