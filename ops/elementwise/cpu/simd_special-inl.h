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

  /// The lowest power comes first. The even and the odd terms run side by side.
  template <int N>
  static HWY_INLINE Number polynomial(const double (&coefficients)[N], Number x) {
    static_assert(N % 2 == 0);
    const Number square = x * x;
    Number even = coefficients[N - 2];
    Number odd = coefficients[N - 1];
#pragma GCC unroll 16
    for (int i = N - 4; i >= 0; i -= 2) {
      even = fma(even, square, coefficients[i]);
      odd = fma(odd, square, coefficients[i + 1]);
    }
    return fma(odd, x, even);
  }

  static HWY_INLINE Number erfc(Number x) {
    const Number square = x * x;
    Number tail = exp(-square);
    if constexpr (is_single) {
      // The form of scaled_erfc, fitted only as far as a float's erfc is above zero.
      static constexpr double fit[] = {0.27399891523,   0.24413718492,     0.19330217839,
                                       0.13521331203,   0.082712919547,    0.043504963306,
                                       0.019093226989,  0.0065801367744,   0.0015492209098,
                                       8.6177225774e-5, -0.00017123578573, -6.9997106371e-6};
      const Number t = 4 / (4 + abs(x));
      tail = tail * (t * polynomial(fit, fma(t, 2, -1)));
    } else {
      tail = scaled_erfc(abs(x)) * tail;
      // Rounding the square would cost a double its last digits.
      tail = tail - tail * fma(x, x, -square);
      tail = choose(abs(x) < 0.5, 1 - erf_below_one(abs(x)), tail);
    }
    return between(x, -26, 26, choose(x < 0, 2 - tail, tail));
  }

  /// erfinv(x) / x is smooth in w = -log(1 - x^2), and further out in its root (Giles, 2012). These
  /// are Chebyshev fits for w in [0, 6.25] and for its root in [2.5, 4.5], about their middles.
  static HWY_INLINE Number erfinv(Number x) {
    static constexpr double central[] = {
        1.6536545626831027,      0.2401581824255883,     -0.00603367087142785,
        -0.000740702534154477,   0.00018673420802464837, -1.3882523394405316e-05,
        -1.3654691850603575e-06, 4.234788173782339e-07,  -2.9070382262927266e-08,
        -4.11266082002324e-09,   1.0512181539804126e-09, -5.414287198084716e-11,
        -1.2976885526532075e-11, 2.6304834740560442e-12, -8.118399443074353e-14,
        -4.001237735091896e-14,  6.596407712420834e-15,  -4.0282154327661744e-17,
        -1.3016928016796445e-16, 1.557432024623325e-17,  1.150022252066253e-18,
        -3.4996044354754177e-19, -1.113483769832702e-21, 3.240704459379902e-21};
    static constexpr double central_of_float[] = {
        1.6536545681,      0.24015818178,     -0.006033710642,   -0.00074069774859,
        0.00018678185316,  -1.3888332951e-05, -1.3863968794e-06, 4.2610125519e-07,
        -2.4902560096e-08, -4.6628274722e-09, 6.6767760815e-10,  2.3575283335e-12};
    static constexpr double tail[] = {
        3.3354857170835537,      1.0073688127440552,      0.0032768662190745907,
        -0.0020631750877127372,  0.0010934563848558317,   -0.0006798558568064039,
        0.0004307712134213509,   -0.00022508928845324462, 7.842396777054701e-05,
        -5.482062354178593e-06,  -1.338623386400182e-05,  9.409889795783208e-06,
        -2.8651738811095774e-06, -1.4982868068075756e-07, 5.741278299304251e-07,
        -2.689840479965858e-07,  4.780096573797117e-08,   1.8091546080608646e-08,
        -1.849993566121631e-08,  5.3331609489939165e-09,  1.1228156038308522e-09,
        -7.486880085768541e-10};
    const Number w = -log((1 - x) * (1 + x));
    Number ratio =
        is_single ? polynomial(central_of_float, w - 3.125) : polynomial(central, w - 3.125);
    if (is_any(w > 6.25)) ratio = choose(w > 6.25, polynomial(tail, sqrt(w) - 3.5), ratio);
    return choose(w < 20.25, x * ratio, NAN);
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
