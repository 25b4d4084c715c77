// spool's side of a row, as a program of its own that spool_bench drives like a peer.
#pragma once

#include <cstdint>
#include <cstdio>
#include <exception>
#include <string>
#include <utility>

#include <spool/core/device.h>
#include <spool/core/threads.h>

#include "arrays.h"
#include "peer/server.h"

namespace bench {

class SpoolServer final : public Server {
 public:
  using Server::Server;

 private:
  /// It keeps one workload at a time, since each may hold gigabytes.
  Workload start(const std::string& setup) override {
    if (std::exchange(setup_, setup) != setup) forget_workloads();
    spool::set_thread_count(static_cast<int>(Setup(setup).integer("threads")));
    return Server::start(setup);
  }

  double seconds_of(const std::function<void()>& work) override {
    spool::reset_peak_memory();
    const std::int64_t held = spool::memory_stats().live_bytes;
    const double seconds = Server::seconds_of(work);
    step_bytes_ = static_cast<double>(spool::memory_stats().peak_bytes - held);
    return seconds;
  }

  double step_bytes() const override { return step_bytes_; }

  std::string setup_;
  double step_bytes_ = 0;
};

/// The whole of `main`.
inline int serve_spool(const Server::Prepare& prepare) try {
  SpoolServer(prepare).serve("spool");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}

}  // namespace bench
