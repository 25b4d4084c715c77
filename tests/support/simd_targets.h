// For the tests that link Highway, which are those with "simd" in their names and ctc_loss.
#pragma once

#include <hwy/targets.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "support/testing.h"

namespace spool::test {

/// Calls `body` with each Highway target in turn as the one that dispatch chooses. Other devices
/// than the CPU have no such choice, and run it once.
inline void on_every_target(const std::function<void()>& body) {
  if (!device().is_cpu()) return body();
  struct Restore {
    ~Restore() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  const std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
  REQUIRE(!targets.empty());
  for (const std::int64_t target : targets) {
    INFO("on " << hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(target);
    body();
  }
}

}  // namespace spool::test
