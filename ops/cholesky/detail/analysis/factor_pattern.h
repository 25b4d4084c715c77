#pragma once

#include <spool/ops/cholesky/plan.h>

namespace spool::detail {

/// The entries of L without the supernodes' padding, numbered by position in the permutation.
struct FactorPattern {
  CsrPattern pattern;
  Tensor places;  ///< int64: where each entry of one copy lies in its panels.
};

/// It is as large as a factor and few uses need it, so the plan finds it when first asked.
FactorPattern factor_pattern(const CholeskyPlan& plan);

}  // namespace spool::detail
