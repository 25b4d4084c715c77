#pragma once

#include <spool/core/cpu/library_threads.h>
#include <spool/core/fork.h>

namespace spool::detail::cpu {

/// Hold one around each use of oneDNN. Throws OutOfMemory if there is no room for its threads or
/// for the code that it generates, as it does not survive every failed allocation.
class OneDnnCall {
 public:
  OneDnnCall();

 private:
  ForkGuard fork_guard_;
  LibraryThreads threads_;
};

}  // namespace spool::detail::cpu
