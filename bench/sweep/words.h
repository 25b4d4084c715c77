// The words of a case, as cases.txt describes them.
#pragma once

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include <spool/core/shape.h>

#include "../peer/protocol.h"

namespace bench {

using Words = std::vector<std::string>;

/// Leaves out empty words.
inline Words split(const std::string& text, char separator) {
  Words words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);) {
    if (!word.empty()) words.push_back(word);
  }
  return words;
}

/// 0 if the setting is not given.
inline double number_of(const Setup& setup, const std::string& key) {
  return setup.text(key).empty() ? 0 : std::stod(setup.text(key));
}

inline spool::Shape integers(const std::string& text, char separator) {
  spool::Shape values;
  for (const std::string& word : split(text, separator)) {
    if (word.find_first_not_of("-0123456789") != word.npos) {
      throw std::runtime_error("'" + text + "' is not a list of integers");
    }
    values.push_back(std::stoll(word));
  }
  return values;
}

/// Such as "64x128:const:order10".
struct OperandText {
  explicit OperandText(const std::string& text) : tags(split(text, ':')) {
    shape = integers(tags.at(0), 'x');
    tags.erase(tags.begin());
  }

  /// What follows `name` in the tag that starts with it.
  std::optional<std::string> tag(const std::string& name) const {
    for (const std::string& word : tags) {
      if (word.starts_with(name)) return word.substr(name.size());
    }
    return std::nullopt;
  }

  Words tags;
  spool::Shape shape;
};

}  // namespace bench
