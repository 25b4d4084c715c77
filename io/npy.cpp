// A file is a signature, a version, the header's length, the header and the elements. The header is
// a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
#include <spool/io/npy.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <string_view>

#include <spool/core/raw.h>
#include <spool/io/elements.h>
#include <spool/io/npy_format.h>
#include <spool/io/output/output_file.h>

namespace spool {
namespace {

using detail::Input;

constexpr std::string_view signature = "\x93NUMPY";
constexpr std::int64_t length_start = signature.size() + 2;
constexpr std::size_t data_alignment = 64;

struct Header {
  std::string_view descr;
  bool fortran_order = false;
  Shape shape = Shape();
};

class HeaderParser {
 public:
  HeaderParser(const Input& file, std::string_view text) : file_(file), rest_(text) {}

  Header parse() {
    std::optional<std::string_view> descr;
    std::optional<bool> fortran_order;
    std::optional<Shape> shape;
    parse_items("{", "}", [&] {
      const std::string_view key = parse_string();
      expect(":");
      if (key == "descr") {
        if (accept("[")) file_.fail("it holds records; save each field as an array of its own");
        descr = parse_string();
      } else if (key == "fortran_order") {
        fortran_order = accept("True");
        if (!*fortran_order && !accept("False")) fail_to_find("True or False");
      } else if (key == "shape") {
        shape = parse_shape();
      } else {
        file_.fail("its header has the unknown key '{}'", key);
      }
    });
    skip_spaces();
    if (!rest_.empty()) fail_to_find("the end");
    if (!descr || !fortran_order || !shape) {
      file_.fail("its header needs the keys 'descr', 'fortran_order' and 'shape'");
    }
    return {*descr, *fortran_order, *shape};
  }

 private:
  template <class ParseItem>
  void parse_items(std::string_view open, std::string_view close, const ParseItem& parse_item) {
    expect(open);
    while (!accept(close)) {
      parse_item();
      if (!accept(",")) return expect(close);
    }
  }

  Shape parse_shape() {
    Shape shape;
    parse_items("(", ")", [&] {
      std::int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0) fail_to_find("a size from 0 to 2^63 - 1");
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2 marked its long integers.
      if (shape.rank() == detail::max_stored_rank) file_.fail("it has over {} axes", shape.rank());
      shape.push_back(size);
    });
    return shape;
  }

  std::string_view parse_string() {
    skip_spaces();
    const bool is_quoted = rest_.starts_with('\'') || rest_.starts_with('"');
    const std::size_t end = is_quoted ? rest_.find(rest_[0], 1) : std::string_view::npos;
    if (end == std::string_view::npos) fail_to_find("a string");
    const std::string_view text = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return text;
  }

  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }
  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) {
    if (!accept(token)) fail_to_find(fmt::format("'{}'", token));
  }
  [[noreturn]] void fail_to_find(std::string_view expected) const {
    file_.fail("its header is malformed: expected {} at \"{}\"", expected, rest_.substr(0, 24));
  }

  const Input& file_;
  std::string_view rest_;
};

/// The header's text, and the offset at which it ends.
std::pair<std::string, std::int64_t> read_header_text(const Input& file) {
  if (file.size() < length_start) file.fail_format("npy");
  const std::string start = file.read_text(0, length_start);
  if (!start.starts_with(signature)) file.fail_format("npy");
  const int major = static_cast<std::uint8_t>(start[signature.size()]);
  const int minor = static_cast<std::uint8_t>(start.back());
  if (major < 1 || major > 3 || minor != 0) {
    file.fail("it has version {}.{}, and only 1.0, 2.0 and 3.0 are known", major, minor);
  }
  const std::int64_t length_bytes = major == 1 ? 2 : 4;
  std::uint32_t length = 0;
  file.read(length_start, &length, length_bytes);
  const std::int64_t text_start = length_start + length_bytes;
  return {file.read_text(text_start, length), text_start + length};
}

Shape reversed(Shape sizes) {
  std::reverse(sizes.begin(), sizes.end());
  return sizes;
}

std::string python_tuple(const Shape& shape) {
  const std::string list = to_string(shape);
  return fmt::format("({}{})", list.substr(1, list.size() - 2), shape.size() == 1 ? "," : "");
}

}  // namespace

std::string detail::npy_preamble(const char* op, std::string_view name, const Tensor& tensor) {
  check_defined(op, name, tensor);
  const StoredType& type = stored_type(tensor.dtype());
  if (type.npy_name.empty()) {
    fail("{}: {} is {}, which NumPy lacks; convert to float32, or use save_safetensors", op, name,
         tensor.dtype());
  }
  if (tensor.rank() > max_stored_rank) {
    fail("{}: {} has rank {}, but the limit is {}", op, name, tensor.rank(), max_stored_rank);
  }
  std::string header =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': {}, }}",
                  type.bits == 8 ? '|' : '<', type.npy_name, python_tuple(tensor.shape()));
  const std::size_t unpadded = length_start + sizeof(std::uint16_t) + header.size() + 1;
  header.append(-unpadded % data_alignment, ' ').push_back('\n');
  const char version_and_length[] = {1, 0, static_cast<char>(header.size() % 256),
                                     static_cast<char>(header.size() / 256)};
  return std::string(signature).append(version_and_length, sizeof version_and_length) + header;
}

Tensor detail::read_npy(const Input& file, Device device) {
  const auto [text, data_start] = read_header_text(file);
  const Header header = HeaderParser(file, text).parse();

  const std::string_view type_name = header.descr.substr(header.descr.find_first_of("<>|=") == 0);
  const auto* type = find_stored_type(&StoredType::npy_name, type_name);
  if (type == nullptr) {
    file.fail(
        "it has the unsupported dtype '{}'; save booleans, integers, floats of up to 64 bits "
        "or complex numbers of up to 128",
        header.descr);
  }
  const auto bytes = stored_bytes(header.shape, *type);
  if (!bytes) file.fail("it has shape {}, which is too large", header.shape);
  if (const std::int64_t available = file.size() - data_start; available != *bytes) {
    file.fail("it is {}: '{}' of shape {} takes {} bytes, but there are {} bytes of data",
              available < *bytes ? "truncated" : "too long", header.descr, header.shape, *bytes,
              available);
  }

  Tensor array = allocate(header.shape, type->dtype, device);
  // Fortran order is the row-major order of the transpose.
  const Tensor in_file_order = header.fortran_order
                                   ? view(array, reversed(array.shape()), reversed(array.strides()))
                                   : array;
  read_elements(file, data_start, *type, in_file_order,
                header.descr[0] == '>' ? ByteOrder::big : ByteOrder::little);
  return array;
}

void save_npy(const std::string& path, const Tensor& tensor) {
  const std::string preamble = detail::npy_preamble("save_npy", "the input", tensor);
  detail::OutputFile file("save_npy", path);
  file.write(preamble);
  detail::write_elements(file, tensor);
  file.commit();
}

Tensor load_npy(const std::string& path, const LoadOptions& options) {
  return detail::read_npy(detail::InputFile("load_npy", path), options.device);
}

}  // namespace spool
