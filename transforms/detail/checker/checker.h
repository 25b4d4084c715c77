#pragma once

#include <spool/transforms/detail/checker/subject.h>
#include <spool/transforms/gradcheck.h>

namespace spool::detail {

/// Compares the tape with finite differences at each order in turn, and stops at the first fault.
GradcheckResult check_orders(Subject subject, const GradcheckOptions& options);

}  // namespace spool::detail
