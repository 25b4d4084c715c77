// Checks that need no finite differences: two ways to compute one thing must agree.
#pragma once

#include <optional>
#include <string>

#include <spool/transforms/detail/checker/baseline.h>
#include <spool/transforms/detail/checker/report.h>

namespace spool::detail {

/// Whether a difference recurs at a jittered point, as a real fault does and rounding does not.
bool recurs(double difference, double again);
/// The difference allowed between results whose largest is `largest`, with rounding error `noise`.
double allowed_difference(const Baseline& baseline, double largest, double noise);

/// Describes the first failure, if any: gradients must be repeatable, independent of strides,
/// linear in the seed and, below the last order, the same with create_graph. If the function throws
/// on strided inputs, that goes to `note` and is no failure.
std::optional<std::string> find_inconsistency(const Baseline& baseline, const Names& names,
                                              int order,
                                              FunctionRef<void(const std::string&)> note);

}  // namespace spool::detail
