#pragma once

#include <cstdint>

#include <spool/core/shape.h>

namespace spool::detail {

/// How many elements of memory lie from the first element of a view to its last.
inline std::int64_t extent_of(const Shape& shape, const Strides& strides) {
  if (shape.numel() == 0) return 0;
  std::int64_t extent = 1;
  for (std::int64_t axis = 0; axis < shape.rank(); ++axis) {
    extent += (shape[axis] - 1) * strides[axis];
  }
  return extent;
}

}  // namespace spool::detail
