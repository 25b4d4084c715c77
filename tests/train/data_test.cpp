// Catch2's assertions are not thread-safe, so the functions that pipelines call only take notes.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <memory>
#include <set>
#include <thread>
#include <variant>

#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Numbers = std::vector<std::int64_t>;
using Rows = std::vector<Numbers>;
using Strings = std::vector<std::string>;

const Numbers ten{0, 1, 2, 3, 4, 5, 6, 7, 8, 9};

template <class T>
std::vector<T> all(data::Reader<T> reader) {
  std::vector<T> elements;
  while (std::optional<T> element = reader.next()) elements.push_back(std::move(*element));
  CHECK(!reader.next().has_value());
  CHECK(!reader.next().has_value());
  return elements;
}

template <class T>
std::vector<T> all(const data::Dataset<T>& dataset) {
  std::vector<T> elements = all(dataset.start());
  if (dataset.size()) CHECK(*dataset.size() == std::ssize(elements));
  return elements;
}

std::int64_t number(const Tensor& x) { return x.item<std::int64_t>(); }

Rows rows(const data::Dataset<Tensor>& dataset) {
  Rows result;
  for (const Tensor& x : all(dataset)) result.push_back(x.to_vector<std::int64_t>());
  return result;
}

/// The values of int64 scalars, which must be on `where`.
Numbers scalars(const data::Dataset<Tensor>& dataset, Device where = Device::cpu()) {
  Numbers result;
  for (const Tensor& x : all(dataset)) {
    CHECK(x.device() == where);
    CHECK(x.dtype() == DType::int64);
    CHECK(x.rank() == 0);
    result.push_back(number(x));
  }
  return result;
}

data::Dataset<std::int64_t> count_to(std::int64_t count) { return data::range(count).map(number); }

data::Dataset<std::int64_t> endless() {
  return data::from_generator([next = std::int64_t{0}]() mutable { return std::optional(next++); });
}

Numbers sorted(Numbers numbers) {
  std::ranges::sort(numbers);
  return numbers;
}

/// Whether the condition comes to hold within ten seconds.
bool eventually(const std::function<bool()>& condition) {
  const auto deadline = Clock::now() + 10s;
  while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  return condition();
}

struct Example {
  Tensor image;
  Tensor label;
  friend auto fields(Example& e) { return std::tie(e.image, e.label); }
};

struct Utterance {
  Tensor audio;
  std::string text;
  friend auto fields(Utterance& u) { return std::tie(u.audio, u.text); }
};

// Sources and order

TEST_CASE("sources give their elements in order, on every pass") {
  const auto range = data::range(10);
  CHECK(scalars(range) == ten);
  CHECK(scalars(range) == ten);
  CHECK(scalars(data::range(0)).empty());
  CHECK(all(data::from_vector(Strings{"a", "b"})) == Strings{"a", "b"});

  const auto generated = data::from_generator([next = std::int64_t{0}]() mutable {
    return next < 10 ? std::optional(next++) : std::nullopt;
  });
  CHECK(all(generated) == ten);
  CHECK(all(generated) == ten);
  CHECK(!generated.size().has_value());
}

TEST_CASE("generators and elements need not be copyable") {
  using Owned = std::unique_ptr<std::int64_t>;
  const auto owned = data::from_generator([] {
    return [next = std::make_unique<std::int64_t>(0)] {
      return std::optional(std::make_unique<std::int64_t>((*next)++));
    };
  });
  const auto numbers = owned.take(10).shuffle().prefetch(2).map([](Owned n) { return *n; });
  CHECK(sorted(all(numbers)) == ten);
  CHECK(sorted(all(numbers)) == ten);
}

TEST_CASE("from_tensors slices any view on any device, unrecorded") {
  const Tensor xs = scrambled(values({1, 2, 3, 4, 5, 6}, {3, 2})).set_requires_grad(true);
  const auto pairs = data::from_tensors(xs, arange(3));
  std::int64_t count = 0;
  for (const auto& [x, y] : pairs) {
    CHECK_THAT(x, equals(select(xs, 0, count)));
    CHECK(!x.requires_grad());
    CHECK(number(y) == count++);
  }
  CHECK(count == 3);
  for (const auto& [x, y] : pairs.shuffle().batch(2))
    CHECK_THAT(x, equals(gather(xs, to(y, device()))));
}

TEST_CASE("take, repeat, shard, filter and zip") {
  CHECK(all(count_to(10).take(3)) == Numbers{0, 1, 2});
  CHECK(all(count_to(10).take(99)) == ten);
  CHECK(all(endless().take(0)).empty());
  CHECK(all(count_to(2).repeat(2)) == Numbers{0, 1, 0, 1});
  CHECK(all(count_to(2).repeat(0)).empty());
  CHECK(all(count_to(2).repeat().take(5)) == Numbers{0, 1, 0, 1, 0});
  CHECK(all(count_to(10).shard(4, 1)) == Numbers{1, 5, 9});
  CHECK(all(count_to(10).shard(4, 2)) == Numbers{2, 6});
  CHECK(all(count_to(2).shard(4, 3)).empty());
  CHECK(all(count_to(10).filter([](std::int64_t n) { return n % 4 == 0; })) == Numbers{0, 4, 8});

  const auto nothing = count_to(3).filter([](std::int64_t) { return false; });
  CHECK(all(nothing.repeat()).empty());

  const auto digits = [](std::int64_t a, std::int64_t b) { return 10 * a + b; };
  CHECK(all(data::zip(count_to(3), count_to(2).repeat()).map(digits)) == Numbers{0, 11, 20});
  CHECK(all(data::zip(endless(), count_to(2)).map(digits)) == Numbers{0, 11});
}

TEST_CASE("shuffle gives a new order on each pass, which the seed and the pass decide") {
  const auto shuffled = count_to(10).shuffle({.seed = 1});
  const Numbers first = all(shuffled);
  const Numbers second = all(shuffled.prefetch(1));
  CHECK(sorted(first) == ten);
  CHECK(sorted(second) == ten);
  CHECK(first != second);
  CHECK(scalars(data::range(10).shuffle({.seed = 1})) == first);
  CHECK(all(count_to(10).shuffle({.seed = 2})) != first);
  CHECK(all(shuffled.start(0)) == first);
  CHECK(all(shuffled) == second);

  const Rows rounds = rows(shuffled.repeat(2).batch(10));
  CHECK(sorted(rounds[1]) == ten);
  CHECK(rounds[0] != rounds[1]);
  for (auto [a, b] : data::zip(shuffled, shuffled)) CHECK(a == b);

  const auto unseeded = [](std::uint64_t process_seed) {
    manual_seed(process_seed);
    return scalars(data::range(10).shuffle());
  };
  CHECK(unseeded(5) == unseeded(5));
  CHECK(unseeded(5) != unseeded(6));
}

TEST_CASE("shuffle makes every order equally likely") {
  std::map<Numbers, int> counts;
  for (const Numbers& order : rows(data::range(3).shuffle().repeat(6000).batch(3))) ++counts[order];
  CHECK(counts.size() == 6);
  for (const auto& [order, count] : counts) CHECK(std::abs(count - 1000) < 120);  // 4 sigma
}

TEST_CASE("a shuffle with a buffer looks only that far ahead") {
  const Numbers order = all(endless().shuffle({.buffer = 3}).take(50));
  CHECK(order != sorted(order));
  CHECK(std::set(order.begin(), order.end()).size() == 50);
  for (int i = 0; i < 50; ++i) CHECK(order[i] < i + 3);
}

// Writing to elements

/// Checks that the tensor which `find` picks out of each element is 8 on every pass, wherever it is
/// halved in place.
template <class T, class Find>
void check_writes_stay_local(const data::Dataset<T>& source, Find find) {
  const auto halve = [=](const T& element) {
    find(element) /= 2;
    return element;
  };
  const auto halve_and_keep = [=](const T& element) { return find(halve(element)).defined(); };
  for (int pass = 0; pass < 2; ++pass) {
    for (const T& element : source.map(halve)) CHECK(find(element).template item<int>() == 4);
    all(source.filter(halve_and_keep));
    for (const T& element : source.repeat(2).prefetch(2)) {
      CHECK(find(halve(element)).template item<int>() == 4);
    }
  }
}

Tensor eights(const Shape& shape = {}) { return full(shape, 8, {.device = device()}); }

TEST_CASE("a write to an element changes nothing else, whatever the source") {
  const auto itself = [](const Tensor& x) { return x; };
  const Tensor table = eights({3});
  const Tensor one = eights();
  const auto row = [&](std::int64_t i) { return select(table, 0, i); };
  const auto same = [&] { return std::optional(one); };
  for (const auto& source : {data::from_tensors(table), data::from_tensors(table).batch(1),
                             data::from_vector(Tensors{one, one}).copy_to(device()),
                             count_to(3).map(row), data::from_generator(same).take(2)}) {
    check_writes_stay_local(source, itself);
  }
  CHECK_THAT(table, equals(eights({3})));
  CHECK_THAT(one, equals(eights()));
}

TEST_CASE("a write to an element changes nothing else, wherever the element holds the tensor") {
  const auto check = [](const auto& element, auto find) {
    check_writes_stay_local(data::from_vector(std::vector{element}), find);
  };
  struct NoFields {
    int label = 0;
    std::string name;
    Tensor views[2];
    std::optional<Example> example;
    unsigned flag : 1;
  };
  check(Example{eights(), Tensor()}, [](const auto& e) { return e.image; });
  check(TensorMap{{"x", eights()}}, [](const auto& map) { return map.at("x"); });
  check(std::pair(1, Tensors{eights()}), [](const auto& pair) { return pair.second[0]; });
  check(std::variant<int, Tensor>(eights()), [](const auto& v) { return std::get<Tensor>(v); });
  check(csr_from_dense(eights({1, 1})), [](const CsrMatrix& s) { return s.values(); });
  const NoFields plain{0, "", {Tensor(), eights()}, Example{eights(), Tensor()}, 0};
  check(plain, [](const NoFields& e) { return e.views[1]; });
  check(plain, [](const NoFields& e) { return e.example->image; });
}

TEST_CASE("types that a pipeline cannot see into pass through it") {
  struct Derived : Example {
    int label = 0;
  };
  struct Constant {
    const Tensor x;
  };
  struct Tree {
    std::vector<Tree> children;
    std::filesystem::path path;
    std::vector<bool> flags;
  };
  const auto make = [](std::int64_t) {
    return std::tuple(Derived(), Constant(), Tree{{Tree()}, "a/b", {true}}, data::range(1));
  };
  CHECK(count_to(1).map(make).start().next().has_value());
}

TEST_CASE("a generator may fill the same buffer again and again") {
  const Tensor buffer = zeros({}, {.dtype = DType::int64});
  const auto refill = [&] { return std::optional(buffer += 1); };
  CHECK(rows(data::from_generator(refill).take(3).batch(3)) == Rows{{1, 2, 3}});
}

TEST_CASE("a tensor that nothing else holds is not copied, and a filter holds only indices") {
  const void* made = nullptr;
  const auto make = [&](std::int64_t) {
    Tensor x = ones({2, 2});
    made = x.raw_data();
    return x;
  };
  const auto flat = [](const Tensor& x) { return flatten(x); };
  const Tensor delivered = all(count_to(1).map(make).map(flat)).at(0);
  CHECK(delivered.raw_data() == made);

  const auto kept =
      data::from_tensors(ones({100, 1000})).filter([](const Tensor&) { return true; });
  const std::int64_t before = memory_stats().live_bytes;
  auto reader = kept.shuffle().start();
  reader.next();
  CHECK(memory_stats().live_bytes == before);
}

// Batches

TEST_CASE("batch keeps a short last batch unless told otherwise") {
  CHECK(rows(data::range(5).batch(2)) == Rows{{0, 1}, {2, 3}, {4}});
  CHECK(rows(count_to(5).batch(2)) == Rows{{0, 1}, {2, 3}, {4}});
  CHECK(rows(data::range(5).batch(2, {.drop_last = true})) == Rows{{0, 1}, {2, 3}});
  CHECK(rows(data::range(0).batch(2)).empty());
  CHECK(all(data::range(6).batch(3).batch(2))[0].shape() == Shape{2, 3});
  const auto total = [](const Numbers& items) { return items.front() + items.back(); };
  CHECK(all(count_to(5).batch(2, total)) == Numbers{1, 5, 8});
}

TEST_CASE("batch goes part by part through tuples, maps and users' types") {
  const auto mixed = data::range(2).map([](const Tensor& n) {
    return std::tuple(TensorMap{{"n", n}}, 0.5F, Example{n, n + 5}, Utterance{n, "a"});
  });
  const auto [named, halves, example, utterances] = all(mixed.batch(2)).at(0);
  CHECK_THAT(named.at("n"), equals(arange(2)));
  CHECK_THAT(halves, equals(full({2}, 0.5)));
  CHECK_THAT(example.label, equals(arange(5, 7)));
  CHECK(std::get<1>(utterances) == Strings{"a", "a"});
}

TEST_CASE("padded_batch pads every axis and gives the lengths") {
  const auto ragged = data::from_vector(
      Tensors{values({1, 2}, {1, 2}), values({}, {0, 1}), scrambled(values({3, 4}, {2, 1}))});
  const data::Padded batch = all(ragged.padded_batch(3, {.value = -1})).at(0);
  CHECK_THAT(batch.values, equals(values({1, 2, -1, -1, -1, -1, -1, -1, 3, -1, 4, -1}, {3, 2, 2})));
  CHECK_THAT(batch.lengths, equals(values({1, 0, 2}, DType::int64)));
  CHECK(batch.values.device() == device());
  CHECK(batch.lengths.device() == device());
}

TEST_CASE("bucket_by_length batches elements of like length") {
  const auto sequences = data::from_vector(Numbers{9, 1, 3, 6, 5, 2, 0, 7}).map([](std::int64_t n) {
    return arange(n);
  });
  const auto lengths = [&](bool drop_last) {
    const auto length = [](const Tensor& x) { return x.size(0); };
    return rows(sequences.bucket_by_length(length, {3, 6}, 2, {.drop_last = drop_last})
                    .map([](const data::Padded& batch) { return batch.lengths; }));
  };
  CHECK(lengths(false) == Rows{{9, 6}, {3, 5}, {1, 2}, {0}, {7}});
  CHECK(lengths(true) == Rows{{9, 6}, {3, 5}, {1, 2}});
}

TEST_CASE("pipelines refuse what makes no sense") {
  const auto range = data::range(3);
  CHECK_THROWS_WITH(data::range(-1), mentions({"range", "-1"}));
  CHECK_THROWS_WITH(data::from_tensors(ones({})), mentions({"from_tensors", "scalar"}));
  CHECK_THROWS_WITH(data::from_tensors(ones({2}), ones({3})), mentions({"[2]", "[3]"}));
  CHECK_THROWS_WITH(range.batch(0), mentions({"batch", "size is 0"}));
  CHECK_THROWS_WITH(range.take(-1), mentions({"take", "-1"}));
  CHECK_THROWS_WITH(range.repeat(-1), mentions({"repeat", "-1"}));
  CHECK_THROWS_WITH(range.shard(2, 2), mentions({"shard", "index is 2"}));
  CHECK_THROWS_WITH(range.prefetch(0), mentions({"prefetch", "depth is 0"}));
  CHECK_THROWS_WITH(range.map(number, {.workers = -1}), mentions({"map", "workers is -1"}));
  CHECK_THROWS_WITH(range.repeat().shuffle(), mentions({"never ends", ".buffer"}));
  CHECK_THROWS_WITH(range.bucket_by_length(number, {2, 2}, 1), mentions({"[2, 2]", "increase"}));
  CHECK_THROWS_AS(range.copy_to(Device::cuda(63)), DeviceError);

  const auto batch_of = [](const auto& a, const auto& b) {
    all(data::from_vector(std::vector{a, b}).batch(2));
  };
  CHECK_THROWS_WITH(batch_of(ones({1}), ones({2})), mentions({"element 1", "padded_batch"}));
  CHECK_THROWS_WITH(batch_of(ones({2}), arange(2)), mentions({"float32", "int64"}));
  CHECK_THROWS_WITH(batch_of(TensorMap{{"a", ones({})}}, TensorMap{{"b", ones({})}}),
                    mentions({"element 1", "keys"}));
}

// Threads

TEST_CASE("a map's workers run at once, and its results stay in order") {
  std::atomic<int> begun = 0;
  std::atomic<int> finished = 0;
  const auto last_first = [&](std::int64_t n) -> std::int64_t {
    ++begun;
    if (n < 4 && !eventually([&] { return begun >= 4 && finished >= 3 - n; })) return -1;
    ++finished;
    return n;
  };
  CHECK(all(count_to(10).map(last_first, {.workers = 4})) == ten);
}

TEST_CASE("a map's draws depend on the seed, pass and index, and not on threads") {
  const auto noise = [](std::int64_t workers, std::uint64_t seed) {
    return data::range(20).map([](const Tensor&) { return randint(0, 1 << 30, {}); },
                               {.workers = workers, .seed = seed});
  };
  const RandomState before = random_state();
  const auto serial = noise(0, 1);
  const auto parallel = noise(4, 1);
  const Numbers first = scalars(serial);
  const Numbers second = scalars(serial);
  CHECK(std::set(first.begin(), first.end()).size() == 20);
  CHECK(first != second);
  CHECK(scalars(parallel) == first);
  CHECK(scalars(parallel.prefetch(2)) == second);
  CHECK(scalars(noise(4, 2)) != first);
  CHECK(random_state() == before);
}

TEST_CASE("nothing in a pipeline is recorded, and workers start no threads of their own") {
  const Tensor w = leaf({2});
  const int threads = thread_count();
  const auto note = [&](std::int64_t) {
    return std::pair((w * w).requires_grad(), thread_count());
  };
  CHECK(all(count_to(1).map(note)).at(0) == std::pair(false, threads));
  CHECK(all(count_to(1).map(note, {.workers = 2})).at(0) == std::pair(false, 1));
  CHECK(thread_count() == threads);
  for ([[maybe_unused]] auto n : count_to(1)) CHECK((w * w).requires_grad());
}

TEST_CASE("prefetch works ahead by its depth and no further") {
  std::atomic<int> made = 0;
  auto reader = endless().map([&](std::int64_t) { return ++made; }).prefetch(3).start();
  CHECK(eventually([&] { return made >= 3; }));
  CHECK(reader.next() == 1);
  CHECK(eventually([&] { return made >= 4; }));
  std::this_thread::sleep_for(20ms);
  CHECK(made == 4);
}

TEST_CASE("threads can make passes over one dataset at once") {
  const auto shuffled = count_to(10).shuffle().prefetch(2);
  Rows orders(4);
  {
    std::vector<std::jthread> readers(orders.size());
    for (std::size_t i = 0; i < orders.size(); ++i) {
      readers[i] = std::jthread([&, i] {
        for (const std::int64_t n : shuffled) orders[i].push_back(n);
      });
    }
  }
  for (const Numbers& order : orders) CHECK(sorted(order) == ten);
  CHECK(std::set(orders.begin(), orders.end()).size() == 4);
}

TEST_CASE("an exception arrives in its element's turn, and again after that", "[exceptions]") {
  const auto fail_at_three = [](std::int64_t n) {
    if (n == 3) throw std::domain_error("item 3 is bad");
    if (n < 3) std::this_thread::sleep_for(5ms);
    return n;
  };
  const auto identity = [](std::int64_t n) { return n; };
  for (const auto& failing : {count_to(10).map(fail_at_three, {.workers = 4}).prefetch(2),
                              count_to(10).map(fail_at_three).map(identity, {.workers = 4}),
                              count_to(10).map(fail_at_three)}) {
    auto reader = failing.start();
    for (int n = 0; n < 3; ++n) CHECK(reader.next() == n);
    CHECK_THROWS_WITH(reader.next(), "item 3 is bad");
    CHECK_THROWS_AS(reader.next(), std::domain_error);
    CHECK(failing.start().next() == 0);
  }
}

TEST_CASE("dropping a reader stops its threads at once", "[shutdown]") {
  const auto count_threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto identity = [](std::int64_t n) { return n; };
  const auto only_zero = [](std::int64_t n) { return n == 0; };
  // The first thread makes ThreadSanitizer start one of its own.
  all(count_to(1).prefetch(1));
  const auto threads_before = count_threads();
  for (const auto& dataset : {endless().prefetch(2).map(identity).prefetch(2),
                              endless().prefetch(2).map(identity, {.workers = 3}).prefetch(2),
                              endless().filter(only_zero).prefetch(2).prefetch(2)}) {
    for (int round = 0; round < 100; ++round) {
      auto reader = dataset.start();
      REQUIRE(reader.next() == 0);
      const auto dropped = Clock::now();
      reader = {};
      REQUIRE(Clock::now() - dropped < 1s);
    }
  }
  // The kernel lists a thread for a moment after it has been joined.
  CHECK(eventually([&] { return count_threads() <= threads_before; }));
}

// Copying to a device. Each case runs with and without prefetch, and the suite runs it with the
// CPU and with a GPU as the test device.

template <class T>
data::Dataset<T> copied(const data::Dataset<T>& dataset, Device target = device()) {
  const bool prefetches = GENERATE(false, true);
  return prefetches ? dataset.copy_to(target).prefetch(1) : dataset.copy_to(target);
}

TEST_CASE("a range reaches the device in order, and then ends",
          "[tf:testCopyToDevice][tf:testCopyToDeviceWithPrefetch]"
          "[tf:testCopyToDeviceGpu][tf:testCopyToDeviceGpuWithPrefetch]") {
  CHECK(scalars(copied(data::range(10)), device()) == ten);
}

TEST_CASE("copying to the source's device is valid", "[tf:testCopyToSameDevice]") {
  CHECK(scalars(copied(data::range(10).copy_to(device())), device()) == ten);
}

TEST_CASE("a copy there and back changes nothing", "[tf:testCopyToDevicePingPongCPUGPU]") {
  CHECK(scalars(copied(data::range(10).copy_to(device()), Device::cpu())) == ten);
  if (device().is_cuda()) {
    const Device last = Device::cuda(cuda_device_count() - 1);
    CHECK(scalars(data::range(10).copy_to(device()).prefetch(2).copy_to(last), last) == ten);
  }
}

TEST_CASE("a copy keeps dtype and shape",
          "[tf:testCopyToDeviceInt32][tf:testCopyToDeviceGpuInt32]"
          "[tf:testCopyToDeviceGpuInt32AndPrefetch]") {
  const Tensor element = tensor<std::int32_t>({0, 1, 2, 3});
  const Tensors sent{element, scrambled(randn({2, 3})), zeros({0, 2})};
  const Tensors received = all(copied(data::from_vector(sent)));
  REQUIRE(received.size() == sent.size());
  for (std::size_t i = 0; i < sent.size(); ++i) {
    CHECK_THAT(received[i], equals(sent[i]));
    CHECK(received[i].device() == device());
    CHECK(sent[i].device().is_cpu());
  }
}

TEST_CASE("a copy keeps the keys of a map",
          "[tf:testCopyDictToDevice][tf:testCopyDictToDeviceWithPrefetch]") {
  const auto named = data::range(10).map([](const Tensor& n) { return TensorMap{{"a", n}}; });
  CHECK(scalars(copied(named).map([](const TensorMap& map) { return map.at("a"); }), device()) ==
        ten);
}

TEST_CASE("strings pass through a copy",
          "[tf:testCopyToDeviceGpuStrings][tf:testCopyToDeviceGpuStringsAndPrefetch]") {
  const std::vector<Strings> sent{{"a", "b", "c"}};
  CHECK(all(copied(data::from_vector(sent))) == sent);
}

TEST_CASE("a copy finds tensors in vectors, optionals and users' types") {
  using Maybe = std::optional<Tensor>;
  const auto nested = data::range(3).map([](const Tensor& n) {
    return std::tuple(std::vector<Maybe>{std::nullopt, n}, Example{n + 1, Tensor()},
                      std::map<int, Utterance>{{7, {n + 2, "text"}}});
  });
  std::int64_t n = 0;
  for (const auto& [maybes, example, utterances] : copied(nested)) {
    CHECK(!maybes[0].has_value());
    CHECK(!example.label.defined());
    CHECK(utterances.at(7).text == "text");
    std::int64_t expected = n++;
    for (const Tensor& x : {*maybes[1], example.image, utterances.at(7).audio}) {
      CHECK(x.device() == device());
      CHECK(number(x) == expected++);
    }
  }
  CHECK(n == 3);
}

TEST_CASE("a copy keeps a sparse matrix's entries, even a stored zero",
          "[tf:testCopySparseTensorsToDevice][tf:testCopySparseTensorsToDeviceWithPrefetch]") {
  const auto matrix = [](const Tensor& n) {
    return csr_from_coo(tensor<std::int64_t>({number(n) % 2, 0}, {1, 2}), reshape(n, {1}), {2, 2});
  };
  std::int64_t n = 0;
  for (const CsrMatrix& s : copied(data::range(10).map(matrix))) {
    CHECK(s.device() == device());
    CHECK(s.shape() == Shape{2, 2});
    CHECK_THAT(s.pattern().indices(), equals(tensor<std::int64_t>({n % 2, 0}, {1, 2})));
    CHECK_THAT(s.values(), equals(tensor<std::int64_t>({n++}, {1})));
  }
  CHECK(n == 10);
}

TEST_CASE("sparse matrices are batched, and a pattern that they share is copied once") {
  const CsrMatrix eye = csr_eye(3);
  const auto elements =
      data::range(5).map([&](const Tensor& n) { return eye.with_values(eye.values() * n); });
  const auto with_pattern = [&](const CsrMatrix& s) {
    return std::tuple(s, eye.pattern(), CsrMatrix());
  };
  const auto batches = all(copied(elements.batch(2).map(with_pattern)));
  REQUIRE(batches.size() == 3);
  CHECK_THAT(to_dense(std::get<0>(batches[1])),
             equals(stack({2 * to_dense(eye), 3 * to_dense(eye)})));
  for (const auto& [batch, pattern, unset] : batches) {
    CHECK(pattern.device() == device());
    CHECK(&detail::structure_of(batch.pattern()) == &detail::structure_of(std::get<1>(batches[0])));
    CHECK(!unset.defined());
  }
}

TEST_CASE("a restart midway begins again, and drops what was fetched",
          "[tf:testCopyToDeviceWithReInit][tf:testCopyToDeviceWithReInitAndPrefetch]"
          "[tf:testCopyToDeviceGpuWithReInit][tf:testCopyToDeviceGpuWithReInitAndPrefetch]") {
  const auto dataset = copied(data::range(10));
  const std::int64_t live_before = memory_stats(device()).live_bytes;
  auto reader = dataset.start();
  for (int n = 0; n < 5; ++n) CHECK(number(reader.next().value()) == n);
  reader = dataset.start();
  for (int n = 0; n < 10; ++n) CHECK(number(reader.next().value()) == n);
  CHECK(!reader.next().has_value());
  CHECK(memory_stats(device()).live_bytes == live_before);
}

TEST_CASE("a map after the copy runs on the device", "[tf:testCopyToDeviceGpuWithMap]") {
  const auto triples = count_to(10).map([](std::int64_t n) {
    return std::tuple(full({}, n, {.dtype = DType::int32}), full({}, n), std::to_string(n));
  });
  const auto square = [](const Tensor& a, const Tensor& b, const std::string& text) {
    return std::tuple(a * a, b * b, text);
  };
  const std::int64_t workers = GENERATE(0, 3);
  int n = 0;
  for (const auto& [a, b, text] : copied(triples).map(square, {.workers = workers})) {
    CHECK((a.device() == device() && b.device() == device()));
    CHECK_THAT(a, equals(full({}, n * n, {.dtype = DType::int32})));
    CHECK_THAT(b, equals(full({}, n * n)));
    CHECK(text == std::to_string(n++));
  }
  CHECK(n == 10);
}

TEST_CASE("next gives an optional", "[tf:testIteratorGetNextAsOptionalOnGPU]") {
  data::Reader<Tensor> reader;
  CHECK_THROWS_WITH(reader.next(), mentions({"never started"}));
  reader = copied(data::range(3)).start();
  for (int n = 0; n < 3; ++n) {
    const Tensor x = reader.next().value();
    CHECK(x.device() == device());
    CHECK(number(x) == n);
  }
  CHECK(!reader.next().has_value());
  CHECK_THROWS_AS(reader.next().value(), std::bad_optional_access);
}

TEST_CASE("no buffer is reused while queued work still reads it", "[stream-order]") {
  const auto batches = count_to(200)
                           .map([](std::int64_t i) { return full({512}, i); })
                           .prefetch(2)
                           .copy_to(device());
  const bool prefetches_copies = GENERATE(false, true);
  const bool has_own_stream = GENERATE(false, true);
  const StreamGuard guard(has_own_stream ? Stream::create(device()) : Stream(device()));
  // The emulator needs no help to run kernels late.
  const bool is_real_gpu = device().is_cuda() && !is_emulated();
  const Tensor ballast = zeros({is_real_gpu ? 1 << 25 : 1}, {.device = device()});

  Tensors seen;
  for (const Tensor& batch : prefetches_copies ? batches.prefetch(2) : batches) {
    ballast += 1;
    seen.push_back(clone(batch));
  }
  REQUIRE(seen.size() == 200);
  for (int i = 0; i < 200; ++i) REQUIRE_THAT(seen[i], equals(full({512}, i)));
}

}  // namespace
}  // namespace spool::test
