#include <spool/io/elements.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include <spool/core/raw.h>
#include <spool/io/output/output_file.h>

namespace spool::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

// The FP8 and FP4 encodings of the OCP's 8-bit and microscaling specifications, and the FNUZ
// variants, which have no infinities and use the code of negative zero for NaN. bfloat16 holds all
// of their values exactly.

/// A sign bit, an exponent and a mantissa, with subnormals and no special values.
float decode_finite(std::uint8_t code, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = code % (1 << mantissa_bits);
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const bool is_negative = (code >> (mantissa_bits + exponent_bits)) % 2 != 0;
  const int significand = exponent == 0 ? 2 * mantissa : mantissa + (1 << mantissa_bits);
  const float magnitude =
      std::ldexp(static_cast<float>(significand), exponent - bias - mantissa_bits);
  return is_negative ? -magnitude : magnitude;
}

constexpr std::uint8_t sign_bit = 0x80;

float decode_e4m3(std::uint8_t code) {
  return code % sign_bit == 0x7f ? NAN : decode_finite(code, 4, 3, 7);
}

float decode_e5m2(std::uint8_t code) {
  constexpr std::uint8_t infinity = 0x7c;
  if (code % sign_bit > infinity) return NAN;
  const float value = decode_finite(code, 5, 2, 15);
  return code % sign_bit == infinity ? std::copysign(INFINITY, value) : value;
}

float decode_e4m3_fnuz(std::uint8_t code) {
  return code == sign_bit ? NAN : decode_finite(code, 4, 3, 8);
}

float decode_e5m2_fnuz(std::uint8_t code) {
  return code == sign_bit ? NAN : decode_finite(code, 5, 2, 16);
}

float decode_e8m0(std::uint8_t code) { return code == 0xff ? NAN : std::ldexp(1.0F, code - 127); }

/// Reads the low four bits.
float decode_e2m1(std::uint8_t code) { return decode_finite(code, 2, 1, 1); }

// Widening is in place and runs backwards, so each value is read before a wider one overwrites it.

template <class Narrow, class Wide>
void widen_integers(const Tensor& x) {
  auto* const bytes = static_cast<std::byte*>(x.raw_data());
  for (std::int64_t i = x.numel() - 1; i >= 0; --i) {
    Narrow narrow = 0;
    std::memcpy(&narrow, bytes + i * sizeof(Narrow), sizeof narrow);
    const Wide wide = narrow;  // NOLINT(bugprone-signed-char-misuse): it is a number.
    std::memcpy(bytes + i * sizeof(Wide), &wide, sizeof wide);
  }
}

/// Where a byte holds two codes, the first is in the low bits.
template <float (*decode)(std::uint8_t), int bits = 8>
void widen_floats(const Tensor& x) {
  static const auto values = [] {
    std::array<BFloat16, 256> table{};
    for (std::size_t code = 0; code < table.size(); ++code) table[code] = BFloat16(decode(code));
    return table;
  }();
  constexpr int per_byte = 8 / bits;
  const auto* const codes = static_cast<const std::uint8_t*>(x.raw_data());
  auto* const wide = x.data<BFloat16>();
  for (std::int64_t i = x.numel() - 1; i >= 0; --i) {
    wide[i] = values[codes[i / per_byte] >> (i % per_byte * bits)];
  }
}

// stored_type takes the first match, so the types that are widened come last.
constexpr StoredType stored_types[] = {
    {"BOOL", "b1", 8, DType::boolean},
    {"U8", "u1", 8, DType::uint8},
    {"I16", "i2", 16, DType::int16},
    {"I32", "i4", 32, DType::int32},
    {"I64", "i8", 64, DType::int64},
    {"U32", "u4", 32, DType::uint32},
    {"U64", "u8", 64, DType::uint64},
    {"F16", "f2", 16, DType::float16},
    {"BF16", "", 16, DType::bfloat16},
    {"F32", "f4", 32, DType::float32},
    {"F64", "f8", 64, DType::float64},
    {"C64", "c8", 64, DType::complex64},
    {"", "c16", 128, DType::complex128},
    {"I8", "i1", 8, DType::int16, widen_integers<std::int8_t, std::int16_t>},
    {"U16", "u2", 16, DType::int32, widen_integers<std::uint16_t, std::int32_t>},
    {"F8_E4M3", "", 8, DType::bfloat16, widen_floats<decode_e4m3>},
    {"F8_E5M2", "", 8, DType::bfloat16, widen_floats<decode_e5m2>},
    {"F8_E4M3FNUZ", "", 8, DType::bfloat16, widen_floats<decode_e4m3_fnuz>},
    {"F8_E5M2FNUZ", "", 8, DType::bfloat16, widen_floats<decode_e5m2_fnuz>},
    {"F8_E8M0", "", 8, DType::bfloat16, widen_floats<decode_e8m0>},
    {"F4", "", 4, DType::bfloat16, widen_floats<decode_e2m1, 4>},
};

/// Whether a file's elements of dtype `stored` can go straight to or from x's memory.
bool is_direct(const Tensor& x, DType stored) {
  return x.device().is_cpu() && x.is_contiguous() && x.dtype() == stored;
}

/// Appends views that cover x in row-major order, each direct or of a few megabytes at most.
void split_into_blocks(const Tensor& x, DType stored, std::vector<Tensor>& blocks) {
  const std::int64_t most = (4 << 20) / std::max(size_of(x.dtype()), size_of(stored));
  if (x.numel() == 0) return;
  if (is_direct(x, stored) || x.numel() <= most) return blocks.push_back(x);
  if (x.is_contiguous() && x.rank() > 1)
    return split_into_blocks(view(x, {x.numel()}), stored, blocks);
  std::int64_t axis = 0;
  while (x.size(axis) == 1) ++axis;
  const std::int64_t size = x.size(axis);
  const std::int64_t step = std::max<std::int64_t>(most / (x.numel() / size), 1);
  for (std::int64_t start = 0; start < size; start += step) {
    split_into_blocks(narrow_view(x, axis, start, std::min(step, size - start)), stored, blocks);
  }
}

void read_direct(const Input& input, std::int64_t offset, const StoredType& type, const Tensor& out,
                 ByteOrder order) {
  const std::span bytes(static_cast<std::uint8_t*>(out.raw_data()), bytes_for(out.numel(), type));
  input.read(offset, bytes.data(), std::ssize(bytes));
  if (order == ByteOrder::big) {
    const std::int64_t width = type.bits / (is_complex(type.dtype) ? 16 : 8);
    for (auto at = bytes.begin(); at != bytes.end(); at += width) std::reverse(at, at + width);
  }
  if (type.dtype == DType::boolean) {
    // Kernels rely on a bool being 0 or 1, which a file need not honour.
    for (std::uint8_t& byte : bytes) byte = byte != 0 ? 1 : 0;
  }
  if (type.widen != nullptr) type.widen(out);
}

}  // namespace

const StoredType& stored_type(DType dtype) {
  return *std::ranges::find(stored_types, dtype, &StoredType::dtype);
}

const StoredType* find_stored_type(std::string_view StoredType::* field, std::string_view name) {
  const StoredType* found = std::ranges::find(stored_types, name, field);
  return name.empty() || found == std::end(stored_types) ? nullptr : found;
}

std::int64_t bytes_for(std::int64_t count, const StoredType& type) {
  return type.bits < 8 ? count / (8 / type.bits) : count * (type.bits / 8);
}

std::optional<std::int64_t> stored_bytes(const Shape& shape, const StoredType& type) {
  std::int64_t extent = size_of(type.dtype);
  for (const std::int64_t size : shape) {
    if (size != 0 && __builtin_mul_overflow(extent, size, &extent)) return std::nullopt;
  }
  return bytes_for(shape.numel(), type);
}

void read_elements(const Input& input, std::int64_t offset, const StoredType& type,
                   const Tensor& out, ByteOrder order) {
  std::vector<Tensor> blocks;
  if (type.bits < 8 && !out.is_contiguous()) {
    blocks.push_back(out);  // A block of its rows might start in the middle of a byte.
  } else {
    split_into_blocks(out, type.dtype, blocks);
  }
  for (const Tensor& block : blocks) {
    const Tensor host =
        is_direct(block, type.dtype) ? block : allocate(block.shape(), type.dtype, Device::cpu());
    read_direct(input, offset, type, host, order);
    if (!host.is(block)) copy(block, host);
    offset += bytes_for(block.numel(), type);
  }
}

ElementBytes::ElementBytes(const Tensor& tensor) {
  split_into_blocks(tensor, tensor.dtype(), blocks_);
}

std::string_view ElementBytes::next() {
  on_host_ = Tensor();
  if (next_ == blocks_.size()) return {};
  const Tensor& block = blocks_[next_++];
  on_host_ = is_direct(block, block.dtype()) ? block : copy_of(block, block.dtype(), Device::cpu());
  return {static_cast<const char*>(on_host_.raw_data()),
          static_cast<std::size_t>(block.numel() * size_of(block.dtype()))};
}

void write_elements(OutputFile& file, const Tensor& tensor) {
  ElementBytes bytes(tensor);
  for (std::string_view block; !(block = bytes.next()).empty();) file.write(block);
}

}  // namespace spool::detail
