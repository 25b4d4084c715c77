// The elementwise functions of functions-inl.h on scalars, for any device.
#pragma once

#include <cmath>
#include <type_traits>

#include <spool/core/dispatch.h>
#include <spool/core/numbers.h>
#include <spool/ops/elementwise/detail/complex_math.h>
#include <spool/ops/elementwise/detail/special_functions.h>

namespace spool::detail::fn {

using RealNumbers = Join<Floats, Integers>;
using Numbers = Join<RealNumbers, Complexes>;

/// A predicate gives booleans, and any other function the dtype of its arguments.
template <int Arity, class Dtypes, bool IsPredicate = false>
struct Signature {
  static constexpr int arity = Arity;
  static constexpr bool is_predicate = IsPredicate;
  using Domain = Dtypes;
};
template <class Dtypes>
using Unary = Signature<1, Dtypes>;
template <class Dtypes>
using Binary = Signature<2, Dtypes>;
template <class Dtypes>
using Ternary = Signature<3, Dtypes>;
template <class Dtypes>
using Comparison = Signature<2, Dtypes, true>;

template <class... F>
struct List {
  static constexpr int size = sizeof...(F);

  template <class Wanted>
  static constexpr int index_of = [] {
    constexpr bool matches[] = {std::same_as<F, Wanted>...};
    int index = 0;
    while (!matches[index]) ++index;
    return index;
  }();
};

using std::abs, std::ceil, std::copysign, std::erf, std::expm1, std::floor, std::isnan, std::log1p,
    std::rint;

/// `holds ? a : b`, which a vector cannot overload.
template <class A, class B>
SPOOL_HOST_DEVICE auto choose(bool holds, A a, B b) {
  using T = std::common_type_t<A, B>;
  return holds ? T(a) : T(b);
}

template <std::floating_point T>
SPOOL_HOST_DEVICE T normal_distribution(T x) {
  return T(0.5) * std::erfc(x * T(-0.7071067811865476));
}

#include <spool/ops/elementwise/detail/functions-inl.h>

/// F of the first F::arity of the arguments, in the type of its result.
template <class F, class T>
SPOOL_HOST_DEVICE auto evaluate(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) {
  using Result = std::conditional_t<F::is_predicate, bool, T>;
  if constexpr (F::arity == 1) {
    return static_cast<Result>(F::of(a));
  } else if constexpr (F::arity == 2) {
    return static_cast<Result>(F::of(a, b));
  } else {
    return static_cast<Result>(F::of(a, b, c));
  }
}

}  // namespace spool::detail::fn
