// The second derivative of the loss, from which all the higher ones follow.
#pragma once

#include <spool/ops/ctc/detail/kernels.h>

namespace spool::detail {

/// A batch whose loss has been computed, with the by-products for its gradient.
struct SolvedBatch {
  Tensor logits;
  bool time_major;
  bool from_logits;
  CtcTargets targets;
  CtcSolution solution;
};

/// Each sample's Hessian times its part of `direction`, which is like the logits, and times its
/// element of `weights`. It is made of ops.
Tensor hessian_times(const SolvedBatch& batch, const Tensor& direction, const Tensor& weights);

}  // namespace spool::detail
