// Trains one network on Fashion-MNIST with several processes: mpirun -n 2 data_parallel
#include <spool/spool.h>
#include <spool/train/distributed/distributed.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <string>

#include "../image_classifier/fashion_mnist.h"

using namespace spool;
using distributed::Reduce;
using distributed::World;

namespace {

struct Settings {
  std::string device = "best";
  int epochs = 3;
  int batch = 64;
  std::uint64_t seed = 1;
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::string checkpoint;
};

Tensor features(const Tensor& pixels) { return flatten((pixels - 72.9) / 90.0, 1); }

void train(World& world, nn::Sequential& model, const LabelledImages& split,
           const Settings& settings, Device device) {
  // Every rank shuffles alike, and then keeps its own share.
  const auto shuffled =
      data::from_tensors(split.images, split.labels).shuffle({.seed = settings.seed});
  const auto batches = world.shard(shuffled).batch(settings.batch).copy_to(device).prefetch(2);
  const std::int64_t steps = batches.size().value();
  optim::Adam adam(model.parameters(),
                   {.learning_rate = optim::cosine_decay(2e-3, settings.epochs * steps)});

  // One rank writes the file, and all read it.
  int epoch = 0;
  const Checkpoint checkpoint{
      {"model", model}, {"adam", adam}, {"data", batches}, {"epoch", epoch}};
  const bool is_saved = !settings.checkpoint.empty();
  if (is_saved && checkpoint.resume(settings.checkpoint) && world.rank() == 0) {
    std::printf("resuming after %d epochs\n", epoch);
  }

  distributed::DataParallel parallel(world, model, {.bucket_bytes = 256 << 10});
  while (epoch < settings.epochs) {
    Tensor loss_sum = zeros({}, {.device = device});
    for (const auto& [images, labels] : batches) {
      adam.zero_grad();
      const Tensor loss = cross_entropy(model(features(images)), labels);
      parallel.backward(loss);
      adam.step();
      loss_sum += detach(loss);
    }
    ++epoch;
    const double loss = world.all_reduce(loss_sum, Reduce::mean).item<double>() / steps;
    if (world.rank() != 0) continue;
    std::printf("epoch %d/%d  loss %.4f\n", epoch, settings.epochs, loss);
    std::fflush(stdout);
    if (is_saved) checkpoint.save(settings.checkpoint);
  }
}

double accuracy(World& world, nn::Sequential& model, const LabelledImages& split, Device device) {
  // No rank waits for another in this loop, so the shares may differ in size and leave out nothing.
  const auto batches = data::from_tensors(split.images, split.labels)
                           .shard(world.size(), world.rank())
                           .batch(256)
                           .copy_to(device);
  const NoGrad unrecorded;
  Tensor correct = zeros({}, {.dtype = DType::int64, .device = device});
  for (const auto& [images, labels] : batches) {
    correct += sum(argmax(model(features(images)), {.axes = 1}) == labels);
  }
  return world.all_reduce(correct).item<double>() / split.labels.size(0);
}

void run(World& world, const Settings& settings) {
  const Device device = settings.device == "cpu" ? Device::cpu() : world.best_device();
  if (world.rank() == 0) {
    std::printf("training on %d x %s\n", world.size(), device_name(device).c_str());
  }
  const auto [training, test, classes] = load_image_splits(settings.data);
  const std::int64_t pixels = test.images.size(1) * test.images.size(2);
  manual_seed(settings.seed);
  nn::Sequential model{nn::Linear(pixels, 256), relu, nn::Linear(256, 256), relu,
                       nn::Linear(256, classes)};
  model.move_to(device);
  train(world, model, training, settings, device);
  const double score = accuracy(world, model, test, device);
  if (world.rank() == 0) std::printf("test accuracy %.4f\n", score);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Trains one network on Fashion-MNIST with all the processes that mpirun starts.");
  app.option_defaults()->always_capture_default();
  app.add_option("--device", settings.device, "cpu, or best for a GPU each where there are any")
      ->check(CLI::IsMember({"cpu", "best"}));
  app.add_option("--epochs", settings.epochs, "Passes over the data")->check(CLI::Range(1, 100000));
  app.add_option("--batch", settings.batch, "Images in each rank's batch")
      ->check(CLI::Range(1, 100000));
  app.add_option("--seed", settings.seed, "Decides the first weights and the order of the data");
  app.add_option("--data", settings.data, "The folder of the four idx files, gzipped or not");
  app.add_option("--checkpoint", settings.checkpoint,
                 "A file, seen by every rank, to save each epoch in and to resume from");
  CLI11_PARSE(app, argc, argv);
  distributed::run([&](World& world) { run(world, settings); });
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
