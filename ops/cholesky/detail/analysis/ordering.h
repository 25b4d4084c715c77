#pragma once

#include <spool/ops/cholesky/detail/analysis/graph.h>
#include <spool/ops/cholesky/plan.h>

namespace spool::detail {

/// A permutation of the stacked rows that keeps each member's in their own range.
Indices order_members(const HostPattern& pattern, Ordering ordering);

}  // namespace spool::detail
