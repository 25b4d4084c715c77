// pow on vectors of doubles. exp multiplies the relative error of y log(x) by up to 700, so that
// product is found in double-double arithmetic, which needs a fused multiply-add.
#if defined(SPOOL_ELEMENTWISE_CPU_SIMD_POW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_ELEMENTWISE_CPU_SIMD_POW_INL_H
#undef SPOOL_ELEMENTWISE_CPU_SIMD_POW_INL_H
#else
#define SPOOL_ELEMENTWISE_CPU_SIMD_POW_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>
#include <numbers>

#include <spool/core/cpu/simd_math-inl.h>
#include <spool/core/cpu/simd_vector-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {

class DoublePower {
  using D = hwy::HWY_NAMESPACE::ScalableTag<double>;
  using Number = simd::Vector<D>;

 public:
  /// x^y to within a unit in the last place, and exactly if that is a double. NaN unless x is
  /// positive and normal, and the result is well within the normal range.
  static HWY_INLINE Number of(Number x, Number y) {
    const DoubleDouble exponent = times(log_of(x), y);
    const Number power = choose(abs(exponent.high) < 700, exp_of(exponent), NAN);
    return choose(Number::Mask{simd::is_positive_normal(D(), x.raw)}, power, NAN);
  }

 private:
  /// The unrounded sum of its parts.
  struct DoubleDouble {
    Number high;
    Number low;
  };

  /// Dekker's exact sum, for an a that is 0 or no smaller than b.
  static HWY_INLINE DoubleDouble fast_two_sum(Number a, Number b) {
    const Number sum = a + b;
    return {sum, b - (sum - a)};
  }
  static HWY_INLINE DoubleDouble two_product(Number a, Number b) {
    const Number product = a * b;
    return {product, fma(a, b, -product)};
  }
  static HWY_INLINE DoubleDouble times(DoubleDouble a, Number b) {
    const auto [high, low] = two_product(a.high, b);
    return {high, fma(a.low, b, low)};
  }

  /// The mantissa's log is 2 atanh(s) = 2s + 2s^3 / 3 + ..., in which two terms need both parts.
  static HWY_INLINE DoubleDouble log_of(Number x) {
    const auto reduced = simd::reduce_log(D(), x.raw);
    const Number power = reduced.power;
    const Number f = Number(reduced.mantissa) - 1;
    const Number s = f / (2 + f);
    // What the rounding of s takes from the log.
    const Number correction = fma(-s, f, f - (s + s)) / (1 + s);

    const DoubleDouble square = two_product(s, s);
    const DoubleDouble cube = times(square, s);
    const DoubleDouble cubic_term = times(cube, 2.0 / 3);
    constexpr double rest_of_two_thirds = 0x1.5555555555555p-55;
    const Number series =  // A fit of the later terms, over s^5.
        simd::polynomial(D(), square.high.raw, 0.4, 0.28571428571429364, 0.22222222221655885,
                         0.18181818335392802, 0.1538459496251843, 0.1333480469384731,
                         0.11706236339491206, 0.11723178623876518);

    const DoubleDouble first = fast_two_sum(power * simd::ln2_head<D>, s + s);
    const DoubleDouble second = fast_two_sum(first.high, cubic_term.high);
    const Number small =
        (first.low + second.low) + fma(power, simd::ln2_tail<D>, cubic_term.low + correction);
    return fast_two_sum(second.high,
                        fma(cube.high, fma(square.high, series, rest_of_two_thirds), small));
  }

  static HWY_INLINE Number exp_of(DoubleDouble x) {
    namespace hn = hwy::HWY_NAMESPACE;
    constexpr double rest_of_ln2 = 0x1.abc9e3b39803fp-56;
    const Number shifted = fma(x.high, std::numbers::log2e, simd::integer_shifter<D>);
    const Number power = shifted - simd::integer_shifter<D>;
    const Number r = fma(power, -std::numbers::ln2, x.high);  // This is exact.
    const Number rest_of_r = fma(power, -rest_of_ln2, x.low);

    const DoubleDouble linear = fast_two_sum(1, r);
    const Number tail = fma(r * r, simd::exp_series(D(), r.raw), linear.low);
    const Number mantissa = linear.high + fma(linear.high + tail, rest_of_r, tail);
    return mantissa * simd::power_of_two(D(), hn::BitCast(hn::RebindToSigned<D>(), shifted.raw));
  }
};

}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
