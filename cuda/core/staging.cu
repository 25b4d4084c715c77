#include <algorithm>
#include <cstring>

#include <spool/core/cpu/parallel.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/core/staging.h>

namespace spool::detail::cuda {
namespace {

constexpr std::int64_t piece_alignment = 256;

bool has_happened(cudaEvent_t event) {
  const cudaError_t status = cudaEventQuery(event);
  if (status == cudaErrorNotReady) return false;
  check(status, "cudaEventQuery");
  return true;
}

/// One core copies more slowly than the bus does.
void copy_on_host(std::byte* to, const std::byte* from, std::int64_t bytes) {
  constexpr std::int64_t line = 64;
  parallel_for(ceil_div(bytes, line), line / 8, [&](std::int64_t begin, std::int64_t end) {
    std::memcpy(to + begin * line, from + begin * line, std::min(end * line, bytes) - begin * line);
  });
}

}  // namespace

void Staging::upload(cudaStream_t stream, std::byte* to, const std::byte* from,
                     std::int64_t bytes) {
  for (std::int64_t done = 0; done < bytes; done += buffer_bytes) {
    const std::int64_t size = std::min(bytes - done, buffer_bytes);
    Buffer buffer = take(stream, size);
    std::byte* piece = buffer.data + buffer.used;
    buffer.used += ceil_div(size, piece_alignment) * piece_alignment;
    copy_on_host(piece, from + done, size);
    check(cudaMemcpyAsync(to + done, piece, size, cudaMemcpyHostToDevice, stream),
          "a copy to the GPU");
    check(cudaEventRecord(buffer.drained, stream), "cudaEventRecord");
    // After a failure above nothing tells when the buffer is safe, so it is never put back.
    put_back(buffer);
  }
}

Staging::Buffer Staging::take(cudaStream_t stream, std::int64_t bytes) {
  std::unique_lock lock(mutex_);
  const auto remove = [&](auto position) {
    const Buffer buffer = *position;
    buffers_.erase(position);
    lock.unlock();
    return buffer;
  };

  const auto open = std::find_if(buffers_.begin(), buffers_.end(), [&](const Buffer& buffer) {
    return buffer.stream == stream && buffer.used + bytes <= buffer_bytes;
  });
  if (open != buffers_.end()) return remove(open);

  auto spare = std::find_if(buffers_.begin(), buffers_.end(),
                            [](const Buffer& buffer) { return has_happened(buffer.drained); });
  if (spare == buffers_.end() && buffers_.size() >= max_buffers) spare = buffers_.begin();

  Buffer buffer;
  if (spare != buffers_.end()) {
    buffer = remove(spare);
    check(cudaEventSynchronize(buffer.drained), "waiting for a copy to the GPU");
  } else {
    lock.unlock();
    check(cudaHostAlloc(&buffer.data, buffer_bytes, cudaHostAllocDefault),
          "pinning host memory for a copy to the GPU");
    check(cudaEventCreateWithFlags(&buffer.drained, cudaEventDisableTiming), "cudaEventCreate");
  }
  buffer.used = 0;
  buffer.stream = stream;
  return buffer;
}

void Staging::put_back(const Buffer& buffer) {
  const std::lock_guard lock(mutex_);
  buffers_.push_back(buffer);
}

}  // namespace spool::detail::cuda
