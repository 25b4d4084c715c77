// From a DType at run time to a C++ type at compile time:
//
//   dispatch<Floats>(x.dtype(), [&]<class T>() { kernel(x.data<T>()); });
#pragma once

#include <cstdint>

#include <spool/core/dtype.h>
#include <spool/core/numbers.h>

namespace spool::detail {

inline constexpr int dtype_count = static_cast<int>(DType::complex128) + 1;

template <class... T>
struct Types {
  template <class... U>
  constexpr Types<T..., U...> operator+(Types<U...> /*more*/) const {
    return {};
  }
  static constexpr bool contains(DType dtype) { return ((dtype_of<T> == dtype) || ...); }
};

template <class... Lists>
using Join = decltype((Lists{} + ...));

using NativeFloats = Types<float, double>;
using Floats = Join<NativeFloats, Types<Float16, BFloat16>>;
using Complexes = Types<Complex<float>, Complex<double>>;
using Integers =
    Types<std::int64_t, std::int32_t, std::int16_t, std::uint8_t, std::uint32_t, std::uint64_t>;
using Differentiables = Join<Floats, Complexes>;
using Reals = Join<Floats, Integers, Types<bool>>;
using AllTypes = Join<Reals, Complexes>;

/// Ops check dtypes before a kernel runs, so reaching this is a bug in spool.
[[noreturn]] void throw_no_kernel(DType dtype);

/// Calls `body.operator()<T>()` for the T in List whose dtype is `dtype`.
template <class List, class Body>
void dispatch(DType dtype, Body&& body) {
  [&]<class... T>(Types<T...>) {
    const bool found = ((dtype == dtype_of<T> && (body.template operator()<T>(), true)) || ...);
    if (!found) throw_no_kernel(dtype);
  }(List{});
}

/// One type for each element size, for kernels that move data without reading it.
template <class Body>
void dispatch_size(DType dtype, Body&& body) {
  switch (size_of(dtype)) {
    case 1: return body.template operator()<std::uint8_t>();
    case 2: return body.template operator()<std::int16_t>();
    case 4: return body.template operator()<std::uint32_t>();
    case 8: return body.template operator()<std::uint64_t>();
    default: return body.template operator()<Complex<double>>();
  }
}

}  // namespace spool::detail
