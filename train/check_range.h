// Checks of the counts and decay factors that users give to layers, optimisers and pipelines.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include <spool/core/check.h>

namespace spool::detail {

inline void check_at_least(std::string_view op, std::string_view name, std::int64_t value,
                           std::int64_t least) {
  if (value < least) fail("{}: {} is {}, but must be at least {}", op, name, value, least);
}

inline void check_below_one(std::string_view op, std::string_view name, double value) {
  if (std::isnan(value) || value < 0 || value >= 1) {
    fail("{}: {} is {}, but must be in [0, 1)", op, name, value);
  }
}

}  // namespace spool::detail
