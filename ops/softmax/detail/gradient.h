// The gradient of a softmax from differentiable ops, for dense slices and sparse rows alike.
#pragma once

#include <spool/core/function_ref.h>
#include <spool/ops/softmax/detail/kernels.h>

namespace spool::detail {

/// The sum of each slice of its argument, in a shape that broadcasts to the argument's.
using SliceSums = FunctionRef<Tensor(const Tensor&)>;

/// What SoftmaxKernels::softmax_backward gives.
Tensor softmax_input_gradient(Softmax kind, const Tensor& dy, const Tensor& y, SliceSums sums);

/// Each slice of the gradient `dx` sums to 0. Where `y` is dominant, `dx` has lost digits to
/// cancellation, so this replaces that entry by minus the sum of the others.
Tensor with_dominant_recomputed(Softmax kind, const Tensor& dx, const Tensor& y, SliceSums sums);

}  // namespace spool::detail
