// How much memory the operating system lets this process have.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace spool::detail::cpu {

/// The host's memory, or the limit of the process's control group (its container) if that is less.
std::int64_t usable_memory();

/// The lowest memory limit of the process's control group and those above it, in version 1 or 2.
/// `root` is put before every path.
std::optional<std::int64_t> cgroup_memory_limit(const std::string& root = "");

/// The lower of the limits that `ulimit -v` and `ulimit -d` set.
std::optional<std::int64_t> address_space_limit();

/// Whether that many more bytes can be mapped now.
bool can_map(std::int64_t bytes);

/// Gives the whole pages in the range back to the system. They read as zeros afterwards.
void discard_pages(void* data, std::int64_t bytes) noexcept;

}  // namespace spool::detail::cpu
