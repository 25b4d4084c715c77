#include <fcntl.h>
#include <unistd.h>
#include <zip.h>

#include <algorithm>
#include <deque>
#include <exception>

#include <spool/io/zip/zip.h>

namespace spool::detail {
namespace {

using Archive = std::unique_ptr<zip_t, void (*)(zip_t*)>;
using Source = std::unique_ptr<zip_source_t, void (*)(zip_source_t*)>;

struct ErrorState : zip_error_t {
  explicit ErrorState(int code = ZIP_ER_OK) : zip_error_t() {
    zip_error_init_with_code(this, code);
  }
  ErrorState(const ErrorState&) = delete;
  ErrorState& operator=(const ErrorState&) = delete;
  ~ErrorState() { zip_error_fini(this); }

  [[noreturn]] void raise() { throw ZipError(zip_error_strerror(this)); }
};

void check(const Archive& archive, bool has_succeeded) {
  if (!has_succeeded) throw ZipError(zip_strerror(archive.get()));
}

ZipMethod method_of(std::uint16_t code) {
  if (code == ZIP_CM_STORE) return ZipMethod::stored;
  return code == ZIP_CM_DEFLATE ? ZipMethod::deflated : ZipMethod::other;
}

class Reader final : public ZipReader {
 public:
  explicit Reader(int descriptor) {
    // libzip closes the descriptor that it is given, but only if it succeeds.
    const int duplicate = ::fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    int code = ZIP_ER_OK;
    archive_.reset(zip_fdopen(duplicate, 0, &code));
    if (archive_) return;
    ErrorState error(code);
    ::close(duplicate);
    error.raise();
  }

  std::vector<ZipEntry> entries() override {
    std::vector<ZipEntry> all;
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
      zip_stat_t status;
      check(archive_, zip_stat_index(archive_.get(), i, 0, &status) == 0);
      all.push_back({status.name, status.size, status.comp_size, method_of(status.comp_method)});
    }
    return all;
  }

  void open(std::size_t index) override {
    member_.reset(zip_fopen_index(archive_.get(), index, 0));
    check(archive_, member_ != nullptr);
  }

  std::int64_t read(void* to, std::int64_t bytes) override {
    // zlib counts in 32 bits.
    const zip_int64_t got = zip_fread(member_.get(), to, std::min<std::int64_t>(bytes, 1 << 30));
    if (got < 0) throw ZipError(zip_file_strerror(member_.get()));
    return got;
  }

 private:
  Archive archive_{nullptr, zip_discard};
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member_{nullptr, zip_fclose};
};

/// The base of the zip_source callbacks, which handles their common commands. An exception cannot
/// unwind through C, so it is kept in `failure`.
class Callback {
 public:
  Callback(std::exception_ptr& failure, zip_int64_t commands, std::int64_t size)
      : failure_(failure), commands_(commands), size_(size) {}
  virtual ~Callback() = default;

  Source make_source() {
    Source source(zip_source_function_create(call, this, &error), zip_source_free);
    if (!source) error.raise();
    return source;
  }

 protected:
  virtual zip_int64_t answer(zip_source_cmd_t command, void* data, zip_uint64_t length) = 0;

  ErrorState error;

 private:
  static zip_int64_t call(void* state, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    Callback& self = *static_cast<Callback*>(state);
    if (command == ZIP_SOURCE_SUPPORTS) return self.commands_;
    if (command == ZIP_SOURCE_ERROR) return zip_error_to_data(&self.error, data, length);
    if (command == ZIP_SOURCE_STAT) {
      auto* const status = static_cast<zip_stat_t*>(data);
      status->size = self.size_;
      status->valid |= ZIP_STAT_SIZE;
      return sizeof *status;
    }
    try {
      return self.answer(command, data, length);
    } catch (...) {
      self.failure_ = std::current_exception();
      zip_error_set(&self.error, ZIP_ER_INTERNAL, 0);
      return -1;
    }
  }

  std::exception_ptr& failure_;
  zip_int64_t commands_;
  std::int64_t size_;
};

class MemberCallback final : public Callback {
 public:
  MemberCallback(std::exception_ptr& failure, const ZipSource& member)
      : Callback(failure, ZIP_SOURCE_SUPPORTS_READABLE, member.size), member_(member) {}

 private:
  zip_int64_t answer(zip_source_cmd_t command, void* data, zip_uint64_t length) override {
    if (command != ZIP_SOURCE_READ) return 0;
    if (block_.empty()) block_ = member_.next();
    const std::size_t count = block_.copy(static_cast<char*>(data), length);
    block_.remove_prefix(count);
    return static_cast<zip_int64_t>(count);
  }

  const ZipSource& member_;
  std::string_view block_;
};

/// An archive that is empty until it is written.
class ArchiveCallback final : public Callback {
 public:
  ArchiveCallback(std::exception_ptr& failure, ZipModule::WriteAt write_at)
      : Callback(failure, ZIP_SOURCE_SUPPORTS_WRITABLE, 0), write_at_(write_at) {}

 private:
  zip_int64_t answer(zip_source_cmd_t command, void* data, zip_uint64_t length) override {
    if (command == ZIP_SOURCE_TELL_WRITE) return offset_;
    if (command == ZIP_SOURCE_SEEK_WRITE) {
      offset_ = zip_source_seek_compute_offset(offset_, end_, data, length, &error);
      return offset_ < 0 ? -1 : 0;
    }
    if (command != ZIP_SOURCE_WRITE) return 0;
    write_at_(offset_, {static_cast<const char*>(data), length});
    offset_ += static_cast<std::int64_t>(length);
    end_ = std::max(end_, offset_);
    return static_cast<zip_int64_t>(length);
  }

  ZipModule::WriteAt write_at_;
  std::int64_t offset_ = 0;
  std::int64_t end_ = 0;
};

void add_member(const Archive& archive, const std::string& name, Source source, ZipMethod method) {
  constexpr std::uint16_t first_day_of_1980 = 1 << 5 | 1;  // The date that NumPy gives, too.
  constexpr int level = 6;                                 // zlib's default; libzip's is slower.
  const zip_int64_t index =
      zip_file_add(archive.get(), name.c_str(), source.get(), ZIP_FL_ENC_UTF_8);
  if (index < 0) throw ZipError("'" + name + "' cannot name a member; a name must be UTF-8 text");
  [[maybe_unused]] const zip_source_t* const owned_by_archive = source.release();
  const int code = method == ZipMethod::deflated ? ZIP_CM_DEFLATE : ZIP_CM_STORE;
  check(archive, zip_set_file_compression(archive.get(), index, code, level) == 0 &&
                     zip_file_set_dostime(archive.get(), index, 0, first_day_of_1980, 0) == 0);
}

void write_archive(std::span<const ZipSource> members, ZipMethod method,
                   ZipModule::WriteAt write_at) {
  if (members.empty()) {
    // libzip would write nothing. An empty archive is an end record whose fields are all zero.
    constexpr char end_record[22] = "PK\5\6";
    return write_at(0, {end_record, sizeof end_record});
  }
  std::exception_ptr failure;
  ArchiveCallback output(failure, write_at);
  std::deque<MemberCallback> inputs;

  Source source = output.make_source();
  ErrorState error;
  Archive archive(zip_open_from_source(source.get(), ZIP_CREATE | ZIP_TRUNCATE, &error),
                  zip_discard);
  if (!archive) error.raise();
  [[maybe_unused]] const zip_source_t* const owned_by_archive = source.release();
  for (const ZipSource& member : members) {
    add_member(archive, member.name, inputs.emplace_back(failure, member).make_source(), method);
  }
  zip_t* const closing = archive.release();
  if (zip_close(closing) != 0) archive.reset(closing);
  if (failure) std::rethrow_exception(failure);
  check(archive, archive == nullptr);
}

std::unique_ptr<ZipReader> read_archive(int descriptor) {
  return std::make_unique<Reader>(descriptor);
}

}  // namespace

extern "C" constexpr ZipModule spool_zip_module{read_archive, write_archive};

}  // namespace spool::detail
