// Checks a kernel launch and queues it.
#include <dlfcn.h>

#include <cstring>

#include "grid.h"
#include "launch_limits.h"
#include "machine.h"
#include "runtime_work.h"
#include "shared_memory.h"

namespace emulator {
namespace {

// A real launch needs memory only at times, such as a kernel's first. Here every one does.
constexpr size_t bytes_to_launch = size_t{2} << 20;

/// Where the module or program that holds the emulator and its kernels was loaded.
const uintptr_t module_base = []() noexcept {
  Dl_info self{};
  dladdr(&bytes_to_launch, &self);
  return reinterpret_cast<uintptr_t>(self.dli_fbase);
}();

bool fits(dim3 extent, dim3 limit) {
  return extent.x >= 1 && extent.y >= 1 && extent.z >= 1 && extent.x <= limit.x &&
         extent.y <= limit.y && extent.z <= limit.z;
}

void check_config(const cudaLaunchConfig_t& config, size_t reserved_shared_bytes) {
  const dim3 block = config.blockDim;
  require(fits(config.gridDim, max_grid), cudaErrorInvalidConfiguration,
          "the grid is empty or too large");
  require(fits(block, max_block) && block.x * block.y * block.z <= max_threads_per_block,
          cudaErrorInvalidConfiguration, "the block is empty or too large");
  require(config.dynamicSmemBytes <= std::max(max_shared_bytes, reserved_shared_bytes),
          cudaErrorInvalidValue,
          "a block has at most 48 KB of shared memory, unless more is reserved");
  require(config.numAttrs == 0, cudaErrorInvalidValue, "launch attributes are not emulated");
}

size_t parameter_bytes(const std::vector<KernelArgument>& arguments) {
  size_t bytes = 0;
  for (const KernelArgument& argument : arguments) {
    bytes = (bytes + argument.alignment - 1) / argument.alignment * argument.alignment;
    bytes += argument.size;
  }
  return bytes;
}

/// Notes the memory that the arguments point into. A bad pointer is refused only where it is a
/// parameter itself: in a struct it cannot be told from padding or an unused array slot.
void find_operands(Work& work, const Machine& machine, int device,
                   const std::vector<KernelArgument>& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const KernelArgument& argument = arguments[i];
    if (argument.alignment < alignof(void*)) continue;
    for (size_t offset = 0; offset < argument.size; offset += sizeof(void*)) {
      const void* address = nullptr;
      std::memcpy(static_cast<void*>(&address), static_cast<const char*>(argument.value) + offset,
                  sizeof address);
      if (const Allocation* allocation = machine.arenas[device].find(address, 0)) {
        work.operands.push_back(allocation);
      } else if (machine.is_pinned(address, 0)) {
        work.pinned.push_back(address);
      } else if (argument.is_pointer && address != nullptr) {
        throw Refusal<cudaError_t>{
            cudaErrorInvalidValue,
            "argument " + std::to_string(i) +
                " points neither into the current device's memory nor into pinned memory"};
      }
    }
  }
}

/// PTX serves later cards than the one that it was made for, and nothing serves earlier ones.
void require_code_for(const Machine& machine, int device) {
  require(10 * machine.capabilities[device] >= __CUDA_ARCH_LIST__, cudaErrorNoKernelImageForDevice,
          "the kernel was built for a later compute capability");
}

void note_balance(Machine& machine, const KernelCall& call, dim3 grid, const LaunchTimes& times) {
  const Balance balance{.longest_block = static_cast<double>(times.longest_block),
                        .even_share = even_share(times, machine.multiprocessors),
                        .blocks = int64_t{grid.x} * grid.y * grid.z,
                        .kernel = reinterpret_cast<uintptr_t>(call.address()) - module_base};
  machine.counts.ticks += static_cast<int64_t>(times.busy);
  if (balance.excess() > machine.worst_balance.excess()) machine.worst_balance = balance;
}

}  // namespace

Work kernel_work(Machine& machine, int device, const cudaLaunchConfig_t& config,
                 std::shared_ptr<const KernelCall> call) {
  require_code_for(machine, device);
  check_config(config, machine.reserved_shared_bytes[device][call->address()]);
  const std::vector<KernelArgument> arguments = call->arguments();
  require(parameter_bytes(arguments) <= max_parameter_bytes, cudaErrorInvalidValue,
          "a kernel takes at most 32764 bytes of parameters");
  auto run = [&machine, call = std::move(call), config] {
    reset_shared_memory(config.dynamicSmemBytes);
    const GridResult result =
        run_grid(*call, config.gridDim, config.blockDim, machine.thread_order);
    if (result.misuse) machine.raise_fault(cudaErrorLaunchFailure, *result.misuse);
    note_balance(machine, *call, config.gridDim, result.times);
  };
  Work work{.run = std::move(run), .devices = 1U << device, .is_kernel = true};
  find_operands(work, machine, device, arguments);
  return work;
}

cudaError_t launch(const cudaLaunchConfig_t* config, std::shared_ptr<const KernelCall> call) {
  return runtime_call("cudaLaunchKernelEx", [&](Machine& machine) {
    require(config != nullptr, cudaErrorInvalidValue, "the configuration is null");
    Stream& stream = machine.stream(config->stream);
    require(stream.device == this_thread().device, cudaErrorInvalidResourceHandle,
            "the stream is not on the current device");
    Work work = kernel_work(machine, stream.device, *config, std::move(call));
    require(machine.arenas[stream.device].free_bytes() >= bytes_to_launch,
            cudaErrorMemoryAllocation, "the device has no room for the kernel's code and stack");
    machine.submit(stream, std::move(work));
  });
}

}  // namespace emulator

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  using namespace emulator;
  return runtime_call(__func__, [&](Machine& machine) {
    require_output(attributes);
    require(kernel != nullptr, cudaErrorInvalidDeviceFunction, "the kernel is null");
    const int device = this_thread().device;
    require_code_for(machine, device);
    *attributes = {.binaryVersion = machine.capabilities[device],
                   .ptxVersion = __CUDA_ARCH_LIST__ / 10};
  });
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*attribute*/, int value) {
  using namespace emulator;
  return runtime_call(__func__, [&](Machine& machine) {
    require(kernel != nullptr, cudaErrorInvalidDeviceFunction, "the kernel is null");
    const auto bytes = static_cast<size_t>(value);
    require(bytes <= max_reserved_shared_bytes, cudaErrorInvalidValue,
            "a kernel can reserve at most 64 KB of shared memory");
    machine.reserved_shared_bytes[this_thread().device][kernel] = bytes;
  });
}

cudaError_t cudaLaunchKernel(emulator::Kernel kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream, nullptr, 0};
  return emulator::launch(&config, kernel.bind(arguments));
}
