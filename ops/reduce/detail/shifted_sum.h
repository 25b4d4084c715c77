// How both back ends join the parts of a long slice of logsumexp.
#pragma once

#include <cmath>
#include <limits>

#include <spool/core/portable.h>

namespace spool::detail {

/// A sum of exponentials, as exp(shift) (1 + excess). The shift is finite.
struct ShiftedSum {
  double shift;
  double excess;

  /// The sum of no terms of type T.
  template <class T>
  SPOOL_HOST_DEVICE static ShiftedSum none() {
    return {std::numeric_limits<T>::lowest(), -1};
  }

  SPOOL_HOST_DEVICE friend ShiftedSum operator+(ShiftedSum a, ShiftedSum b) {
    if (a.shift == b.shift) return {a.shift, a.excess + b.excess + 1};
    const ShiftedSum high = a.shift > b.shift ? a : b;
    const ShiftedSum low = a.shift > b.shift ? b : a;
    return {high.shift, high.excess + (1 + low.excess) * std::exp(low.shift - high.shift)};
  }
};

}  // namespace spool::detail
