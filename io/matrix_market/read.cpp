#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/raw.h>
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

using Position = std::pair<int64_t, int64_t>;

/// The entries on some of a file's lines. The lists grow as entries come, so that a false count in
/// the header allocates nothing.
template <class T>
struct Entries {
  int64_t listed = 0;
  /// These two have a listed entry's mirror image right after it.
  std::vector<std::int32_t> indices;
  std::vector<T> values;
  /// In a file with a symmetry, the entries above the diagonal and their lines.
  std::vector<std::pair<Position, int64_t>> upper_lines;
};

template <class T>
class EntryReader {
 public:
  EntryReader(Lines lines, const Header& header) : lines_(std::move(lines)), header_(header) {}

  /// Unless `is_whole`, the lines are a run of those in a coordinate file, and may hold fewer
  /// entries than the header calls for.
  Entries<T> read(bool is_whole) && {
    const int64_t sizes_line = lines_.number();
    Position next_in_array{header_.first_listed_row(0), 0};
    for (; lines_.next_data(); ++entries_.listed) {
      if (entries_.listed == header_.entries) {
        lines_.fail("there is more after the {} entries that line {} calls for", header_.entries,
                    sizes_line);
      }
      check_word_count();
      const Position at = is_array() ? step_down(next_in_array) : parse_position();
      add(at, parse_value());
    }
    if (is_whole && entries_.listed < header_.entries) {
      lines_.fail("the file ends after {} entries, but line {} calls for {}", entries_.listed,
                  sizes_line, header_.entries);
    }
    return std::move(entries_);
  }

 private:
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
      entries_.upper_lines.emplace_back(at, lines_.number());
  }

  void store(int64_t row, int64_t column, T value) {
    entries_.indices.push_back(static_cast<std::int32_t>(row));
    entries_.indices.push_back(static_cast<std::int32_t>(column));
    entries_.values.push_back(value);
  }

  Lines lines_;
  const Header& header_;
  Entries<T> entries_;
};

/// An entry may be listed in either triangle. If it were in both, its value would be doubled.
template <class T>
void check_one_of_each_pair(const InputFile& file, const Header& header,
                            const std::vector<Entries<T>>& parts) {
  std::vector<std::pair<Position, int64_t>> upper_lines;
  for (const Entries<T>& part : parts) {
    upper_lines.insert(upper_lines.end(), part.upper_lines.begin(), part.upper_lines.end());
  }
  if (upper_lines.empty()) return;
  std::ranges::sort(upper_lines);
  for (const Entries<T>& part : parts) {
    for (std::size_t entry = 0; entry < part.values.size(); ++entry) {
      const int64_t row = part.indices[2 * entry];
      const int64_t column = part.indices[2 * entry + 1];
      if (row != column) ++entry;  // Skips the mirror image.
      const Position image(column, row);
      const auto upper = std::ranges::lower_bound(upper_lines, std::pair(image, int64_t{0}));
      if (upper == upper_lines.end() || upper->first != image) continue;
      file.fail(
          "line {0}: entries ({1}, {2}) and ({2}, {1}) are both listed, but in a {3} file each "
          "stands for the two; drop one triangle, or change the banner to 'general'",
          upper->second, column + 1, row + 1, name_of(header.symmetry));
    }
  }
}

/// The entries, read by several threads. Empty if the file does not suit that, or has any fault,
/// whose line only a reading from the start can name.
template <class T>
std::vector<Entries<T>> read_in_parallel(const InputFile& file, const Lines& lines,
                                         const Header& header) try {
  const int64_t threads = detail::threads_for(lines.remaining_bytes());
  if (threads == 1 || header.format == Format::array) return {};
  const std::vector<Lines> runs = lines.split(threads);
  std::vector<Entries<T>> parts(runs.size());
  detail::parallel_for_each(std::ssize(runs), detail::work_per_thread, [&](int64_t i) {
    parts[i] = EntryReader<T>(runs[i], header).read(/*is_whole=*/false);
  });
  int64_t listed = 0;
  for (const Entries<T>& part : parts) listed += part.listed;
  if (listed != header.entries) return {};
  check_one_of_each_pair(file, header, parts);
  return parts;
} catch (const FileError&) {
  return {};
}

template <class T>
CsrMatrix read_matrix(const InputFile& file, const Lines& lines, const Header& header) {
  std::vector<Entries<T>> parts = read_in_parallel<T>(file, lines, header);
  if (parts.empty()) {
    parts.push_back(EntryReader<T>(lines, header).read(/*is_whole=*/true));
    check_one_of_each_pair(file, header, parts);
  }
  std::vector<int64_t> starts = {0};
  for (const Entries<T>& part : parts) starts.push_back(starts.back() + std::ssize(part.values));
  const Tensor indices = detail::allocate({starts.back(), 2}, DType::int64, Device::cpu());
  const Tensor values = detail::allocate({starts.back()}, dtype_of<T>, Device::cpu());
  detail::parallel_for_each(std::ssize(parts), detail::work_per_thread, [&](int64_t i) {
    const Entries<T> part = std::move(parts[i]);  // It is freed as soon as it has been copied.
    std::ranges::copy(part.indices, indices.data<int64_t>() + 2 * starts[i]);
    std::ranges::copy(part.values, values.data<T>() + starts[i]);
  });
  const CsrMatrix matrix = csr_from_coo(indices, values, {header.rows, header.columns});
  return header.field == Field::pattern ? matrix.with_values(ones_like(matrix.values())) : matrix;
}

}  // namespace

CsrMatrix load_matrix_market(const std::string& path, const LoadOptions& options) {
  const InputFile file("load_matrix_market", path);
  Lines lines(file);
  Header header = read_banner(file, lines);
  read_sizes(lines, header);
  const CsrMatrix host =
      with_value_type(header.field, [&]<class T>() { return read_matrix<T>(file, lines, header); });
  return to(host, options.device);
}

}  // namespace spool
