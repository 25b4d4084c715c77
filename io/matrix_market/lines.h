// A text file as lines of words, and words as numbers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <spool/io/file.h>

namespace spool::detail::matrix_market {

class Lines {
 public:
  explicit Lines(const InputFile& file);

  /// The lines that are still to come, as at most `parts` runs of about equal length. Their line
  /// numbers mean nothing.
  std::vector<Lines> split(std::int64_t parts) const;
  std::int64_t remaining_bytes() const { return std::ssize(rest_); }

  /// Moves to the next line that is not blank, unless there is none.
  bool next() { return advance(false); }
  /// The same, but all from a % to the end of its line counts as blank.
  bool next_data() { return advance(true); }

  const std::vector<std::string_view>& words() const { return words_; }
  /// Counted from 1. At the end it is that of the last line.
  std::int64_t number() const { return number_; }

  /// A word as a double, an int64 or a uint64, spelled as C or Fortran would. An integer may be
  /// spelled as a real. `what` names the word in an error message.
  template <class T>
  T parse(std::size_t word, std::string_view what) const;

  /// A word in quotes, cut short if it is long.
  std::string quoted(std::size_t word) const;
  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... args) const {
    file_.fail("line {}: {}", number_, fmt::format(format, args...));
  }

 private:
  bool advance(bool skips_comments);

  const InputFile& file_;
  Tensor bytes_;  ///< The whole file.
  std::string_view rest_;
  std::int64_t number_ = 0;
  std::vector<std::string_view> words_;
};

}  // namespace spool::detail::matrix_market
