#pragma once

#include <cstdint>

namespace spool::detail {

/// How often the process's random state has been set, which its value alone cannot tell.
std::uint64_t random_resets();

}  // namespace spool::detail
