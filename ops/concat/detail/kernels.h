// Kernels see a tensor as a matrix, whose rows are indexed by the axes before `axis` and whose
// columns by the others. Then concat and stack are one operation: placing matrices side by side.
#pragma once

#include <cstdint>
#include <optional>

#include <spool/core/backend.h>
#include <spool/core/tensor.h>

namespace spool::detail {

struct ConcatKernels {
  virtual ~ConcatKernels() = default;

  /// `out` is contiguous and not empty. The inputs have its dtype and its sizes before `axis`, one
  /// rank, and any strides. Some may be empty.
  virtual void concat(const Tensor& out, TensorList inputs, std::int64_t axis) const = 0;
};

/// The distance between x's rows in elements, if they are evenly spaced and have no gaps inside.
std::optional<std::int64_t> row_pitch(const Tensor& x, std::int64_t axis);

/// The view of `out`, in the shape of x, that receives x if x starts at `column`.
Tensor place_of(const Tensor& x, const Tensor& out, std::int64_t axis, std::int64_t column);

}  // namespace spool::detail
