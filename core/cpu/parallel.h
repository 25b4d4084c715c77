#pragma once

#include <algorithm>
#include <cstdint>

#include <spool/core/function_ref.h>

namespace spool::detail {

/// The least work, in simple element operations, for which waking another thread is worthwhile.
inline constexpr std::int64_t work_per_thread = std::int64_t{1} << 15;

/// How many threads a parallel_for from here can use: thread_count(), or 1 inside another.
int available_threads();

/// How many of the available threads `work` simple operations keep busy.
inline std::int64_t threads_for(std::int64_t work) {
  const std::int64_t most = work / work_per_thread;
  return most <= 1 ? 1 : std::min<std::int64_t>(most, available_threads());
}

void run_in_parallel(std::int64_t count, std::int64_t most_threads,
                     FunctionRef<void(std::int64_t, std::int64_t)> body);

/// Calls `body(begin, end)` on disjoint ranges that cover [0, count), one for each thread. An item
/// costs about `item_cost` simple element operations; small work and nested calls stay on the
/// caller. The ranges depend only on these and the thread count. An exception reaches the caller.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t item_cost, const Body& body) {
  const std::int64_t most_threads = count * item_cost / work_per_thread;
  if (most_threads > 1 && count > 1) {
    run_in_parallel(count, most_threads, body);
  } else if (count > 0) {
    body(std::int64_t{0}, count);
  }
}

/// The same, calling `body(i)` for each item.
template <class Body>
void parallel_for_each(std::int64_t count, std::int64_t item_cost, const Body& body) {
  parallel_for(count, item_cost, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(i);
  });
}

}  // namespace spool::detail
