// The threads that work for the calling thread. Each thread that runs large ops has a pool of its
// own, which ends with it.
//
// A part is offered to one worker, and the caller takes back any that has not been started by the
// time that it is free itself. So it never waits for a worker that is asleep, or that a busy core
// keeps from running, and it needs no workers at all.
#pragma once

#include <cstdint>

#include <spool/core/function_ref.h>

namespace spool::detail::cpu {

/// Calls `run(part)` once for each of [0, parts), on up to that many threads, and waits for them.
/// `run` must not throw, or call this again.
void run_on_pool(std::int64_t parts, FunctionRef<void(std::int64_t)> run);

}  // namespace spool::detail::cpu
