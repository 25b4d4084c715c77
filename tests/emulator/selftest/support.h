// Buffers, streams and launches for the emulator's own tests.
#pragma once

#include <cuda_runtime.h>
#include <emulator/control.h>
#include <spool/testing/catch2.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <string>
#include <vector>

namespace selftest {

/// A fixture that starts each test on device 0, in the default orders and without a fault.
struct FreshDevice {
  FreshDevice() {
    emulator::clear_fault();
    emulator::set_thread_order(emulator::ThreadOrder::forward);
    emulator::set_drain_order(emulator::DrainOrder::awaited_first);
    cudaSetDevice(0);
  }
};

/// Whether the latest refusal or fault was explained in these words.
inline bool complained_of(const std::string& words) {
  UNSCOPED_INFO(emulator::last_diagnostic());
  return emulator::last_diagnostic().find(words) != std::string::npos;
}

template <class T>
class Buffer {
 public:
  explicit Buffer(size_t size) : size_(size) {
    REQUIRE(cudaMalloc(&data_, bytes()) == cudaSuccess);
  }
  explicit Buffer(const std::vector<T>& values) : Buffer(values.size()) {
    REQUIRE(cudaMemcpyAsync(data_, values.data(), bytes(), cudaMemcpyHostToDevice) == cudaSuccess);
    REQUIRE(cudaStreamSynchronize(nullptr) == cudaSuccess);
  }
  ~Buffer() { cudaFree(data_); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  T* get() const { return data_; }
  size_t bytes() const { return size_ * sizeof(T); }

  std::vector<T> read(cudaStream_t stream = nullptr) const {
    std::vector<T> values(size_);
    REQUIRE(cudaMemcpyAsync(values.data(), data_, bytes(), cudaMemcpyDeviceToHost, stream) ==
            cudaSuccess);
    REQUIRE(cudaStreamSynchronize(stream) == cudaSuccess);
    return values;
  }

 private:
  T* data_ = nullptr;
  size_t size_;
};

template <class Kernel, class... Arguments>
cudaError_t launch(Kernel kernel, dim3 grid, dim3 block, cudaStream_t stream,
                   Arguments... arguments) {
  const cudaLaunchConfig_t config{grid, block, 0, stream, nullptr, 0};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

/// Whether `action` kills a child process, by a signal or through a sanitizer's report.
template <class Action>
bool crashes(const Action& action) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    for (const int number : {SIGSEGV, SIGILL}) std::signal(number, SIG_DFL);
    close(STDERR_FILENO);
    action();
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return status != 0;
}

}  // namespace selftest
