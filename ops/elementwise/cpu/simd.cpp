// The functions that training spends its time in, compiled for vectors.
#include <spool/core/cpu/simd.h>

#include <tuple>

#include <spool/ops/elementwise/cpu/rows.h>

#define HWY_TARGET_INCLUDE "spool/ops/elementwise/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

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
};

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
  using Singles = Forms<hn::ScalableTag<float> >;
  using Doubles = Forms<hn::ScalableTag<double> >;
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
