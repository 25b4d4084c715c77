// What a Profiler measured.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <spool/core/device.h>

namespace spool {

/// One call of an op, or one range. Times are in seconds, and start when the profile does.
struct ProfileEvent {
  /// The derivative of an op is named "OP backward".
  std::string name;
  /// Whether it holds ops that are listed too: a ProfileRange, or the backward of `recompute`.
  bool is_range = false;
  int thread = 0;  ///< Counted from 0, the thread that started the profile.
  double start = 0;
  double seconds = 0;

  /// The first GPU on which it queued work, or else the CPU.
  Device device = Device::cpu();
  /// On a GPU: the current stream, and when the work started on it and how long it took.
  int stream = 0;
  double device_start = 0;
  double device_seconds = 0;

  std::int64_t allocated_bytes = 0;  ///< The total allocated for tensors, on any device.
  std::int64_t peak_bytes = 0;       ///< The largest rise in live bytes since it started.
  std::int64_t live_bytes = 0;       ///< What was live on `device` when it ended.
};

/// The events of one name: the largest of their peaks, and the sums of the rest.
struct ProfileRow {
  std::string name;
  bool is_range = false;
  std::int64_t calls = 0;
  double seconds = 0;
  double device_seconds = 0;
  std::int64_t allocated_bytes = 0;
  std::int64_t peak_bytes = 0;
};

struct Profile {
  double seconds = 0;
  /// In the order in which they started.
  std::vector<ProfileEvent> events;

  /// The ops and then the ranges, each with the slowest first: by GPU time, and then by the host's.
  std::vector<ProfileRow> rows() const;
  /// The rows as text.
  std::string table() const;
  /// Writes the events and the live memory for ui.perfetto.dev or chrome://tracing.
  void save_chrome_trace(const std::string& path) const;
};

}  // namespace spool
