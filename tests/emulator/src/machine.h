// The state of the emulated devices, and the way every stand-in function reaches it.
#pragma once

#include <cuda_runtime.h>
#include <emulator/control.h>
#include <emulator/counts.h>

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <type_traits>
#include <vector>

#include "arena.h"
#include "capture.h"
#include "streams.h"

namespace emulator {

inline constexpr int emulated_devices = 2;

/// Thrown inside `api_call` to make it return `status`.
template <class Status>
struct Refusal {
  Status status;
  std::string reason;
};

template <class Status>
void require(bool condition, Status status, const char* reason) {
  if (!condition) throw Refusal<Status>{status, reason};
}

/// What the runtime keeps for each host thread.
struct HostThread {
  int device = 0;
  bool has_context = false;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
};
HostThread& this_thread();

struct Machine {
  /// Never destroyed, since static destructors may still call it. Use it with `mutex` held.
  static Machine& instance();

  /// The device allocation that holds all of the range, or null.
  const Allocation* find_allocation(const void* address, size_t bytes) const;
  /// Whether `address` is among any device's addresses, allocated or not.
  bool is_device_address(const void* address) const;
  /// Whether one pinned block holds all of the range.
  bool is_pinned(const void* address, size_t bytes) const;

  /// The stream behind a handle; throws a runtime Refusal if there is none.
  Stream& stream(cudaStream_t handle) const;
  /// Queues `work`, or adds it to the graph that the stream is recording.
  void submit(Stream& stream, Work work);
  /// Blocks the host until the stream is empty, unless a capture forbids that.
  void synchronize(Stream& stream);

  /// Ruins the process as a real fault does: pending work is dropped, and all later calls fail.
  void raise_fault(cudaError_t error, const std::string& reason);
  /// Keeps the text for `last_diagnostic` and prints it, since a status code says little.
  void diagnose(const std::string& text);
  void open_only(unsigned devices);

  std::mutex mutex;
  ThreadOrder thread_order;
  int multiprocessors;
  /// Ten times the major version plus the minor, for each device.
  std::array<int, emulated_devices> capabilities;
  /// As cusparseGetVersion gives it.
  int cusparse_version;
  /// The dynamic shared memory that cudaFuncSetAttribute has allowed each kernel.
  std::array<std::map<const void*, size_t>, emulated_devices> reserved_shared_bytes;
  std::array<Arena, emulated_devices> arenas;
  std::map<const void*, size_t> pinned_blocks;
  Streams streams;
  Captures captures;
  /// The allocations that the library call in progress has been given.
  std::vector<const Allocation*> library_operands;
  cudaError_t fault = cudaSuccess;
  std::string diagnostic;
  Counts counts{};
  Balance worst_balance;

 private:
  explicit Machine(bool prefer_keys);
  void execute(const Work& work);
};

/// What `body(machine)` returns, else success; or the status of a Refusal of that type.
template <class Status, class Body>
Status status_of_call(const char* name, Machine& machine, const Body& body) try {
  if constexpr (std::is_void_v<decltype(body(machine))>) {
    body(machine);
    return {};
  } else {
    return body(machine);
  }
} catch (const Refusal<Status>& refusal) {
  machine.diagnose(name + (": " + refusal.reason));
  return refusal.status;
}

/// Runs `body(machine)` under the lock and returns `status_of_call`, or `on_fault` if the machine
/// has faulted or the runtime has refused a library.
template <class Status, class Body>
Status api_call(const char* name, Status on_fault, const Body& body) {
  Machine& machine = Machine::instance();
  const std::lock_guard lock(machine.mutex);
  if (machine.fault != cudaSuccess) return on_fault;
  machine.library_operands.clear();
  Status status = on_fault;
  status_of_call<cudaError_t>(
      name, machine, [&](Machine&) { status = status_of_call<Status>(name, machine, body); });
  machine.open_only(0);
  return machine.fault != cudaSuccess ? on_fault : status;
}

/// Notes `status` as the thread's last error, and gives what a runtime function should return.
cudaError_t finish_runtime_call(cudaError_t status);

/// `api_call` for the functions of the runtime itself.
template <class Body>
cudaError_t runtime_call(const char* name, const Body& body) {
  return finish_runtime_call(api_call(name, cudaErrorLaunchFailure, body));
}

template <class T>
void require_output(const T* pointer) {
  require(pointer != nullptr, cudaErrorInvalidValue, "an output pointer is null");
}

inline void require_device(int device) {
  require(device >= 0 && device < emulated_devices, cudaErrorInvalidDevice,
          "there is no such device");
}

}  // namespace emulator
