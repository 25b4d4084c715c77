// The functions that training spends its time in, compiled for vectors.
#include <spool/core/cpu/simd.h>

#include <tuple>

#include <spool/ops/elementwise/cpu/rows.h>

#define HWY_TARGET_INCLUDE "spool/ops/elementwise/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_halves-inl.h>
#include <spool/core/cpu/simd_vector-inl.h>
#include <spool/ops/elementwise/cpu/simd-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

#if !SPOOL_HAS_VECTORS

// The portable rows are faster than Highway's emulated vectors.
void replace_rows(cpu::RowTable& /*table*/) {}

#else

namespace hn = hwy::HWY_NAMESPACE;

/// The same definitions, compiled for this target.
namespace on_vectors {
using namespace fn;
#include <spool/ops/elementwise/detail/functions-inl.h>  // NOLINT(readability-duplicate-include)
}  // namespace on_vectors

template <int Index, class... F>
auto function_at(fn::List<F...> /*functions*/) -> std::tuple_element_t<Index, std::tuple<F...> >;

template <class D>
struct Forms {
  static constexpr D d{};

  template <class F, class... V>
  static HWY_INLINE hn::Vec<D> of(F /*function*/, V... lanes) {
    using Twin = decltype(function_at<function_of<F>.index>(on_vectors::AllFunctions()));
    return Twin::of(simd::Vector<D>(lanes)...).raw;
  }

#if HWY_ARCH_X86
  // x86's max and min give their second operand on a tie or a NaN. They therefore match the
  // definitions, in fewer instructions, wherever b is a number.
  static HWY_INLINE hn::Vec<D> of(fn::Maximum /*function*/, hn::Vec<D> a, hn::Vec<D> b) {
    return hn::IfThenElse(hn::Eq(b, b), hn::Max(b, a), b);
  }
  static HWY_INLINE hn::Vec<D> of(fn::Minimum /*function*/, hn::Vec<D> a, hn::Vec<D> b) {
    return hn::IfThenElse(hn::Eq(b, b), hn::Min(b, a), b);
  }
  static HWY_INLINE hn::Vec<D> of(fn::Clamp /*function*/, hn::Vec<D> x, hn::Vec<D> low,
                                  hn::Vec<D> high) {
    return of(fn::Minimum(), of(fn::Maximum(), x, low), high);
  }
#endif
};

using Singles = Forms<hn::ScalableTag<float> >;
using Doubles = Forms<hn::ScalableTag<double> >;

/// Converts in registers. For a light function, passes through buffers would take most of the time.
template <class F, class Half>
HWY_FLATTEN void map_halves(void* out, const void* a, const void* b, const void* /*c*/,
                            std::int64_t count) {
  using simd::Halves;
  static_assert(F::arity <= 2 && cpu::row_group % (2 * Halves::lanes) == 0);
  const auto result_at = [=](std::int64_t i) HWY_ATTR {
    const auto first = Halves::load(static_cast<const Half*>(a) + i);
    if constexpr (F::arity == 1) {
      return Singles::of(F(), first);
    } else {
      return Singles::of(F(), first, Halves::load(static_cast<const Half*>(b) + i));
    }
  };
  for (std::int64_t i = 0; i < count; i += 2 * Halves::lanes) {
    Halves::store(result_at(i), result_at(i + Halves::lanes), static_cast<Half*>(out) + i);
  }
}

template <class... F>
void add_half_rows(cpu::RowTable& table, fn::List<F...> /*functions*/) {
  ((table.at(function_of<F>, DType::float16).on_halves = map_halves<F, Float16>), ...);
  ((table.at(function_of<F>, DType::bfloat16).on_halves = map_halves<F, BFloat16>), ...);
}

/// A plain loop, which the compiler can vectorise only with more than x86's baseline.
template <class F, class T>
void compare(void* out, const void* a, const void* b, const void* /*c*/, std::int64_t count) {
  auto* __restrict results = static_cast<std::uint8_t*>(out);
  for (std::int64_t i = 0; i < count; ++i) {
    results[i] = F::of(static_cast<const T*>(a)[i], static_cast<const T*>(b)[i]);
  }
}

template <class... F>
void replace_comparisons(cpu::RowTable& table, fn::List<F...> /*functions*/) {
  ((table.at(function_of<F>, DType::int64).kernel = compare<F, std::int64_t>), ...);
  ((table.at(function_of<F>, DType::float32).kernel = compare<F, float>), ...);
  ((table.at(function_of<F>, DType::float64).kernel = compare<F, double>), ...);
}

void replace_rows(cpu::RowTable& table) {
  using namespace fn;
  const List<Add, Subtract, Multiply, Divide, Negate, Reciprocal, Maximum, Minimum, Clamp, Where,
             Abs, Sign, Floor, Ceil, Round, ScaledDifference, Relu, LeakyRelu, ReluBackward,
             LeakyReluBackward>
      light;
  const List<Sqrt, Rsqrt, Exp, Expm1, Log, Log1p, Tanh, LogAddExp, XLogY, ScaledExp, Elu, Sigmoid,
             Silu, GeluTanh, Softplus, TanhBackward, EluBackward, SigmoidBackward, SiluBackward,
             GeluTanhBackward, SoftplusBackward>
      heavy;
  rows::replace<Singles>(table, 1, light);
  rows::replace<Doubles>(table, 1, light);
  rows::replace<Singles>(table, 2, heavy);
  rows::replace<Doubles>(table, 4, heavy);
  rows::replace<Singles>(table, 4, List<Erf, Gelu, GeluBackward>());
  rows::replace<Doubles>(table, 8, List<Erf, Gelu, GeluBackward>());
  add_half_rows(table, List<Add, Subtract, Multiply, Divide, Negate, Maximum, Minimum, Abs, Sign,
                            Relu, ReluBackward>());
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
  add_gelu_rows(table);
}
}  // namespace spool::detail
#endif
