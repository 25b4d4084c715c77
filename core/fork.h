// What keeps spool usable in the child of a fork.
//
// The child has only the thread that called fork. A lock that another thread held at that moment,
// in spool or in a library, would stay locked for ever. So fork waits until no other thread is
// inside a ForkGuard, and every such lock is taken inside one.
#pragma once

#include <cstdint>
#include <mutex>

namespace spool::detail {

/// While one lives, a fork on any other thread waits. They may be nested. The code inside must not
/// wait for another thread, unless that thread is inside one as well.
class ForkGuard {
 public:
  ForkGuard() { enter(); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard() { leave(); }

  /// Extends a guard to a worker for which its holder waits. A guard of the worker's own would wait
  /// for a pending fork, which waits for the holder.
  class Shared {
   public:
    explicit Shared(const ForkGuard& guard);
    Shared(const Shared&) = delete;
    Shared& operator=(const Shared&) = delete;
    ~Shared();
  };

 private:
  friend class ForkSafeMutex;
  static void enter() noexcept;
  static void leave() noexcept;
};

/// A mutex that the child of a fork finds unlocked.
class ForkSafeMutex {
 public:
  void lock() {
    ForkGuard::enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkGuard::leave();
  }

 private:
  std::mutex mutex_;
};

/// The same for a plain mutex, at no cost to those who lock it: fork itself takes the lock. The
/// mutex must never be destroyed, and no other lock or ForkGuard may be taken while it is held.
void lock_during_fork(std::mutex& mutex);

/// How many forks lie between the program's start and this process. An object that owns threads
/// can tell by a change in this number that they are gone.
std::int64_t fork_generation();

}  // namespace spool::detail
