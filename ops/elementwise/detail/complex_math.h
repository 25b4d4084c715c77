// <cmath>'s functions, overloaded for Complex on any device.
#pragma once

#include <cmath>

#include <spool/core/numbers.h>

namespace spool::detail::fn {

using std::cos, std::exp, std::log, std::pow, std::sin, std::sqrt, std::tanh;

/// A product in which 0 times infinity is 0, so that real arguments stay real.
template <class T>
SPOOL_HOST_DEVICE T scaled(T factor, T size) {
  return factor == 0 ? factor : factor * size;
}

template <class T>
SPOOL_HOST_DEVICE Complex<T> exp(Complex<T> z) {
  if (z.im == 0) return {exp(z.re), z.im};
  // In two halves, since exp(re) may overflow where its product with the cosine does not.
  const T root = exp(z.re / 2);
  if (root == 0) return {0, 0};
  return {root * cos(z.im) * root, root * sin(z.im) * root};
}

template <class T>
SPOOL_HOST_DEVICE Complex<T> log(Complex<T> z) {
  const T large = std::fmax(std::abs(z.re), std::abs(z.im));
  const T angle = std::atan2(z.im, z.re);
  if (large > 2) return {log(std::hypot(z.re / 2, z.im / 2)) + T(0.6931471805599453), angle};
  if (large < T(0.5) || std::isnan(angle)) return {log(std::hypot(z.re, z.im)), angle};
  // Near the unit circle, rounding the modulus would lose the digits of its logarithm.
  const T small = std::fmin(std::abs(z.re), std::abs(z.im));
  return {std::log1p((large - 1) * (large + 1) + small * small) / 2, angle};
}

template <class T>
SPOOL_HOST_DEVICE Complex<T> sqrt(Complex<T> z) {
  if (std::isinf(z.im)) return {std::abs(z.im), z.im};
  if (z.re == 0 && z.im == 0) return {0, z.im};
  // The scale keeps the sum from overflowing, and subnormal parts from losing digits.
  const T scale = std::abs(z.re) > 1 || std::abs(z.im) > 1 ? T(0.5) : T(0x1p30);
  const T re = z.re * scale * scale;
  const T large = sqrt((std::abs(re) + std::hypot(re, z.im * scale * scale)) / 2) / scale;
  const T small = std::abs(z.im) / (2 * large);
  return {z.re < 0 ? small : large, std::copysign(z.re < 0 ? large : small, z.im)};
}

template <class T>
SPOOL_HOST_DEVICE Complex<T> sin(Complex<T> z) {
  return {scaled(sin(z.re), std::cosh(z.im)), scaled(std::sinh(z.im), cos(z.re))};
}

template <class T>
SPOOL_HOST_DEVICE Complex<T> cos(Complex<T> z) {
  return {cos(z.re) * std::cosh(z.im), -scaled(sin(z.re), std::sinh(z.im))};
}

/// Kahan's form (1987), which does not cancel near the poles.
template <class T>
SPOOL_HOST_DEVICE Complex<T> tanh(Complex<T> z) {
  const T slope = std::tan(z.im);
  const T growth = 1 + slope * slope;
  if (std::abs(z.re) > 20) {
    return {std::copysign(T(1), z.re), 4 * slope / growth * exp(-2 * std::abs(z.re))};
  }
  const T sinh = std::sinh(z.re);
  const T divisor = 1 + growth * sinh * sinh;
  return {growth * sqrt(1 + sinh * sinh) * sinh / divisor, slope / divisor};
}

template <class T>
SPOOL_HOST_DEVICE Complex<T> pow(Complex<T> base, Complex<T> exponent) {
  if (exponent == Complex<T>(0)) return 1;
  if (base == Complex<T>(0) && exponent.re > 0) return 0;
  return exp(exponent * log(base));
}

}  // namespace spool::detail::fn
