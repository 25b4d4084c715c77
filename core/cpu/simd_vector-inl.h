// A vector that acts as a number, so that a formula written for scalars serves SIMD code too.
#if defined(SPOOL_SIMD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_SIMD_VECTOR_INL_H
#undef SPOOL_SIMD_VECTOR_INL_H
#else
#define SPOOL_SIMD_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <spool/core/cpu/simd_math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::simd {

// Friends that are defined in a class do not get the namespace's target.
#define SPOOL_LANEWISE friend HWY_ATTR HWY_INLINE

/// The floating lanes of a D. Its functions are those of <cmath>, and `choose` stands for `?:`.
template <class D>
struct Vector {
  static constexpr D d{};

  HWY_INLINE Vector(hn::Vec<D> lanes) : raw(lanes) {}
  HWY_INLINE Vector(double number) : raw(hn::Set(d, static_cast<hn::TFromD<D>>(number))) {}

  struct Mask {
    hn::Mask<D> raw;
  };

  SPOOL_LANEWISE Vector operator-(Vector x) { return hn::Neg(x.raw); }
  SPOOL_LANEWISE Vector operator+(Vector a, Vector b) { return hn::Add(a.raw, b.raw); }
  SPOOL_LANEWISE Vector operator-(Vector a, Vector b) { return hn::Sub(a.raw, b.raw); }
  SPOOL_LANEWISE Vector operator*(Vector a, Vector b) { return hn::Mul(a.raw, b.raw); }
  SPOOL_LANEWISE Vector operator/(Vector a, Vector b) { return hn::Div(a.raw, b.raw); }

  SPOOL_LANEWISE Mask operator==(Vector a, Vector b) { return {hn::Eq(a.raw, b.raw)}; }
  SPOOL_LANEWISE Mask operator<(Vector a, Vector b) { return {hn::Lt(a.raw, b.raw)}; }
  SPOOL_LANEWISE Mask operator<=(Vector a, Vector b) { return {hn::Le(a.raw, b.raw)}; }
  SPOOL_LANEWISE Mask operator>(Vector a, Vector b) { return {hn::Gt(a.raw, b.raw)}; }
  SPOOL_LANEWISE Mask operator||(Mask a, Mask b) { return {hn::Or(a.raw, b.raw)}; }
  SPOOL_LANEWISE Mask isnan(Vector x) { return {hn::IsNaN(x.raw)}; }
  SPOOL_LANEWISE Vector choose(Mask holds, Vector a, Vector b) {
    return hn::IfThenElse(holds.raw, a.raw, b.raw);
  }

  SPOOL_LANEWISE Vector fma(Vector a, Vector b, Vector c) {
    return hn::MulAdd(a.raw, b.raw, c.raw);
  }
  SPOOL_LANEWISE Vector abs(Vector x) { return hn::Abs(x.raw); }
  SPOOL_LANEWISE Vector copysign(Vector size, Vector sign) {
    return hn::CopySign(size.raw, sign.raw);
  }
  SPOOL_LANEWISE Vector floor(Vector x) { return hn::Floor(x.raw); }
  SPOOL_LANEWISE Vector ceil(Vector x) { return hn::Ceil(x.raw); }
  SPOOL_LANEWISE Vector rint(Vector x) { return hn::Round(x.raw); }
  SPOOL_LANEWISE Vector sqrt(Vector x) { return hn::Sqrt(x.raw); }
  SPOOL_LANEWISE Vector exp(Vector x) { return simd::exp(d, x.raw); }
  SPOOL_LANEWISE Vector expm1(Vector x) { return simd::expm1(d, x.raw); }
  SPOOL_LANEWISE Vector log(Vector x) { return simd::log(d, x.raw); }
  SPOOL_LANEWISE Vector log1p(Vector x) { return simd::log1p(d, x.raw); }
  SPOOL_LANEWISE Vector tanh(Vector x) { return simd::tanh(d, x.raw); }
  SPOOL_LANEWISE Vector erf(Vector x) { return simd::erf(d, x.raw); }

  SPOOL_LANEWISE Vector normal_distribution(Vector x) {
    const Vector scaled = simd::scaled_erfc(d, (0.7071067811865476 * abs(x)).raw);
    const Vector tail = 0.5 * scaled * exp(-0.5 * x * x);
    return choose(x < 0, tail, 1 - tail);
  }

  hn::Vec<D> raw;
};

#undef SPOOL_LANEWISE

}  // namespace spool::detail::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();

#endif
