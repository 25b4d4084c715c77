// Vector forms of the rarer functions. For most, float32 is computed in double, where the textbook
// formulas neither overflow nor lose a digit that a float has. float64 has those that stay within a
// few units.
#include <spool/core/cpu/simd.h>

#include <array>
#include <numbers>

#include <spool/ops/elementwise/cpu/rows.h>

#define HWY_TARGET_INCLUDE "spool/ops/elementwise/cpu/simd_rare.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>

#include <spool/core/cpu/simd_math-inl.h>
#include <spool/ops/elementwise/cpu/simd-inl.h>
#include <spool/ops/elementwise/cpu/simd_pow-inl.h>
#include <spool/ops/elementwise/cpu/simd_special-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

// The reductions of an angle and of a remainder rely on a product that is not rounded.
#if !HWY_NATIVE_FMA

void replace_rare_rows(cpu::RowTable& /*table*/) {}

#else

namespace hn = hwy::HWY_NAMESPACE;

/// Each `of` is NaN, or right to the precision of T. Only Sin, Cos, Atan and Log2 are so with
/// float lanes.
template <class T, class Lane>
struct Formulas {
  static constexpr bool is_single = std::same_as<Lane, float>;
  static constexpr hn::ScalableTag<Lane> d{};
  static constexpr hn::RebindToUnsigned<decltype(d)> du{};
  using V = hn::Vec<decltype(d)>;
  using Count = hn::Vec<decltype(du)>;

  static HWY_INLINE V all(double value) { return hn::Set(d, static_cast<Lane>(value)); }
  /// y where |x| is at most `limit`, and NaN elsewhere.
  static HWY_INLINE V within(V x, double limit, V y) {
    return hn::IfThenElse(hn::Abs(x) <= all(limit), y, hn::NaN(d));
  }

  /// An angle as whole quarter turns, and what is left.
  struct Turn {
    Count quarters;
    V rest;
  };
  static constexpr double widest_angle = is_single ? 1e5 : 1e9;
  /// A quarter turn, as a sum of numbers that a Lane holds.
  static constexpr std::array quarter_turn =
      is_single ? std::array{0x1.921fb6p+0, -0x1.777a5cp-25, -0x1.ee59dap-50}
                : std::array{0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110};

  static HWY_INLINE Turn turn_of(V x) {
    const V shifter = all(simd::integer_shifter<decltype(d)>);
    const V shifted = hn::MulAdd(x, all(2 * std::numbers::inv_pi), shifter);
    V r = x;
    for (const double piece : quarter_turn) r = hn::NegMulAdd(shifted - shifter, all(piece), r);
    return {hn::BitCast(du, shifted), r};
  }

  /// -1 / N! + square / (N + 2)! - ..., for as long as that matters within an eighth of a turn.
  template <int N>
  static HWY_INLINE V series(V square) {
    constexpr double coefficient = [] {
      double factorial = 1;
      for (int i = 2; i <= N; ++i) factorial *= i;
      return (N / 2 % 2 == 0 ? 1 : -1) / factorial;
    }();
    if constexpr (N + 2 > (std::same_as<T, float> ? 10 : 17)) {
      return all(coefficient);
    } else {
      return hn::MulAdd(series<N + 2>(square), square, all(coefficient));
    }
  }

  static HWY_INLINE auto is_odd(Count quarters) {
    return hn::RebindMask(d, hn::TestBit(quarters, hn::Set(du, 1)));
  }

  /// The sine of the angle that is `ahead` quarter turns further on.
  static HWY_INLINE V sine_of(const Turn& turn, int ahead) {
    const Count quarters = turn.quarters + hn::Set(du, ahead);
    const V sign = hn::BitCast(d, hn::ShiftLeft<8 * sizeof(Lane) - 2>(quarters)) & hn::SignBit(d);
    const V square = turn.rest * turn.rest;
    const V sine = hn::MulAdd(turn.rest * square, series<3>(square), turn.rest);
    const V cosine = hn::MulAdd(square, series<2>(square), all(1));
    return hn::IfThenElse(is_odd(quarters), cosine, sine) ^ sign;
  }

  /// For a function that is odd, and must keep the sign of a zero.
  static HWY_INLINE V odd(V x, V y) {
    return within(x, widest_angle, hn::IfThenElse(x == all(0), x, y));
  }
  static HWY_INLINE V of(fn::Sin, V x) { return odd(x, sine_of(turn_of(x), 0)); }
  static HWY_INLINE V of(fn::Cos, V x) { return within(x, widest_angle, sine_of(turn_of(x), 1)); }
  static HWY_INLINE V of(fn::Tan, V x) {
    const Turn turn = turn_of(x);
    if constexpr (std::same_as<T, float>) {
      // The Pade approximant of order [5/4] is within 1.4e-8 over an eighth of a turn.
      const V square = turn.rest * turn.rest;
      const V rise = turn.rest * simd::polynomial(d, square, 945, -105, 1);
      const V run = simd::polynomial(d, square, 945, -420, 15);
      const auto is_turned = is_odd(turn.quarters);
      return odd(
          x, hn::IfThenElse(is_turned, hn::Neg(run), rise) / hn::IfThenElse(is_turned, rise, run));
    } else {
      return odd(x, sine_of(turn, 0) / sine_of(turn, 1));
    }
  }
  static HWY_INLINE V of(fn::Asin, V x) { return within(x, 1, hn::Asin(d, x)); }
  static HWY_INLINE V of(fn::Acos, V x) { return within(x, 1, hn::Acos(d, x)); }
  static HWY_INLINE V of(fn::Atan, V x) {
    return within(x, is_single ? 1e37 : 1e300, hn::Atan(d, x));
  }
  static HWY_INLINE V of(fn::Atan2, V y, V x) {
    const V angle = of(fn::Atan(), y / x);
    return hn::IfThenElse(x < all(0), angle + hn::CopySign(all(std::numbers::pi), y), angle);
  }
  static HWY_INLINE V of(fn::Hypot, V x, V y) {
    const V length = hn::Sqrt(hn::MulAdd(x, x, y * y));
    if constexpr (std::same_as<T, float>) return length;
    // Outside this range, a square may have underflowed or overflowed.
    return within(length, 1e150, hn::IfThenElse(length < all(1e-140), hn::NaN(d), length));
  }

  static HWY_INLINE V of(fn::Log2, V x) { return simd::log2(d, x); }
  static HWY_INLINE V of(fn::Log10, V x) { return simd::log(d, x) * all(std::numbers::log10e); }
  static HWY_INLINE V of(fn::Sinh, V x) {
    const V growth = simd::expm1(d, hn::Abs(x));
    return within(x, 700, hn::CopySign(all(0.5) * (growth + growth / (growth + all(1))), x));
  }
  static HWY_INLINE V of(fn::Cosh, V x) {
    const V power = simd::exp(d, x);
    return within(x, 700, all(0.5) * (power + all(1) / power));
  }
  static HWY_INLINE V of(fn::Pow, V base, V exponent) {
    V size;
    if constexpr (std::same_as<T, float>) {
      size = simd::exp(d, exponent * simd::log(d, hn::Abs(base)));
    } else {
      size = DoublePower::of(hn::Abs(base), exponent).raw;
    }
    const V half = all(0.5) * exponent;
    const V whole_power = hn::IfThenElse(hn::Floor(half) == half, size, hn::CopySign(size, base));
    return hn::IfThenElse(hn::Floor(exponent) == exponent, whole_power,
                          hn::IfThenElse(base < all(0), hn::NaN(d), size));
  }

  using Special = SpecialFormulas<T>;
  static HWY_INLINE V of(fn::Lgamma, V x) { return Special::log_gamma(x).raw; }
  static HWY_INLINE V of(fn::Polygamma, V x, V n) { return Special::polygamma(n, x).raw; }
  static HWY_INLINE V of(fn::Erfc, V x) { return Special::erfc(x).raw; }
  static HWY_INLINE V of(fn::Erfinv, V x) { return Special::erfinv(x).raw; }
  static HWY_INLINE V of(fn::LogNdtr, V x, V n) { return Special::log_ndtr(n, x).raw; }

  /// A quotient of floats that is this small never rounds up to a whole number.
  static HWY_INLINE V of(fn::FloorDivide, V a, V b) {
    const V quotient = a / b;
    return within(b, 1e300, within(quotient, 0x1p22, hn::Floor(quotient)));
  }
  static HWY_INLINE V of(fn::Remainder, V a, V b) {
    // A quotient of doubles may round up, which leaves a rest of the wrong sign.
    const V rest = hn::NegMulAdd(of(fn::FloorDivide(), a, b), b, a);
    const V with_sign = hn::CopySign(rest, b);
    return hn::IfThenElse(rest == with_sign, with_sign, hn::NaN(d));
  }
};

/// Leaves the lanes for which a formula gives NaN to the function's own definition.
template <class T, class Lane = double>
struct WithScalarFallback {
  using Wide = Formulas<T, Lane>;
  static constexpr hn::Rebind<T, decltype(Wide::d)> d{};
  using V = hn::Vec<decltype(d)>;

  template <class F, class... Rest>
  static HWY_INLINE V of(F, V x, Rest... rest) {
    V y;
    if constexpr (std::same_as<T, Lane>) {
      y = Wide::of(F(), x, rest...);
    } else {
      y = hn::DemoteTo(d,
                       Wide::of(F(), hn::PromoteTo(Wide::d, x), hn::PromoteTo(Wide::d, rest)...));
    }
    return HWY_LIKELY(hn::AllFalse(d, hn::IsNaN(y))) ? y : redo_nan_lanes<F>(y, x, rest...);
  }

  template <class F>
  static HWY_NOINLINE V redo_nan_lanes(V y, V a, V b = V()) {
    T lanes[3][hn::MaxLanes(d)];
    hn::StoreU(y, d, lanes[0]);
    hn::StoreU(a, d, lanes[1]);
    hn::StoreU(b, d, lanes[2]);
    for (std::size_t i = 0; i < hn::Lanes(d); ++i) {
      if (std::isnan(lanes[0][i])) lanes[0][i] = fn::evaluate<F, T>(lanes[1][i], lanes[2][i], 0);
    }
    return hn::LoadU(d, lanes[0]);
  }
};

void replace_rare_rows(cpu::RowTable& table) {
  using namespace fn;
  const List<Sin, Cos, Atan, Log2> in_own_lanes;
  const List<Tan, Asin, Acos, Atan2, Hypot, Sinh, Cosh, Pow, Remainder, Polygamma, Erfc, Erfinv,
             LogNdtr>
      in_doubles;
  rows::replace<WithScalarFallback<float, float> >(table, 4, in_own_lanes);
  rows::replace<WithScalarFallback<double> >(table, 8, in_own_lanes);
  rows::replace<WithScalarFallback<float> >(table, 8, in_doubles);
  rows::replace<WithScalarFallback<double> >(table, 8, in_doubles);
  rows::replace<WithScalarFallback<float> >(table, 8, List<Log10, FloorDivide, Lgamma>());
}

#endif

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {
HWY_EXPORT(replace_rare_rows);
void cpu::add_rare_rows(RowTable& table) { HWY_DYNAMIC_DISPATCH(replace_rare_rows)(table); }
}  // namespace spool::detail
#endif
