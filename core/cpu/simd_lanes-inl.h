// What SIMD loops over rows need: partial vectors, and double lanes in which to keep totals.
#if defined(SPOOL_SIMD_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_SIMD_LANES_INL_H
#undef SPOOL_SIMD_LANES_INL_H
#else
#define SPOOL_SIMD_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <concepts>
#include <cstdint>

#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::lanes {

namespace hn = hwy::HWY_NAMESPACE;

template <class D>
inline constexpr auto count_of = static_cast<std::int64_t>(hn::MaxLanes(D()));

/// `count` elements, at most a vector's worth, and zeros after them.
template <class D, class T>
HWY_INLINE hn::Vec<D> load_first(D d, const T* from, std::int64_t count) {
  return count == count_of<D> ? hn::LoadU(d, from) : simd::PartialPortion<D>{0, count}.load(from);
}

template <class D, class T>
HWY_INLINE void store_first(hn::Vec<D> values, D d, T* to, std::int64_t count) {
  if (count == count_of<D>) return hn::StoreU(values, d, to);
  simd::PartialPortion<D>{0, count}.store(values, to);
}

/// `values` in the first `count` lanes, and `padding` in the others.
template <class D>
HWY_INLINE hn::Vec<D> keep_first(D d, hn::Vec<D> values, std::int64_t count, hn::Vec<D> padding) {
  return count == count_of<D> ? values : hn::IfThenElse(hn::FirstN(d, count), values, padding);
}

using Doubles = hn::ScalableTag<double>;

/// `values` has as many lanes as Doubles.
template <class V>
HWY_INLINE hn::Vec<Doubles> to_doubles(V values) {
  if constexpr (std::same_as<V, hn::Vec<Doubles>>) {
    return values;
  } else {
    return hn::PromoteTo(Doubles(), values);
  }
}

}  // namespace spool::detail::HWY_NAMESPACE::lanes
HWY_AFTER_NAMESPACE();

#endif
