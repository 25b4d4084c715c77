#include <spool/core/cpu/system_memory.h>

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace spool::detail::cpu {
namespace {

/// The lowest number in the files of that name in `mount + group` and the folders above it. A
/// container may mount its own group at `mount`, and the folders below are then absent.
std::int64_t lowest_limit(const std::string& mount, std::string group, const char* file) {
  std::int64_t lowest = INT64_MAX;
  while (true) {
    std::int64_t limit = 0;  // For no limit, the file says "max".
    if (std::ifstream(mount + group + file) >> limit) lowest = std::min(lowest, limit);
    const std::size_t last_slash = group.rfind('/');
    if (last_slash == std::string::npos) return lowest;
    group.resize(last_slash);
  }
}

}  // namespace

std::int64_t usable_memory() {
  static const std::int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  static const std::int64_t usable = std::min(physical, cgroup_memory_limit().value_or(physical));
  return usable;
}

std::optional<std::int64_t> cgroup_memory_limit(const std::string& root) {
  const std::string mount = root + "/sys/fs/cgroup";
  std::int64_t lowest = INT64_MAX;
  // Each line is ID:CONTROLLERS:GROUP, and version 2 names no controller.
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (controllers.empty()) {
      lowest = std::min(lowest, lowest_limit(mount, group, "/memory.max"));
      lowest = std::min(lowest, lowest_limit(mount, group, "/memory.high"));
    } else if (controllers.find("memory") != std::string::npos) {
      lowest = std::min(lowest, lowest_limit(mount + "/memory", group, "/memory.limit_in_bytes"));
    }
  }
  return lowest == INT64_MAX ? std::nullopt : std::optional(lowest);
}

std::optional<std::int64_t> address_space_limit() {
  rlim_t lowest = RLIM_INFINITY;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0) lowest = std::min(lowest, limit.rlim_cur);
  }
  return lowest > INT64_MAX ? std::nullopt : std::optional<std::int64_t>(lowest);
}

bool can_map(std::int64_t bytes) {
  void* const trial = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (trial == MAP_FAILED) return false;
  munmap(trial, bytes);
  return true;
}

void discard_pages(void* data, std::int64_t bytes) noexcept {
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  const std::int64_t to_page = -reinterpret_cast<std::uintptr_t>(data) % page;
  const std::int64_t whole = (bytes - to_page) / page * page;
  if (whole > 0) madvise(static_cast<char*>(data) + to_page, whole, MADV_DONTNEED);
}

}  // namespace spool::detail::cpu
