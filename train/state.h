// What `load_state` means for modules, optimisers and datasets alike.
#pragma once

#include <string>
#include <vector>

#include <spool/core/options.h>
#include <spool/io/tensor_map.h>

namespace spool {

struct LoadStateOptions {
  ByName by_name = ByName();
  /// If anything would be skipped, throws an InvalidArgument that lists it all, and loads nothing.
  bool strict = true;
};

/// The names that `load_state` passed over, in alphabetical order.
struct SkippedState {
  std::vector<std::string> missing;     ///< Wanted, but given under none of its names.
  std::vector<std::string> unexpected;  ///< Given, but not wanted.
  /// Given with another shape, or another kind of dtype: boolean, integer, floating or complex.
  std::vector<std::string> mismatched;

  bool empty() const { return missing.empty() && unexpected.empty() && mismatched.empty(); }
};

}  // namespace spool
