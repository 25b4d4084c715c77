#pragma once

#include <spool/ops/derivatives/checker/subject.h>
#include <spool/ops/derivatives/gradcheck.h>

namespace spool::detail {

/// Compares the tape with finite differences at each order in turn, and stops at the first fault.
GradcheckResult check_orders(Subject subject, const GradcheckOptions& options);

}  // namespace spool::detail
