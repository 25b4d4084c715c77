#pragma once

#include <cstdint>

namespace spool {

/// What is done to each matrix of an operand before it is multiplied.
enum class Transform : std::uint8_t {
  none,
  transpose,
  adjoint,  ///< The conjugate transpose.
};

}  // namespace spool
