#pragma once

#include <string_view>

#include <spool/ops/create/create.h>

namespace spool::detail {

/// The uninitialised tensor that `options` ask for, for the function `op` to fill.
Tensor blank(std::string_view op, const Shape& shape, const TensorOptions& options,
             DType default_dtype);
/// The same, holding `value` throughout.
Tensor filled(const char* op, const Shape& shape, Scalar value, const TensorOptions& options);

/// `options`, with the dtype and device of `model` where they name none.
TensorOptions like(const Tensor& model, TensorOptions options);

}  // namespace spool::detail
