#include <sys/resource.h>

#include <complex>
#include <csignal>

#include <spool/io/npy.h>
#include <spool/io/npz.h>
#include <spool/io/safetensors.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "io/scratch.h"
#include "support/testing.h"

namespace spool::test {
namespace {

using namespace std::string_literals;
namespace fs = std::filesystem;

struct Type {
  std::string npy;
  std::string torch;
  DType dtype;
};

/// An empty name is a type that the format lacks.
const std::vector<Type> types = {
    {"b1", "bool", DType::boolean},    {"u1", "uint8", DType::uint8},
    {"i2", "int16", DType::int16},     {"i4", "int32", DType::int32},
    {"i8", "int64", DType::int64},     {"u4", "uint32", DType::uint32},
    {"u8", "uint64", DType::uint64},   {"f2", "float16", DType::float16},
    {"", "bfloat16", DType::bfloat16}, {"f4", "float32", DType::float32},
    {"f8", "float64", DType::float64}, {"c8", "complex64", DType::complex64},
    {"c16", "", DType::complex128}};

/// What samples.py stores for each type.
Tensor pattern(DType dtype) {
  const bool has_sign = dtype != DType::boolean && !to_string(dtype).starts_with('u');
  std::vector<std::complex<double>> elements(6);
  for (int i = 0; i < 6; ++i) elements[i] = {i - (has_sign ? 2. : 0.), is_complex(dtype) ? .5 : 0.};
  return tensor(elements, {2, 3}, {.dtype = dtype, .device = device()});
}

std::string little_endian(std::uint64_t value, int bytes) {
  return {reinterpret_cast<const char*>(&value), static_cast<std::size_t>(bytes)};
}

std::string npy(const std::string& header, const std::string& data = "") {
  return "\x93NUMPY\1\0"s + little_endian(header.size(), 2) + header + data;
}

std::string npy_of_shape(const std::string& shape, const std::string& data = "") {
  return npy("{'descr': '|u1', 'fortran_order': False, 'shape': " + shape + "}", data);
}

std::string safetensors(const std::string& header, const std::string& data = "") {
  return little_endian(header.size(), 8) + header + data;
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets) {
  return '"' + name + R"(":{"dtype":"U8","shape":)" + shape + R"(,"data_offsets":)" + offsets + '}';
}

/// A file with the metadata "format": "pt" and the tensor "w".
std::string one_tensor(const std::string& type, const std::string& shape, const std::string& data) {
  return safetensors(R"({"__metadata__":{"format":"pt"},"w":{"dtype":")" + type + R"(","shape":)" +
                         shape + R"(,"data_offsets":[0,)" + std::to_string(data.size()) + "]}}",
                     data);
}

/// The message of the FileError that `load` throws for the bytes, or "accepted".
template <class Load>
std::string refusal(Load load, const std::string& bytes) {
  static const Scratch scratch;
  try {
    load(scratch.file(bytes), LoadOptions());
  } catch (const FileError& error) {
    return error.what();
  }
  return "accepted";
}

TEST_CASE("npy files of every type are read and written as NumPy does") {
  const Scratch scratch;
  const auto check = [&](const std::string& name, const Tensor& expected) {
    CAPTURE(name);
    const Tensor loaded = load_npy(scratch.file(sample(name)), {.device = device()});
    CHECK_THAT(loaded, equals(expected));
    CHECK(loaded.device() == device());
    save_npy(scratch.path("out"), expected);
    CHECK(bytes_of(scratch.path("out")) == sample(name));
  };
  for (const Type& type : types) {
    if (!type.npy.empty()) check(type.npy + ".npy", pattern(type.dtype));
  }
  check("scalar.npy", values({2.5}, Shape()));
  check("vector.npy", values({1, 2}));
  check("empty.npy", values({}, {0, 3}));
}

TEST_CASE("load_npy reads every order, version and narrow type", "[npy-variants]") {
  const Scratch scratch;
  const auto load = [&](const std::string& name) { return load_npy(scratch.file(sample(name))); };
  CHECK_THAT(load("big_fortran.npy"), equals(values({1, 2, 3, 4, 5, 6}, {2, 3}, DType::float32)));
  CHECK(load("big_fortran.npy").is_contiguous());
  CHECK_THAT(load("fortran_3d.npy"),
             equals(reshape(arange(24, {.dtype = DType::uint8}), {2, 3, 4})));
  CHECK_THAT(load("big_i2.npy"), equals(pattern(DType::int16)));
  CHECK_THAT(load("big_c16.npy"), equals(pattern(DType::complex128)));
  CHECK_THAT(load("version_2.npy"), equals(pattern(DType::float32)));
  CHECK_THAT(load("version_3.npy"), equals(pattern(DType::float32)));
  CHECK_THAT(load("i1.npy"), equals(pattern(DType::int16)));
  CHECK_THAT(load("u2.npy"), equals(astype(pattern(DType::uint8), DType::int32)));
}

TEST_CASE("load_npy reads headers as other writers spell them") {
  const Scratch scratch;
  for (const std::string header : {
           "{'descr':'u1','fortran_order':False,'shape':(1,2)}",
           "{\"shape\": (1, 2,), \"descr\": \"<u1\", \"fortran_order\": True}\n",
           " { 'descr' : '=u1' ,\r\n\t'fortran_order' : False , 'shape' : ( 1L, 2L ) , }  \r\n",
       }) {
    CAPTURE(header);
    CHECK_THAT(load_npy(scratch.file(npy(header, "\7\xff"))),
               equals(values({7, 255}, {1, 2}, DType::uint8)));
  }
  const Tensor flags = load_npy(
      scratch.file(npy("{'descr': '|b1', 'fortran_order': False, 'shape': (2,)}", "\xff\0"s)));
  CHECK(*static_cast<const std::uint8_t*>(flags.raw_data()) == 1);
}

TEST_CASE("load_npy says what is wrong with a file") {
  const auto why = [](const std::string& bytes) { return refusal(load_npy, bytes); };
  CHECK_THAT(why(""), mentions({"load_npy", "given", "empty"}));
  CHECK_THAT(why("1,2,3\n4,5,6\n"), mentions({"not in npy format"}));
  CHECK_THAT(why("PK\3\4 and the rest"), mentions({"zip", ".npz"}));
  CHECK_THAT(why("\x93NUMPY\4\0\0\0"s), mentions({"version 4.0"}));
  CHECK_THAT(why("\x93NUMPY\2\0\xff\xff\xff\xff"s), mentions({"truncated"}));
  CHECK_THAT(why(sample("records.npy")), mentions({"records"}));
  CHECK_THAT(why(sample("text.npy")), mentions({"unsupported dtype '<U1'"}));
  CHECK_THAT(why(npy("{'descr': '|u1', 'shape': ()}", "a")), mentions({"fortran_order"}));
  CHECK_THAT(why(npy("{'order': 1}")), mentions({"unknown key 'order'"}));
  CHECK_THAT(why(npy_of_shape("(-1,)")), mentions({"a size", "-1"}));
  CHECK_THAT(why(npy_of_shape("(2.5,)")), mentions({"malformed", ".5"}));
  CHECK_THAT(why(npy_of_shape("(99999999999999999999,)")), mentions({"a size"}));
  CHECK_THAT(why(npy_of_shape("(4294967296, 4294967296)")), mentions({"too large"}));
  CHECK_THAT(why(npy_of_shape("(1000000000000,)", "ab")), mentions({"truncated", "2 bytes"}));
  CHECK_THAT(why(npy_of_shape("(1,)", "ab")), mentions({"too long"}));
}

TEST_CASE("load_safetensors reads what the reference library writes") {
  const Scratch scratch;
  const std::string path = scratch.file(sample("types.safetensors"));
  const TensorMap loaded = load_safetensors(path, {.device = device()});
  CHECK(loaded.size() == 16);
  for (const Type& type : types) {
    if (type.torch.empty()) continue;
    CHECK_THAT(loaded.at(type.torch), equals(pattern(type.dtype)));
    CHECK(loaded.at(type.torch).device() == device());
  }
  CHECK_THAT(loaded.at("int8"), equals(pattern(DType::int16)));
  CHECK_THAT(loaded.at("uint16"), equals(astype(pattern(DType::uint8), DType::int32)));
  CHECK_THAT(loaded.at("scalar"), equals(full({}, 2.5)));
  CHECK_THAT(loaded.at("empty"), equals(zeros({0, 3})));
  CHECK(load_safetensors_metadata(path) == Metadata{{"größe", "a \"b\"\n"}});
  CHECK(load_safetensors(scratch.file(sample("none.safetensors"))).empty());
}

TEST_CASE("every code of the 8-bit and 4-bit floats loads as its exact value") {
  const Scratch scratch;
  const TensorMap tables = load_npz(scratch.file(sample("minifloats.npz")));
  CHECK(tables.size() == 6);
  for (const auto& [type, table] : tables) {
    CAPTURE(type);
    std::string codes;
    for (int code = 0; code < 256; ++code) codes += static_cast<char>(code);
    if (type == "F4") codes = "\x10\x32\x54\x76\x98\xba\xdc\xfe";
    const std::string path = scratch.file(one_tensor(type, to_string(table.shape()), codes));
    const Tensor loaded = load_safetensors(path, {.device = device()}).at("w");
    CHECK(loaded.dtype() == DType::bfloat16);
    CHECK_THAT(astype(loaded, DType::float32), equals(table));
  }
  CHECK_THAT(load_safetensors(scratch.file(sample("float8.safetensors"))).at("w"),
             equals(values({1, 1}, DType::bfloat16)));
}

TEST_CASE("metadata can be read whatever the tensors' dtypes") {
  const Scratch scratch;
  CHECK(load_safetensors_metadata(scratch.file(one_tensor("U3", "[8]", "abc"))) ==
        Metadata{{"format", "pt"}});
}

TEST_CASE("load_npz reads stored, deflated and zip64 archives as NumPy writes them") {
  const Scratch scratch;
  const std::string name = GENERATE("stored.npz", "deflated.npz", "zip64.npz");
  const TensorMap arrays = load_npz(scratch.file(sample(name)), {.device = device()});
  CHECK(arrays.size() == 3);
  CHECK_THAT(arrays.at("arr_0"), equals(values({2.5}, Shape())));
  CHECK_THAT(arrays.at("größe/w"), equals(pattern(DType::float32)));
  CHECK_THAT(arrays.at("f"), equals(values({1, 2, 3, 4, 5, 6}, {2, 3}, DType::float32)));
  CHECK(arrays.at("f").device() == device());
}

TEST_CASE("npz files keep every dtype and name, in the same bytes each time") {
  const Scratch scratch;
  const std::string path = scratch.path("out");
  const NpzOptions options{.compress = GENERATE(false, true)};
  TensorMap tensors{{"", values({2.5}, Shape())},
                    {"ü/x.npy", values({}, {2, 0})},
                    {"zeros", zeros({10000}, {.device = device()})}};
  for (const Type& type : types) {
    if (!type.npy.empty()) tensors.emplace(type.npy, scrambled(pattern(type.dtype)));
  }
  save_npz(path, tensors, options);
  const TensorMap loaded = load_npz(path);
  CHECK(loaded.size() == tensors.size());
  for (const auto& [name, tensor] : tensors) CHECK_THAT(loaded.at(name), equals(tensor));
  CHECK((fs::file_size(path) < 40000) == options.compress);
  save_npz(scratch.path("again"), loaded, options);
  CHECK((bytes_of(scratch.path("again")) == bytes_of(path)));

  save_npz(path, {}, options);
  CHECK(load_npz(path).empty());
}

TEST_CASE("load_npz passes over folders, and says what is wrong with a file") {
  const Scratch scratch;
  CHECK(load_npz(scratch.file(sample("finder.npz"))).begin()->first == "a/x");
  const auto why = [](const std::string& bytes) { return refusal(load_npz, bytes); };
  CHECK_THAT(why(""), mentions({"load_npz", "given", "empty"}));
  CHECK_THAT(why(sample("f4.npy")), mentions({"use load_npy"}));
  CHECK_THAT(why(sample("pickle.pt")), mentions({"PyTorch", "safetensors"}));
  CHECK_THAT(why(sample("notes.npz")), mentions({"given: notes.txt", "not in npy format"}));
  CHECK_THAT(why(sample("twice.npz")), mentions({"two arrays named 'x'"}));
  CHECK_THAT(why(sample("bzip2.npz")), mentions({"x.npy", "deflate"}));
  std::string changed = sample("stored.npz");
  CHECK_THAT(why(changed.substr(0, 300)), mentions({"truncated"}));
  changed[changed.find("\x93NUMPY") + 128] ^= 1;
  CHECK_THAT(why(changed), mentions({"w.npy", "CRC"}));
}

TEST_CASE("saving and loading make no second copy of a tensor") {
  const Scratch scratch;
  const std::string path = scratch.path("out");
  constexpr std::int64_t side = 2000, bytes = 4 * side * side;
  const Tensor x =
      reshape(arange(side * side, {.dtype = DType::int32, .device = device()}), {side, side});
  const auto extra_peak = [&](const auto& work) {
    reset_peak_memory(device());
    work();
    return memory_stats(device()).peak_bytes - memory_stats(device()).live_bytes;
  };
  Tensor loaded;
  const auto check = [&](const auto& save, const auto& load) {
    CHECK(extra_peak(save) < bytes / 3);
    loaded = Tensor();
    CHECK(extra_peak([&] { loaded = load(); }) < bytes / 3);
    CHECK(all(loaded == transpose(x)).item<bool>());
  };
  const LoadOptions there{.device = device()};
  check([&] { save_npy(path, transpose(x)); }, [&] { return load_npy(path, there); });
  check([&] { save_npz(path, {{"x", transpose(x)}}); },
        [&] { return load_npz(path, there).at("x"); });
  check([&] { save_safetensors(path, {{"x", transpose(x)}}); },
        [&] { return load_safetensors(path, there).at("x"); });

  save_npy(path, x);
  std::string fortran = bytes_of(path);
  fortran.replace(fortran.find("False"), 5, "True ");
  check([&] { scratch.file(fortran); }, [&] { return load_npy(scratch.path("given"), there); });
}

TEST_CASE("safetensors files keep every dtype, name and note") {
  const Scratch scratch;
  TensorMap tensors{{"", values({2.5}, Shape())}, {"ü \"/\\\n", values({}, {2, 0})}};
  for (const Type& type : types) tensors.emplace(to_string(type.dtype), pattern(type.dtype));
  tensors.emplace("leaf", leaf({nan, inf, -inf}));
  tensors.emplace("large", tensor<std::int64_t>({INT64_MIN, INT64_MAX}));
  const Metadata notes{{"epoch", "3"}};
  save_safetensors(scratch.path("out"), tensors, {.metadata = notes});

  const TensorMap loaded = load_safetensors(scratch.path("out"));
  CHECK(loaded.size() == tensors.size());
  for (const auto& [name, tensor] : tensors) CHECK_THAT(loaded.at(name), equals(tensor));
  CHECK(!loaded.at("leaf").requires_grad());
  CHECK(load_safetensors_metadata(scratch.path("out")) == notes);
}

TEST_CASE("save_safetensors aligns every tensor") {
  const Scratch scratch;
  save_safetensors(scratch.path("out"),
                   {{"a", values({7}, DType::uint8)}, {"b", values({258}, DType::int32)}});
  CHECK(bytes_of(scratch.path("out")) ==
        safetensors(R"({"a":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
                    R"("b":{"data_offsets":[0,4],"dtype":"I32","shape":[1]}}      )",
                    "\2\1\0\0\7"s));
}

TEST_CASE("load_safetensors says what is wrong with a file") {
  const auto why = [](const std::string& bytes) { return refusal(load_safetensors, bytes); };
  const auto why_not = [&](const std::string& entries, const std::string& data = "") {
    return why(safetensors('{' + entries + '}', data));
  };
  CHECK_THAT(why(""), mentions({"load_safetensors", "given", "empty"}));
  CHECK_THAT(why(sample("f4.npy")), mentions({"use load_npy"}));
  CHECK_THAT(why("PK\3\4\0\0\10\10 and the rest"s), mentions({"zip", ".pt"}));
  CHECK_THAT(why("\x1f\x8b\10\0\0\0\0\0\0\3"s), mentions({"gzip"}));
  CHECK_THAT(why("version https://git-lfs.github.com/spec/v1\n"), mentions({"git lfs pull"}));
  CHECK_THAT(why(one_tensor("F6_E2M3", "[4]", "abc")), mentions({"'w'", "F6_E2M3"}));
  CHECK_THAT(why(one_tensor("F4", "[3]", "a")), mentions({"'w'", "last byte"}));
  CHECK_THAT(why(safetensors(" []")), mentions({"not a JSON object"}));
  CHECK_THAT(why_not(R"("a")"), mentions({"not valid JSON"}));
  CHECK_THAT(why_not(R"("a":3)"), mentions({"'a'", "dtype"}));
  CHECK_THAT(why_not(R"("a":)" + std::string(100000, '[') + std::string(100000, ']')),
             mentions({"'a'", "dtype"}));
  CHECK_THAT(why_not(R"("__metadata__":{"epoch":3})"), mentions({"'epoch'", "not a string"}));
  CHECK_THAT(why_not(entry("a", "[-1]", "[0,1]"), "x"), mentions({"'a'", "shape"}));
  CHECK_THAT(why_not(entry("a", "[4294967296,4294967296]", "[0,0]")), mentions({"too large"}));
  CHECK_THAT(why_not(entry("a", "[2]", "[0,1]"), "x"), mentions({"takes 2 bytes", "[0, 1]"}));
  CHECK_THAT(why_not(entry("a", "[1]", "[1,0]"), "x"), mentions({"data_offsets"}));
  CHECK_THAT(why_not(entry("a", "[1]", "[1,2]"), "xy"), mentions({"starts at offset 1"}));
  CHECK_THAT(why_not(entry("a", "[2]", "[0,2]") + ',' + entry("b", "[1]", "[1,2]"), "xy"),
             mentions({"'b' starts at offset 1", "ends at 2"}));
  CHECK_THAT(why_not(entry("a", "[1000000000000]", "[0,1000000000000]"), "x"),
             mentions({"truncated"}));
  CHECK_THAT(why_not(entry("a", "[1]", "[0,1]"), "xyz"), mentions({"2 bytes follow"}));
  CHECK_THAT(
      why_not(R"("__metadata__":{"spool.complex128":"[\"a\"]"},)" + entry("a", "[]", "[0,1]"), "x"),
      mentions({"listed as complex128"}));
}

TEST_CASE("a file that is cut anywhere is refused, and a changed byte throws only FileError") {
  const auto damage = [](auto load, const std::string& whole) {
    for (std::size_t at = 0; at < whole.size(); ++at) {
      CAPTURE(at);
      REQUIRE(refusal(load, whole.substr(0, at)) != "accepted");
      for (const char byte : "9-\"\xff") {
        std::string changed = whole;
        changed[at] = byte;
        REQUIRE_NOTHROW(refusal(load, changed));
      }
    }
  };
  damage(load_npy, sample("big_fortran.npy"));
  damage(load_npz, sample("deflated.npz"));
  damage(load_safetensors, sample("net_data.safetensors"));
}

TEST_CASE("views are saved by value", "[strides]") {
  const Scratch scratch;
  const std::string path = scratch.path("out");
  const auto check = [&](const Tensor& view, const Tensor& expected) {
    save_npy(path, view);
    CHECK_THAT(load_npy(path), equals(expected));
    save_safetensors(path, {{"x", view}});
    CHECK_THAT(load_safetensors(path).at("x"), equals(expected));
  };
  const Tensor x = values({1, 2, 3, 4, 5, 6}, {2, 3});
  check(transpose(x), values({1, 4, 2, 5, 3, 6}, {3, 2}));
  check(broadcast_to(values({1, 2}), {3, 2}), values({1, 2, 1, 2, 1, 2}, {3, 2}));
  check(select(x, 0, 1), values({4, 5, 6}));
  check(scrambled(pattern(DType::complex128)), pattern(DType::complex128));
}

TEST_CASE("what cannot be saved or found is an error that leaves nothing behind") {
  const Scratch scratch;
  const std::string path = scratch.path("out");
  const Tensor x = values({1});
  CHECK_THROWS_WITH(save_npy(path, Tensor()), mentions({"save_npy", "unset"}));
  CHECK_THROWS_WITH(save_npy(path, pattern(DType::bfloat16)), mentions({"bfloat16", "float32"}));
  CHECK_THROWS_WITH(save_safetensors(path, {{"w", Tensor()}}), mentions({"'w'", "unset"}));
  CHECK_THROWS_WITH(save_safetensors(path, {{"__metadata__", x}}), mentions({"reserved"}));
  CHECK_THROWS_WITH(save_safetensors(path, {{"\xff", x}}), mentions({"UTF-8"}));
  CHECK_THROWS_WITH(save_npz(path, {{"w", Tensor()}}), mentions({"save_npz", "'w'", "unset"}));
  CHECK_THROWS_WITH(save_npz(path, {{"w", pattern(DType::bfloat16)}}),
                    mentions({"'w'", "bfloat16"}));
  CHECK_THROWS_WITH(save_npz(path, {{"\xff", x}}), mentions({"UTF-8"}));
  CHECK_THROWS_WITH(save_npz(path, {{"a\0b"s, x}}), mentions({"null character"}));
  CHECK_THROWS_AS(save_npy(scratch.path("no/folder"), x), FileError);
  CHECK_THROWS_AS(save_npy(scratch.path("."), x), FileError);
  CHECK_THROWS_WITH(save_npy("", x), mentions({"path is empty"}));
  CHECK_THROWS_WITH(load_npy(path), mentions({path, "cannot open"}));
  CHECK_THROWS_WITH(load_safetensors(scratch.path(".")), mentions({"directory"}));
  CHECK(scratch.count_files() == 0);
}

TEST_CASE("saving replaces a file whole or not at all") {
  const Scratch scratch;
  const std::string path = scratch.path("out");
  save_npy(path, values({1}));

  SECTION("when the disk has no room") {
    rlimit usual{};
    REQUIRE(getrlimit(RLIMIT_FSIZE, &usual) == 0);
    const rlimit small{1000, usual.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    std::string message;
    setrlimit(RLIMIT_FSIZE, &small);
    try {
      save_npy(path, zeros({1000}));
    } catch (const FileError& error) {
      message = error.what();
    }
    setrlimit(RLIMIT_FSIZE, &usual);
    std::signal(SIGXFSZ, handler);
    CHECK_THAT(message, mentions({path, "cannot write"}));
    CHECK_THAT(load_npy(path), equals(values({1})));
    CHECK(scratch.count_files() == 1);
  }
  SECTION("through a link, keeping its permissions") {
    const fs::perms secret = fs::perms::owner_read | fs::perms::owner_write;
    fs::permissions(path, secret);
    fs::create_symlink("out", scratch.path("link"));
    save_npy(scratch.path("link"), values({2}));
    CHECK(fs::is_symlink(scratch.path("link")));
    CHECK(fs::status(path).permissions() == secret);
    CHECK_THAT(load_npy(path), equals(values({2})));
  }
}

}  // namespace
}  // namespace spool::test
