#pragma once

#include <omp.h>

namespace spool::detail::cpu {

/// While one lives, oneDNN and OpenBLAS compute on the calling thread alone: they take their number
/// of threads from OpenMP's setting for that thread. spool shares out the work itself.
class SerialOpenMP {
 public:
  SerialOpenMP() { omp_set_num_threads(1); }
  SerialOpenMP(const SerialOpenMP&) = delete;
  SerialOpenMP& operator=(const SerialOpenMP&) = delete;
  ~SerialOpenMP() { omp_set_num_threads(previous_); }

 private:
  int previous_ = omp_get_max_threads();
};

}  // namespace spool::detail::cpu
