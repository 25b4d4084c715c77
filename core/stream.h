// Queues of device work. Ops run on the calling thread's current stream for their device.
// The CPU finishes each op before it returns, so there these calls have nothing to wait for.
#pragma once

#include <spool/core/device.h>

namespace spool {

class Event;
class Tensor;
namespace detail {
struct Storage;
}

/// A cheap name for a queue that lasts as long as the process.
class Stream {
 public:
  /// How many streams a device has. Number 0 is its default stream.
  static constexpr int per_device = 32;

  /// The device's default stream, which is current on every thread at the start.
  explicit Stream(Device device) : device_(device) {}
  /// A stream other than the default. They are handed out in rotation.
  static Stream create(Device device);
  static Stream current(Device device);

  Device device() const { return device_; }
  int id() const { return id_; }
  /// The cudaStream_t, for launching your own kernels; null on the CPU.
  void* native_handle() const;

  /// Makes work queued here from now on wait for the event. The host does not wait.
  void wait(const Event& event) const;
  /// The same, for all that `other` holds now.
  void wait(Stream other) const;
  /// Blocks the host until the queue is empty.
  void synchronize() const;

  friend bool operator==(Stream, Stream) = default;

 private:
  friend struct detail::Storage;
  Stream(Device device, int id) : device_(device), id_(id) {}

  Device device_;
  int id_ = 0;
};

/// A point in a stream: it has happened once all work queued before its construction is done.
class Event {
 public:
  explicit Event(Stream stream);
  Event(Event&& other) noexcept;
  Event& operator=(Event&& other) noexcept;
  ~Event();

  /// Blocks the host until it has happened.
  void synchronize() const;
  /// Device time from `earlier`, an event of the same GPU, to this one. Waits for both.
  double seconds_since(const Event& earlier) const;

 private:
  friend class Stream;
  Device device_;
  void* handle_;
};

/// Makes a stream current on this thread, for its device, until the end of the scope.
class StreamGuard {
 public:
  [[nodiscard]] explicit StreamGuard(Stream stream);
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
  ~StreamGuard();

 private:
  Stream previous_;
};

/// Declares that `stream` uses a tensor that was made on another stream of the same device, so
/// that its memory is not reused until the work queued there at the time of its release is done.
/// Ops and Tensor::data do this for the current stream.
void record_stream(const Tensor& tensor, Stream stream);

}  // namespace spool
