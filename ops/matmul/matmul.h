// Matrix products, for floating and complex dtypes. The operands must share one dtype. Transposed
// and sliced views, and a matrix that is broadcast over a whole batch, are read in place. The
// 16-bit floats accumulate in float32.
#pragma once

#include <cstdint>

#include <spool/core/options.h>
#include <spool/core/tensor.h>
#include <spool/core/transform.h>

namespace spool {

struct MatmulOptions {
  ByName by_name = ByName();
  Transform a = Transform::none;
  Transform b = Transform::none;
};

/// [..., M, K] times [..., K, N], as they are after their transforms, gives [..., M, N]. The batch
/// axes broadcast. A vector is a row as `a` and a column as `b`, and that axis is dropped from the
/// result; transposing it changes nothing, and its adjoint is its conjugate. K = 0 gives zeros.
Tensor matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options = {});

/// The conjugate transpose of each matrix, for any dtype. That of a real one is a view.
Tensor adjoint(const Tensor& x);

/// x times the transpose of `weight`, plus `bias`: [..., K], [N, K] and [N] give [..., N]. The bias
/// may be unset.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace spool
