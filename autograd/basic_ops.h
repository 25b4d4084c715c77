// The ops that the tape itself needs, beside those of convert.h. They check nothing, and have no
// derivative. Those that write in place are for memory that only the caller can reach.
#pragma once

#include <spool/autograd/node.h>

namespace spool::detail {

/// A new tensor that holds `value` throughout, made by an op of that name.
Tensor constant(const char* op, const TensorType& type, const Scalar& value);

/// out = convert(values), for equal shapes.
void copy_into(const Tensor& out, const Tensor& values);

/// out += gradient, where `out` has the gradient's dtype or its compute dtype.
void add_into(const Tensor& out, const Tensor& gradient);
void add_into(const Tensor& out, const RowSparse& gradient);

/// Brings `master`, a float32 copy of the 16-bit `rounded`, up to date with any writes to that:
/// each element that does not round to its counterpart takes the counterpart's value.
void refresh_master(const Tensor& master, const Tensor& rounded);

}  // namespace spool::detail
