// What the ops on batches of matrices, dense or sparse, have in common.
#pragma once

#include <string_view>

#include <spool/core/check.h>

namespace spool::detail {

/// The axes before the last two.
inline Shape batch_of(const Shape& matrices) { return matrices.sub(0, matrices.rank() - 2); }
inline Shape batch_of(const Tensor& matrices) { return batch_of(matrices.shape()); }

/// [batch..., rows, columns]
inline Shape matrices_shape(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

/// x is set and has at least two axes.
inline void check_two_axes(std::string_view op, const Tensor& x) {
  check_defined(op, "the input", x);
  if (x.rank() < 2) fail("{}: the input needs two axes, but has shape {}", op, x.shape());
}

/// `bias` is unset, or is [filters] with the dtype and device of the weight, and so of the input.
inline void check_bias(std::string_view op, const Tensor& bias, const Tensor& weight,
                       std::int64_t filters) {
  if (!bias.defined()) return;
  check_same_type(op, "the bias", bias, "the input", weight);
  if (bias.shape() != Shape{filters}) {
    fail("{}: the bias has shape {}, but a weight of shape {} needs [{}]", op, bias.shape(),
         weight.shape(), filters);
  }
}

/// x is set, and is float32, float64 or one of their complex forms.
inline void check_computable(std::string_view op, std::string_view name, const Tensor& x) {
  check_defined(op, name, x);
  if (x.dtype() < DType::float32) {
    fail("{}: {} is {}, but must be float32, float64, complex64 or complex128; use astype", op,
         name, x.dtype());
  }
}

}  // namespace spool::detail
