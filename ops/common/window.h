// What pooling and convolution share: how a window slides over 1 to 3 spatial axes.
#pragma once

#include <cstdint>

#include <spool/core/shape.h>

namespace spool {

enum class Layout : std::uint8_t {
  channels_first,  ///< [N, C, spatial...]
  channels_last,   ///< [N, spatial..., C]
};

/// The cells added around each spatial axis. An integer or a list pads both ends alike.
class Padding {
 public:
  /// None.
  static Padding valid() { return {}; }
  /// As much as makes the output ceil(size / stride) long. An odd cell goes at the end.
  static Padding same() {
    Padding padding;
    padding.is_same_ = true;
    return padding;
  }
  static Padding uneven(Ints before, Ints after) {
    Padding padding;
    padding.before_ = std::move(before);
    padding.after_ = std::move(after);
    return padding;
  }

  Padding() = default;
  template <std::integral T>
  Padding(T cells) : before_(cells), after_(cells) {}
  Padding(std::initializer_list<Int> cells) : before_(cells), after_(cells) {}
  template <class Range>
    requires std::integral<typename Range::value_type>
  Padding(const Range& cells) : before_(Shape(cells)), after_(before_) {}

  bool is_same() const { return is_same_; }
  const Ints& before() const { return before_; }
  const Ints& after() const { return after_; }

 private:
  Ints before_ = 0;
  Ints after_ = 0;
  bool is_same_ = false;
};

}  // namespace spool
