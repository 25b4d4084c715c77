#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include <spool/spool.h>

#include "io/scratch.h"
#include "support/testing.h"
#include "train/stored_run.h"

namespace spool::test {
namespace {

using Numbers = std::vector<std::int64_t>;
using Pipeline = data::Dataset<Tensor>;

TEST_CASE("Adam resumes from a checkpoint bit for bit", "[resume]") {
  const auto train = [](optim::Adam& adam, const Tensor& w) {
    for (int step = 0; step < 2; ++step) {
      adam.zero_grad();
      backward(sum(w * w));
      adam.step();
    }
  };
  const Scratch scratch;
  const Tensor w = leaf({1});
  optim::Adam unbroken({w}, {.learning_rate = 0.1});
  train(unbroken, w);
  Checkpoint{{"w", w}, {"adam", unbroken}}.save(scratch.path("run"));
  train(unbroken, w);

  const Tensor copy = leaf({1});
  optim::Adam resumed({copy}, {.learning_rate = 0.1});
  Checkpoint{{"w", copy}, {"adam", resumed}}.load(scratch.path("run"));
  CHECK(resumed.step_count() == 2);
  train(resumed, copy);
  CHECK_THAT(copy, equals(w));
  CHECK_THAT(copy, close_to(values({0.603939})));
}

/// A program that trains for three epochs of three steps, or stops after `saves` checkpoints. Its
/// weights, order, noise and dropout all come from `seed`, unless there is a checkpoint at `path`.
bool train(const std::string& path, std::uint64_t seed, int saves) {
  manual_seed(seed);
  nn::Sequential model{nn::Linear(1, 6), nn::BatchNorm(6), nn::Dropout(0.3), nn::Linear(6, 1)};
  model.move_to(device());
  optim::AdamW adam(model.parameters(), {.learning_rate = optim::one_cycle(0.1, 9)});
  adam.add_group(model.at<nn::Linear>(0).parameters(), {.learning_rate = 0.05});
  optim::ReduceOnPlateau plateau(adam, {.patience = 0, .threshold = 0.99});
  const auto batches = data::range(11)
                           .shuffle()
                           .map([](const Tensor& i) { return i + randn({1}); }, {.workers = 2})
                           .batch(4)
                           .copy_to(device())
                           .prefetch(2);
  int epoch = 0;
  Tensor total = zeros({}, {.device = device()});
  const Checkpoint checkpoint{{"model", model},  {"adam", adam},   {"plateau", plateau},
                              {"data", batches}, {"epoch", epoch}, {"total", total}};
  checkpoint.resume(path);
  while (epoch < 3) {
    for (const Tensor& x : batches) {
      adam.zero_grad();
      const Tensor loss = mean(square(model(x) - sin(x)));
      backward(loss);
      adam.step();
      total = total + detach(loss);
      checkpoint.save(path);
      if (--saves == 0) return false;
    }
    plateau.step(total.item<double>());
    ++epoch;
    checkpoint.save(path);
    if (--saves == 0) return false;
  }
  return true;
}

TEST_CASE("a run that stops at every step ends in the same bytes as one that never does") {
  const Scratch scratch;
  CHECK(train(scratch.path("unbroken"), 1, 100));
  std::uint64_t seed = 1;
  while (seed < 100 && !train(scratch.path("broken"), seed, 1)) ++seed;
  CHECK(seed == 13);
  CHECK((bytes_of(scratch.path("broken")) == bytes_of(scratch.path("unbroken"))));
}

TEST_CASE("a stored checkpoint of version 1 loads whole, and its run goes on as it did") {
  const Scratch scratch;
  const std::string path = scratch.file({
#include "checkpoint_v1.inc"
  });
  manual_seed(99);
  StoredRun run;
  run.checkpoint.load(path);

  run.checkpoint.save(scratch.path("again"));
  const TensorMap again = load_safetensors(scratch.path("again"));
  for (const auto& [name, stored] : load_safetensors(path)) {
    CAPTURE(name);
    CHECK_THAT(again.at(name), equals(stored));
  }

  for (const Tensor& x : run.batches) run.step(x);
  CHECK(run.adam.step_count() == 6);
  CHECK_THAT(run.model.at<nn::Linear>(3).weight,
             close_to(tensor<float>({0.06108825, 0.50893325, -0.507587}, {1, 3}), 1e-5));
}

TEST_CASE("a checkpoint is a safetensors file with these names") {
  const Scratch scratch;
  const std::string path = scratch.path("run");
  nn::Linear layer(2, 1);
  optim::Sgd sgd({layer.weight}, {.momentum = 0.9});
  const Pipeline numbers = data::range(5).shuffle({.seed = 8}).prefetch(1);
  const TensorMap best = layer.state();
  double loss = 0.25;
  Checkpoint checkpoint{{"model", layer}, {"sgd", sgd}, {"data", numbers}, {"best", best}};
  checkpoint.add({"loss", loss});
  CHECK(!checkpoint.resume(path));
  set_random_state({.seed = UINT64_MAX, .draws = 4});
  checkpoint.save(path, {.metadata = {{"note", "ü"}}});

  CHECK(load_safetensors_metadata(path) == Metadata{{"note", "ü"}, {"spool.checkpoint", "1"}});
  std::string names;
  for (const auto& [name, tensor] : load_safetensors(path)) names += name + ' ';
  CHECK(names ==
        "best.bias best.weight data.0.shuffle.next_pass data.0.shuffle.pass data.0.shuffle.seed "
        "data.position data.rank data.size data.source_size data.stages "
        "loss model.bias model.weight random.draws random.seed "
        "sgd.0.momentum_buffer sgd.0.step sgd.group.0.fixed_rate sgd.step ");

  nn::Linear other(2, 1);
  other.load_state(load_checkpoint_part(path, "model"));
  CHECK_THAT(other.weight, equals(layer.weight));
  CHECK_THROWS_WITH(load_checkpoint_part(path, "mode"), mentions({"'mode'", "'model'", "'sgd'"}));

  loss = 0;
  best.at("weight") += 1;
  layer.move_to(device());
  layer.cast_to(DType::float64);
  CHECK(checkpoint.resume(path));
  CHECK(loss == 0.25);
  CHECK_THAT(best.at("weight"), equals(other.weight));
  CHECK(random_state() == RandomState{UINT64_MAX, 4});
}

TEST_CASE("a checkpoint that does not fit lists every fault, and changes nothing") {
  const Scratch scratch;
  const std::string path = scratch.path("run");
  int epoch = 7;
  TensorMap saved{{"shared", values({1})}};
  TensorMap wanted{{"shared", values({2})}};
  std::vector<std::string> faults{path};
  for (const std::string n : {"1", "2", "3", "4", "5", "6", "7"}) {
    saved["old" + n] = saved["grown" + n] = zeros({2});
    wanted["new" + n] = wanted["grown" + n] = zeros({3});
    faults.push_back("'model.new" + n + "' is missing");
    faults.push_back("'model.old" + n + "' is unexpected");
    faults.push_back("'model.grown" + n + "' is float32 [2], not float32 [3]");
  }
  const Pipeline by_two = data::range(8).batch(2);
  auto reader = by_two.start();
  Checkpoint{{"epoch", epoch}, {"model", saved}, {"data", by_two}}.save(path);
  epoch = 0;
  manual_seed(99);

  SECTION("by its names and shapes") {
    const Checkpoint checkpoint{{"epoch", epoch}, {"model", wanted}, {"data", by_two}};
    CHECK_THROWS_WITH(checkpoint.load(path), Mentions(faults));
    CHECK_THAT(wanted.at("shared"), equals(values({2})));
  }
  SECTION("because the last part refuses its values") {
    saved.at("shared") += 4;
    const Pipeline by_three = data::range(8).batch(3);
    const Checkpoint checkpoint{{"epoch", epoch}, {"model", saved}, {"data", by_three}};
    CHECK_THROWS_WITH(checkpoint.load(path), mentions({path, "'data'", "size is 4", "is 3"}));
    CHECK_THAT(saved.at("shared"), equals(values({5})));
  }
  CHECK(epoch == 0);
  CHECK(random_state() == RandomState{99, 0});
}

/// A part of the user's that forwards to one of spool's.
struct Wrapper {
  Pipeline numbers = data::range(6).shuffle();
  TensorMap state() const { return numbers.state(); }
  void load_state(const TensorMap& state) const { numbers.load_state(state); }
};

TEST_CASE("a part of the user's is held to its names, apart from those that spool has added") {
  const Scratch scratch;
  const std::string path = scratch.path("run");
  const Wrapper wrapper;
  const Checkpoint checkpoint{{"own", wrapper}};
  checkpoint.save(path);
  TensorMap saved = load_safetensors(path);
  const auto load_without = [&](const std::string& name) {
    saved.erase(name);
    save_safetensors(path, saved, {.metadata = load_safetensors_metadata(path)});
    checkpoint.load(path);
  };
  for (const char* name : {"own.stages", "own.source_size", "own.rank"}) load_without(name);
  CHECK_THROWS_WITH(load_without("own.size"), mentions({"'own.size' is missing"}));
}

TEST_CASE("a failed load undoes a part whose state() gives its live tensors") {
  struct Live {
    Tensor w = zeros({2});
    TensorMap state() const { return {{"w", w}}; }
    void load_state(const TensorMap& state) const { assign(w, state.at("w")); }
  } const live;
  struct Refusing {
    static TensorMap state() { return {{"w", zeros({9})}}; }
    static void load_state(const TensorMap& /*state*/) { throw InvalidArgument("never"); }
  } const refusing;
  const Scratch scratch;
  const Checkpoint checkpoint{{"live", live}, {"refusing", refusing}};
  checkpoint.save(scratch.path("run"));
  live.w += 1;
  CHECK_THROWS_WITH(checkpoint.load(scratch.path("run")), mentions({"'refusing'", "never"}));
  CHECK_THAT(live.w, equals(ones({2})));
}

TEST_CASE("saving copies nothing, loading holds one copy at most, and neither keeps any") {
  const Scratch scratch;
  const std::string path = scratch.path("run");
  nn::Linear layer(200, 200);
  optim::Adam adam(layer.parameters());
  backward(sum(layer(ones({200}))));
  adam.step();
  const Tensor other = zeros({200, 200});
  const Checkpoint checkpoint{{"adam", adam}, {"model", layer}, {"other", other}};
  const auto copies_of_a_weight = [](const auto& work) {
    const std::int64_t before = memory_stats().live_bytes;
    reset_peak_memory();
    work();
    CHECK(memory_stats().live_bytes == before);
    return static_cast<double>(memory_stats().peak_bytes - before) / (4 * 200 * 200);
  };
  CHECK(copies_of_a_weight([&] { checkpoint.save(path); }) < 0.1);
  CHECK(copies_of_a_weight([&] { checkpoint.load(path); }) < 4.1);
  CHECK(copies_of_a_weight([&] { load_checkpoint_part(path, "model"); }) < 1.1);
}

TEST_CASE("other files, versions and names are refused") {
  const Scratch scratch;
  const std::string path = scratch.path("run");
  int n = 0;
  const Checkpoint checkpoint{{"n", n}};
  checkpoint.save(path);
  const std::string whole = bytes_of(path);
  for (const std::string& bytes : {std::string(), whole.substr(0, whole.size() - 1)}) {
    CHECK_THROWS_AS(checkpoint.resume(scratch.file(bytes)), FileError);
  }
  CHECK_THROWS_WITH(checkpoint.resume(scratch.path(".")), mentions({"directory"}));
  save_safetensors(path, load_safetensors(path), {.metadata = {{"spool.checkpoint", "2"}}});
  CHECK_THROWS_WITH(checkpoint.resume(path), mentions({path, "version '2'"}));
  save_safetensors(path, load_safetensors(path));
  CHECK_THROWS_WITH(checkpoint.resume(path), mentions({path, "not a checkpoint"}));
  CHECK_THROWS_WITH(checkpoint.save(path, {.metadata = {{"spool.checkpoint", "2"}}}),
                    mentions({"reserved"}));
  CHECK_THROWS_WITH((Checkpoint{{"n", n}, {"n", n}}), mentions({"'n'", "taken"}));
  CHECK_THROWS_WITH((Checkpoint{{"random", n}}), mentions({"'random'", "taken"}));
  CHECK_THROWS_WITH((Checkpoint{{"a.b", n}}), mentions({"'a.b'"}));
  const Tensor unset;
  CHECK_THROWS_WITH((Checkpoint{{"w", unset}}.save(path)), mentions({"'w'", "unset"}));
}

/// Saves in a child process whose files may not pass `bytes`, and gives its wait status. A write
/// past that raises SIGXFSZ, and then fails as on a full disk. A FileError is the exit code 1.
int save_with_limit(const Checkpoint& checkpoint, const std::string& path, rlim_t bytes,
                    void (*on_limit)(int)) {
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    const rlimit limit{bytes, bytes};
    setrlimit(RLIMIT_FSIZE, &limit);
    prctl(PR_SET_DUMPABLE, 0);  // SIGXFSZ would dump core.
    // ThreadSanitizer defers a handler set by signal(), for ever in the child of a threaded
    // process.
    sysv_signal(SIGXFSZ, on_limit);
    try {
      checkpoint.save(path);
    } catch (const FileError&) {
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, WUNTRACED) == child);
  if (WIFSTOPPED(status)) {  // Its temporary file is in use, and must survive this save.
    checkpoint.save(path);
    kill(child, SIGKILL);
    REQUIRE(waitpid(child, &status, 0) == child);
  }
  return status;
}

TEST_CASE("a save that is killed or runs out of room leaves the old checkpoint") {
  const Scratch scratch;
  const std::string path = scratch.path("run");
  const Tensor w = zeros({500});
  const Checkpoint checkpoint{{"w", w}};
  checkpoint.save(path);
  const std::string old = bytes_of(path);
  w += 1;
  for (const rlim_t bytes : {rlim_t{3}, rlim_t{50}, rlim_t{1000}, rlim_t{old.size() - 1}}) {
    const int full = save_with_limit(checkpoint, path, bytes, SIG_IGN);
    CHECK((WIFEXITED(full) && WEXITSTATUS(full) == 1));
    CHECK(scratch.count_files() == 1);
    const int killed = save_with_limit(checkpoint, path, bytes, SIG_DFL);
    CHECK(WIFSIGNALED(killed));
    CHECK(scratch.count_files() == 2);
    CHECK((bytes_of(path) == old));
  }
  save_with_limit(checkpoint, path, 1000, [](int) { raise(SIGSTOP); });
  CHECK(scratch.count_files() == 2);
  checkpoint.save(path);
  CHECK(scratch.count_files() == 1);
  CHECK_THAT(load_checkpoint_part(path, "w").at(""), equals(w));
}

/// Appends the numbers in the next `count` elements, or in as many as there are.
void read(data::Reader<Tensor>& reader, int count, Numbers& numbers) {
  for (; count > 0; --count) {
    const std::optional<Tensor> element = reader.next();
    if (!element) return;
    for (const std::int64_t n : element->to_vector<std::int64_t>()) numbers.push_back(n);
  }
}

Numbers read(const Pipeline& pipeline, int count) {
  Numbers numbers;
  auto reader = pipeline.start();
  read(reader, count, numbers);
  return numbers;
}

Tensor add_noise(const Tensor& x) { return 1000 * x + randint(0, 1000, {}); }

TEST_CASE("every kind of pipeline resumes from every position") {
  const auto coin = [](const Tensor&) { return rand({}).item<double>() < 0.7; };
  const auto length = [](const Tensor& x) { return x.item<std::int64_t>(); };
  const auto values_of = [](const data::Padded& batch) { return batch.values; };
  const auto difference = [](const Tensor& a, const Tensor& b) { return a - 7 * b; };
  const auto draw = [left = 6]() mutable {
    return left-- > 0 ? std::optional(randint(0, 1000, {})) : std::nullopt;
  };
  const auto build = [&] {
    const auto shuffled = [](int count) { return data::range(count).shuffle(); };
    const Pipeline shared = shuffled(6);
    return std::vector<Pipeline>{
        shuffled(11).map(add_noise, {.workers = 3}).batch(3).copy_to(device()).prefetch(2),
        shuffled(3).map(add_noise).repeat().batch(2).take(7),
        shuffled(2).repeat(2).map(add_noise).repeat(3).shard(3, 1).prefetch(1),
        shuffled(5).filter(coin).repeat(2).batch(2, {.drop_last = true}),
        data::range(4).map(add_noise).repeat().shuffle({.buffer = 3}),
        shuffled(12).bucket_by_length(length, {3, 8}, 2).map(values_of),
        data::zip(shared.map(add_noise), shared).map(difference),
        data::from_generator(draw).map(add_noise),
        shuffled(4).batch(INT64_MAX),
        shuffled(0).repeat()};
  };
  constexpr int all = 9;
  for (int stop = 0; stop <= all; ++stop) {
    const std::vector<Pipeline> originals = build();
    const std::vector<Pipeline> copies = build();
    for (std::size_t i = 0; i < originals.size(); ++i) {
      CAPTURE(i, stop);
      read(originals[i], 1);
      auto reader = originals[i].start();
      Numbers skipped;
      read(reader, stop, skipped);
      read(originals[i].take(2), all);  // An evaluation in the middle of the pass.
      const TensorMap state = originals[i].state();
      copies[i].load_state(state);
      copies[i].load_state(copies[i].state());
      if (state.at("position").item<int>() >= 0) {
        Numbers rest;
        read(reader, all, rest);
        CHECK(read(copies[i], all) == rest);
      }
      CHECK(read(copies[i], all) == read(originals[i], all));
    }
  }
}

bool keep_all(const Tensor& /*x*/) { return true; }

TEST_CASE("a state from within a pass is refused by any other pipeline") {
  const Pipeline rows = data::range(100);
  const Pipeline kept = rows.filter(keep_all);
  const auto length = [](const Tensor& x) { return x.item<std::int64_t>(); };
  const auto buckets = [&](std::int64_t boundary) {
    return rows.bucket_by_length(length, {boundary}, 4).map([](const data::Padded& batch) {
      return batch.values;
    });
  };
  const std::pair<Pipeline, Pipeline> changes[] = {
      {kept.batch(4), kept.batch(16)},
      {kept.batch(4), kept.batch(4).batch(2)},
      {kept.shard(2, 0), kept.shard(3, 0)},
      {kept, data::range(99).filter(keep_all)},
      {rows.batch(34), rows.batch(40)},
      {rows.repeat().batch(4), rows.repeat().batch(5)},
      {rows.shuffle().batch(10), data::range(95).shuffle().batch(10)},
      {rows.shuffle().batch(10), rows.batch(10).shuffle()},
      {rows.shuffle({.buffer = 5}), rows.shuffle({.buffer = 6})},
      {buckets(10), buckets(20)}};
  for (const auto& [saved, changed] : changes) {
    changed.load_state(saved.state());
    auto reader = saved.start();
    reader.next();
    CHECK_THROWS_WITH(changed.load_state(saved.state()), mentions({"only between passes"}));
  }
}

TEST_CASE("a position past the end of a pass of unknown size is an error") {
  int limit = 100;
  const Pipeline small =
      data::range(100).filter([&](const Tensor& x) { return x.item<int>() < limit; });
  TensorMap state = small.state();
  assign(state.at("position"), 40);
  limit = 40;
  small.load_state(state);
  CHECK(read(small, 1).empty());
  limit = 39;
  small.load_state(state);
  CHECK_THROWS_WITH(read(small, 1), mentions({"after 40 elements", "fewer"}));
}

TEST_CASE("a state that has no record of its stages resumes where it was") {
  // As the first release wrote it after three batches, and went on.
  const auto count = [](std::uint64_t n) { return tensor({n}, {}); };
  const TensorMap stored{{"position", tensor<std::int64_t>({3}, {})},
                         {"size", tensor<std::int64_t>({-1}, {})},
                         {"0.shuffle.seed", count(7)},
                         {"0.shuffle.pass", count(0)},
                         {"0.shuffle.next_pass", count(1)},
                         {"1.filter.seed", count(8121365371091678313)},
                         {"1.filter.pass", count(0)},
                         {"1.filter.next_pass", count(1)}};
  const Pipeline batches = data::range(12).shuffle().filter(keep_all).batch(2);
  CHECK(batches.load_state(stored).empty());
  CHECK(read(batches, 9) == Numbers{8, 0, 11, 5, 3, 9});
}

TEST_CASE("starting a pass by its number goes on from a loaded position in that pass") {
  const Pipeline numbers = data::range(6).shuffle();
  Numbers first, rest, resumed;
  auto reader = numbers.start(3);
  read(reader, 2, first);
  const TensorMap state = numbers.state();
  read(reader, 9, rest);
  numbers.load_state(state);
  reader = numbers.start(3);
  read(reader, 9, resumed);
  CHECK(resumed == rest);

  numbers.load_state(state);
  reader = numbers.start(4);
  read(reader, 9, resumed);
  CHECK(resumed.size() == 4 + 6);
}

TEST_CASE("resuming does not compute the elements that it skips") {
  std::atomic<int> calls = 0;
  const auto count = [&](const Tensor& x) {
    ++calls;
    return x;
  };
  const Pipeline endless = data::range(10).repeat().map(count).batch(3).shard(2, 0);
  TensorMap state = endless.state();
  assign(state.at("position"), 1'000'000'000'001);
  endless.load_state(state);
  CHECK(read(endless, 1) == Numbers{6, 7, 8});
  CHECK(calls == 3);
}

TEST_CASE("a pass that is under way follows a state that is loaded") {
  const Pipeline numbers = data::range(6).prefetch(2);
  const TensorMap between_passes = numbers.state();
  auto reader = numbers.start();
  Numbers seen;
  read(reader, 2, seen);
  const TensorMap after_two = numbers.state();
  read(reader, 3, seen);
  numbers.load_state(after_two);
  read(reader, 2, seen);
  numbers.load_state(between_passes);
  read(reader, 2, seen);
  CHECK(seen == Numbers{0, 1, 2, 3, 4, 2, 3});
  CHECK(read(numbers, 2) == Numbers{0, 1});

  const auto batches = numbers.batch(2).start();
  CHECK_THROWS_WITH(numbers.state(), mentions({"the dataset that the loop reads"}));
  CHECK_THROWS_WITH(numbers.shuffle().load_state(after_two),
                    mentions({"'0.shuffle.seed' is missing"}));
}

}  // namespace
}  // namespace spool::test
