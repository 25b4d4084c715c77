// Vector maths on float and double with the results of <cmath> at the edges. Highway's own
// functions hold only on a limited range, so kernels call these and never those.
//
// Highway compiles a file once for each target, hence the toggling include guard.
#if defined(SPOOL_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_SIMD_MATH_INL_H
#undef SPOOL_SIMD_MATH_INL_H
#else
#define SPOOL_SIMD_MATH_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <limits>
#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::simd {

namespace hn = hwy::HWY_NAMESPACE;

template <class D>
using Limits = std::numeric_limits<hn::TFromD<D>>;
template <class D>
inline constexpr bool is_single = sizeof(hn::TFromD<D>) == 4;

/// c0 + x * (c1 + x * (...))
template <class D, class V, class... Rest>
HWY_INLINE V polynomial(D d, [[maybe_unused]] V x, double c0, Rest... rest) {
  const V constant = hn::Set(d, static_cast<hn::TFromD<D>>(c0));
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return hn::MulAdd(polynomial(d, x, rest...), x, constant);
  }
}

/// Keeps a NaN in x, which Min does only on x86.
template <class V>
HWY_INLINE V at_most(V limit, V x) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return hn::Min(limit, x);
#else
  return hn::IfThenElse(hn::Gt(x, limit), limit, x);
#endif
}

/// exp(x) = (1 + fraction) * low * high. The power of two comes in halves so that neither is
/// subnormal or infinite, even where the result overflows or is subnormal.
template <class V>
struct ExpParts {
  V fraction;
  V low;
  V high;
};

/// Adding this rounds to an integer, and leaves that in the low bits.
template <class D>
inline constexpr hn::TFromD<D> integer_shifter = is_single<D> ? 0x1.8p23 : 0x1.8p52;

/// ln 2 in two pieces, the first short enough for its product with any exponent to be exact.
template <class D>
inline constexpr hn::TFromD<D> ln2_head = is_single<D> ? 0x1.62e4p-1 : 0x1.62e42feep-1;
template <class D>
inline constexpr auto ln2_tail =
    static_cast<hn::TFromD<D>>(is_single<D> ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33);

/// A Chebyshev fit of (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.
template <class D, class V>
HWY_INLINE V exp_series(D d, V r) {
  if constexpr (is_single<D>) {
    return polynomial(d, r, 0.5, 0.1666657699, 0.04166655462, 0.008363179053, 0.001392618359);
  } else {
    // In two halves that run side by side.
    const V square = hn::Mul(r, r);
    const V even = polynomial(d, square, 0.5, 0.04166666666666667, 0.0013888888888883748,
                              2.4801587325547743e-05, 2.75572736431103e-07, 2.0914686968086876e-09);
    const V odd =
        polynomial(d, square, 0.1666666666666667, 0.008333333333326136, 0.00019841269874820627,
                   2.7557255400206422e-06, 2.5105217004720745e-08);
    return hn::MulAdd(odd, r, even);
  }
}

/// exp(x) = (1 + fraction) * 2^power
template <class V>
struct ReducedExp {
  V fraction;
  V power;
  V shifted_power;  ///< The power plus integer_shifter.
};

/// For an x within exp_limit, as is the next.
template <class D, class V>
HWY_INLINE ReducedExp<V> reduce_exp(D d, V x) {
  using T = hn::TFromD<D>;
  const V shifter = hn::Set(d, integer_shifter<D>);
  const V shifted = hn::MulAdd(x, hn::Set(d, T(1.4426950408889634)), shifter);
  const V k = hn::Sub(shifted, shifter);
  const V r =
      hn::NegMulAdd(k, hn::Set(d, ln2_tail<D>), hn::NegMulAdd(k, hn::Set(d, ln2_head<D>), x));
  return {hn::MulAdd(exp_series(d, r), hn::Mul(r, r), r), k, shifted};
}

/// 2^power, from the low bits of each lane, if that is a normal number.
template <class D, class Integers>
HWY_INLINE hn::Vec<D> power_of_two(D d, Integers power) {
  const auto bias = hn::Set(hn::RebindToSigned<D>(), Limits<D>::max_exponent - 1);
  return hn::BitCast(d, hn::ShiftLeft<Limits<D>::digits - 1>(hn::Add(power, bias)));
}

template <class D, class V>
HWY_INLINE ExpParts<V> bounded_exp_parts(D d, V x) {
  const hn::RebindToSigned<D> di;
  const ReducedExp<V> reduced = reduce_exp(d, x);
  const auto power = hn::Sub(hn::BitCast(di, reduced.shifted_power),
                             hn::BitCast(di, hn::Set(d, integer_shifter<D>)));
  const auto half = hn::ShiftRight<1>(power);
  return {reduced.fraction, power_of_two(d, half), power_of_two(d, hn::Sub(power, half))};
}

/// At minus this limit both halves are 0. A product that underflowed would be slow, and masks of
/// -inf are common.
template <class D>
inline constexpr hn::TFromD<D> exp_limit = is_single<D> ? 176 : 1418;

template <class D, class V>
HWY_INLINE ExpParts<V> exp_parts(D d, V x) {
  // Selects, unlike Min and Max, keep a NaN on every target.
  const V limit = hn::Set(d, exp_limit<D>);
  return bounded_exp_parts(
      d, hn::IfThenElse(hn::Gt(hn::Abs(x), limit), hn::CopySignToAbs(limit, x), x));
}

template <class D, class V>
HWY_INLINE V exp(D d, V x) {
#if HWY_TARGET == HWY_AVX3
  // One instruction applies the power of two, and gives the same bits.
  if constexpr (sizeof(V) == 64) {
    const V limit = hn::Set(d, exp_limit<D>);
    const ReducedExp<V> parts = reduce_exp(d, at_most(limit, x));
    const V mantissa = hn::Add(parts.fraction, hn::Set(d, 1));
    const auto kept = hn::Not(hn::Le(x, hn::Neg(limit)));
    if constexpr (is_single<D>) {
      return V{_mm512_maskz_scalef_ps(kept.raw, mantissa.raw, parts.power.raw)};
    } else {
      return V{_mm512_maskz_scalef_pd(kept.raw, mantissa.raw, parts.power.raw)};
    }
  }
#endif
  const auto [fraction, low, high] = exp_parts(d, x);
  return hn::Mul(hn::MulAdd(fraction, low, low), high);
}

template <class D, class V>
HWY_INLINE V expm1(D d, V x) {
  const auto [fraction, low, high] = exp_parts(d, x);
  const V scale = hn::Mul(low, high);
  const V small = hn::MulAdd(fraction, scale, hn::Sub(scale, hn::Set(d, 1)));
  const V large = hn::Mul(hn::MulAdd(fraction, low, low), high);
  return hn::CopySign(hn::IfThenElse(hn::Gt(x, hn::Set(d, 40)), large, small), x);
}

/// x = mantissa * 2^power, with the mantissa between sqrt(1 / 2) and sqrt(2).
template <class V>
struct ReducedLog {
  V mantissa;
  V power;
};

template <class D, class V>
HWY_INLINE auto is_positive_normal(D d, V x) {
  return hn::And(hn::Ge(x, hn::Set(d, Limits<D>::min())), hn::Le(x, hn::Set(d, Limits<D>::max())));
}

/// For a positive, normal x.
template <class D, class V>
HWY_INLINE ReducedLog<V> reduce_log(D d, V x) {
  using T = hn::TFromD<D>;
  const hn::RebindToUnsigned<D> du;
  constexpr int mantissa_bits = Limits<D>::digits - 1;
  const auto least = hn::BitCast(du, hn::Set(d, std::numbers::sqrt2_v<T> / 2));
  // This sum carries into the exponent wherever the mantissa is sqrt(2) or more.
  const auto bits = hn::Add(hn::BitCast(du, x), hn::Sub(hn::BitCast(du, hn::Set(d, 1)), least));
  const auto excess = hn::And(bits, hn::Set(du, hwy::MantissaMask<T>()));
  // As the low bits of the shifter, the biased exponent needs no conversion.
  const V shifted =
      hn::Or(hn::BitCast(d, hn::ShiftRight<mantissa_bits>(bits)), hn::Set(d, integer_shifter<D>));
  return {hn::BitCast(d, hn::Add(excess, least)),
          hn::Sub(shifted, hn::Set(d, integer_shifter<D> + (Limits<D>::max_exponent - 1)))};
}

/// With f = m - 1 and s = f / (m + 1), log(m) is 2 atanh(s), and 2s is f - sf. Only the small terms
/// then feel the rounding of s.
template <class D, class V>
HWY_INLINE V log_of_mantissa(D d, V m) {
  const V f = hn::Sub(m, hn::Set(d, 1));
  const V s = hn::Div(f, hn::Add(m, hn::Set(d, 1)));
  const V square = hn::Mul(s, s);
  V series;  // A fit of (2 atanh(s) - 2s) / s^3.
  if constexpr (is_single<D>) {
    series = polynomial(d, square, 0.6666668505, 0.3998877828, 0.2958005304);
  } else {
    series = polynomial(d, square, 0.666666666666667, 0.39999999999899444, 0.2857142862600327,
                        0.22222211130259878, 0.18182889455674947, 0.15331710618210773,
                        0.14616585424888623);
  }
  return hn::NegMulAdd(s, hn::NegMulAdd(square, series, f), f);
}

/// A logarithm in any base, which `join` makes of the power of two and the mantissa's natural log.
template <class D, class V, class Join>
HWY_INLINE V logarithm(D d, V x, Join join) {
  if (HWY_LIKELY(hn::AllTrue(d, is_positive_normal(d, x)))) {
    const auto [mantissa, power] = reduce_log(d, x);
    return join(power, log_of_mantissa(d, mantissa));
  }
  const auto is_tiny = hn::Lt(x, hn::Set(d, Limits<D>::min()));
  const V scaled = hn::Mul(x, hn::IfThenElse(is_tiny, hn::Set(d, 0x1p64), hn::Set(d, 1)));
  const auto [mantissa, power] = reduce_log(d, scaled);
  const V y = join(hn::Sub(power, hn::IfThenElseZero(is_tiny, hn::Set(d, 64))),
                   log_of_mantissa(d, mantissa));
  const V infinity = hn::Set(d, Limits<D>::infinity());
  V special = hn::IfThenElse(hn::Eq(x, infinity), infinity, hn::Set(d, Limits<D>::quiet_NaN()));
  special = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Neg(infinity), special);
  return hn::IfThenElse(is_positive_normal(d, scaled), y, special);
}

template <class D, class V>
HWY_INLINE V log(D d, V x) {
  return logarithm(d, x, [d](V power, V rest) HWY_ATTR {
    return hn::MulAdd(power, hn::Set(d, ln2_head<D>),
                      hn::MulAdd(power, hn::Set(d, ln2_tail<D>), rest));
  });
}

/// Exact for a power of two.
template <class D, class V>
HWY_INLINE V log2(D d, V x) {
  return logarithm(d, x, [d](V power, V rest) HWY_ATTR {
    return hn::MulAdd(rest, hn::Set(d, std::numbers::log2e_v<hn::TFromD<D>>), power);
  });
}

template <class D, class V>
HWY_INLINE V log1p(D d, V x) {
  // The ratio corrects for what rounding 1 + x lost (Goldberg, 1991).
  const V one = hn::Set(d, 1);
  const V sum = hn::Add(one, x);
  const V y = hn::Mul(log(d, sum), hn::Div(x, hn::Sub(sum, one)));
  const auto is_own_result = hn::Or(hn::Eq(sum, one), hn::Eq(x, hn::Set(d, Limits<D>::infinity())));
  return hn::IfThenElse(is_own_result, x, y);
}

template <class D, class V>
HWY_INLINE V tanh(D d, V x) {
  // Past 20 the result rounds to 1, and stopping there keeps the quotient finite.
  const V limited = at_most(hn::Set(d, 20), hn::Abs(x));
  const ReducedExp<V> parts = reduce_exp(d, hn::Add(limited, limited));
  const V scale = power_of_two(d, hn::BitCast(hn::RebindToSigned<D>(), parts.shifted_power));
  const V grown = hn::MulAdd(parts.fraction, scale, hn::Sub(scale, hn::Set(d, 1)));
  return hn::CopySign(hn::Div(grown, hn::Add(grown, hn::Set(d, 2))), x);
}

template <class D, class V>
HWY_INLINE V sigmoid(D d, V x) {
  const V one = hn::Set(d, 1);
  const V small = exp(d, hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(d)), small, one), hn::Add(one, small));
}

/// exp(z^2) erfc(z) for z >= 0, as far as erfc is above zero: a fit in t = k / (k + z).
template <class D, class V>
HWY_INLINE V scaled_erfc(D d, V z) {
  const V k = hn::Set(d, is_single<D> ? 2 : 4);
  const V t = hn::Div(k, hn::Add(k, z));
  if constexpr (is_single<D>) {
    return hn::Mul(
        t, polynomial(d, t, 0.28208213, 0.282458039, 0.242447362, 0.205492797, -0.0337246134,
                      0.289005094, -0.497271856, 0.289665938, -0.0601549399));
  } else {
    // Centred, so that the terms do not cancel, and in two halves that run side by side.
    const V u = hn::MulSub(t, hn::Set(d, 2), hn::Set(d, 1));
    const V square = hn::Mul(u, u);
    const V even =
        polynomial(d, square, 0.27399891525012277, 0.19330217556631132, 0.0827128969693933,
                   0.019095378729629117, 0.001528013889375186, -0.00011376302125718655,
                   -9.09342023654446e-07, 1.1748155194913865e-06, -2.130569977339063e-07,
                   3.184635173762259e-08, -3.7259917892483226e-09);
    const V odd = polynomial(d, square, 0.2441371822702205, 0.135213457828308, 0.04350273431005013,
                             0.006592513333278706, 7.023973952789697e-05, -4.420336948109079e-05,
                             4.71592064316985e-06, -3.578543304308493e-07, 2.166866699985898e-08,
                             -2.5740993736038563e-09, 8.067829460360013e-10);
    return hn::Mul(t, hn::MulAdd(odd, u, even));
  }
}

template <class D, class V>
HWY_INLINE V erf_below_one(D d, V x) {
  const V square = hn::Mul(x, x);
  V ratio;  // A fit of erf(x) / x.
  if constexpr (is_single<D>) {
    ratio = polynomial(d, square, 1.12837917, -0.376126256, 0.112835822, -0.0268536911,
                       0.00518809889, -0.000800818932, 7.84725912e-05);
  } else {
    ratio = polynomial(d, square, 1.1283791670955126, -0.37612638903183543, 0.11283791670945006,
                       -0.02686617064323777, 0.0052239776071164225, -0.0008548325975389692,
                       0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
                       -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10);
  }
  return hn::Mul(x, ratio);
}

template <class D, class V>
HWY_INLINE V erf(D d, V x) {
  const V one = hn::Set(d, 1);
  const V size = hn::Abs(x);
  const V large = hn::NegMulAdd(scaled_erfc(d, size), exp(d, hn::Neg(hn::Mul(x, x))), one);
  return hn::CopySign(hn::IfThenElse(hn::Lt(size, one), erf_below_one(d, size), large), x);
}

}  // namespace spool::detail::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();

#endif
