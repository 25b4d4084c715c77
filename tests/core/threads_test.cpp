// The pool of threads behind parallel_for, and what it leaves alone.
#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <functional>
#include <latch>
#include <set>
#include <thread>

#include <spool/core/cpu/parallel.h>
#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using detail::parallel_for;
using std::int64_t;

constexpr int64_t costly = int64_t{1} << 30;

/// What `probe` gives on each of `count` threads of the pool, the caller first.
template <class Probe>
auto on_each_thread(int count, const Probe& probe) {
  const Threads threads(count);
  std::vector<decltype(probe())> results(count);
  std::latch all_started(count);  // Or the caller might run every part itself.
  parallel_for(count, costly, [&](int64_t part, int64_t /*end*/) {
    all_started.arrive_and_wait();
    results[part] = probe();
  });
  return results;
}

int allowed_cpus() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  return CPU_COUNT(&allowed);
}

Tensor use_every_library() {
  const Tensor a = ones({200, 200});
  return sum(matmul(a, a)) + sum(conv(ones({2, 8, 32, 32}), ones({16, 8, 5, 5}))) +
         astype(sum(cholesky(eye(200, {.dtype = DType::float64}))), DType::float32);
}

TEST_CASE("parallel_for covers each index once") {
  const Threads threads(GENERATE(2, 3, 16));
  std::vector<int> visits(1001);
  for (int round = 0; round < 500; ++round) {
    parallel_for(1001, costly, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) ++visits[i];
    });
  }
  CHECK(std::ranges::count(visits, 500) == 1001);
}

TEST_CASE("parallel_for passes on the earliest exception") {
  const Threads threads(3);
  const auto throws = [](int64_t begin, int64_t /*end*/) {
    throw Error("from " + std::to_string(begin));
  };
  CHECK_THROWS_WITH(parallel_for(3, costly, throws), "from 0");
}

TEST_CASE("the thread count must be positive") {
  CHECK_THROWS_AS(set_thread_count(0), InvalidArgument);
}

TEST_CASE("each part can have a thread of its own") {
  const auto ids = on_each_thread(4, [] { return std::this_thread::get_id(); });
  CHECK(std::set(ids.begin(), ids.end()).size() == 4);
  CHECK(ids[0] == std::this_thread::get_id());
}

TEST_CASE("a loop inside a parallel_for or an OpenMP region stays on its thread") {
  const auto count_parts = [] {
    std::atomic<int> parts = 0;
    parallel_for(8, costly, [&](int64_t /*begin*/, int64_t /*end*/) { ++parts; });
    return parts.load();
  };
  CHECK(on_each_thread(3, count_parts) == std::vector{1, 1, 1});

  const Threads threads(3);
  int parts = 0;
#pragma omp parallel num_threads(2)
  if (omp_get_thread_num() == 0) parts = count_parts();
  CHECK(parts == 1);
  CHECK(count_parts() == 3);
}

TEST_CASE("workers round as their caller does") {
  for (const int mode : {FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    CHECK(on_each_thread(3, [] { return std::fegetround(); }) == std::vector(3, mode));
  }
}

TEST_CASE("the program's OpenMP settings, affinity and environment stay as they were") {
  const int openmp_threads = omp_get_max_threads();
  const int cpus = allowed_cpus();
  const Threads threads(openmp_threads + 1);
  CHECK(use_every_library().item<float>() > 0);
  CHECK(omp_get_max_threads() == openmp_threads);
  CHECK(allowed_cpus() == cpus);
  CHECK(std::getenv("GOMP_SPINCOUNT") == nullptr);
}

// CTest also runs this with OMP_PROC_BIND set.
TEST_CASE("workers may use every CPU of the process", "[affinity]") {
  int cpus = 0;
  for (int place = 0; place < omp_get_num_places(); ++place) cpus += omp_get_place_num_procs(place);
  CHECK(on_each_thread(2, allowed_cpus)[1] == std::max(cpus, allowed_cpus()));
}

}  // namespace
}  // namespace spool::test
