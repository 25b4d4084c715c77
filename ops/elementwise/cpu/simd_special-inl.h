// The common cases of detail/special_functions.h on vectors of doubles. Each gives NaN where it
// does not apply, and simd_rare.cpp then falls back on the scalar function.
#if defined(SPOOL_ELEMENTWISE_CPU_SIMD_SPECIAL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_ELEMENTWISE_CPU_SIMD_SPECIAL_INL_H
#undef SPOOL_ELEMENTWISE_CPU_SIMD_SPECIAL_INL_H
#else
#define SPOOL_ELEMENTWISE_CPU_SIMD_SPECIAL_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>
#include <concepts>

#include <spool/core/cpu/simd_vector-inl.h>
#include <spool/ops/elementwise/detail/special_functions.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {

/// To the precision of T.
template <class T>
struct SpecialFormulas {
  using Number = simd::Vector<hwy::HWY_NAMESPACE::ScalableTag<double> >;
  static constexpr bool is_single = std::same_as<T, float>;

  static HWY_INLINE bool is_any(Number::Mask holds) {
    return !hwy::HWY_NAMESPACE::AllFalse(Number::d, holds.raw);
  }
  static HWY_INLINE Number between(Number x, double low, double high, Number y) {
    return choose(x < low || x > high, NAN, y);
  }

  template <int N>
  static HWY_INLINE Number power(Number x) {
    if constexpr (N == 1) {
      return x;
    } else {
      return x * power<N - 1>(x);
    }
  }

  template <int S>
  static HWY_INLINE Number bernoulli_series(Number inverse) {
    constexpr special::BernoulliSeries series(S);
    const Number square = inverse * inverse;
    Number sum = 0;
    for (int k = series.terms - 1; k >= 0; --k) sum = (sum + series.coefficients[k]) * square;
    return sum;
  }

  /// Stirling's series, whose error is absolute, and so too large for doubles near 1 and 2.
  static HWY_INLINE Number log_gamma(Number x) {
    const Number z = x + 8;
    Number product = x;
    for (int k = 1; k < 8; ++k) product = product * (x + k);
    const Number inverse = 1 / z;
    const Number square = inverse * inverse;
    const Number series =
        inverse * (1.0 / 12 -
                   square * (1.0 / 360 - square * (1.0 / 1260 -
                                                   square * (1.0 / 1680 - square * (1.0 / 1188)))));
    const Number y = (z - 0.5) * log(z) - z + special::log_root_two_pi + series - log(product);
    return choose(x == 1 || x == 2, 0, between(x, 1e-30, 1e30, choose(abs(y) < 1e-4, NAN, y)));
  }

  template <int N>
  static HWY_INLINE Number polygamma(Number x) {
    constexpr int shift = is_single ? 7 : 13 + N + N % 2;
    // The smallest terms come first. All but the largest share a division in pairs.
    Number sum = 0;
    for (int k = shift - 2; k > 0; k -= 2) {
      const Number both = 1 / ((x + k) * (x + (k + 1)));
      sum = sum + (power<N + 1>((x + k) * both) + power<N + 1>((x + (k + 1)) * both));
    }
    sum = sum + 1 / power<N + 1>(x);
    const Number z = x + shift;
    const Number inverse = 1 / z;
    const Number series = bernoulli_series<N + 1>(inverse);
    if constexpr (N == 0) {
      return between(x, 1e-50, 1e50, log(z) - 0.5 * inverse - series - sum);
    } else {
      constexpr double factors[] = {1, -2, 6};
      const Number tail = power<N>(inverse) * (1.0 / N + 0.5 * inverse + series);
      return between(x, 1e-50, 1e50, factors[N - 1] * (sum + tail));
    }
  }

  /// In practice all lanes have one order.
  static HWY_INLINE Number polygamma(Number order, Number x) {
    Number y = NAN;
    if (is_any(order == 0)) y = choose(order == 0, polygamma<0>(x), y);
    if (is_any(order == 1)) y = choose(order == 1, polygamma<1>(x), y);
    if (is_any(order == 2)) y = choose(order == 2, polygamma<2>(x), y);
    if (is_any(order == 3)) y = choose(order == 3, polygamma<3>(x), y);
    return y;
  }

  static HWY_INLINE Number erf_below_one(Number z) { return simd::erf_below_one(Number::d, z.raw); }
  static HWY_INLINE Number scaled_erfc(Number z) { return simd::scaled_erfc(Number::d, z.raw); }

  /// Rounding the square would cost a double its last digits.
  static HWY_INLINE Number erfc(Number x) {
    const Number tail = scaled_erfc(abs(x)) * exp(-x * x);
    return between(x, -26, 26, choose(x < 0, 2 - tail, tail));
  }

  static HWY_INLINE Number erfinv(Number x) {
    const Number size = abs(x);
    const Number logarithm = log((1 - size) * (1 + size));
    const Number b = 2 / (special::pi * special::winitzki) + 0.5 * logarithm;
    const Number square = sqrt(b * b - logarithm * (1 / special::winitzki)) - b;
    Number y = choose(square > 0, sqrt(square), 0);
    for (int step = 0; step < (is_single ? 1 : 2); ++step) {
      const Number growth = exp(y * y);
      const Number d =
          special::half_root_pi * choose(size < 0.5, (size - erf_below_one(y)) * growth,
                                         scaled_erfc(y) - (1 - size) * growth);
      y = y + d * (1 + d * (y + d * ((1 + 4 * y * y) * (1.0 / 3) + d * y * (7.0 / 6 + 2 * y * y))));
    }
    return choose(size < 1, copysign(y, x), NAN);
  }

  static HWY_INLINE Number log_ndtr(Number order, Number x) {
    const Number z = special::root_half * abs(x);
    const Number decay = exp(-0.5 * x * x);
    const Number tail = 0.5 * choose(z < 0.5, 1 - erf_below_one(z), scaled_erfc(z) * decay);
    Number y = choose(order == 1, 0.3989422804014327 * decay / choose(x < 0, tail, 1 - tail), NAN);
    if (is_any(order == 0)) y = choose(order == 0, choose(x < 0, log(tail), log1p(-tail)), y);
    return between(x, -36, 36, y);
  }
};

}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
