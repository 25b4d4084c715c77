// Raw array data, as safetensors and npy both store it. A strided, converted or GPU tensor is
// staged in blocks, so that it is never copied whole.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <spool/core/tensor.h>
#include <spool/io/file.h>

namespace spool::detail {

class OutputFile;

/// NumPy's limit. It also bounds the work that a malformed header can cause.
inline constexpr std::int64_t max_stored_rank = 64;

struct StoredType {
  std::string_view safetensors_name;  ///< Empty if that format lacks the type.
  std::string_view npy_name;          ///< Likewise. It has no byte-order mark.
  std::int64_t bits;
  DType dtype;  ///< What it is loaded as, which is wider if spool lacks the type.
  /// Converts the stored values at the start of a tensor's memory to the wider ones that fill it.
  void (*widen)(const Tensor&) = nullptr;
};

const StoredType& stored_type(DType dtype);
/// The type whose `field` is `name`, or null.
const StoredType* find_stored_type(std::string_view StoredType::* field, std::string_view name);
/// The bytes that `count` elements take, rounded down.
std::int64_t bytes_for(std::int64_t count, const StoredType& type);
/// The bytes in an array, rounded down, or nothing if its strides would overflow. No size in
/// `shape` may be negative.
std::optional<std::int64_t> stored_bytes(const Shape& shape, const StoredType& type);

enum class ByteOrder : std::uint8_t { little, big };

/// Fills `out`, which has any dtype, strides and device, in row-major order. The caller has checked
/// that the input holds the elements.
void read_elements(const Input& input, std::int64_t offset, const StoredType& type,
                   const Tensor& out, ByteOrder order = ByteOrder::little);

/// The values of any tensor as bytes, row-major and little-endian.
class ElementBytes {
 public:
  explicit ElementBytes(const Tensor& tensor);

  /// The next block, which lasts until the next call. It is empty only at the end.
  std::string_view next();

 private:
  std::vector<Tensor> blocks_;
  std::size_t next_ = 0;
  Tensor on_host_;
};

/// Appends those bytes.
void write_elements(OutputFile& file, const Tensor& tensor);

}  // namespace spool::detail
