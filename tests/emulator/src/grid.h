// Runs the threads of one kernel launch.
#pragma once

#include <cuda_runtime.h>
#include <emulator/control.h>

#include <optional>
#include <string>

#include "work_clock.h"

namespace emulator {

struct GridResult {
  LaunchTimes times;
  std::optional<std::string> misuse = {};
};

/// Runs every block in turn, and within a block each warp as far as it can go. Stops at the first
/// misuse of a barrier or warp operation and describes it. Only one call may be active at a time.
GridResult run_grid(const KernelCall& call, dim3 grid, dim3 block, ThreadOrder order);

/// The running thread's number in its block.
int current_thread();
/// Abandons the launch unless `address` is a multiple of `bytes`.
void require_aligned(const void* address, size_t bytes);

}  // namespace emulator
