#pragma once

#include <atomic>

namespace spool::detail {

/// The number of tracers and inspectors in the process. core/op_scope.h describes them.
extern std::atomic<int> observer_count;

inline bool is_observed() { return observer_count.load(std::memory_order_relaxed) != 0; }

}  // namespace spool::detail
