#include <omp.h>
#include <sched.h>
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

#include <algorithm>
#include <exception>
#include <mutex>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/spin/spin.h>
#include <spool/core/cpu/thread_team.h>
#include <spool/core/fork.h>

namespace spool {
namespace {

[[gnu::constructor]] void after_openmp_has_loaded() { detail::restore_environment(); }

/// Moves this thread to any other CPU that it may use, without binding it there. When no CPU is
/// idle, Linux tends to wake a worker on its caller's, where each then spins while it waits for the
/// other, and a run of short loops takes several times as long as on one thread.
void step_off(int cpu) {
  cpu_set_t allowed;
  if (cpu < 0 || cpu >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

// ThreadSanitizer cannot see inside libgomp, so it is told how a team starts and ends.
#ifdef __SANITIZE_THREAD__
void publish(void* channel) { __tsan_release(channel); }
void receive(void* channel) { __tsan_acquire(channel); }
#else
void publish(void* /*channel*/) {}
void receive(void* /*channel*/) {}
#endif

/// The team is always whole, even if some of it idles: libgomp ends the threads that a smaller
/// team leaves out, and must start them again for the next. If there is no room for threads, the
/// caller runs every part. `run_part` must not throw.
[[gnu::no_sanitize_thread]] void run_team(std::int64_t parts,
                                          detail::FunctionRef<void(std::int64_t)> run_part) {
  const detail::ForkGuard fork_guard;
  if (!detail::cpu::start_team()) {
    for (std::int64_t part = 0; part < parts; ++part) run_part(part);
    return;
  }
  char start = 0;
  char end = 0;
  const int callers_cpu = sched_getcpu();
  publish(&start);
#pragma omp parallel for schedule(static, 1)
  for (std::int64_t part = 0; part < parts; ++part) {
    receive(&start);
    const detail::ForkGuard::Shared shared_guard(fork_guard);
    if (omp_get_thread_num() != 0 && sched_getcpu() == callers_cpu) step_off(callers_cpu);
    run_part(part);
    publish(&end);
  }
  receive(&end);
}

}  // namespace

void detail::run_in_parallel(std::int64_t count, std::int64_t most_threads,
                             FunctionRef<void(std::int64_t, std::int64_t)> body) {
  const std::int64_t parts = std::min({count, most_threads, std::int64_t{available_threads()}});
  if (parts == 1) return body(0, count);

  const auto start_of = [&](std::int64_t part) {
    return count / parts * part + std::min(part, count % parts);
  };
  // The earliest part's exception wins, so that it is the one that a single thread would throw.
  std::exception_ptr failure;
  std::int64_t failed_part = parts;
  std::mutex failure_mutex;
  run_team(parts, [&](std::int64_t part) {
    try {
      body(start_of(part), start_of(part + 1));
    } catch (...) {
      const std::lock_guard lock(failure_mutex);
      if (part < failed_part) {
        failed_part = part;
        failure = std::current_exception();
      }
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace spool
