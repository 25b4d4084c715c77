#include <spool/core/cpu/parallel.h>

#include <fenv.h>
#include <omp.h>

#include <exception>
#include <mutex>
#include <utility>

#include <spool/core/check.h>
#include <spool/core/cpu/thread_pool.h>
#include <spool/core/fork.h>
#include <spool/core/threads.h>

namespace spool {
namespace {

/// 0 until set_thread_count is called.
[[gnu::tls_model("initial-exec")]] constinit thread_local int chosen_count = 0;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool is_in_parallel = false;

}  // namespace

int thread_count() { return chosen_count > 0 ? chosen_count : omp_get_max_threads(); }

void set_thread_count(int count) {
  if (count < 1) detail::fail("set_thread_count: the count is {}, but must be at least 1", count);
  chosen_count = count;
}

int detail::available_threads() {
  // The threads of a program's own OpenMP region have taken the cores already.
  return is_in_parallel || omp_in_parallel() != 0 ? 1 : thread_count();
}

void detail::run_in_parallel(std::int64_t count, std::int64_t most_threads,
                             FunctionRef<void(std::int64_t, std::int64_t)> body) {
  const int threads = available_threads();
  const std::int64_t parts = std::min({count, most_threads, std::int64_t{threads}});
  if (parts == 1) return body(0, count);
  const auto start_of = [&](std::int64_t part) {
    return count / parts * part + std::min(part, count % parts);
  };

  // A part gives the same bits on any thread, since it has the caller's count and rounding.
  femode_t rounding;
  fegetmode(&rounding);
  // The earliest part's exception wins, so that it is the one that a single thread would throw.
  std::exception_ptr failure;
  std::int64_t failed_part = parts;
  std::mutex failure_mutex;
  const ForkGuard fork_guard;
  cpu::run_on_pool(parts, [&](std::int64_t part) {
    const ForkGuard::Shared shared_guard(fork_guard);
    const int own_count = std::exchange(chosen_count, threads);
    fesetmode(&rounding);
    is_in_parallel = true;
    try {
      body(start_of(part), start_of(part + 1));
    } catch (...) {
      const std::lock_guard lock(failure_mutex);
      if (part < failed_part) {
        failed_part = part;
        failure = std::current_exception();
      }
    }
    is_in_parallel = false;
    chosen_count = own_count;
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace spool
