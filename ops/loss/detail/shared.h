// What the ops of this family have in common.
#pragma once

#include <cstdint>

#include <spool/autograd/op.h>
#include <spool/core/operand.h>
#include <spool/core/raw.h>
#include <spool/ops/loss/detail/kernels.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/reduce/detail/fold.h>

namespace spool::detail {

inline const LossKernels& kernels_for(const Tensor& x) { return backend(x.device()).loss; }

/// The losses, their sum, or their sum divided by `count`. Not recorded: for an op's `forward`.
inline Tensor reduce_losses(const Tensor& losses, Reduction kind, const Operand& count) {
  if (kind == Reduction::none) return losses;
  Tensor total = allocate({}, losses);
  const double divisor = kind == Reduction::mean ? count.scalar().real() : 1;
  fold_into({.fold = Fold::sum, .divisor = divisor}, total, losses,
            Shape::filled(losses.rank(), 1));
  return total;
}

/// The derivative of reduce_losses with respect to each loss that is not ignored.
inline double reduction_slope(Reduction kind, const Operand& count) {
  return kind == Reduction::mean && count.scalar().real() > 0 ? 1 / count.scalar().real() : 1;
}

/// The reduced losses of `x` against `targets`, which have one shape and are both float32 or both
/// float64. A mean divides by `count`. Only PointwiseLoss::binary reads `endpoints`.
Tensor fused_pointwise(const char* op, PointwiseLoss kind, const Tensor& x, const Tensor& targets,
                       Reduction reduction, std::int64_t count,
                       const EndpointVariance& endpoints = {});

}  // namespace spool::detail
