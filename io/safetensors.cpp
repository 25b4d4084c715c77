// A file is a little-endian uint64 n, then n bytes of JSON, then the tensors' bytes with no gaps.
#include <spool/io/safetensors.h>

#include <algorithm>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/io/pytorch_files.h>
#include <spool/io/safetensors_file.h>

namespace spool {
namespace {

using namespace detail;
using Entry = SafetensorsEntry;
using Entries = SafetensorsEntries;
using Json = nlohmann::json;

constexpr const char* metadata_key = "__metadata__";
constexpr const char* complex128_key = "spool.complex128";
constexpr std::int64_t length_bytes = sizeof(std::uint64_t);
constexpr std::uint64_t max_header_bytes = 100'000'000;  // The format's own limit.

/// The field `key` of a tensor's description, which must be a short list of sizes.
Shape parse_sizes(const InputFile& file, const std::string& name, const Json& description,
                  const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
  };
  const auto list = description.find(key);
  if (list == description.end() || !list->is_array() || list->size() > max_stored_rank ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    file.fail("tensor '{}' needs \"{}\", a list of at most {} integers from 0 to 2^63 - 1", name,
              key, max_stored_rank);
  }
  return list->get<std::vector<std::int64_t>>();
}

Entry parse_entry(const InputFile& file, const std::string& name, const Json& description) {
  const auto dtype = description.find("dtype");
  if (dtype == description.end() || !dtype->is_string()) {
    file.fail("tensor '{}' needs \"dtype\", a string", name);
  }
  const auto& type_name = dtype->get_ref<const std::string&>();
  const auto* type = find_stored_type(&StoredType::safetensors_name, type_name);
  if (type == nullptr) file.fail("tensor '{}' has the unsupported dtype '{}'", name, type_name);

  const Shape shape = parse_sizes(file, name, description, "shape");
  const Shape offsets = parse_sizes(file, name, description, "data_offsets");
  const auto bytes = stored_bytes(shape, *type);
  if (!bytes) file.fail("tensor '{}' has shape {}, which is too large", name, shape);
  if (type->bits < 8 && shape.numel() * type->bits % 8 != 0) {
    file.fail("tensor '{}' is {} {}, which does not fill its last byte", name, type_name, shape);
  }
  if (offsets.size() != 2 || offsets[1] - offsets[0] != *bytes) {
    file.fail("tensor '{}' is {} {}, which takes {} bytes, but its data_offsets are {}", name,
              type_name, shape, *bytes, offsets);
  }
  return {type, shape, offsets[0], offsets[1]};
}

Metadata parse_metadata(const InputFile& file, const Json& header) {
  Metadata metadata;
  if (!header.contains(metadata_key) || header[metadata_key].is_null()) return metadata;
  const Json& object = header[metadata_key];
  if (!object.is_object()) file.fail("its metadata is not a JSON object");
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (!value.is_string()) file.fail("the metadata under '{}' is not a string", key);
    metadata.emplace(key, value.get_ref<const std::string&>());
  }
  return metadata;
}

/// Turns the float64 pairs that the metadata lists back into complex128.
void restore_complex128(const InputFile& file, Metadata& metadata, Entries& entries) {
  const auto listed = metadata.extract(complex128_key);
  if (!listed) return;
  const Json names = Json::parse(listed.mapped(), nullptr, /*allow_exceptions=*/false);
  if (!names.is_array() ||
      !std::all_of(names.begin(), names.end(), std::mem_fn(&Json::is_string))) {
    file.fail("the metadata under '{}' is not a JSON list of names", complex128_key);
  }
  for (const Json& item : names) {
    const auto& name = item.get_ref<const std::string&>();
    const auto found = entries.find(name);
    // Another tool may have dropped the tensor and kept the metadata.
    if (found == entries.end()) continue;
    Entry& entry = found->second;
    if (entry.type->dtype != DType::float64 || entry.shape.empty() || entry.shape.back() != 2) {
      file.fail("tensor '{}' is listed as complex128, but is {} {} and not F64 [..., 2]", name,
                entry.type->safetensors_name, entry.shape);
    }
    entry.type = &stored_type(DType::complex128);
    entry.shape.erase(entry.shape.rank() - 1);
  }
}

std::vector<const Entries::value_type*> in_file_order(const Entries& entries) {
  std::vector<const Entries::value_type*> ordered;
  for (const auto& named : entries) ordered.push_back(&named);
  std::ranges::sort(ordered, {}, [](const auto* named) {
    return std::pair(named->second.begin, named->second.end);
  });
  return ordered;
}

/// The tensors must tile the data exactly, which bounds their memory by the file's size.
void check_offsets(const InputFile& file, const Entries& entries, std::int64_t available) {
  std::int64_t covered = 0;
  for (const auto* named : in_file_order(entries)) {
    const auto& [name, entry] = *named;
    if (entry.begin != covered) {
      file.fail("tensor '{}' starts at offset {}, but the data before it ends at {}", name,
                entry.begin, covered);
    }
    if (entry.end > available) {
      file.fail("it is truncated: tensor '{}' ends at offset {}, but there are {} bytes of data",
                name, entry.end, available);
    }
    covered = entry.end;
  }
  if (covered < available) file.fail("{} bytes follow the last tensor", available - covered);
}

[[noreturn]] void refuse_format(const InputFile& file) {
  if (file.size() == 0 || !has_pytorch_extension(file.path())) file.fail_format("safetensors");
  const auto output = std::filesystem::path(file.path()).replace_extension(".safetensors");
  file.fail("it is not in safetensors format; if PyTorch saved it, {}",
            how_to_convert({file.path()}, output));
}

/// The format has no signature, so it is recognised by a plausible length and the start of JSON.
std::int64_t read_header_length(const InputFile& file) {
  if (file.size() <= length_bytes) refuse_format(file);
  std::uint64_t length = 0;
  file.read(0, &length, length_bytes);
  const bool starts_json = file.read_text(length_bytes, 1).find_first_of("{ \t\r\n") == 0;
  if (length == 0 || length > max_header_bytes || !starts_json) refuse_format(file);
  return length;
}

Json read_header(const InputFile& file, std::int64_t length) try {
  Json json = Json::parse(file.read_text(length_bytes, length));
  if (!json.is_object()) file.fail("its header is not a JSON object");
  return json;
} catch (const Json::exception& error) {
  file.fail("its header is not valid JSON: {}", error.what());
}

/// Widest elements first, so that every tensor is aligned for readers that map the file.
Entries lay_out(const char* op, const TensorMap& tensors) {
  Entries entries;
  std::vector<Entry*> ordered;
  for (const auto& [name, tensor] : tensors) {
    if (name == metadata_key) fail("{}: the name '{}' is reserved", op, name);
    if (!tensor.defined()) fail("{}: '{}' is an unset tensor", op, name);
    ordered.push_back(&(entries[name] = {&stored_type(tensor.dtype()), tensor.shape()}));
  }
  std::ranges::stable_sort(ordered, {}, [](const Entry* entry) { return -entry->type->bits; });
  std::int64_t offset = 0;
  for (Entry* entry : ordered) {
    entry->begin = offset;
    entry->end = offset += entry->shape.numel() * size_of(entry->type->dtype);
  }
  return entries;
}

std::string format_json(const char* op, const Entries& entries, Metadata metadata) {
  Json json = Json::object();
  Json complex_names = Json::array();
  for (const auto& [name, entry] : entries) {
    const bool as_pairs = entry.type->dtype == DType::complex128;
    Json::array_t shape(entry.shape.begin(), entry.shape.end());
    if (as_pairs) {
      complex_names.push_back(name);
      shape.emplace_back(2);
    }
    if (std::ssize(shape) > max_stored_rank) {
      fail("{}: '{}' would have rank {}, but the limit is {}", op, name, shape.size(),
           max_stored_rank);
    }
    Json& description = json[name];
    description["dtype"] = as_pairs ? "F64" : entry.type->safetensors_name;
    description["shape"] = std::move(shape);
    description["data_offsets"] = Json::array_t{entry.begin, entry.end};
  }
  try {
    if (!complex_names.empty()) metadata[complex128_key] = complex_names.dump();
    for (const auto& [key, value] : metadata) json[metadata_key][key] = value;
    return json.dump();
  } catch (const Json::type_error& error) {
    fail("{}: names and metadata must be UTF-8: {}", op, error.what());
  }
}

/// All the bytes that come before the tensors'.
std::string format_header(const char* op, const Entries& entries, const Metadata& metadata) {
  if (metadata.contains(complex128_key)) {
    fail("{}: the metadata key '{}' is reserved", op, complex128_key);
  }
  std::string json = format_json(op, entries, metadata);
  json.append(-json.size() % length_bytes, ' ');
  const std::uint64_t length = json.size();
  if (length > max_header_bytes) {
    fail("{}: names and metadata take {} bytes, but the format allows {}", op, length,
         max_header_bytes);
  }
  return json.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
}

}  // namespace

namespace detail {

SafetensorsReader::SafetensorsReader(const char* op, const std::string& path) : file_(op, path) {
  const std::int64_t length = read_header_length(file_);
  const Json header = read_header(file_, length);
  data_start_ = length_bytes + length;
  metadata_ = parse_metadata(file_, header);
  for (const auto& [name, description] : header.get_ref<const Json::object_t&>()) {
    if (name != metadata_key) entries_.emplace(name, parse_entry(file_, name, description));
  }
  restore_complex128(file_, metadata_, entries_);
  check_offsets(file_, entries_, file_.size() - data_start_);
}

Tensor SafetensorsReader::read(const Entry& entry, Device device) const {
  Tensor tensor = allocate(entry.shape, entry.type->dtype, device);
  read_into(tensor, entry);
  return tensor;
}

std::vector<Tensor> SafetensorsReader::read_all(std::span<const Entry* const> entries,
                                                Device device) const {
  constexpr std::int64_t least_shared_bytes = 8 << 20;  // The threads share the read of each.
  constexpr std::int64_t bytes_per_operation = 8;
  std::vector<Tensor> tensors;
  std::vector<std::size_t> small;
  std::vector<std::int64_t> starts = {0};  // Of the small ones, laid end to end.
  for (const Entry* entry : entries) {
    const std::int64_t bytes = entry->end - entry->begin;
    if (!device.is_cpu() || bytes == 0 || bytes >= least_shared_bytes) {
      tensors.push_back(read(*entry, device));
      continue;
    }
    small.push_back(tensors.size());
    starts.push_back(starts.back() + ceil_div(bytes, bytes_per_operation));
    tensors.push_back(allocate(entry->shape, entry->type->dtype, device));
  }
  // A thread takes the tensors that start in its range.
  parallel_for(starts.back(), 1, [&](std::int64_t begin, std::int64_t end) {
    for (auto i = std::ranges::lower_bound(starts, begin) - starts.begin(); starts[i] < end; ++i) {
      read_into(tensors[small[i]], *entries[small[i]]);
    }
  });
  return tensors;
}

void SafetensorsReader::read_into(const Tensor& out, const Entry& entry, std::int64_t first) const {
  read_elements(file_, data_start_ + entry.begin + bytes_for(first, *entry.type), *entry.type, out);
}

SafetensorsWriter::SafetensorsWriter(const char* op, const std::string& path,
                                     const TensorMap& models, const Metadata& metadata,
                                     Access access)
    : entries_(lay_out(op, models)),
      header_(format_header(op, entries_, metadata)),
      access_(access),
      file_(op, path, access) {
  file_.write(header_);
}

void SafetensorsWriter::write(const std::string& name, const Tensor& tensor) {
  if (access_ == Access::random) file_.seek(std::ssize(header_) + entries_.at(name).begin);
  write_elements(file_, tensor);
}

}  // namespace detail

void save_safetensors(const std::string& path, const TensorMap& tensors,
                      const SaveOptions& options) {
  SafetensorsWriter writer("save_safetensors", path, tensors, options.metadata, Access::sequential);
  for (const auto* named : in_file_order(writer.entries())) {
    writer.write(named->first, tensors.at(named->first));
  }
  writer.commit();
}

TensorMap load_safetensors(const std::string& path, const LoadOptions& options) {
  const SafetensorsReader reader("load_safetensors", path);
  const auto ordered = in_file_order(reader.entries());
  std::vector<const Entry*> entries;
  entries.reserve(ordered.size());
  for (const auto* named : ordered) entries.push_back(&named->second);
  std::vector<Tensor> values = reader.read_all(entries, options.device);
  TensorMap tensors;
  for (std::size_t i = 0; i < ordered.size(); ++i) {
    tensors.emplace(ordered[i]->first, std::move(values[i]));
  }
  return tensors;
}

Metadata load_safetensors_metadata(const std::string& path) {
  const InputFile file("load_safetensors_metadata", path);
  Metadata metadata = parse_metadata(file, read_header(file, read_header_length(file)));
  metadata.erase(complex128_key);
  return metadata;
}

}  // namespace spool
