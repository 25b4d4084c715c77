#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include <spool/io/file.h>
#include <spool/io/output/temporary.h>

namespace spool::detail {

enum class Access : std::uint8_t { sequential, random };

/// Writes to a temporary file, which takes the place of `path` on commit() and is otherwise
/// removed. A symbolic link is followed, and a file that is replaced keeps its owner, group, mode
/// and extended attributes. Where a rename cannot do that, commit() copies over the old contents.
///
/// A device, a pipe or an open descriptor such as /dev/stdout is a stream, and is written directly.
class OutputFile : public File {
 public:
  OutputFile(const char* op, const std::string& path, Access access = Access::sequential);

  /// Small writes are buffered, so a failure may show only in a later call.
  void write(std::string_view bytes);
  /// Moves to where the next write goes. Needs Access::random.
  void seek(std::int64_t offset);
  void commit();

 private:
  void open_stream(Descriptor stream, Access access);
  void open_temporary(bool is_replacement);
  void flush();
  void write_through(std::string_view bytes);
  void write_to(int descriptor, std::string_view bytes) const;
  /// Appends the bytes from `start` to `stop` of what has been written.
  void copy_to(int descriptor, std::int64_t start, std::int64_t stop) const;
  void commit_to_stream() const;
  void overwrite_target() const;

  int descriptor_ = -1;  ///< What write() writes to: one of the next three.
  std::optional<TemporaryFile> temporary_;
  Descriptor stream_;
  Descriptor stream_buffer_;  ///< An unnamed file that gives a stream random access.
  std::string buffer_;
  std::int64_t position_ = 0;         ///< Where the next write goes.
  std::int64_t since_writeback_ = 0;  ///< The bytes written since the disk was last given work.
  std::filesystem::path target_;
  bool can_rename_ = true;
  /// Whether the stream is a file with old contents beyond the place where writing began.
  bool has_old_tail_ = false;
};

}  // namespace spool::detail
