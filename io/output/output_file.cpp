#include <spool/io/output/output_file.h>

#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>

#include <spool/io/output/attributes.h>

namespace spool::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t buffer_bytes = 256 << 10;
constexpr std::int64_t writeback_bytes = 2 << 20;

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

/// Links in /proc refer to open files, which may since have been renamed or deleted.
bool is_in_proc(const fs::path& path) {
  struct statfs system{};
  return ::statfs(folder_of(path).c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/// What `path` leads to through any links outside /proc, even if that does not exist yet.
fs::path follow_links(fs::path path) {
  constexpr int most_links = 40;  // The kernel's limit, which ends a cycle.
  std::error_code error;
  for (int links = 0; links < most_links; ++links) {
    const fs::path next = fs::read_symlink(path, error);
    if (error || is_in_proc(path)) break;
    path = path.parent_path() / next;
  }
  return path;
}

/// The file behind a link such as /proc/self/fd/1. A duplicate of this process's own descriptor
/// shares its offset, so that what is written before and after is kept.
Descriptor open_in_proc(const fs::path& link) {
  std::error_code error;
  if (!fs::equivalent(folder_of(link), "/proc/self/fd", error) &&
      !fs::equivalent(folder_of(link), "/proc/thread-self/fd", error)) {
    return Descriptor(::open(link.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  }
  const int number = std::stoi(link.filename());
  if (number == STDOUT_FILENO || number == STDERR_FILENO) std::fflush(stdout);
  return Descriptor(::fcntl(number, F_DUPFD_CLOEXEC, 0));
}

Descriptor open_unnamed_file() {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  return Descriptor(file ? ::fcntl(::fileno(file.get()), F_DUPFD_CLOEXEC, 0) : -1);
}

/// The size of a regular file, and 0 for any other.
std::int64_t size_of_file(int descriptor) {
  struct stat status{};
  return ::fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
}

}  // namespace

OutputFile::OutputFile(const char* op, const std::string& path, Access access)
    : File(op, path), target_(follow_links(path)) {
  struct stat status{};
  const bool exists = ::stat(path.c_str(), &status) == 0;
  if (!exists && errno != ENOENT) fail_to("write");
  if (exists && is_in_proc(target_) && fs::is_symlink(target_)) {
    open_stream(open_in_proc(target_), access);
  } else if (exists && !S_ISREG(status.st_mode)) {
    open_stream(Descriptor(::open(path.c_str(), O_WRONLY | O_CLOEXEC)), access);
  } else {
    open_temporary(exists);
  }
}

void OutputFile::open_stream(Descriptor stream, Access access) {
  if (!stream) fail_to("write");
  stream_ = std::move(stream);
  descriptor_ = stream_.get();
  const bool appends = (::fcntl(descriptor_, F_GETFL) & O_APPEND) != 0;
  const std::int64_t size = size_of_file(descriptor_);
  has_old_tail_ = !appends && size > 0 && ::lseek(descriptor_, 0, SEEK_CUR) < size;
  if (access == Access::sequential) return;
  stream_buffer_ = open_unnamed_file();
  if (!stream_buffer_) fail_to("buffer");
  descriptor_ = stream_buffer_.get();
}

void OutputFile::open_temporary(bool is_replacement) {
  if (is_replacement && ::faccessat(AT_FDCWD, target_.c_str(), W_OK, AT_EACCESS) != 0) {
    fail_to("write");
  }
  // Another thread may change the working directory before the commit.
  std::error_code error;
  if (fs::path whole = fs::absolute(target_, error);
      ::access(folder_of(whole).c_str(), X_OK) == 0) {
    target_ = std::move(whole);
  }
  remove_abandoned_temporaries(folder_of(target_));
  // A replacement starts as 0600: a descriptor opened under a looser mode would outlast a chmod.
  descriptor_ = temporary_.emplace(folder_of(target_), is_replacement ? 0600 : 0666).descriptor();
  if (descriptor_ < 0) fail_to("create");
  // A file that has been removed meanwhile has no attributes to keep.
  can_rename_ = !is_replacement || copy_attributes(target_, descriptor_) ||
                ::access(target_.c_str(), F_OK) != 0;
}

void OutputFile::write(std::string_view bytes) {
  position_ += std::ssize(bytes);
  if (buffer_.size() + bytes.size() > buffer_bytes) flush();
  if (bytes.size() >= buffer_bytes) return write_through(bytes);
  buffer_ += bytes;
}

void OutputFile::seek(std::int64_t offset) {
  if (offset == position_) return;
  flush();
  if (::lseek(descriptor_, offset, SEEK_SET) < 0) fail_to("write");
  position_ = offset;
}

void OutputFile::flush() {
  write_through(buffer_);
  buffer_.clear();
}

void OutputFile::write_through(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, writeback_bytes);
    write_to(descriptor_, piece);
    bytes.remove_prefix(piece.size());
    since_writeback_ += std::ssize(piece);
    if (!temporary_ || since_writeback_ < writeback_bytes) continue;
    // The disk then works while more is written. This waits for nothing, and so leaves any failure
    // for fsync to report.
    ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
    since_writeback_ = 0;
  }
}

void OutputFile::write_to(int descriptor, std::string_view bytes) const {
  while (!bytes.empty()) {
    const auto written = ::write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {  // The descriptor's owner has made it non-blocking.
      pollfd waiting{.fd = descriptor, .events = POLLOUT, .revents = 0};
      ::poll(&waiting, 1, -1);
    } else if (errno != EINTR) {
      fail_to("write");
    }
  }
}

void OutputFile::copy_to(int descriptor, std::int64_t start, std::int64_t stop) const {
  std::string block(std::min<std::int64_t>(stop - start, 1 << 20), '\0');
  while (start < stop) {
    const auto got = ::pread(descriptor_, block.data(),
                             std::min<std::int64_t>(std::ssize(block), stop - start), start);
    if (got <= 0) fail_to("write");
    write_to(descriptor, {block.data(), static_cast<std::size_t>(got)});
    start += got;
  }
}

void OutputFile::commit() {
  flush();
  if (stream_) return commit_to_stream();
  // The data must reach the disk before the name does, or a crash could leave an empty file.
  if (::fsync(descriptor_) != 0) fail_to("write");
  if (!can_rename_) return overwrite_target();
  if (!temporary_->rename_to(target_)) {
    // The target is a mount point, as a single file that is shared with a container is.
    if (errno == EBUSY) return overwrite_target();
    fail_to("replace");
  }
  // The file is in place by now, so a folder that cannot be flushed is no failure to save.
  const Descriptor folder(::open(folder_of(target_).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::fsync(folder.get());
}

void OutputFile::commit_to_stream() const {
  const int stream = stream_.get();
  if (stream_buffer_) copy_to(stream, 0, size_of_file(descriptor_));
  if (has_old_tail_ && ::ftruncate(stream, ::lseek(stream, 0, SEEK_CUR)) != 0) fail_to("write");
}

void OutputFile::overwrite_target() const {
  const Descriptor file(::open(target_.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW));
  if (!file) fail_to("replace");
  const int target = file.get();
  const std::int64_t size = size_of_file(descriptor_);
  const auto check = [&](bool has_succeeded) {
    if (!has_succeeded) fail_to("write");
  };
  ::flock(target, LOCK_EX);  // Two writers take turns.
  // A full disk must show while the old contents are still whole.
  check(size == 0 || ::fallocate(target, FALLOC_FL_KEEP_SIZE, 0, size) == 0 || errno == EOPNOTSUPP);

  // The start of the file is blank until the rest is on the disk, so that no reader takes a copy
  // that was cut short, with old and new values mixed, for a valid file.
  const std::int64_t start = std::min<std::int64_t>(size, 16);
  write_to(target, std::string(start, '\0'));
  check(::fsync(target) == 0);
  copy_to(target, start, size);
  check(::ftruncate(target, size) == 0 && ::fsync(target) == 0);
  check(::lseek(target, 0, SEEK_SET) == 0);
  copy_to(target, 0, start);
  check(::fsync(target) == 0);
}

}  // namespace spool::detail
