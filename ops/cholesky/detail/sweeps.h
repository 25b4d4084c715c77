// The sweeps of derivative_steps.h as ops. Their rules are made of each other, so a sparse factor
// has derivatives of every order, and none of them leaves the factor's pattern.
#pragma once

#include <spool/ops/cholesky/plan.h>

namespace spool::detail {

/// The Hermitian gradient at A's stored entries, given `seed`, a gradient for the panels. An unset
/// seed stands for that of log det A, and so gives entries of the inverse.
Tensor reverse_sweep(const CholeskyPlan& plan, const Tensor& panels, const Tensor& seed = {});

/// Its adjoint: the tangent of the panels, given that of A. An entry off the diagonal counts half,
/// and its stored mirror image the other half.
Tensor tangent_sweep(const CholeskyPlan& plan, const Tensor& panels, const Tensor& at_entries);

}  // namespace spool::detail
