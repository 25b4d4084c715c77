// Threads, signals, forks, limits and the end of the process. These concern the CPU alone.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <thread>

#include <spool/core/cpu/openblas.h>
#include <spool/spool.h>

#include "support/child.h"
#include "support/testing.h"

// Stands for another CBLAS in the program. It computes nothing.
extern "C" void cblas_dgemm(CBLAS_ORDER, CBLAS_TRANSPOSE, CBLAS_TRANSPOSE, blasint, blasint,
                            blasint, double, const double*, blasint, const double*, blasint, double,
                            double*, blasint) {}

// LeakSanitizer takes what belonged to the parent's other threads for leaks when a child exits.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): its name for this.
extern "C" __attribute__((visibility("default"))) int __lsan_is_turned_off() { return 1; }

namespace spool::test {
namespace {

using enum DType;

constexpr std::int64_t mebibyte = 1 << 20;

/// Runs `body` in a forked child, and gives its exit code, or minus the signal that ended it.
int in_child(const std::function<bool()>& body) {
  const int status = run_in_child([&] { _exit(body() ? 0 : 1); }).status;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

bool all_are(const Tensor& x, double value) { return max(abs(x - value)).item<double>() == 0; }

/// Goes through spool's own threads, oneDNN's products and convolutions, and OpenBLAS.
bool computes_right() {
  const auto squares_right = [](DType dtype) {
    const Tensor a = ones({170, 170}, {.dtype = dtype});
    return all_are(matmul(a, a, {.a = Transform::transpose}), 170);
  };
  return all_are(ones({1 << 17}) * 2, 2) && squares_right(float32) && squares_right(float64) &&
         all_are(conv(ones({2, 8, 16, 16}), ones({16, 8, 5, 5})), 200) &&
         all_are(cholesky(4 * eye(60, {.dtype = float64})) - 2 * eye(60), 0);
}

/// Calls `work` again and again on another thread, from before the constructor returns.
class Busy {
 public:
  explicit Busy(const std::function<void()>& work)
      : thread_([this, work](const std::stop_token& stop) {
          for (; !stop.stop_requested(); ++rounds_) work();
        }) {
    while (rounds_ == 0) std::this_thread::yield();
  }

 private:
  std::atomic<int> rounds_ = 0;
  std::jthread thread_;
};

TEST_CASE("threads with different thread counts each get the bits that they get alone") {
  const Tensor a = randn({150, 150}, {.dtype = GENERATE(float64, complex128)});
  const Tensor positive = matmul(a, a, {.b = Transform::adjoint}) + 150 * eye(150);
  const auto results = [&](int threads) {
    set_thread_count(threads);
    return concat({matmul(a, a), cholesky(positive)});
  };
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> threads;
  for (const int count : {1, 2, 5}) {
    Tensor alone;
    std::jthread([&] { alone = results(count); }).join();
    CHECK_THAT(alone, close_to(results(thread_count()), 1e-11));
    threads.emplace_back([&, count, alone] {
      for (int i = 0; i < 8; ++i) wrong += all_are(results(count) - alone, 0) ? 0 : 1;
    });
  }
  threads.clear();
  CHECK(wrong == 0);
}

TEST_CASE("more threads than OpenBLAS has buffers take turns") {
  std::atomic<int> inside = 0;
  std::atomic<bool> is_crowded = false;
  std::vector<std::jthread> threads(200);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const detail::cpu::BlasCall<double> call;
      const int cores = static_cast<int>(std::thread::hardware_concurrency());
      if (++inside > std::max(64, cores)) is_crowded = true;
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      --inside;
    });
  }
  threads.clear();
  CHECK_FALSE(is_crowded);
}

TEST_CASE("another CBLAS in the program does not take OpenBLAS's place") {
  CHECK(computes_right());
}

TEST_CASE("the child of a fork computes the same bits as its parent", "[fork]") {
  REQUIRE(computes_right());
  const Tensor x = randn({1 << 18});
  const auto total = sum(x * x).item<float>();
  const auto agrees = [&] { return computes_right() && sum(x * x).item<float>() == total; };
  CHECK(in_child([&] { return agrees() && in_child(agrees) == 0; }) == 0);
  CHECK(agrees());
}

// GCC 12's AddressSanitizer leaves its own locks held in the child, if another thread was in
// malloc.
#ifndef __SANITIZE_ADDRESS__
TEST_CASE("a fork leaves the child no lock that another thread held", "[fork]") {
  const Busy computing(computes_right);
  const Busy allocating([] { empty({1000}); });
  for (int i = 0; i < 10; ++i) REQUIRE(in_child(computes_right) == 0);
}

TEST_CASE("the child of a fork starts passes of its own, and does not wait for its parent's",
          "[fork]") {
  const auto numbers = data::range(50).prefetch(2);
  std::optional reader = numbers.start();
  CHECK(in_child([&] {
          try {
            reader->next();
            return false;
          } catch (const Error&) {
            reader.reset();
            return numbers.start().next()->item<int>() == 0;
          }
        }) == 0);
  CHECK(reader->next()->item<int>() == 0);
}
#endif

/// Ends the process as a failure if it cannot compute when it is destroyed.
struct ComputesLate {
  bool is_armed = false;
  ~ComputesLate() {
    if (is_armed && !computes_right()) _exit(1);
  }
};
ComputesLate late_static;

TEST_CASE("static and thread-local destructors can compute", "[fork]") {
  CHECK(in_child([]() -> bool {
          const auto work = [] {
            thread_local ComputesLate late_local;
            late_local.is_armed = true;
            computes_right();
          };
          std::jthread(work).join();
          work();
          late_static.is_armed = true;
          std::exit(0);
        }) == 0);
}

TEST_CASE("the process can exit while other threads compute", "[fork]") {
  for (int i = 0; i < 4; ++i) {
    CHECK(in_child([]() -> bool {
            const Busy computing([] {
              if (!computes_right()) _exit(1);
            });
            std::exit(0);
          }) == 0);
  }
}

// A sanitizer ends the process when it cannot map memory of its own.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
void leave_address_space(std::int64_t bytes) {
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlim_t limit = pages * sysconf(_SC_PAGESIZE) + bytes;
  const rlimit limits{limit, limit};
  setrlimit(RLIMIT_AS, &limits);
}

TEST_CASE("under an address-space limit, the cache makes way for the libraries", "[fork]") {
  CHECK(in_child([] {
          leave_address_space(400 * mebibyte);
          for (std::int64_t size = 10; size <= 300; size += 10) empty({size * mebibyte / 4});
          return computes_right();
        }) == 0);
}

TEST_CASE("with little address space, ops work or throw OutOfMemory", "[fork]") {
  const std::int64_t room = GENERATE(4, 20, 60, 200);
  CAPTURE(room);
  CHECK(in_child([&] {
          release_cached_memory();
          leave_address_space(room * mebibyte);
          set_thread_count(12);
          try {
            return computes_right();
          } catch (const OutOfMemory&) {
            return true;
          }
        }) == 0);
}
#endif

}  // namespace
}  // namespace spool::test
