// Kernel launches, and status checks for the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include <spool/core/device.h>
#include <spool/core/layout.h>
#include <spool/cuda/common/capture.h>

namespace spool::detail::cuda {

inline constexpr int warp_size = 32;
inline constexpr unsigned whole_warp = 0xffffffffU;
/// Threads in a block, unless a kernel has a reason for another number.
inline constexpr int block_size = 256;

/// Unless `status` is success, throws an OutOfMemory or a DeviceError that names `call`.
void check(cudaError_t status, const char* call);

/// Makes `device` the thread's CUDA device, and returns spool's current stream on it, or the one
/// that stands in for that during a capture. Throws in a Section, which would miss the work.
cudaStream_t activate(Device device);
/// The same without that check, for the launches and copies that a Section does see.
cudaStream_t activate_for_launch(Device device);
int multiprocessor_count(Device device);

/// The arguments have been converted to the kernel's own types, which CUDA reads as bytes.
template <class... Params>
void launch_in_section(Device device, void (*kernel)(Params...), const cudaLaunchConfig_t& config,
                       std::type_identity_t<Params>... values) {
  void* arguments[] = {static_cast<void*>(&values)...};
  cudaKernelNodeParams node{};
  node.func = decltype(node.func)(kernel);
  node.gridDim = config.gridDim;
  node.blockDim = config.blockDim;
  node.sharedMemBytes = static_cast<unsigned>(config.dynamicSmemBytes);
  node.kernelParams = arguments;
  current_section->launch(device, node);
}

/// Queues `kernel` on the device's current stream. An empty grid does nothing.
///
/// A kernel may declare only 48 KB of shared memory. For up to 64 KB, which every card has, name a
/// type as `Shared`, and each block finds one at dynamic_shared<Shared>().
template <class Shared = void, class... Params, class... Args>
void launch(Device device, void (*kernel)(Params...), dim3 grid, dim3 block, const Args&... args) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = activate_for_launch(device);
  if constexpr (!std::is_void_v<Shared>) {
    static_assert(sizeof(Shared) <= 64 << 10);
    config.dynamicSmemBytes = sizeof(Shared);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
          "reserving a kernel's shared memory");
  }
  if (current_section != nullptr) return launch_in_section(device, kernel, config, args...);
  check(cudaLaunchKernelEx(&config, kernel, args...), "a kernel launch");
}

/// Blocks for `count` items at `per_block` each, capped at what a grid holds: loop over the rest.
inline unsigned blocks_for(std::int64_t count, std::int64_t per_block = block_size) {
  return static_cast<unsigned>(std::min<std::int64_t>(ceil_div(count, per_block), 1 << 22));
}

/// The least power of two that reaches `count`, which is not negative, or `limit` if that is less.
inline int lanes_for(std::int64_t count, int limit = warp_size) {
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::min<std::int64_t>(count, limit))));
}

/// For grid-stride loops: `for (auto i = grid_index(); i < count; i += grid_size())`.
__device__ inline std::int64_t grid_index() {
  return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ inline std::int64_t grid_size() { return std::int64_t{gridDim.x} * blockDim.x; }

}  // namespace spool::detail::cuda
