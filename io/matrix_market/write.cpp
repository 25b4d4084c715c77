#include <fmt/compile.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include <spool/autograd/grad_mode.h>
#include <spool/core/cpu/parts.h>
#include <spool/io/matrix_market.h>
#include <spool/io/matrix_market/format.h>
#include <spool/io/output/output_file.h>
#include <spool/ops/shape/shape.h>
#include <spool/ops/sparse/detail/entries.h>
#include <spool/ops/sparse/sparse.h>

namespace spool {
namespace {

using namespace detail::matrix_market;
using detail::fail;
using std::int64_t;

constexpr const char* op = "save_matrix_market";

/// A matrix's entries, column after column, on the host.
template <class T>
class Entries {
 public:
  explicit Entries(const CsrMatrix& transposed)
      : values_(transposed.values().to_vector<T>()),
        indices_(transposed.pattern().indices().to_vector<int64_t>()) {}
  explicit Entries(const Tensor& transposed)
      : values_(transposed.to_vector<T>()), rows_(transposed.size(1)) {}

  int64_t size() const { return std::ssize(values_); }
  T value(int64_t entry) const { return values_[entry]; }
  /// The column, and then the row.
  std::pair<int64_t, int64_t> position(int64_t entry) const {
    if (indices_.empty()) return {entry / rows_, entry % rows_};
    return {indices_[2 * entry], indices_[2 * entry + 1]};
  }

 private:
  std::vector<T> values_;
  std::vector<int64_t> indices_;  ///< None if the matrix is dense.
  int64_t rows_ = 1;
};

template <class T>
bool is_same_value(T a, T b) {
  if constexpr (std::same_as<T, std::complex<double>>) {
    return is_same_value(a.real(), b.real()) && is_same_value(a.imag(), b.imag());
  } else {
    return a == b || (std::isnan(a) && std::isnan(b));
  }
}

template <class T>
void check_symmetry(const Entries<T>& own, const Entries<T>& of_transpose, Symmetry symmetry) {
  for (int64_t entry = 0; entry < own.size(); ++entry) {
    const std::pair here = own.position(entry);
    const std::pair there = of_transpose.position(entry);
    const auto [column, row] = std::min(here, there);
    if (here != there) {
      fail(
          "{0}: the matrix is not {1}: it stores only one of the entries [{2}, {3}] and [{3}, {2}]",
          op, name_of(symmetry), row, column);
    }
    const std::optional<T> image = mirror_image(of_transpose.value(entry), symmetry);
    const bool is_unwritten = row == column && symmetry == Symmetry::skew_symmetric;
    if (!image || !is_same_value(own.value(entry), is_unwritten ? T() : *image)) {
      fail("{0}: the matrix is not {1}: entry [{2}, {3}] is not the mirror image of [{3}, {2}]", op,
           name_of(symmetry), row, column);
    }
  }
}

std::string format_header(const Header& header, std::string_view comment) {
  std::string text = fmt::format("%%MatrixMarket matrix {} {} {}\n", name_of(header.format),
                                 name_of(header.field), name_of(header.symmetry));
  while (!comment.empty()) {
    const std::string_view line = comment.substr(0, comment.find_first_of("\r\n"));
    text += fmt::format("% {}\n", line);
    comment.remove_prefix(line.size());
    if (comment.starts_with('\r')) comment.remove_prefix(1);
    if (comment.starts_with('\n')) comment.remove_prefix(1);
  }
  text += fmt::format("{} {}", header.rows, header.columns);
  return text + (header.format == Format::array ? "\n" : fmt::format(" {}\n", header.entries));
}

template <class T>
void append_line(std::string& text, const Header& header, std::pair<int64_t, int64_t> position,
                 T value) {
  char line[128];
  char* end = line;
  const auto append = [&](auto number) { end = fmt::format_to(end, FMT_COMPILE("{} "), number); };
  if (header.format == Format::coordinate) {
    append(position.second + 1);
    append(position.first + 1);
  }
  if constexpr (std::same_as<T, std::complex<double>>) {
    append(value.real());
    append(value.imag());
  } else if (header.field != Field::pattern) {
    append(value);
  }
  text.append(line, end).back() = '\n';
}

template <class T>
void write(const std::string& path, Header header, const Entries<T>& entries,
           std::string_view comment) {
  const auto is_listed = [&](int64_t entry) {
    const auto [column, row] = entries.position(entry);
    return row >= header.first_listed_row(column);
  };
  for (int64_t entry = 0; entry < entries.size(); ++entry) header.entries += is_listed(entry);

  detail::OutputFile file(op, path);
  file.write(format_header(header, comment));
  // In each round, every thread formats one block of entries.
  constexpr int64_t block = 1 << 13;
  constexpr int64_t entry_cost = 64;
  std::vector<std::string> texts(detail::threads_for(entries.size() * entry_cost));
  const int64_t round = block * std::ssize(texts);
  for (int64_t start = 0; start < entries.size(); start += round) {
    const auto format_part = [&](int64_t part, int64_t begin, int64_t end) {
      std::string text = std::move(texts[part]);  // Its neighbours share a cache line.
      text.clear();
      for (int64_t entry = start + begin; entry < start + end; ++entry) {
        if (is_listed(entry))
          append_line(text, header, entries.position(entry), entries.value(entry));
      }
      texts[part] = std::move(text);
    };
    detail::cpu::for_each_part(std::ssize(texts), std::min(round, entries.size() - start),
                               format_part);
    for (const std::string& text : texts) file.write(text);
  }
  file.commit();
}

Field field_of(DType dtype) {
  if (is_complex(dtype)) return Field::complex;
  if (is_floating(dtype)) return Field::real;
  return dtype == DType::uint64 ? Field::unsigned_integer : Field::integer;
}

template <class Matrix>
void save(const std::string& path, const Matrix& matrix, Format format, Field field,
          const MatrixMarketOptions& options) {
  if (matrix.rank() != 2) {
    fail("{}: the shape is {}, but a file holds one [M, N] matrix", op, matrix.shape());
  }
  Symmetry symmetry = options.symmetry;
  if (symmetry != Symmetry::general && matrix.size(0) != matrix.size(1)) {
    fail("{}: the shape is {}, but a {} matrix is square", op, matrix.shape(), name_of(symmetry));
  }
  // The format allows the word only with complex values.
  if (symmetry == Symmetry::hermitian && field != Field::complex) symmetry = Symmetry::symmetric;

  const NoGrad unrecorded;
  with_value_type(field, [&]<class T>() {
    const Entries<T> entries(transpose(matrix));
    if (symmetry != Symmetry::general) check_symmetry(entries, Entries<T>(matrix), symmetry);
    write(path, {format, field, symmetry, matrix.size(0), matrix.size(1)}, entries,
          options.comment);
  });
}

}  // namespace

void save_matrix_market(const std::string& path, const CsrMatrix& matrix,
                        const MatrixMarketOptions& options) {
  detail::check_defined(op, "the input", matrix);
  save(path, matrix, Format::coordinate, field_of(matrix.dtype()), options);
}

void save_matrix_market(const std::string& path, const CsrPattern& pattern,
                        const MatrixMarketOptions& options) {
  detail::check_defined(op, "the input", pattern);
  if (options.symmetry == Symmetry::skew_symmetric)
    fail("{}: a pattern cannot be skew-symmetric", op);
  const CsrMatrix matrix(pattern, ones({pattern.nnz()}, {.device = pattern.device()}));
  save(path, matrix, Format::coordinate, Field::pattern, options);
}

void save_matrix_market(const std::string& path, const Tensor& matrix,
                        const MatrixMarketOptions& options) {
  detail::check_defined(op, "the input", matrix);
  save(path, matrix.rank() == 1 ? unsqueeze(matrix, 1) : matrix, Format::array,
       field_of(matrix.dtype()), options);
}

}  // namespace spool
