#pragma once

namespace spool {

/// How many threads a CPU op called from this thread may use. It starts as OMP_NUM_THREADS, or else
/// the number of cores.
int thread_count();
/// Sets that number, for the calling thread. The program's own OpenMP regions are not affected.
void set_thread_count(int count);

}  // namespace spool
