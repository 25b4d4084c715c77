// The limits of docs/files.md, each under a cap on memory.
#include <spool/spool.h>

#include "hardening/scarcity.h"
#include "io/scratch.h"
#include "support/testing.h"

namespace spool::test {
namespace {

template <class Length>
std::string bytes_of_length(Length length) {
  return {reinterpret_cast<const char*>(&length), sizeof length};
}

std::string safetensors(const std::string& shape, const std::string& bytes) {
  const std::string header =
      R"({"__metadata__":{"spool.checkpoint":"1"},"x":{"dtype":"U8","shape":[)" + shape +
      R"(],"data_offsets":[0,)" + bytes + "]}}";
  return bytes_of_length<std::uint64_t>(header.size()) + header + 'x';
}

std::string npy(const std::string& shape) {
  const std::string header = "{'descr':'|u1','fortran_order':False,'shape':(" + shape + ")}";
  return "\x93NUMPY\1" + std::string(1, '\0') + bytes_of_length<std::uint16_t>(header.size()) +
         header + 'x';
}

std::string matrix_market(const std::string& format, const std::string& rest) {
  return "%%MatrixMarket matrix " + format + " real general\n" + rest;
}

std::string ones_for(int axes) { return axes == 1 ? "1" : "1," + ones_for(axes - 1); }

/// Reads a file of these bytes, with a megabyte to allocate in all.
template <class Load>
auto capped(Load load, const std::string& bytes) {
  const Scratch scratch;
  const std::string path = scratch.file(bytes);
  const Scarcity cap({.bytes = 1 << 20});
  return load(path, {});
}

TensorMap load_part(const std::string& path, const LoadOptions& /*options*/) {
  return load_checkpoint_part(path, "x");
}

TEST_CASE("safetensors and checkpoints are held to their limits") {
  const auto load = GENERATE(&load_safetensors, &load_part);
  CHECK(capped(load, safetensors(ones_for(64), "1")).begin()->second.rank() == 64);
  CHECK_THROWS_WITH(capped(load, safetensors(ones_for(65), "1")), mentions({"at most 64"}));
  CHECK_THROWS_WITH(capped(load, safetensors("1000000000", "1000000000")), mentions({"truncated"}));
  CHECK_THROWS_WITH(capped(load, safetensors("0,4294967296,4294967296", "0")),
                    mentions({"too large"}));
  CHECK_THROWS_WITH(capped(load, bytes_of_length<std::uint64_t>(100'000'000) + "{}"),
                    mentions({"truncated"}));
  CHECK_THROWS_WITH(capped(load, bytes_of_length<std::uint64_t>(100'000'001) + "{}"),
                    mentions({"not in safetensors format"}));
}

TEST_CASE("npy files are held to their limits") {
  CHECK(capped(load_npy, npy(ones_for(64))).rank() == 64);
  CHECK_THROWS_WITH(capped(load_npy, npy(ones_for(65))), mentions({"over 64 axes"}));
  CHECK_THROWS_WITH(capped(load_npy, npy("1000000000,")), mentions({"truncated"}));
  CHECK_THROWS_WITH(capped(load_npy, npy("0,4294967296,4294967296")), mentions({"too large"}));
  CHECK_THROWS_WITH(capped(load_npy, "\x93NUMPY\2" + std::string(1, '\0') + "\xff\xff\xff\xff{}"),
                    mentions({"truncated"}));
}

TEST_CASE("the members of an npz file can claim no more than the file could hold") {
  const Scratch scratch;
  const bool compress = GENERATE(false, true);
  save_npz(scratch.path("out"), {{"x", zeros({4})}}, {.compress = compress});
  const auto claiming = [&](std::size_t field_offset) {
    std::string bytes = bytes_of(scratch.path("out"));
    return bytes.replace(bytes.find("PK\1\2") + field_offset, 4,
                         bytes_of_length<std::uint32_t>(1'000'000'000));
  };
  constexpr std::size_t compressed_size = 20, size = 24;
  CHECK_THROWS_WITH(capped(load_npz, claiming(size)), mentions({"cannot hold 1000000000"}));
  CHECK_THROWS_WITH(capped(load_npz, claiming(compressed_size)), mentions({"do not fit"}));
}

TEST_CASE("Matrix Market files are held to their limits") {
  const auto load = [](const char* format, const char* rest) {
    return capped(load_matrix_market, matrix_market(format, rest));
  };
  CHECK(load("coordinate", "1 2147483647 1\n1 2147483647 5").nnz() == 1);
  CHECK_THROWS_WITH(load("coordinate", "1 2147483648 0"), mentions({"line 2", "2^31"}));
  CHECK_THROWS_WITH(load("coordinate", "2147483647 2147483647 9223372036854775807\n1 1 5"),
                    mentions({"ends after 1 entries"}));
  CHECK_THROWS_WITH(load("array", "2147483647 2147483647\n5"), mentions({"ends after 1 entries"}));
  CHECK_THROWS_AS(load("coordinate", "2147483647 1 0"), OutOfMemory);
}

}  // namespace
}  // namespace spool::test
