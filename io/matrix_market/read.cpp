#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <vector>

#include <spool/io/matrix_market.h>
#include <spool/io/matrix_market/format.h>
#include <spool/io/matrix_market/lines.h>

namespace spool {
namespace {

using namespace detail::matrix_market;
using detail::InputFile;
using std::int64_t;

std::string lower_case(std::string_view word) {
  std::string result(word);
  for (char& letter : result) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  return result;
}

template <class Enum>
Enum parse_keyword(const Lines& lines, std::size_t word, const char* what,
                   std::span<const std::string_view> names) {
  std::string keyword = lower_case(lines.words()[word]);
  if (keyword == "double") keyword = "real";
  const auto found = std::ranges::find(names, keyword);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  lines.fail("the {} is {}, but must be one of: {}", what, lines.quoted(word),
             fmt::format("{}", fmt::join(names, ", ")));
}

Header read_banner(const InputFile& file, Lines& lines) {
  const std::string first = lines.next() ? lower_case(lines.words()[0]) : "";
  // A banner that went through printf has lost one of its percent signs.
  if (first != "%%matrixmarket" && first != "%matrixmarket") {
    file.fail_format("Matrix Market", "line 1 must begin with %%MatrixMarket");
  }
  if (lines.words().size() != 5 || lower_case(lines.words()[1]) != "matrix") {
    lines.fail(
        "the banner must name a matrix, a format, a field and a symmetry, as in "
        "'%%MatrixMarket matrix coordinate real general'");
  }
  const Header header{parse_keyword<Format>(lines, 2, "format", format_names),
                      parse_keyword<Field>(lines, 3, "field", field_names),
                      parse_keyword<Symmetry>(lines, 4, "symmetry", symmetry_names)};
  if (header.field == Field::pattern) {
    if (header.format == Format::array) lines.fail("a pattern cannot be an array");
    if (header.symmetry == Symmetry::skew_symmetric)
      lines.fail("a pattern cannot be skew-symmetric");
  }
  return header;
}

void read_sizes(Lines& lines, Header& header) {
  const bool is_array = header.format == Format::array;
  const char* expected = is_array ? "rows and columns" : "rows, columns and entries";
  if (!lines.next_data()) lines.fail("the file ends before the numbers of {}", expected);
  if (lines.words().size() != (is_array ? 2 : 3)) {
    lines.fail("expected the numbers of {}, as the format is {}, but the line has {} words",
               expected, name_of(header.format), lines.words().size());
  }
  const int64_t rows = header.rows = lines.parse<int64_t>(0, "the number of rows");
  const int64_t columns = header.columns = lines.parse<int64_t>(1, "the number of columns");
  if (std::min(rows, columns) < 0 || std::max(rows, columns) > INT32_MAX) {
    lines.fail("the matrix is {} by {}, but its sizes must be in [0, 2^31)", rows, columns);
  }
  if (header.symmetry != Symmetry::general && rows != columns) {
    lines.fail("the matrix is {} by {}, but a {} one must be square", rows, columns,
               name_of(header.symmetry));
  }
  if (!is_array) {
    header.entries = lines.parse<int64_t>(2, "the number of entries");
    if (header.entries < 0)
      lines.fail("the number of entries is {}, which is negative", header.entries);
  } else if (header.symmetry == Symmetry::general) {
    header.entries = rows * columns;
  } else {
    const int64_t side = rows - header.first_listed_row(0);
    header.entries = side * (side + 1) / 2;
  }
}

template <class T>
class EntryReader {
 public:
  EntryReader(const InputFile& file, Lines& lines, const Header& header)
      : file_(file), lines_(lines), header_(header) {}

  CsrMatrix read() {
    const int64_t sizes_line = lines_.number();
    Position next_in_array{header_.first_listed_row(0), 0};
    for (int64_t entry = 0; entry < header_.entries; ++entry) {
      if (!lines_.next_data()) {
        lines_.fail("the file ends after {} entries, but line {} calls for {}", entry, sizes_line,
                    header_.entries);
      }
      check_word_count();
      const Position at = is_array() ? step_down(next_in_array) : parse_position();
      add(at, parse_value());
    }
    if (lines_.next_data()) {
      lines_.fail("there is more after the {} entries that line {} calls for", header_.entries,
                  sizes_line);
    }
    check_one_of_each_pair();

    // Each vector is freed as soon as it has been copied.
    const Tensor indices = tensor(std::exchange(indices_, {}), {values_.size(), 2});
    const Tensor values = tensor(std::exchange(values_, {}));
    const CsrMatrix matrix = csr_from_coo(indices, values, {header_.rows, header_.columns});
    return header_.field == Field::pattern ? matrix.with_values(ones_like(matrix.values()))
                                           : matrix;
  }

 private:
  using Position = std::pair<int64_t, int64_t>;
  static constexpr bool is_complex = std::same_as<T, std::complex<double>>;

  bool is_array() const { return header_.format == Format::array; }
  std::size_t index_words() const { return is_array() ? 0 : 2; }

  void check_word_count() const {
    const std::size_t value_words = header_.field == Field::pattern ? 0 : 1 + is_complex;
    if (lines_.words().size() != index_words() + value_words) {
      lines_.fail("the banner says '{} {}', so an entry has {} on its line, but this has {}",
                  name_of(header_.format), name_of(header_.field),
                  index_words() + value_words == 1
                      ? "one number"
                      : fmt::format("{} numbers", index_words() + value_words),
                  lines_.words().size());
    }
  }

  /// Returns `at`, and moves it on to the next element that an array lists.
  Position step_down(Position& at) const {
    const auto [row, column] = at;
    at = row + 1 < header_.rows ? Position(row + 1, column)
                                : Position(header_.first_listed_row(column + 1), column + 1);
    return {row, column};
  }

  Position parse_position() const {
    const auto index = [&](std::size_t word, const char* what, int64_t size) {
      const auto value = lines_.parse<int64_t>(word, what);
      if (value < 1 || value > size) {
        lines_.fail("{} is {}, but must be from 1 to {}", what, value, size);
      }
      return value - 1;
    };
    return {index(0, "the row", header_.rows), index(1, "the column", header_.columns)};
  }

  T parse_value() const {
    if constexpr (is_complex) {
      return {lines_.parse<double>(index_words(), "the real part"),
              lines_.parse<double>(index_words() + 1, "the imaginary part")};
    } else {
      return header_.field == Field::pattern ? 1 : lines_.parse<T>(index_words(), "the value");
    }
  }

  void add(Position at, T value) {
    const auto [row, column] = at;
    store(row, column, value);
    if (header_.symmetry == Symmetry::general) return;
    if (row == column) {
      if (header_.symmetry == Symmetry::skew_symmetric && value != T()) {
        lines_.fail("entry ({0}, {0}) is not 0, as the diagonal of a skew-symmetric matrix must be",
                    row + 1);
      }
      return;
    }
    const std::optional<T> image = mirror_image(value, header_.symmetry);
    if (!image) {
      lines_.fail("the matrix is skew-symmetric, but {} cannot hold the negative of {}",
                  dtype_of<T>, lines_.quoted(index_words()));
    }
    store(column, row, *image);
    if (header_.field != Field::pattern && row < column)
      upper_lines_.emplace_back(at, lines_.number());
  }

  void store(int64_t row, int64_t column, T value) {
    indices_.push_back(row);
    indices_.push_back(column);
    values_.push_back(value);
  }

  /// An entry may be listed in either triangle. If it were in both, its value would be doubled.
  void check_one_of_each_pair() {
    std::ranges::sort(upper_lines_);
    for (std::size_t entry = 0; entry < values_.size() && !upper_lines_.empty(); ++entry) {
      const int64_t row = indices_[2 * entry];
      const int64_t column = indices_[2 * entry + 1];
      if (row != column) ++entry;  // Skips the mirror image, which was stored next.
      const Position image(column, row);
      const auto upper = std::ranges::lower_bound(upper_lines_, std::pair(image, int64_t{0}));
      if (upper == upper_lines_.end() || upper->first != image) continue;
      file_.fail(
          "line {0}: entries ({1}, {2}) and ({2}, {1}) are both listed, but in a {3} file each "
          "stands for the two; drop one triangle, or change the banner to 'general'",
          upper->second, column + 1, row + 1, name_of(header_.symmetry));
    }
  }

  const InputFile& file_;
  Lines& lines_;
  const Header& header_;
  // These grow as entries come, so that a false count in the header allocates nothing.
  std::vector<int64_t> indices_;
  std::vector<T> values_;
  std::vector<std::pair<Position, int64_t>> upper_lines_;
};

}  // namespace

CsrMatrix load_matrix_market(const std::string& path, const LoadOptions& options) {
  const InputFile file("load_matrix_market", path);
  Lines lines(file);
  Header header = read_banner(file, lines);
  read_sizes(lines, header);
  const CsrMatrix host = with_value_type(
      header.field, [&]<class T>() { return EntryReader<T>(file, lines, header).read(); });
  return to(host, options.device);
}

}  // namespace spool
