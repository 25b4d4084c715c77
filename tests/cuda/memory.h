// For the tests that depend on how a GPU's memory is handed out.
#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/ops/create/create.h>

#include "support/device.h"

namespace spool::test {

inline constexpr std::int64_t mebibyte = std::int64_t{1} << 20;

inline Tensor block_of(std::int64_t bytes) {
  return empty({bytes}, {.dtype = DType::uint8, .device = device()});
}

inline std::int64_t total_memory() {
  return detail::backend(device()).runtime.default_cache_limit(device());
}

/// A fixture with an empty cache that may take the whole GPU, even in a run without caching.
class FreshCache {
 public:
  FreshCache() {
    release_cached_memory(device());
    set_cache_limit(device(), total_memory());
  }
  ~FreshCache() {
    release_cached_memory(device());
    set_cache_limit(device(), limit_before_);
  }

 private:
  std::int64_t limit_before_ = memory_stats(device()).cache_limit;
};

}  // namespace spool::test
