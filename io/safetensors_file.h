// Reads or writes a safetensors file one tensor at a time, to bound the memory in use.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <spool/io/elements.h>
#include <spool/io/output/output_file.h>
#include <spool/io/safetensors.h>

namespace spool::detail {

/// A tensor in a file. Its offsets count from the end of the header.
struct SafetensorsEntry {
  const StoredType* type = nullptr;
  Shape shape = Shape();
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

using SafetensorsEntries = std::map<std::string, SafetensorsEntry>;

class SafetensorsReader {
 public:
  /// Reads the header, and checks all of it against the size of the file.
  SafetensorsReader(const char* op, const std::string& path);

  const File& file() const { return file_; }
  const Metadata& metadata() const { return metadata_; }
  const SafetensorsEntries& entries() const { return entries_; }
  Tensor read(const SafetensorsEntry& entry, Device device) const;
  /// The same for each of several entries, of which the small ones are read in parallel.
  std::vector<Tensor> read_all(std::span<const SafetensorsEntry* const> entries,
                               Device device) const;
  /// Fills `out`, of any dtype, strides and device, with the entry's elements from number `first`,
  /// which starts a byte.
  void read_into(const Tensor& out, const SafetensorsEntry& entry, std::int64_t first = 0) const;

 private:
  InputFile file_;
  Metadata metadata_;
  SafetensorsEntries entries_;
  std::int64_t data_start_ = 0;
};

class SafetensorsWriter {
 public:
  /// Writes the header for tensors with the names, dtypes and shapes of `models`.
  SafetensorsWriter(const char* op, const std::string& path, const TensorMap& models,
                    const Metadata& metadata, Access access);

  const SafetensorsEntries& entries() const { return entries_; }
  /// The tensor has the dtype and shape given for `name`. Access::random allows any order.
  void write(const std::string& name, const Tensor& tensor);
  /// Call it once every tensor has been written.
  void commit() { file_.commit(); }

 private:
  SafetensorsEntries entries_;
  std::string header_;
  Access access_;
  OutputFile file_;
};

}  // namespace spool::detail
