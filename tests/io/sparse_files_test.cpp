// Matrix Market, and sparse matrices in safetensors.
#include <complex>
#include <locale>

#include <spool/io/csr_tensors.h>
#include <spool/io/matrix_market.h>
#include <spool/io/npy.h>
#include <spool/io/safetensors.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/sparse.h>

#include "io/scratch.h"
#include "support/testing.h"

namespace spool::test {
namespace {

using namespace std::complex_literals;
using namespace std::string_literals;
using Complex = std::complex<double>;

CsrMatrix parse(const std::string& text) {
  const Scratch scratch;
  const CsrMatrix matrix = load_matrix_market(scratch.file(text), {.device = device()});
  CHECK(matrix.device() == device());
  return matrix;
}

/// `rest` begins with the banner's last three words.
std::string mtx(const std::string& rest) { return "%%MatrixMarket matrix " + rest; }

void check_reads(const std::string& text, const Tensor& dense, std::int64_t stored) {
  INFO(text);
  const CsrMatrix matrix = parse(text);
  CHECK_THAT(to_dense(matrix), equals(dense));
  CHECK(matrix.nnz() == stored);
}

void check_refused(const std::string& text, const std::string& phrase) {
  INFO(text);
  CHECK_THROWS_AS(parse(text), FileError);
  CHECK_THROWS_WITH(parse(text), mentions({"load_matrix_market", "/given: ", phrase}));
}

template <class Matrix>
std::string written(const Matrix& matrix, const MatrixMarketOptions& options = {}) {
  const Scratch scratch;
  save_matrix_market(scratch.path("out"), matrix, options);
  return bytes_of(scratch.path("out"));
}

void check_same(const CsrMatrix& actual, const CsrMatrix& expected) {
  CHECK(actual.pattern() == expected.pattern());
  CHECK_THAT(actual.values(), equals(expected.values()));
}

Tensor half_zeros(const Shape& shape, DType dtype) {
  return where(normal(shape) > 0, normal(shape, dtype), 0);
}

TEST_CASE("a symmetry gives each entry off the diagonal a mirror image", "[symmetry]") {
  check_reads(mtx("coordinate real symmetric\n2 2 2\n1 1 4\n2 1 -3\n"),
              values({4, -3, -3, 0}, {2, 2}), 3);
  check_reads(mtx("coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n"), values({1, 1, 1, 0}, {2, 2}),
              3);
  check_reads(mtx("coordinate integer skew-symmetric\n2 2 1\n2 1 5\n"),
              values({0, -5, 5, 0}, {2, 2}, DType::int64), 2);
  const std::string entries = "\n2 2 2\n1 1 0 0\n2 1 1 2\n";
  const auto mirrored = [](Complex image) {
    return tensor<Complex>({0, image, 1. + 2i, 0}, {2, 2});
  };
  check_reads(mtx("coordinate complex hermitian" + entries), mirrored(1. - 2i), 3);
  check_reads(mtx("coordinate complex symmetric" + entries), mirrored(1. + 2i), 3);
  check_reads(mtx("coordinate complex skew-symmetric" + entries), mirrored(-1. - 2i), 3);
  // Either triangle will do, and a pattern may have both.
  check_reads(mtx("coordinate real skew-symmetric\n3 3 2\n1 2 5\n3 1 7\n"),
              values({0, 5, -7, -5, 0, 0, 7, 0, 0}, {3, 3}), 4);
  check_reads(mtx("coordinate pattern symmetric\n2 2 2\n1 2\n2 1\n"), values({0, 1, 1, 0}, {2, 2}),
              2);
}

TEST_CASE("coordinates come in any order, repeats are summed, and zeros are kept") {
  check_reads(mtx("coordinate real general\n2 3 4\n2 3 1\n1 1 0\n2 1 5\n2 3 2\n"),
              values({0, 0, 0, 5, 0, 3}, {2, 3}), 3);
  check_reads(mtx("coordinate real general\n2 1 0\n"), values({0, 0}, {2, 1}), 0);
  check_reads(mtx("coordinate real general\n0 0 0"), values({}, {0, 0}), 0);
}

TEST_CASE("an array runs down the columns of its lower triangle") {
  check_reads(mtx("array real general\n2 3\n1\n4\n2\n0\n3\n6\n"),
              values({1, 2, 3, 4, 0, 6}, {2, 3}), 6);
  check_reads(mtx("array integer symmetric\n3 3\n1\n2\n3\n4\n5\n6\n"),
              values({1, 2, 3, 2, 4, 5, 3, 5, 6}, {3, 3}, DType::int64), 9);
  check_reads(mtx("array real skew-symmetric\n3 3\n1\n2\n3\n"),
              values({0, -1, -2, 1, 0, -3, 2, 3, 0}, {3, 3}), 6);
  check_reads(mtx("array complex hermitian\n2 2\n1 0\n2 3\n4 0\n"),
              tensor<Complex>({1, 2. - 3i, 2. + 3i, 4}, {2, 2}), 4);
  check_reads(mtx("array real skew-symmetric\n0 0\n"), values({}, {0, 0}), 0);
  check_reads(mtx("array real general\n0 3\n"), values({}, {0, 3}), 0);
}

TEST_CASE("a file reads the same however it was typed and saved", "[text-variants]") {
  const Tensor expected = values({0.25, 3, 0.025}, {1, 3});
  check_reads(
      " %%MatrixMarket MATRIX Coordinate Real GENERAL\r\n%\r\n\r\n1\t3  3 \r\n"
      "1 1 .25\r\n\r\n\t1\t2\t+3.\r\n1 3 2.5D-02",
      expected, 3);
  check_reads(
      "\xEF\xBB\xBF\r%MatrixMarket matrix coordinate double general\r1 3 3 % sizes\r"
      "1.0 1.000e+00 25d-2\r  % between\r+1 002 3%late\r1 3\xC2\xA0+0.25E-1\r\r% the end",
      expected, 3);
}

TEST_CASE("numbers keep every digit") {
  check_reads(
      mtx("array real general\n7 1\nNaN\n-Infinity\n+inf\n0.25-100\n4.9e-324\n1e-400\n-1D+308\n"),
      values({nan, -inf, inf, 0.25e-100, 4.9e-324, 0, -1e308}, {7, 1}), 7);
  CHECK(parse(mtx("array integer general\n3 1\n9007199254740993\n-9223372036854775808\n1.5e3\n"))
            .values()
            .to_vector<std::int64_t>() ==
        std::vector<std::int64_t>{9007199254740993, INT64_MIN, 1500});
  const std::string greatest = mtx("array unsigned-integer general\n1 1\n18446744073709551615\n");
  CHECK(written(to_dense(parse(greatest))) == greatest);
}

TEST_CASE("a broken header is an error with its line") {
  check_refused("", "it is empty");
  check_refused("\x1f\x8b\x08", "a gzip file");
  check_refused("\xFF\xFE%\0%\0"s, "UTF-16");
  check_refused("2 2 1\n1 1 4\n", "line 1 must begin with %%MatrixMarket");
  check_refused(mtx("coordinate real\n"), "line 1: the banner must name");
  check_refused(mtx("sparse real general\n"),
                "line 1: the format is 'sparse', but must be one of: coordinate, array");
  check_refused(mtx("array float general\n"), "line 1: the field is 'float'");
  check_refused(mtx("array real upper\n"), "line 1: the symmetry is 'upper'");
  check_refused(mtx("array pattern general\n"), "line 1: a pattern cannot be an array");
  check_refused(mtx("coordinate pattern skew-symmetric\n"), "line 1: a pattern cannot be skew");
  check_refused(mtx("array real general\n% only this\n"), "line 2: the file ends before");
  check_refused(mtx("coordinate real general\n\n2 2\n"),
                "line 3: expected the numbers of rows, columns and entries");
  check_refused(mtx("array real general\n2 -1\n"), "line 2: the matrix is 2 by -1");
  check_refused(mtx("array real general\n2147483648 1\n"), "must be in [0, 2^31)");
  check_refused(mtx("array real symmetric\n2 3\n"),
                "line 2: the matrix is 2 by 3, but a symmetric one");
  check_refused(mtx("coordinate real general\n2 2 -1\n"), "line 2: the number of entries is -1");
}

TEST_CASE("a broken entry is an error with its line") {
  const auto second = [](const std::string& kind, const std::string& entry) {
    return mtx("coordinate " + kind + "\r\n%\r\n2 2 2\r\n2 1 1\r\n" + entry + "\r\n");
  };
  check_refused(second("real general", "0 1 1"), "line 5: the row is 0, but must be from 1 to 2");
  check_refused(second("real general", "1 3 1"), "line 5: the column is 3");
  check_refused(second("real general", "1.5 1 1"),
                "line 5: the row is '1.5', which is not an integer");
  for (const std::string word : {"1,5", "2.5x", "+-1", "1-100", "1.0e", "0x10", "--1", "."}) {
    check_refused(second("real general", "1 1 " + word),
                  "line 5: the value is '" + word + "', which is not a number");
  }
  check_refused(second("real general", "1 1 \0\xFF"s), "the value is '\\x00\\xff'");
  check_refused(second("real general", "1 1 1e309"), "which float64 cannot hold");
  check_refused(second("integer general", "1 1 nan"), "which is not an integer");
  check_refused(second("integer general", "1 1 9223372036854775808"), "which int64 cannot hold");
  check_refused(second("unsigned-integer general", "1 1 -1"), "which uint64 cannot hold");
  check_refused(second("real general", "1 1"),
                "line 5: the banner says 'coordinate real', so an entry has 3 numbers");
  check_refused(second("pattern general", ""), "line 4: the banner says 'coordinate pattern'");
  check_refused(second("complex general", ""), "has 4 numbers on its line, but this has 3");
  check_refused(second("real general", ""),
                "line 5: the file ends after 1 entries, but line 3 calls for 2");
  check_refused(second("real general", "1 1 1\n2 2 1"),
                "line 6: there is more after the 2 entries");
  check_refused(second("real symmetric", "1 2 1"),
                "line 5: entries (1, 2) and (2, 1) are both listed");
  check_refused(second("real skew-symmetric", "2 2 1"), "line 5: entry (2, 2) is not 0");
  check_refused(second("integer skew-symmetric", "2 1 -9223372036854775808"),
                "cannot hold the negative");
  check_refused(mtx("array real general\n2 2\n1 2\n3 4\n"), "line 3: the banner says 'array real'");
  check_refused(mtx("array real general\n2000000000 2000000000\n1\n"),
                "line 3: the file ends after 1");
}

TEST_CASE("files are written in the form that the format's authors give") {
  const Tensor dense = values({4, -0.1, -0.1, 0}, {2, 2});
  const CsrMatrix s = csr_from_dense(dense);
  CHECK(written(s) == mtx("coordinate real general\n2 2 3\n1 1 4\n2 1 -0.1\n1 2 -0.1\n"));
  CHECK(written(s.pattern(), {.symmetry = Symmetry::symmetric, .comment = "a\r\n\n1 1 1\rb\n"}) ==
        mtx("coordinate pattern symmetric\n% a\n% \n% 1 1 1\n% b\n2 2 2\n1 1\n2 1\n"));
  CHECK(written(dense, {.symmetry = Symmetry::hermitian}) ==
        mtx("array real symmetric\n2 2\n4\n-0.1\n0\n"));
  CHECK(written(values({1, 0}, DType::boolean)) == mtx("array integer general\n2 1\n1\n0\n"));
  CHECK(written(csr_zeros({3, 2})) == mtx("coordinate real general\n3 2 0\n"));
}

TEST_CASE("what is written reads back exactly, in every field and symmetry") {
  const DType dtype =
      GENERATE(DType::int32, DType::bfloat16, DType::float32, DType::float64, DType::complex64);
  const DType loaded = is_complex(dtype)    ? DType::complex128
                       : is_floating(dtype) ? DType::float64
                                            : DType::int64;
  const Tensor x =
      astype(100 * half_zeros({9, 9}, is_complex(dtype) ? dtype : DType::float64), dtype);
  const std::pair<Symmetry, Tensor> cases[] = {{Symmetry::general, slice(x, 0, 2)},
                                               {Symmetry::symmetric, x + transpose(x)},
                                               {Symmetry::skew_symmetric, x - transpose(x)},
                                               {Symmetry::hermitian, x + conj(transpose(x))}};
  for (const auto& [symmetry, dense] : cases) {
    const CsrMatrix s = csr_from_dense(dense);
    check_same(parse(written(s, {.symmetry = symmetry})), astype(s, loaded));
    CHECK_THAT(to_dense(parse(written(scrambled(dense), {.symmetry = symmetry}))),
               equals(astype(dense, loaded)));
  }
}

TEST_CASE("a file longer than the writer's block reads back") {
  const Tensor dense = normal({70, 60}).set_requires_grad(true);
  CHECK_THAT(to_dense(parse(written(dense))), equals(detach(dense)));
}

TEST_CASE("threads share a long file, and an error in it still has its line") {
  const Threads threads(GENERATE(1, 3));
  const Tensor half = normal({250, 250});
  const Tensor dense = half + transpose(half);
  const std::string text = written(csr_from_dense(dense), {.symmetry = Symmetry::symmetric});
  CHECK_THAT(to_dense(parse(text)), equals(dense));

  const std::string entries = text.substr(text.find(" 31375\n") + 7);
  const auto with_last = [&](const std::string& count, const std::string& line) {
    return mtx("coordinate real symmetric\n250 250 " + count + '\n' + entries + line);
  };
  check_refused(with_last("31376", "1 x 1"), "line 31378: the column is 'x'");
  check_refused(with_last("31376", "1 2 1"), "line 31378: entries (1, 2) and (2, 1)");
  check_refused(with_last("31375", "1 1 1"), "line 31378: there is more");
  check_refused(with_last("31376", ""), "ends after 31375 entries");
}

TEST_CASE("a matrix that lacks the symmetry is not written") {
  const Scratch scratch;
  const auto refuses = [&](const auto& matrix, Symmetry symmetry, const std::string& phrase) {
    CHECK_THROWS_WITH(save_matrix_market(scratch.path("out"), matrix, {.symmetry = symmetry}),
                      mentions({"save_matrix_market", phrase}));
  };
  const Tensor lower = values({1, 0, 2, 3}, {2, 2});
  refuses(lower, Symmetry::symmetric, "entry [1, 0] is not the mirror image of [0, 1]");
  refuses(csr_from_dense(lower), Symmetry::symmetric, "only one of the entries [1, 0] and [0, 1]");
  refuses(csr_eye(2), Symmetry::skew_symmetric, "entry [0, 0]");
  refuses(tensor<Complex>({1i}, {1, 1}), Symmetry::hermitian, "not hermitian");
  refuses(csr_eye(2).pattern(), Symmetry::skew_symmetric, "a pattern cannot be");
  refuses(normal({2, 3}), Symmetry::symmetric, "square");
  refuses(repeat(csr_eye(2), 3), Symmetry::general, "[3, 2, 2]");
  refuses(CsrMatrix(), Symmetry::general, "unset");
  CHECK(scratch.count_files() == 0);
}

TEST_CASE("sparse matrices and batches pass through safetensors") {
  const CsrMatrix one = csr_from_dense(half_zeros({4, 5}, DType::complex128));
  const std::map<std::string, CsrMatrix> matrices{
      {"one", one},
      {"stored zeros", astype(one * 0, DType::int32)},
      {"uneven", csr_from_dense(half_zeros({3, 4, 5}, DType::float32))},
      {"repeated", CsrMatrix(repeat(one.pattern(), 3), normal({3 * one.nnz()}))},
      {"no members", repeat(one, 0)},
      {"no entries", csr_zeros({2, 0, 3})}};
  TensorMap tensors{{"dense", normal({2})}};
  for (const auto& [name, matrix] : matrices) tensors.merge(csr_to_tensors(matrix, name));

  const Scratch scratch;
  save_safetensors(scratch.path("all"), tensors);
  const TensorMap loaded = load_safetensors(scratch.path("all"), {.device = device()});
  for (const auto& [name, matrix] : matrices) check_same(csr_from_tensors(loaded, name), matrix);
  CHECK(csr_from_tensors(loaded, "repeated").pattern().is_repeated());
  CHECK(loaded.at("repeated.column_indices").numel() == one.nnz());
}

TEST_CASE("tensors that make no sparse matrix are an error that names it") {
  const auto refuses = [](const std::string& part, const Tensor& given, const std::string& phrase) {
    TensorMap tensors = csr_to_tensors(csr_eye(2), "a");
    tensors.at(part) = given;
    CHECK_THROWS_WITH(csr_from_tensors(tensors, "a"),
                      mentions({"csr_from_tensors", "'a'", phrase}));
  };
  refuses("a.values", Tensor(), "no tensor 'a.values'");
  refuses("a.shape", tensor({2.0, 2.0}), "must hold 2 or 3 integers");
  refuses("a.shape", tensor({5, 2, 2}), "need [10]");
  refuses("a.column_indices", tensor({0, 2}), "row 1 has column 2");
}

TEST_CASE("a locale with a decimal comma changes no file, at a path with spaces and accents") {
  struct German : std::numpunct<char> {
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };
  const Scratch scratch;
  const std::string path = scratch.path("Größe der Matrix");
  const Tensor x = full({1, 1234}, 1234.5, {.dtype = DType::float64});
  const auto bytes_that_read_back = [&] {
    save_matrix_market(path, x);
    CHECK_THAT(to_dense(load_matrix_market(path)), equals(x));
    std::string bytes = bytes_of(path);
    save_npy(path, x);
    CHECK_THAT(load_npy(path), equals(x));
    bytes += bytes_of(path);
    save_safetensors(path, {{"x", x}});
    CHECK_THAT(load_safetensors(path).at("x"), equals(x));
    return bytes + bytes_of(path);
  };
  const std::string plain = bytes_that_read_back();
  const std::locale before = std::locale::global(std::locale(std::locale::classic(), new German));
  const std::string german = bytes_that_read_back();
  std::locale::global(before);
  CHECK((german == plain));
}

}  // namespace
}  // namespace spool::test
