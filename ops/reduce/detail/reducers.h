// The arithmetic of each Fold, shared by the back ends.
//
// A reducer lifts each Input to a Total, and merges totals in any order and grouping, starting
// from its identity. `result` turns the last total into the value to store.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include <spool/core/dispatch.h>
#include <spool/core/numbers.h>
#include <spool/ops/reduce/detail/kernels.h>

namespace spool::detail {

/// The type in which T is added and multiplied. Integers are unsigned so that they may wrap.
template <class T>
using Wide = std::conditional_t<std::integral<T>, std::uint64_t,
                                std::conditional_t<ComplexNumber<T>, Complex<double>, double>>;

template <class T>
struct SumReducer {
  using Input = T;
  using Total = Wide<T>;
  Total identity = 0;
  double divisor = 1;

  SPOOL_HOST_DEVICE Total lift(T x, std::int64_t /*position*/, double /*center*/) const {
    return convert<Total>(x);
  }
  SPOOL_HOST_DEVICE Total merge(Total a, Total b) const { return a + b; }
  SPOOL_HOST_DEVICE Total result(Total total) const {
    if constexpr (std::integral<T>) {
      return total;
    } else {
      return divisor == 1 ? total : total / divisor;
    }
  }
};

template <class T>
struct SquaresReducer : SumReducer<T> {
  SPOOL_HOST_DEVICE double lift(T x, std::int64_t /*position*/, double center) const {
    const double deviation = convert<double>(x) - center;
    return deviation * deviation;
  }
};

template <class T>
struct ProdReducer {
  using Input = T;
  using Total = Wide<T>;
  Total identity = 1;

  SPOOL_HOST_DEVICE Total lift(T x, std::int64_t /*position*/, double /*center*/) const {
    return convert<Total>(x);
  }
  SPOOL_HOST_DEVICE Total merge(Total a, Total b) const { return a * b; }
  SPOOL_HOST_DEVICE Total result(Total total) const { return total; }
};

template <class T>
SPOOL_HOST_DEVICE bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <class T>
struct ExtremeReducer {
  using Input = T;
  using Total = Compute<T>;
  Total identity;
  bool largest;

  explicit ExtremeReducer(bool finds_largest) : largest(finds_largest) {
    using Limits = std::numeric_limits<Total>;
    if constexpr (Limits::has_infinity) {
      identity = largest ? -Limits::infinity() : Limits::infinity();
    } else {
      identity = largest ? Limits::min() : Limits::max();
    }
  }

  /// A NaN beats any number.
  SPOOL_HOST_DEVICE bool beats(Total a, Total b) const {
    return !(largest ? a <= b : a >= b) && !is_nan(b);
  }
  SPOOL_HOST_DEVICE Total lift(T x, std::int64_t /*position*/, double /*center*/) const {
    return x;
  }
  SPOOL_HOST_DEVICE Total merge(Total a, Total b) const { return beats(b, a) ? b : a; }
  SPOOL_HOST_DEVICE Total result(Total total) const { return total; }
};

template <class T>
struct Candidate {
  T value;
  std::int64_t position;
};

template <class T>
struct PositionReducer {
  using Input = T;
  using Total = Candidate<Compute<T>>;
  ExtremeReducer<T> order;
  Total identity;

  explicit PositionReducer(bool largest) : order(largest), identity{order.identity, INT64_MAX} {}

  SPOOL_HOST_DEVICE Total lift(T x, std::int64_t position, double /*center*/) const {
    return {x, position};
  }
  SPOOL_HOST_DEVICE Total merge(Total a, Total b) const {
    if (order.beats(a.value, b.value)) return a;
    return order.beats(b.value, a.value) || b.position < a.position ? b : a;
  }
  SPOOL_HOST_DEVICE std::int64_t result(Total total) const { return total.position; }
};

/// Where the results go: to elements of the input's type, or of the widest of its kind.
struct Results {
  void* data;
  bool is_wide;

  Results(Fold fold, const Tensor& out, const Tensor& x)
      : data(out.raw_data()), is_wide(finds_position(fold) || out.dtype() != x.dtype()) {}

  template <class Reducer>
  SPOOL_HOST_DEVICE void set(std::int64_t index, const Reducer& reducer,
                             typename Reducer::Total total) const {
    using T = typename Reducer::Input;
    const auto value = reducer.result(total);
    using Widest = Wide<std::remove_const_t<decltype(value)>>;
    if (is_wide) {
      static_cast<Widest*>(data)[index] = convert<Widest>(value);
    } else {
      static_cast<T*>(data)[index] = convert<T>(value);
    }
  }
};

/// Calls `body(reducer)`. FloatTypes are the floats that the back end reads; booleans are bytes.
template <class FloatTypes, class Body>
void dispatch_reducer(const FoldTask& task, DType dtype, const Body& body) {
  using Summable = Join<FloatTypes, Types<std::int64_t, std::uint8_t>>;
  using Ordered = Join<Summable, Types<std::uint64_t>>;
  using Multipliable = Join<NativeFloats, Types<std::int64_t, Complex<double>>>;
  if (dtype == DType::boolean) dtype = DType::uint8;
  const bool largest = task.fold == Fold::max || task.fold == Fold::argmax;
  switch (task.fold) {
    case Fold::sum:
      return dispatch<Summable>(dtype, [&]<class T>() { body(SumReducer<T>{0, task.divisor}); });
    case Fold::squares:
      return dispatch<FloatTypes>(dtype,
                                  [&]<class T>() { body(SquaresReducer<T>{{0, task.divisor}}); });
    case Fold::prod:
      return dispatch<Multipliable>(dtype, [&]<class T>() { body(ProdReducer<T>{}); });
    case Fold::max:
    case Fold::min:
      return dispatch<Ordered>(dtype, [&]<class T>() { body(ExtremeReducer<T>(largest)); });
    case Fold::argmax:
    case Fold::argmin:
      return dispatch<Ordered>(dtype, [&]<class T>() { body(PositionReducer<T>(largest)); });
  }
}

}  // namespace spool::detail
