// Puts a check's findings into words, and guesses their cause.
#pragma once

#include <string>
#include <vector>

#include <spool/transforms/detail/checker/baseline.h>
#include <spool/transforms/detail/checker/jacobian.h>

namespace spool::detail {

/// Such as "input 0", or "the gradient of input 0".
struct Names {
  std::vector<std::string> variables;
  std::vector<std::string> outputs;
};

std::string describe_fault(const Baseline& baseline, const Names& names, const Fault& fault);
/// Why the evidence on the derivatives of output y by variable x is not conclusive.
std::string describe_inconclusive(const Baseline& baseline, const Names& names, std::size_t x,
                                  std::size_t y, const Evidence& evidence);
std::string describe_resolution(const GradcheckResolution& resolution);

}  // namespace spool::detail
