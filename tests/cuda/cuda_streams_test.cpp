// Order between streams. The emulator runs queued work as late or as early as it may, so there a
// missing wait gives wrong values.
#include <algorithm>
#include <thread>

#include <spool/core/raw.h>
#include <spool/core/stream.h>

#include "cuda/memory.h"
#include "support/testing.h"

namespace spool::test {
namespace {

Tensor filled(double value, std::int64_t count = 1000) {
  return full({count}, value, {.device = device()});
}

bool holds_only(const Tensor& x, float value) {
  return std::ranges::all_of(x.to_vector<float>(), [&](float each) { return each == value; });
}

/// Keeps a real GPU's current stream busy for some milliseconds.
void queue_slow_work() {
  // Never read, so streams may share it; and never freed, which could wait for them.
  static const Tensor x = empty({is_emulated() ? 100 : 1 << 26}, {.device = device()});
  for (int i = 0; i < 50; ++i) detail::fill(x, i);
}

}  // namespace

TEST_CASE("a guard makes its stream current until its scope ends") {
  const Stream first = Stream::create(device());
  const Stream second = Stream::create(device());
  CHECK(first != second);
  {
    const StreamGuard outer(first);
    {
      const StreamGuard inner(second);
      CHECK(Stream::current(device()) == second);
    }
    CHECK(Stream::current(device()) == first);
  }
  CHECK(Stream::current(device()) == Stream(device()));
}

TEST_CASE("each stream has a native handle of its own, which does not change") {
  std::vector<void*> handles{Stream(device()).native_handle()};
  while (handles.size() < Stream::per_device) {
    handles.push_back(Stream::create(device()).native_handle());
  }
  CHECK(Stream(device()).native_handle() == handles.front());
  std::ranges::sort(handles);
  CHECK(handles.front() != nullptr);
  CHECK(std::ranges::adjacent_find(handles) == handles.end());
}

TEST_CASE("each thread has its own current stream") {
  constexpr int threads = 4;
  const StreamGuard guard(Stream::create(device()));
  const Stream own = Stream::current(device());
  std::vector<int> first_ids(threads, -1);
  std::vector<int> right_results(threads, 0);
  std::vector<std::thread> workers;
  workers.reserve(threads);
  for (int t = 0; t < threads; ++t) {
    workers.emplace_back([&, t] {
      first_ids[t] = Stream::current(device()).id();
      const StreamGuard inner(Stream::create(device()));
      for (int i = 0; i < 20; ++i) {
        const auto value = static_cast<float>(100 * t + i);
        right_results[t] += holds_only(clone(to(full({300}, value), device())), value) ? 1 : 0;
      }
    });
  }
  for (std::thread& worker : workers) worker.join();
  CHECK(first_ids == std::vector<int>(threads, 0));
  CHECK(right_results == std::vector<int>(threads, 20));
  CHECK(Stream::current(device()) == own);
}

TEST_CASE("waiting makes another stream's results visible") {
  const Stream side = Stream::create(device());
  const Stream main(device());
  const auto produce = [&](double value) {
    const StreamGuard guard(side);
    queue_slow_work();
    return filled(value);
  };

  const Tensor after_event = produce(1);
  main.wait(Event(side));
  CHECK(holds_only(clone(after_event), 1));

  const Tensor after_stream = produce(2);
  main.wait(side);
  CHECK(holds_only(clone(after_stream), 2));

  const Tensor after_host_waits_for_event = produce(3);
  Event(side).synchronize();
  CHECK(holds_only(after_host_waits_for_event, 3));

  const Tensor after_host_waits_for_stream = produce(4);
  side.synchronize();
  CHECK(holds_only(after_host_waits_for_stream, 4));

  const Tensor after_host_waits_for_device = produce(5);
  synchronize(device());
  CHECK(holds_only(after_host_waits_for_device, 5));
}

TEST_CASE("a queued wait outlives its event") {
  const Stream side = Stream::create(device());
  Tensor x;
  {
    const StreamGuard guard(side);
    queue_slow_work();
    x = filled(6);
  }
  Stream(device()).wait(Event(side));
  const Event recycled(Stream::create(device()));
  CHECK(holds_only(clone(x), 6));
}

TEST_CASE("events measure the time between them") {
  const Stream stream(device());
  const Event start(stream);
  queue_slow_work();
  const Event end(stream);
  CHECK(end.seconds_since(start) > 0);
  CHECK(start.seconds_since(start) == 0);
  CHECK_THROWS_WITH(end.seconds_since(Event(Stream(Device::cpu()))),
                    mentions({"seconds_since", "cpu", "cuda:0"}));
}

TEST_CASE_METHOD(FreshCache, "memory is kept until another stream has read it", "[stream-order]") {
  const Stream side = Stream::create(device());
  Tensor x = filled(7);
  const void* address = x.raw_data();
  side.wait(Stream(device()));
  Tensor copied;
  {
    const StreamGuard guard(side);
    queue_slow_work();
    copied = clone(x);
  }
  if (GENERATE(true, false)) record_stream(x, side);
  x = {};

  const Tensor successor = filled(8);
  REQUIRE(successor.raw_data() == address);
  CHECK(holds_only(successor, 8));
  side.synchronize();
  CHECK(holds_only(copied, 7));
}

TEST_CASE("record_stream refuses a tensor of another device") {
  CHECK_THROWS_WITH(record_stream(ones({2}), Stream(device())),
                    mentions({"record_stream", "cpu", "cuda:0"}));
}

TEST_CASE_METHOD(FreshCache, "a freed block is not handed to another stream") {
  const void* address = filled(1, 12345).raw_data();
  const StreamGuard guard(Stream::create(device()));
  CHECK(filled(2, 12345).raw_data() != address);
}

TEST_CASE("the source of an upload may change at once", "[stream-order]") {
  // The first shares staging buffers between uploads, and the second needs more than there are.
  const auto [count, uploads] =
      GENERATE(std::pair<std::int64_t, int>{3, 500}, std::pair<std::int64_t, int>{300'000, 48});
  const Stream streams[] = {Stream(device()), Stream::create(device())};
  const Tensor host = empty({count});
  queue_slow_work();
  Tensors sent;
  for (int i = 0; i < uploads; ++i) {
    const StreamGuard guard(streams[i % 2]);
    detail::fill(host, i);
    sent.push_back(to(host, device()));
  }
  detail::fill(host, -1);
  synchronize(device());
  for (int i = 0; i < uploads; ++i) {
    const std::vector<float> arrived = sent[i].to_vector<float>();
    const std::vector<float> expected(count, static_cast<float>(i));
    const bool is_intact = arrived == expected;
    REQUIRE(is_intact);
  }
}

TEST_CASE("an upload larger than all the staging buffers arrives whole") {
  const Tensor host = arange(9'000'001);
  const bool is_intact =
      to(host, device()).to_vector<std::int64_t>() == host.to_vector<std::int64_t>();
  CHECK(is_intact);
}

}  // namespace spool::test
