// Element types as kernels see them on any device, and the conversions between them.
#pragma once

#include <cstdint>
#include <type_traits>

#include <spool/core/dtype.h>
#include <spool/core/portable.h>
#include <spool/core/scalar.h>

namespace spool::detail {

/// Laid out like std::complex, and usable in device code.
template <class T>
struct Complex {
  using value_type = T;
  T re;
  T im;

  Complex() = default;
  SPOOL_HOST_DEVICE constexpr Complex(T real_part, T imag_part = 0)
      : re(real_part), im(imag_part) {}
  SPOOL_HOST_DEVICE constexpr T real() const { return re; }
  SPOOL_HOST_DEVICE constexpr T imag() const { return im; }

  SPOOL_HOST_DEVICE friend bool operator==(Complex a, Complex b) {
    return a.re == b.re && a.im == b.im;
  }
  SPOOL_HOST_DEVICE friend Complex operator-(Complex a) { return {-a.re, -a.im}; }
  SPOOL_HOST_DEVICE friend Complex operator+(Complex a, Complex b) {
    return {a.re + b.re, a.im + b.im};
  }
  SPOOL_HOST_DEVICE friend Complex operator-(Complex a, Complex b) {
    return {a.re - b.re, a.im - b.im};
  }
  SPOOL_HOST_DEVICE friend Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  /// Smith's method, which never squares the divisor and so cannot overflow early.
  SPOOL_HOST_DEVICE friend Complex operator/(Complex a, Complex b) {
    if (b.im == 0) return {a.re / b.re, a.im / b.re};
    if ((b.re < 0 ? -b.re : b.re) >= (b.im < 0 ? -b.im : b.im)) {
      const T ratio = b.im / b.re;
      const T scale = b.re + b.im * ratio;
      return {(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
    }
    const T ratio = b.re / b.im;
    const T scale = b.re * ratio + b.im;
    return {(a.re * ratio + a.im) / scale, (a.im * ratio - a.re) / scale};
  }
  SPOOL_HOST_DEVICE Complex& operator+=(Complex other) { return *this = *this + other; }
};

template <class T>
concept HalfPrecision = std::same_as<T, Float16> || std::same_as<T, BFloat16>;

constexpr bool is_half(DType dtype) { return compute_dtype(dtype) != dtype; }

/// The C++ counterpart of compute_dtype.
template <class T>
using Compute = std::conditional_t<HalfPrecision<T>, float, T>;

/// The one definition of a cast. Complex to real drops the imaginary part; anything to bool tests
/// for zero; floating to integer truncates, wraps like the integer, and takes NaN to 0.
template <class To, class From>
SPOOL_HOST_DEVICE To convert(From value) {
  if constexpr (std::same_as<To, From>) {
    return value;
  } else if constexpr (HalfPrecision<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::same_as<To, bool>) {
    return !(value == From(0));
  } else if constexpr (ComplexNumber<To> && ComplexNumber<From>) {
    return To(value.re, value.im);
  } else if constexpr (ComplexNumber<From>) {
    return convert<To>(value.re);
  } else if constexpr (ComplexNumber<To>) {
    return To(static_cast<typename To::value_type>(value));
  } else if constexpr (HalfPrecision<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::integral<To> && std::floating_point<From>) {
    // Out of range, a plain cast is undefined, and the devices would disagree.
    if (value >= From(0x1p64)) return static_cast<To>(UINT64_MAX);
    if (value >= From(0x1p63)) return static_cast<To>(static_cast<std::uint64_t>(value));
    if (value >= From(-0x1p63)) return static_cast<To>(static_cast<std::int64_t>(value));
    return static_cast<To>(value < 0 ? INT64_MIN : 0);
  } else {
    return static_cast<To>(value);
  }
}

/// A Scalar as an element of type T.
template <class T>
T scalar_as(const Scalar& value) {
  if (std::integral<T> && !is_differentiable(value.dtype())) return convert<T>(value.integer());
  return convert<T>(Complex<double>(value.real(), value.imag()));
}

}  // namespace spool::detail
