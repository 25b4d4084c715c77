#include <spool/io/matrix_market/lines.h>

#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include <spool/core/raw.h>

namespace spool::detail::matrix_market {
namespace {

bool is_space(char letter) { return letter == ' ' || letter == '\t'; }
bool ends_line(char letter) { return letter == '\n' || letter == '\r'; }

/// Goes up to the first letter that may end a word, which only % and those below it can, or to the
/// last few before `end`. It tests eight at a time, since a word's length is hard to predict.
const char* skip_plain_letters(const char* at, const char* end) {
  constexpr std::uint64_t each_byte = 0x0101010101010101;
  for (; end - at >= 8; at += 8) {
    std::uint64_t letters = 0;
    std::memcpy(&letters, at, 8);
    const std::uint64_t borrows = (letters - each_byte * ('%' + 1)) & ~letters & each_byte * 0x80;
    if (borrows != 0) return at + std::countr_zero(borrows) / 8;
  }
  return at;
}

/// The number that is the whole of `word`.
template <class T>
std::optional<T> read_plain(std::string_view word) {
  // Most words are indices, which are too short to overflow.
  if (std::integral<T> && word.size() <= std::numeric_limits<std::int64_t>::digits10) {
    std::int64_t sum = 0;
    const char* at = word.begin();
    for (; at != word.end() && *at >= '0' && *at <= '9'; ++at) sum = 10 * sum + (*at - '0');
    if (at == word.end()) return static_cast<T>(sum);
  }
  if (word.starts_with('+') && !word.starts_with("+-")) word.remove_prefix(1);
  T value{};
  const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
  return error == std::errc() && end == word.end() ? std::optional(value) : std::nullopt;
}

/// Fortran may write an exponent with a D, and one of three digits with no letter: 0.25-100.
std::string with_c_exponent(std::string word) {
  const std::size_t sign = word.find_last_of("+-");
  if (const std::size_t letter = word.find_first_of("dD"); letter != std::string::npos) {
    word[letter] = 'e';
  } else if (word.find_first_of("eE") == std::string::npos && sign != std::string::npos &&
             word.find('.') < sign && word.size() == sign + 4) {
    word.insert(sign, 1, 'e');
  }
  return word;
}

}  // namespace

Lines::Lines(const InputFile& file)
    : file_(file), bytes_(allocate({file.size()}, DType::uint8, Device::cpu())) {
  auto* const text = static_cast<char*>(bytes_.raw_data());
  file.read(0, text, file.size());
  rest_ = {text, static_cast<std::size_t>(file.size())};
  constexpr std::string_view no_break_space = "\xC2\xA0";  // As in text copied from a web page.
  for (std::size_t at = 0; (at = rest_.find(no_break_space, at)) != std::string::npos;) {
    text[at] = text[at + 1] = ' ';
  }
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (rest_.starts_with(byte_order_mark)) rest_.remove_prefix(byte_order_mark.size());
}

std::vector<Lines> Lines::split(std::int64_t parts) const {
  std::vector<Lines> runs;
  for (std::string_view rest = rest_; !rest.empty(); --parts) {
    const std::string_view run = rest.substr(0, rest.find_first_of("\r\n", rest.size() / parts));
    runs.emplace_back(*this).rest_ = run;
    rest.remove_prefix(run.size());
  }
  return runs;
}

bool Lines::advance(bool skips_comments) {
  const char* at = rest_.data();
  const char* const end = at + rest_.size();
  const auto has_more = [&] { return at != end && !ends_line(*at); };
  const auto is_comment = [&] { return skips_comments && *at == '%'; };
  for (words_.clear(); words_.empty() && at != end; ++number_) {
    while (has_more() && !is_comment()) {
      const char* start = at;
      at = skip_plain_letters(at, end);
      while (has_more() && !is_comment() && !is_space(*at)) ++at;
      if (at == start) {
        ++at;
      } else {
        words_.emplace_back(start, at);
      }
    }
    while (has_more()) ++at;
    if (at != end && *at == '\r') ++at;
    if (at != end && *at == '\n') ++at;
  }
  rest_ = {at, end};
  return !words_.empty();
}

template <class T>
T Lines::parse(std::size_t word, std::string_view what) const {
  if (const auto plain = read_plain<T>(words_[word])) return *plain;
  const std::string respelled = with_c_exponent(std::string(words_[word]));
  if constexpr (std::floating_point<T>) {
    if (const auto value = read_plain<T>(respelled)) return *value;
  }
  // A long double holds every 64-bit integer, and numbers too small or large for a double.
  const auto wide = read_plain<long double>(respelled);
  if (!wide) fail("{} is {}, which is not a number", what, quoted(word));
  if (std::integral<T> && *wide != std::trunc(*wide)) {
    fail("{} is {}, which is not an integer", what, quoted(word));
  }
  if (*wide < std::numeric_limits<T>::lowest() || *wide > std::numeric_limits<T>::max()) {
    fail("{} is {}, which {} cannot hold", what, quoted(word), dtype_of<T>);
  }
  return static_cast<T>(*wide);
}

template double Lines::parse(std::size_t, std::string_view) const;
template std::int64_t Lines::parse(std::size_t, std::string_view) const;
template std::uint64_t Lines::parse(std::size_t, std::string_view) const;

std::string Lines::quoted(std::size_t word) const {
  constexpr std::size_t most_shown = 40;
  std::string text = "'";
  for (const char letter : words_[word].substr(0, most_shown)) {
    const bool is_visible = letter > ' ' && letter <= '~';
    text += is_visible ? std::string(1, letter)
                       : fmt::format("\\x{:02x}", static_cast<std::uint8_t>(letter));
  }
  return text + (words_[word].size() > most_shown ? "...'" : "'");
}

}  // namespace spool::detail::matrix_market
