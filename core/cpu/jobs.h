// Dynamic scheduling, for jobs of unequal or unknown cost.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

#include <spool/core/cpu/parallel.h>

namespace spool::detail {

/// Hands out each of [0, count) once, in order, to any threads.
class JobQueue {
 public:
  explicit JobQueue(std::int64_t count) : count_(count) {}

  std::optional<std::int64_t> take() {
    const std::int64_t job = next_++;
    return job < count_ ? std::optional(job) : std::nullopt;
  }

 private:
  std::int64_t count_;
  std::atomic<std::int64_t> next_ = 0;
};

/// Calls `work(queue, thread)` on up to that many `threads`, which share a queue of `count` jobs.
/// No result may depend on which of them takes a job.
template <class Work>
void share_jobs(std::int64_t count, std::int64_t threads, const Work& work) {
  JobQueue queue(count);
  parallel_for_each(std::min(count, threads), work_per_thread,
                    [&](std::int64_t thread) { work(queue, thread); });
}

/// The same for threads that set nothing up. It calls `body(job, thread)`.
template <class Body>
void for_each_job(std::int64_t count, std::int64_t threads, const Body& body) {
  share_jobs(count, threads, [&](JobQueue& queue, std::int64_t thread) {
    while (const auto job = queue.take()) body(*job, thread);
  });
}

}  // namespace spool::detail
