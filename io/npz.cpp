#include <spool/io/npz.h>

#include <spool/io/elements.h>
#include <spool/io/npy_format.h>
#include <spool/io/output/output_file.h>
#include <spool/io/zip/zip.h>

namespace spool {
namespace {

using namespace detail;

constexpr std::string_view extension = ".npy";

/// A member of an archive. Reading out of order restarts it from its first byte.
class Member final : public Input {
 public:
  Member(const File& file, ZipReader& archive, std::size_t index, const ZipEntry& entry)
      : Input(file, entry.name), archive_(archive), index_(index), entry_(entry) {}

  std::int64_t size() const override { return static_cast<std::int64_t>(entry_.size); }

  void read(std::int64_t offset, void* to, std::int64_t bytes) const override {
    if (offset != position_) {
      archive_.open(index_);
      position_ = 0;
      read_next(std::string(offset, '\0').data(), offset);
    }
    read_next(static_cast<char*>(to), bytes);
  }

  Tensor load(Device device) const try {
    check_listed_size();
    Tensor array = read_npy(*this, device);
    if (char extra = 0; archive_.read(&extra, 1) != 0) {
      fail("it is damaged: it has more than the {} bytes that the archive lists", size());
    }
    return array;
  } catch (const ZipError& error) {
    fail("cannot read it: {}", error.what());
  }

 private:
  /// Refuses a listed size that the compressed bytes cannot hold, which bounds the allocation.
  void check_listed_size() const {
    constexpr std::uint64_t best_deflate_ratio = 1032;
    if (entry_.method == ZipMethod::other) {
      fail("it is compressed, but not by deflate; save it with numpy.savez_compressed");
    }
    const std::uint64_t ratio = entry_.method == ZipMethod::deflated ? best_deflate_ratio : 1;
    if (entry_.size / ratio > entry_.compressed_size) {
      fail("it is damaged: {} bytes of the archive cannot hold {}", entry_.compressed_size,
           entry_.size);
    }
  }

  void read_next(char* to, std::int64_t bytes) const {
    for (const char* const end = to + bytes; to != end;) {
      const std::int64_t got = archive_.read(to, end - to);
      if (got == 0) fail("it is truncated: it ends at byte {}", position_);
      to += got;
      position_ += got;
    }
  }

  ZipReader& archive_;
  std::size_t index_;
  const ZipEntry& entry_;
  mutable std::int64_t position_ = -1;  ///< Negative until the member is opened.
};

std::unique_ptr<ZipReader> open_archive(const InputFile& file) {
  if (file.size() < 2 || file.read_text(0, 2) != "PK") file.fail_format("npz");
  const ZipModule& zip = zip_module();
  try {
    return zip.read(file.descriptor());
  } catch (const ZipError& error) {
    file.fail("it is truncated or damaged: {}", error.what());
  }
}

void check_entries(const InputFile& file, std::span<const ZipEntry> entries) {
  // Members that overlap could make a small file claim any amount of memory.
  auto room = static_cast<std::uint64_t>(file.size());
  for (const ZipEntry& entry : entries) {
    if (entry.compressed_size > room) file.fail("it is damaged: its members do not fit in it");
    room -= entry.compressed_size;
    if (entry.name.ends_with("/data.pkl")) {
      file.fail("it is not in npz format, but a PyTorch file; save its tensors as safetensors");
    }
  }
}

/// macOS adds the metadata when it zips a folder.
bool is_folder_or_metadata(const ZipEntry& entry) {
  return entry.name.ends_with('/') || entry.name.starts_with("__MACOSX/");
}

ZipSource member_for(const std::string& name, const Tensor& tensor) {
  constexpr std::size_t longest_name = UINT16_MAX - extension.size();
  if (name.size() > longest_name || name.find('\0') != std::string::npos) {
    fail("save_npz: a name can have at most {} bytes, and no null character", longest_name);
  }
  std::string preamble = npy_preamble("save_npz", fmt::format("'{}'", name), tensor);
  const std::int64_t size = std::ssize(preamble) + tensor.numel() * size_of(tensor.dtype());
  auto next = [preamble = std::move(preamble), elements = ElementBytes(tensor),
               has_begun = false]() mutable {
    return std::exchange(has_begun, true) ? elements.next() : preamble;
  };
  return {name + std::string(extension), size, std::move(next)};
}

}  // namespace

void save_npz(const std::string& path, const TensorMap& tensors, const NpzOptions& options) {
  std::vector<ZipSource> members;
  for (const auto& [name, tensor] : tensors) members.push_back(member_for(name, tensor));
  OutputFile file("save_npz", path, Access::random);
  try {
    zip_module().write(members, options.compress ? ZipMethod::deflated : ZipMethod::stored,
                       [&](std::int64_t offset, std::string_view bytes) {
                         file.seek(offset);
                         file.write(bytes);
                       });
  } catch (const ZipError& error) {
    file.fail("cannot write it: {}", error.what());
  }
  file.commit();
}

TensorMap load_npz(const std::string& path, const LoadOptions& options) {
  const InputFile file("load_npz", path);
  try {
    const std::unique_ptr<ZipReader> archive = open_archive(file);
    const std::vector<ZipEntry> entries = archive->entries();
    check_entries(file, entries);
    TensorMap arrays;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (is_folder_or_metadata(entries[i])) continue;
      std::string name = entries[i].name;
      if (name.ends_with(extension)) name.resize(name.size() - extension.size());
      if (arrays.contains(name)) file.fail("it has two arrays named '{}'", name);
      arrays.emplace(name, Member(file, *archive, i, entries[i]).load(options.device));
    }
    return arrays;
  } catch (const ZipError& error) {
    file.fail("cannot read it: {}", error.what());
  }
}

}  // namespace spool
