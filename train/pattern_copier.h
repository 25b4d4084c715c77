#pragma once

#include <map>

#include <spool/ops/sparse/pattern.h>

namespace spool::detail {

/// Copies sparsity patterns to a device, each once, so that matrices which shared a pattern still
/// share it and its cached analyses.
class PatternCopier {
 public:
  explicit PatternCopier(Device device) : device_(device) {}

  CsrPattern operator()(const CsrPattern& pattern);
  /// Evicts the patterns that were not requested since the last call.
  void forget_idle();

 private:
  struct Copy {
    CsrPattern source;  ///< Held so that its address is not reused.
    CsrPattern result;
    bool is_idle = false;
  };

  Device device_;
  std::map<const Structure*, Copy> copies_;
};

}  // namespace spool::detail
