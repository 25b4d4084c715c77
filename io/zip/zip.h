// Zip archives, through libzip. That library brings in OpenSSL, which would add 2 MB to every
// program's start, so it is linked to a module that is loaded on first use.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <spool/core/function_ref.h>

namespace spool::detail {

/// Carries libzip's error message.
struct ZipError : std::runtime_error {
  using runtime_error::runtime_error;
};

enum class ZipMethod : std::uint8_t { stored, deflated, other };

/// What the archive's directory claims about a member.
struct ZipEntry {
  std::string name;
  std::uint64_t size;
  std::uint64_t compressed_size;
  ZipMethod method;
};

struct ZipReader {
  virtual ~ZipReader() = default;

  virtual std::vector<ZipEntry> entries() = 0;
  /// Goes to the start of a member.
  virtual void open(std::size_t index) = 0;
  /// Reads the next bytes of the open member, and returns their number. It is 0 at the end, where
  /// the checksum is verified.
  virtual std::int64_t read(void* to, std::int64_t bytes) = 0;
};

/// A member to write.
struct ZipSource {
  std::string name;
  std::int64_t size;
  /// The next block, which lasts until the next call. It is empty only at the end.
  std::function<std::string_view()> next;
};

struct ZipModule {
  using WriteAt = FunctionRef<void(std::int64_t offset, std::string_view bytes)>;

  /// The descriptor stays the caller's.
  std::unique_ptr<ZipReader> (*read)(int descriptor);
  /// The same members always give the same bytes. An exception from a callback passes through.
  void (*write)(std::span<const ZipSource> members, ZipMethod method, WriteAt write_at);
};

/// Loads the module on the first call. Throws a ZipError if it cannot.
const ZipModule& zip_module();

}  // namespace spool::detail
