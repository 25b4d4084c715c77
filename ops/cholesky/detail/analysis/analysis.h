// What a CholeskyPlan is a handle to.
//
// Members that differ are analysed as one block-diagonal matrix, and a repeated pattern once. So a
// column of L has three numbers: its stacked row in A, its position in the permutation, and its
// column in the schedule. All three keep each member's columns together.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include <spool/ops/cholesky/detail/analysis/supernodes.h>
#include <spool/ops/cholesky/plan.h>
#include <spool/ops/sparse/detail/cache.h>

namespace spool::detail {

struct CholeskyAnalysis : CacheOwner {
  Elimination elimination;
  Fronts fronts;
  Schedule schedule;

  // int64 on the device, for each of the schedule's columns.
  Tensor rows;
  Tensor positions;
  Tensor pivot_places;  ///< Where its diagonal element lies in the panels.

  // uint8 on the device: how many entries of the whole matrix each stored one answers for, under
  // each CholeskyGradient. Unset if that is 1 throughout.
  Tensor hermitian_shares;
  Tensor lower_shares;

  std::optional<StreamSharing> sharing;
};

/// `host` is the pattern's, and the permutation is of its stacked rows.
std::shared_ptr<const CholeskyAnalysis> analyze(const CsrPattern& pattern, const HostPattern& host,
                                                Indices permutation);

/// The plan with the automatic ordering, which is made once for each pattern.
CholeskyPlan remembered_plan(std::string_view op, const CsrPattern& pattern);

}  // namespace spool::detail
