// Special functions of one double, for any device.
//
// lgamma and erfc are the C library's and CUDA's. The others are in neither, or only in CUDA's, and
// Boost.Math runs on a GPU only from a later release than the distributions have.
#pragma once

#include <cmath>

#include <spool/core/portable.h>

namespace spool::detail::special {

inline constexpr double pi = 3.141592653589793;
inline constexpr double root_half = 0.7071067811865476;
inline constexpr double half_root_pi = 0.886226925452758;
inline constexpr double log_root_two_pi = 0.9189385332046728;

inline constexpr int highest_polygamma_order = 170;
inline constexpr int highest_log_ndtr_order = 32;

SPOOL_HOST_DEVICE inline bool is_order(double order, int highest) {
  return order >= 0 && order <= highest && order == std::floor(order);
}

SPOOL_HOST_DEVICE inline double log_gamma(double x) {
#ifdef __CUDA_ARCH__
  return ::lgamma(x);
#else
  int sign = 0;  // std::lgamma writes it to a global.
  return ::lgamma_r(x, &sign);
#endif
}

/// The Euler-Maclaurin terms of Hurwitz's zeta function of order s, as a polynomial in 1 / x^2 with
/// no constant term. They give all the digits of a double from x = s + 11 on.
struct BernoulliSeries {
  static constexpr int terms = 10;

  /// Term k is B_2k / (2k)! * s (s + 1) ... (s + 2k - 2).
  SPOOL_HOST_DEVICE constexpr explicit BernoulliSeries(double s) {
    double rising = s;
    for (double& coefficient : coefficients) {
      coefficient *= rising;
      rising *= (s + 1) * (s + 2);
      s += 2;
    }
  }

  SPOOL_HOST_DEVICE double at(double x) const {
    const double inverse_square = 1 / (x * x);
    double sum = 0;
    for (int k = terms - 1; k >= 0; --k) sum = (sum + coefficients[k]) * inverse_square;
    return sum;
  }

  double coefficients[terms] = {1.0 / 12,
                                -1.0 / 720,
                                1.0 / 30240,
                                -1.0 / 1209600,
                                1.0 / 47900160,
                                -691.0 / 1307674368000,
                                1.0 / 74724249600,
                                -3617.0 / 10670622842880000.0,
                                43867.0 / 5109094217170944000.0,
                                -174611.0 / 802857662698291200000.0};
};

SPOOL_HOST_DEVICE inline double digamma(double x) {
  if (x == 0) return -1 / x;
  double sum = 0;
  if (x < 0) {
    const double fraction = x - std::rint(x);
    if (fraction == 0) return NAN;
    sum = std::abs(fraction) == 0.5 ? 0 : -pi / std::tan(pi * fraction);
    x = 1 - x;
  }
  while (x < 12) sum -= 1 / x++;
  return sum + (std::log(x) - 0.5 / x - BernoulliSeries(1).at(x));
}

/// n! times Hurwitz's zeta(n + 1, x), for n >= 1 and x > 0. Terms are relative to the first, so
/// that nothing overflows unless the result does.
SPOOL_HOST_DEVICE inline double scaled_zeta(int n, double x) {
  if (std::isinf(x)) return 0;
  const auto relative_term = [&](double at) {
    double power = 1;
    double base = x / at;
    for (int exponent = n + 1; exponent > 0; exponent /= 2, base *= base) {
      if (exponent % 2 == 1) power *= base;
    }
    return power;
  };
  double sum = 0;
  double at = x;
  while (at < n + 12) sum += relative_term(at++);
  sum += relative_term(at) * (at / n + 0.5 + at * BernoulliSeries(n + 1).at(at));
  sum /= x;
  for (int j = n; j >= 1; --j) sum *= j / x;
  return sum;
}

SPOOL_HOST_DEVICE inline double polygamma(int n, double x) {
  if (n == 0) return digamma(x);
  const double sign = n % 2 == 1 ? 1 : -1;
  if (x > 0 || std::isnan(x)) return sign * scaled_zeta(n, x);
  if (std::isinf(x)) return NAN;
  if (x == std::floor(x)) return sign * HUGE_VAL;
  // The terms on both sides of the nearest pole, less those beyond x.
  return sign * scaled_zeta(n, x - std::floor(x)) + scaled_zeta(n, std::ceil(x) - x) -
         scaled_zeta(n, 1 - x);
}

/// The constant in his approximation of erf.
inline constexpr double winitzki = 0.147;

SPOOL_HOST_DEVICE inline double erfinv(double x) {
  const double size = std::abs(x);
  if (size == 1) return x * HUGE_VAL;
  // Winitzki's approximation has 2.7 digits. Each step then adds four terms of the Taylor series,
  // which gives those of a float, and then of a double.
  const double logarithm = std::log((1 - size) * (1 + size));
  const double b = 2 / (pi * winitzki) + logarithm / 2;
  double y = std::sqrt(std::fmax(std::sqrt(b * b - logarithm / winitzki) - b, 0.0));
  if (!(size < 1)) return NAN;
  for (int step = 0; step < 2; ++step) {
    const double rest = size < 0.5 ? size - std::erf(y) : std::erfc(y) - (1 - size);
    const double d = rest * half_root_pi * std::exp(y * y);
    y += d * (1 + d * (y + d * ((1 + 4 * y * y) / 3 + d * y * (7.0 / 6 + 2 * y * y))));
  }
  return std::copysign(y, x);
}

/// Phi(x) / phi(x) is the integral of exp(x t - t^2 / 2) over t > 0. For x < 0, this writes the
/// ratio of each of its Taylor coefficients 1 to n to the one before, by Laplace's continued
/// fraction. None of them cancels.
SPOOL_HOST_DEVICE inline void mills_ratios(double x, int n, double* ratios) {
  const double root_of_depth = std::sqrt(static_cast<double>(n)) - 20 / x;
  double ratio = 0;
  for (int j = static_cast<int>(root_of_depth * root_of_depth) + 8; j >= 1; --j) {
    ratio = 1 / ((j + 1) * ratio - x);
    if (j <= n) ratios[j - 1] = ratio;
  }
}

SPOOL_HOST_DEVICE inline double log_ndtr(double x) {
  if (x > 0) return std::log1p(-0.5 * std::erfc(x * root_half));
  if (!(x < -20)) return std::log(0.5 * std::erfc(-x * root_half));
  double ratio = 0;
  mills_ratios(x, 1, &ratio);
  return -0.5 * x * x - log_root_two_pi - std::log(ratio - x);
}

/// The n-th derivative of log_ndtr, for n from 1 to its highest order. The chain rule would
/// subtract nearly equal numbers in the lower tail.
/// It is not inlined, so that it rounds alike for every caller.
SPOOL_HOST_DEVICE __attribute__((noinline)) inline double log_ndtr_derivative(int n, double x) {
  if (x > 40) return 0;
  if (n < 1) __builtin_unreachable();
  double factorial = 1;
  for (int k = 2; k < n; ++k) factorial *= k;
  double slope[highest_log_ndtr_order];  // The Taylor coefficients of a first derivative.
  if (x < (n == 1 ? -6 : -2)) {
    // That of the integral's logarithm, which differs from log_ndtr by a quadratic.
    double series[highest_log_ndtr_order + 1];
    series[0] = 1;
    mills_ratios(x, n, series + 1);
    for (int k = 0; k < n; ++k) {
      series[k + 1] *= series[k];
      slope[k] = (k + 1) * series[k + 1];
      for (int j = 0; j < k; ++j) slope[k] -= slope[j] * series[k - j];
    }
    return factorial * slope[n - 1] - (n == 1 ? x : n == 2 ? 1 : 0);
  }
  // The first derivative m has m' = -m (x + m).
  slope[0] = std::exp(-0.5 * x * x - log_root_two_pi) / (0.5 * std::erfc(-x * root_half));
  for (int k = 0; k + 1 < n; ++k) {
    double sum = x * slope[k] + (k > 0 ? slope[k - 1] : 0);
    for (int j = 0; j <= k; ++j) sum += slope[j] * slope[k - j];
    slope[k + 1] = -sum / (k + 1);
  }
  return factorial * slope[n - 1];
}

}  // namespace spool::detail::special
