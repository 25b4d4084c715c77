// Vector forms of the functions in functions.h that training spends its time in.
#include <spool/core/cpu/simd.h>

#include <cstdint>

#include <spool/ops/elementwise/cpu/rows.h>

#define HWY_TARGET_INCLUDE "spool/ops/elementwise/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_math-inl.h>
#include <spool/ops/elementwise/cpu/simd-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

#if !SPOOL_HAS_VECTORS

// The portable rows are faster than pretended vectors.
void replace_rows(cpu::RowTable& /*table*/) {}

#else

namespace hn = hwy::HWY_NAMESPACE;

/// Each `of` is the vector form of the function that its first parameter names.
template <class D>
struct Forms {
  using T = hn::TFromD<D>;
  using V = hn::Vec<D>;
  static constexpr D d{};

  static HWY_INLINE V all(double value) { return hn::Set(d, static_cast<T>(value)); }
  static HWY_INLINE V damped(V x, V weight) {
    return hn::CopySign(hn::IfThenZeroElse(weight == all(0), x * weight), x);
  }

  static HWY_INLINE V of(fn::Add, V a, V b) { return a + b; }
  static HWY_INLINE V of(fn::Subtract, V a, V b) { return a - b; }
  static HWY_INLINE V of(fn::Multiply, V a, V b) { return a * b; }
  static HWY_INLINE V of(fn::Divide, V a, V b) { return a / b; }
  static HWY_INLINE V of(fn::Negate, V x) { return hn::Neg(x); }
  static HWY_INLINE V of(fn::Reciprocal, V x) { return all(1) / x; }
  static HWY_INLINE V of(fn::Maximum, V a, V b) {
    return hn::IfThenElse(hn::Or(a < b, hn::IsNaN(b)), b, a);
  }
  static HWY_INLINE V of(fn::Minimum, V a, V b) {
    return hn::IfThenElse(hn::Or(b < a, hn::IsNaN(b)), b, a);
  }
  static HWY_INLINE V of(fn::Clamp, V x, V low, V high) {
    return of(fn::Minimum(), of(fn::Maximum(), x, low), high);
  }
  static HWY_INLINE V of(fn::Where, V condition, V a, V b) {
    return hn::IfThenElse(condition == all(0), b, a);
  }

  static HWY_INLINE V of(fn::Abs, V x) { return hn::Abs(x); }
  static HWY_INLINE V of(fn::Sign, V x) {
    return hn::IfThenElseZero(x > all(0), all(1)) - hn::IfThenElseZero(x < all(0), all(1));
  }
  static HWY_INLINE V of(fn::Floor, V x) { return hn::Floor(x); }
  static HWY_INLINE V of(fn::Ceil, V x) { return hn::Ceil(x); }
  static HWY_INLINE V of(fn::Round, V x) { return hn::Round(x); }
  static HWY_INLINE V of(fn::Sqrt, V x) { return hn::Sqrt(x); }
  static HWY_INLINE V of(fn::Rsqrt, V x) { return all(1) / hn::Sqrt(x); }
  static HWY_INLINE V of(fn::Exp, V x) { return simd::exp(d, x); }
  static HWY_INLINE V of(fn::Expm1, V x) { return simd::expm1(d, x); }
  static HWY_INLINE V of(fn::Log, V x) { return simd::log(d, x); }
  static HWY_INLINE V of(fn::Log1p, V x) { return simd::log1p(d, x); }
  static HWY_INLINE V of(fn::Tanh, V x) { return simd::tanh(d, x); }
  static HWY_INLINE V of(fn::Erf, V x) { return simd::erf(d, x); }
  static HWY_INLINE V of(fn::ScaledDifference, V scale, V x, V center) {
    return scale * (x - center);
  }
  static HWY_INLINE V of(fn::ScaledExp, V scale, V x, V peak) {
    return scale * simd::exp(d, x - peak);
  }

  static HWY_INLINE V of(fn::Relu, V x) { return hn::IfThenZeroElse(x < all(0), x); }
  static HWY_INLINE V of(fn::LeakyRelu, V x, V slope) {
    return hn::IfThenElse(x > all(0), x, slope * x);
  }
  static HWY_INLINE V of(fn::Elu, V x, V alpha) {
    return hn::IfThenElse(x > all(0), x, alpha * simd::expm1(d, x));
  }
  static HWY_INLINE V of(fn::Sigmoid, V x) { return simd::sigmoid(d, x); }
  static HWY_INLINE V of(fn::Silu, V x) { return damped(x, simd::sigmoid(d, x)); }
  static HWY_INLINE V of(fn::Gelu, V x) { return damped(x, normal_distribution(x, bell(x))); }
  static HWY_INLINE V of(fn::Softplus, V x) {
    return of(fn::Relu(), x) + simd::log1p(d, simd::exp(d, hn::Neg(hn::Abs(x))));
  }

  static HWY_INLINE V of(fn::TanhBackward, V g, V x) {
    return g * (all(4) * logistic_density(x + x));
  }
  static HWY_INLINE V of(fn::ReluBackward, V g, V y) { return hn::IfThenZeroElse(y <= all(0), g); }
  static HWY_INLINE V of(fn::LeakyReluBackward, V g, V x, V slope) {
    return hn::IfThenElse(x > all(0), g, g * slope);
  }
  static HWY_INLINE V of(fn::EluBackward, V g, V x, V alpha) {
    return hn::IfThenElse(x > all(0), g, g * alpha * simd::exp(d, x));
  }
  static HWY_INLINE V of(fn::SigmoidBackward, V g, V x) { return g * logistic_density(x); }
  static HWY_INLINE V of(fn::SiluBackward, V g, V x) {
    const V gate = simd::sigmoid(d, x);
    return g * (gate + damped(x, gate * (all(1) - gate)));
  }
  static HWY_INLINE V of(fn::GeluBackward, V g, V x) {
    const V height = bell(x);
    return g * (normal_distribution(x, height) + damped(x, all(0.3989422804014327) * height));
  }
  static HWY_INLINE V of(fn::SoftplusBackward, V g, V x) { return g * simd::sigmoid(d, x); }

  static HWY_INLINE V logistic_density(V x) {
    const V small = simd::exp(d, hn::Neg(hn::Abs(x)));
    const V total = all(1) + small;
    return small / (total * total);
  }
  static HWY_INLINE V bell(V x) { return simd::exp(d, all(-0.5) * x * x); }
  /// `height` is bell(x).
  static HWY_INLINE V normal_distribution(V x, V height) {
    const V tail = all(0.5) * simd::scaled_erfc(d, all(0.7071067811865476) * hn::Abs(x)) * height;
    return hn::IfThenElse(x < all(0), tail, all(1) - tail);
  }
};

/// A plain loop, which the compiler can vectorise only with more than x86's baseline.
template <class F>
void compare_integers(void* out, const void* a, const void* b, const void* /*c*/,
                      std::int64_t count) {
  auto* __restrict results = static_cast<std::uint8_t*>(out);
  for (std::int64_t i = 0; i < count; ++i) {
    results[i] =
        F::of(static_cast<const std::int64_t*>(a)[i], static_cast<const std::int64_t*>(b)[i]);
  }
}

template <class... F>
void replace_comparisons(cpu::RowTable& table, fn::List<F...> /*functions*/) {
  ((table.at(function_of<F>, DType::int64).kernel = compare_integers<F>), ...);
}

void replace_rows(cpu::RowTable& table) {
  using namespace fn;
  using Singles = Forms<hn::ScalableTag<float> >;
  using Doubles = Forms<hn::ScalableTag<double> >;
  const List<Add, Subtract, Multiply, Divide, Negate, Reciprocal, Maximum, Minimum, Clamp, Where,
             Abs, Sign, Floor, Ceil, Round, ScaledDifference, Relu, LeakyRelu, ReluBackward,
             LeakyReluBackward>
      light;
  const List<Sqrt, Rsqrt, Exp, Expm1, Log, Log1p, Tanh, ScaledExp, Elu, Sigmoid, Silu, Softplus,
             TanhBackward, EluBackward, SigmoidBackward, SiluBackward, SoftplusBackward>
      heavy;
  rows::replace<Singles>(table, 1, light);
  rows::replace<Doubles>(table, 1, light);
  rows::replace<Singles>(table, 2, heavy);
  rows::replace<Doubles>(table, 4, heavy);
  rows::replace<Singles>(table, 4, List<Erf, Gelu, GeluBackward>());
  rows::replace<Doubles>(table, 8, List<Erf, Gelu, GeluBackward>());
  replace_comparisons(table, List<Equal, NotEqual, Less, LessEqual>());
}

#endif

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {
HWY_EXPORT(replace_rows);
void cpu::add_simd_rows(RowTable& table) {
  HWY_DYNAMIC_DISPATCH(replace_rows)(table);
  add_rare_rows(table);
  for (const DType dtype : {DType::int32, DType::int64, DType::float32, DType::float64}) {
    table.gather_own[static_cast<int>(dtype)] = gather_kernel(size_of(dtype));
  }
}
}  // namespace spool::detail
#endif
