// Checks of the numbers that users give as settings. Each refuses a NaN.
#pragma once

#include <cmath>
#include <string_view>

#include <spool/core/check.h>

namespace spool::detail {

inline void check_finite(std::string_view op, std::string_view name, double value) {
  if (!std::isfinite(value)) fail("{}: {} is {}, but must be finite", op, name, value);
}

inline void check_not_negative(std::string_view op, std::string_view name, double value) {
  if (!std::isfinite(value) || value < 0) {
    fail("{}: {} is {}, but must be finite and at least 0", op, name, value);
  }
}

inline void check_fraction(std::string_view op, std::string_view name, double value) {
  if (std::isnan(value) || value < 0 || value > 1) {
    fail("{}: {} is {}, but must be from 0 to 1", op, name, value);
  }
}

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
