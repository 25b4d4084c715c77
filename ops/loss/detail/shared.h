// What the ops of this family have in common.
#pragma once

#include <cstdint>

#include <spool/autograd/widen.h>
#include <spool/core/raw.h>
#include <spool/ops/loss/detail/kernels.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/reduce/detail/fold.h>

namespace spool::detail {

inline const LossKernels& kernels_for(const Tensor& x) { return backend(x.device()).loss; }

/// A reduction of losses, of which `count` count toward a mean.
struct LossReduction {
  Reduction kind;
  std::int64_t count;

  /// Not recorded.
  Tensor apply(const Tensor& losses) const {
    if (kind == Reduction::none) return losses;
    Tensor total = allocate({}, losses);
    const double divisor = kind == Reduction::mean ? static_cast<double>(count) : 1;
    fold_into({.fold = Fold::sum, .divisor = divisor}, total, losses,
              Shape::filled(losses.rank(), 1));
    return total;
  }

  /// The derivative of the result with respect to each loss that counts.
  double slope() const {
    return kind == Reduction::mean && count > 0 ? 1 / static_cast<double>(count) : 1;
  }
};

/// Throws unless the predictions are floating, and the targets real and of their shape and device.
void check_pointwise(const char* op, const Tensor& predictions, const Tensor& targets);

/// The reduced losses of `x` against `targets`, which have one shape and are both float32 or both
/// float64. Recorded, but not checked. Only PointwiseLoss::binary reads `certain`.
Tensor fused_pointwise(const char* op, PointwiseLoss kind, const Tensor& x, const Tensor& targets,
                       const LossReduction& reduction, const CertainVariance& certain = {});

}  // namespace spool::detail
