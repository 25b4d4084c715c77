// The hidden files that writers fill before they rename them.
#pragma once

#include <sys/types.h>

#include <filesystem>

#include <spool/io/file.h>

namespace spool::detail {

/// A new file that is removed with this object, unless it has been renamed. It stays locked until
/// then, or until the process dies, which is how remove_abandoned_temporaries knows it is in use.
class TemporaryFile {
 public:
  /// If the file cannot be made, descriptor() is negative and errno says why.
  TemporaryFile(const std::filesystem::path& folder, mode_t mode);
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  int descriptor() const { return descriptor_.get(); }
  /// False if that failed, with the reason in errno.
  bool rename_to(const std::filesystem::path& target);

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
};

/// Removes the temporary files of writers that were killed, whichever file they were writing. So
/// that filling a folder takes linear time, a folder of n entries is searched on a process's first
/// call and then once in n / 128 calls.
void remove_abandoned_temporaries(const std::filesystem::path& folder);

}  // namespace spool::detail
