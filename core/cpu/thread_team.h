// The OpenMP threads that work for the calling thread.
#pragma once

namespace spool::detail::cpu {

/// Makes sure that a parallel region will find its threads, since OpenMP ends the process if it
/// cannot start one. False if the system has no room for them, even with the cache released.
[[nodiscard]] bool start_team();

/// Ends the threads; the next parallel region starts new ones. GCC's OpenMP would otherwise wait
/// in the child of a fork for threads that were not copied.
void stop_team() noexcept;

}  // namespace spool::detail::cpu
