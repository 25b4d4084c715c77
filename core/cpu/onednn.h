#pragma once

#include <spool/core/cpu/serial_openmp.h>
#include <spool/core/fork.h>

namespace spool::detail::cpu {

/// Hold one around each use of oneDNN, which then runs on the calling thread alone. Throws
/// OutOfMemory if there is no room for the code that it generates, as it does not survive every
/// failed allocation.
class OneDnnCall {
 public:
  OneDnnCall();

 private:
  ForkGuard fork_guard_;
  SerialOpenMP serial_;
};

}  // namespace spool::detail::cpu
