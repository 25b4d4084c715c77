// The flag behind grad_mode.h, for `apply`, where a call would be a measurable part of a small op.
#pragma once

#include <utility>

namespace spool::detail {

[[gnu::tls_model("initial-exec")]] extern constinit thread_local bool is_recording;

/// NoGrad, inline.
class Unrecorded {
 public:
  Unrecorded() = default;
  Unrecorded(const Unrecorded&) = delete;
  Unrecorded& operator=(const Unrecorded&) = delete;
  ~Unrecorded() { is_recording = previous_; }

 private:
  bool previous_ = std::exchange(is_recording, false);
};

}  // namespace spool::detail
