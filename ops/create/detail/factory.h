// The steps of making a tensor, for the functions of any family that make one.
#pragma once

#include <string_view>

#include <spool/autograd/node.h>
#include <spool/core/philox.h>
#include <spool/ops/create/create.h>

namespace spool::detail {

/// The tensor that `options` ask the function `op` for. Throws if there can be none.
TensorType checked_type(std::string_view op, const Shape& shape, const TensorOptions& options,
                        DType default_dtype);
/// The new tensor x, which needs a gradient if `options` say so.
inline Tensor as_leaf(Tensor x, const TensorOptions& options) {
  if (options.requires_grad) x.set_requires_grad(true);
  return x;
}

/// `full`, under another name.
Tensor filled(const char* op, const Shape& shape, Scalar value, const TensorOptions& options);
/// The next draw of the random state, which supplies the draw's seed and index.
Tensor draw_tensor(const char* op, const TensorType& type, const RandomDraw& draw);

/// `options`, with the dtype and device of `model` where they name none.
TensorOptions like(const Tensor& model, TensorOptions options);

}  // namespace spool::detail
