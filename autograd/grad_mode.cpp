#include <utility>

#include <spool/autograd/op.h>

#include <spool/autograd/grad_mode.h>

namespace spool {
[[gnu::tls_model("initial-exec")]] constinit thread_local bool detail::is_recording = true;

bool grad_enabled() { return detail::is_recording; }

GradMode::GradMode(bool enabled) : previous_(std::exchange(detail::is_recording, enabled)) {}

GradMode::~GradMode() { detail::is_recording = previous_; }

}  // namespace spool
