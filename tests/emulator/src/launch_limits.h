// The launch limits of the emulated device, which are those of compute capability 9.0.
#pragma once

#include <cuda_runtime.h>

namespace emulator {

inline constexpr int max_threads_per_block = 1024;
inline constexpr dim3 max_block(1024, 1024, 64);
inline constexpr dim3 max_grid(0x7FFFFFFF, 65535, 65535);
inline constexpr size_t max_shared_bytes = size_t{48} << 10;
/// With cudaFuncSetAttribute. This one is that of the earliest card that spool serves.
inline constexpr size_t max_reserved_shared_bytes = size_t{64} << 10;
inline constexpr size_t max_parameter_bytes = 32764;

}  // namespace emulator
