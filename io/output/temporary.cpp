// A temporary file is named .spool-HOST-PID-SERIAL.tmp, where HOST is a hash of the host's name.
#include <spool/io/output/temporary.h>

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <ctime>

namespace spool::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view prefix = ".spool-";
constexpr std::string_view suffix = ".tmp";

std::string prefix_of_this_host() {
  utsname host{};
  ::uname(&host);
  return fmt::format("{}{:016x}-", prefix, std::hash<std::string_view>()(host.nodename));
}

bool is_temporary_name(std::string_view name) {
  if (!name.starts_with(prefix) || !name.ends_with(suffix)) return false;
  name = name.substr(prefix.size(), name.size() - prefix.size() - suffix.size());
  return name.find('-') == 16 && std::ranges::count(name, '-') == 2 &&
         name.find_first_not_of("0123456789abcdef-") == std::string_view::npos;
}

/// Whether `path` still names the open file.
bool is_named(const Descriptor& file, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.get(), &opened) == 0 && ::lstat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

/// Whether the file system is one that no other host can have mounted.
bool is_on_local_disk(const Descriptor& file) {
  constexpr std::uint32_t zfs_magic = 0x2fc12fc1;
  constexpr std::uint32_t local_types[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                           F2FS_SUPER_MAGIC, TMPFS_MAGIC,     OVERLAYFS_SUPER_MAGIC,
                                           zfs_magic};
  struct statfs system{};
  return ::fstatfs(file.get(), &system) == 0 &&
         std::ranges::count(local_types, static_cast<std::uint32_t>(system.f_type)) > 0;
}

/// Whether a free lock proves that the file's writer is dead. A network file system may keep each
/// host's locks apart, and an empty file may belong to a writer that is about to lock it. Only
/// writers with this host's prefix are known to check, after locking, that their file still exists.
bool lock_is_proof(const Descriptor& file, const fs::path& path) {
  constexpr std::time_t longest_pause = 3600;
  struct stat status{};
  if (::fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return false;
  return path.filename().native().starts_with(prefix_of_this_host()) ||
         (status.st_size > 0 && is_on_local_disk(file)) ||
         std::time(nullptr) - status.st_mtime > longest_pause;
}

void remove_if_abandoned(const fs::path& path) {
  const Descriptor file(::open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  if (file && lock_is_proof(file, path) && ::flock(file.get(), LOCK_EX | LOCK_NB) == 0 &&
      is_named(file, path)) {
    ::unlink(path.c_str());
  }
}

/// How many searches of a large folder to skip. A race only moves a search by a few calls.
struct Backoff {
  std::atomic<std::size_t> folder_hash = 0;
  std::atomic<std::int64_t> skips = 0;
};

constinit Backoff backoffs[256];

}  // namespace

TemporaryFile::TemporaryFile(const fs::path& folder, mode_t mode) {
  static std::atomic<std::uint64_t> serial = 0;
  while (path_.empty()) {
    fs::path path =
        folder / fmt::format("{}{}-{}{}", prefix_of_this_host(), ::getpid(), serial++, suffix);
    descriptor_ = Descriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (!descriptor_ && errno != EEXIST) return;
    if (!descriptor_) continue;
    // Until the file is locked, another writer may remove it as abandoned. On a file system with no
    // locks, no writer removes it.
    const bool is_taken = ::flock(descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!is_taken && ::access(path.c_str(), F_OK) == 0) path_ = std::move(path);
  }
}

TemporaryFile::~TemporaryFile() {
  if (!path_.empty()) ::unlink(path_.c_str());
}

bool TemporaryFile::rename_to(const fs::path& target) {
  if (::rename(path_.c_str(), target.c_str()) != 0) return false;
  path_.clear();
  return true;
}

void remove_abandoned_temporaries(const fs::path& folder) {
  constexpr std::int64_t entries_per_call = 128;
  const std::size_t hash = fs::hash_value(folder);
  Backoff& backoff = backoffs[hash % std::size(backoffs)];
  if (backoff.folder_hash == hash && backoff.skips-- > 0) return;

  std::int64_t entries = 0;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (is_temporary_name(entry->path().filename().native())) remove_if_abandoned(entry->path());
    ++entries;
  }
  if (entries < entries_per_call) return;
  backoff.folder_hash = hash;
  backoff.skips = entries / entries_per_call - 1;
}

}  // namespace spool::detail
