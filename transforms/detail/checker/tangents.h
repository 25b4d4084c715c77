// Checks forward mode against the gradients, once those have passed.
#pragma once

#include <optional>
#include <string>

#include <spool/transforms/detail/checker/baseline.h>
#include <spool/transforms/detail/checker/report.h>

namespace spool::detail {

/// Describes the first failure of the dot-product test, if any: a seed times the tangent along a
/// direction must equal the direction times that seed's gradient. A tangent that does not exist or
/// is not finite goes to `note`, and is no failure.
std::optional<std::string> find_wrong_tangent(const Baseline& baseline, const Names& names,
                                              FunctionRef<void(const std::string&)> note);

}  // namespace spool::detail
