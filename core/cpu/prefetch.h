#pragma once

#include <algorithm>
#include <cstdint>

namespace spool::detail::cpu {

/// Asks the cache for an array's rows before they are needed, since no hardware foresees them.
template <class T>
[[gnu::always_inline]] inline void prefetch_row(const T* row, std::int64_t width) {
  constexpr std::int64_t line = 64 / sizeof(T);
  // The hardware follows a long row by itself.
  for (std::int64_t i = 0; i < std::min(width, 8 * line); i += line) {
    __builtin_prefetch(row + i);
  }
}

/// How many rows ahead to prefetch.
inline constexpr std::int64_t prefetched_rows = 32;

}  // namespace spool::detail::cpu
