#include <spool/core/cpu/thread_team.h>

#include <omp.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include <spool/core/check.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/threads.h>

namespace spool {
namespace detail::cpu {
namespace {

/// The size of this thread's latest team, itself included.
[[gnu::tls_model("initial-exec")]] constinit thread_local int team_size = 1;

/// Tries it, as limits on both the address space and the number of threads may be in the way.
bool can_start_threads(int count) {
  std::mutex all_started;
  std::vector<std::jthread> threads;
  const std::lock_guard starting(all_started);
  try {
    while (std::ssize(threads) < count) {
      threads.emplace_back([&] { const std::lock_guard wait(all_started); });
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

bool start_team() {
  const int wanted = std::min(available_threads(), omp_get_thread_limit());
  if (wanted == 1 || wanted == team_size) return true;
  if (!can_start_threads(wanted - team_size)) {
    release_cached_memory();
    if (!can_start_threads(wanted - team_size)) return false;
  }
  // This takes the room before anything else can.
#pragma omp parallel
  {
#pragma omp barrier
  }
  team_size = wanted;
  return true;
}

void stop_team() noexcept {
  if (omp_pause_resource_all(omp_pause_soft) == 0) team_size = 1;
}

}  // namespace detail::cpu

int detail::available_threads() { return omp_in_parallel() != 0 ? 1 : thread_count(); }

int thread_count() { return omp_get_max_threads(); }

void set_thread_count(int count) {
  if (count < 1) detail::fail("set_thread_count: the count is {}, but must be at least 1", count);
  omp_set_num_threads(count);
}

}  // namespace spool
