// Compares directional derivatives with finite differences, in a number of calls that does not grow
// with the size of a variable.
//
// Each block of the Jacobian is tested along two directions. A random one shows an error in any
// entry. One that follows the signs of the gradient adds up its entries, and so shows a wrong scale
// even where rounding hides every single entry.
#pragma once

#include <spool/transforms/detail/checker/baseline.h>
#include <spool/transforms/detail/checker/findings.h>

namespace spool::detail {

struct DirectionalFindings {
  std::optional<Fault> fault;
  std::vector<Evidence> evidence;  ///< For each output.
};

/// For the derivatives of every output by one variable.
DirectionalFindings compare_directions(const Baseline& baseline, std::size_t x);

}  // namespace spool::detail
