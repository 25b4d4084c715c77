// What the layers share.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/ops/create/random.h>
#include <spool/ops/elementwise/arithmetic.h>

namespace spool::detail {

inline constexpr TensorOptions trained{.requires_grad = true};

inline void check_count(const char* layer, const char* noun, std::int64_t count,
                        std::int64_t least = 0) {
  if (count < least) {
    fail("{}: the number of {} is {}, but must be at least {}", layer, noun, count, least);
  }
}

inline void check_dropout(const char* layer, double probability) {
  check_fraction(layer, "the probability of dropping", probability);
}

/// Throws again what a part of the layer refused, so that the message starts with the name that the
/// user called.
[[noreturn]] inline void refuse_as(const char* layer, const InvalidArgument& error) {
  const std::string_view message = error.what();
  if (message.substr(0, message.find(':')) == layer) throw error;
  fail("{}: {}", layer, message);
}

/// Uniform within 1 / sqrt(fan_in) of zero.
inline Tensor uniform_parameter(const Shape& shape, std::int64_t fan_in) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  return ((2 * rand(shape) - 1) * bound).set_requires_grad(true);
}

}  // namespace spool::detail
