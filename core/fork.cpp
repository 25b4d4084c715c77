#include <spool/core/fork.h>

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include <spool/core/backend.h>

namespace spool::detail {
namespace {

/// Held for the length of a fork.
constinit std::mutex fork_mutex;
constinit std::atomic<bool> is_forking = false;
constinit std::atomic<int> guarded_threads = 0;
constinit std::atomic<std::int64_t> generation = 0;
[[gnu::tls_model("initial-exec")]] constinit thread_local int guard_depth = 0;

std::vector<std::mutex*>& plain_mutexes() { return immortal<std::vector<std::mutex*>>(); }

/// A fork from inside a guard, as by a crash handler, would wait for itself. It is left alone.
bool can_wait_for_guards() { return guard_depth == 0; }

void before_fork() {
  if (!can_wait_for_guards()) return;

  fork_mutex.lock();
  is_forking = true;
  while (guarded_threads > 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
  for (std::mutex* mutex : plain_mutexes()) mutex->lock();
}

void after_fork() {
  if (!can_wait_for_guards()) return;
  for (std::mutex* mutex : plain_mutexes()) mutex->unlock();
  is_forking = false;
  fork_mutex.unlock();
}

void after_fork_in_child() {
  ++generation;
  // A thread that is about to wait for the fork counts itself for a moment.
  guarded_threads = guard_depth > 0 ? 1 : 0;
  after_fork();
}

[[gnu::constructor]] void install_fork_handlers() {
  plain_mutexes();
  pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

}  // namespace

void ForkGuard::enter() noexcept {
  if (guard_depth++ > 0) return;
  ++guarded_threads;
  while (is_forking) {
    --guarded_threads;
    const std::lock_guard fork_has_ended(fork_mutex);
    ++guarded_threads;
  }
}

void ForkGuard::leave() noexcept {
  if (--guard_depth == 0) --guarded_threads;
}

ForkGuard::Shared::Shared(const ForkGuard& /*guard*/) { ++guard_depth; }

ForkGuard::Shared::~Shared() { --guard_depth; }

void lock_during_fork(std::mutex& mutex) {
  static constinit ForkSafeMutex list_mutex;
  const std::lock_guard lock(list_mutex);
  plain_mutexes().push_back(&mutex);
}

std::int64_t fork_generation() { return generation; }

}  // namespace spool::detail
