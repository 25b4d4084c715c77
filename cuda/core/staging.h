// Copies from ordinary host memory that do not wait for the device.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace spool::detail::cuda {

/// One device's pinned buffers, which are made on demand and kept. Thread-safe.
class Staging {
 public:
  static constexpr std::int64_t buffer_bytes = std::int64_t{2} << 20;
  /// With this many in flight, an upload waits for the oldest.
  static constexpr std::size_t max_buffers = 32;

  /// Reads `from` now and queues the rest on `stream`, whose device must be current.
  void upload(cudaStream_t stream, std::byte* to, const std::byte* from, std::int64_t bytes);

 private:
  /// Small uploads share a buffer. They are all on one stream, so one event covers them.
  struct Buffer {
    std::byte* data = nullptr;
    std::int64_t used = 0;
    cudaStream_t stream = nullptr;
    cudaEvent_t drained = nullptr;
  };

  /// A buffer with room for `bytes`, which is the caller's alone until it is put back.
  Buffer take(cudaStream_t stream, std::int64_t bytes);
  void put_back(const Buffer& buffer);

  std::mutex mutex_;
  std::vector<Buffer> buffers_;  ///< Least recently used first.
};

}  // namespace spool::detail::cuda
