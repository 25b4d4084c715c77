#pragma once

#include <spool/core/portable.h>

namespace spool::detail {

/// The first position in [begin, end) whose element is not below `key`, or `end`. Device code
/// cannot call std::lower_bound.
template <class T, class Index, class Key>
SPOOL_HOST_DEVICE Index lower_bound(const T* sorted, Index begin, Index end, Key key) {
  while (begin < end) {
    const Index middle = begin + (end - begin) / 2;
    if (sorted[middle] < key) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

}  // namespace spool::detail
