// Reading and writing portions of an array of any floating type, as vectors of its compute type.
//
// Highway compiles a file once for each target, hence the toggling include guard.
#if defined(SPOOL_SIMD_WIDENING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_SIMD_WIDENING_INL_H
#undef SPOOL_SIMD_WIDENING_INL_H
#else
#define SPOOL_SIMD_WIDENING_INL_H
#endif

#include <hwy/highway.h>

#include <concepts>
#include <cstdint>
#include <cstring>

#include <spool/core/cpu/simd_halves-inl.h>
#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/core/numbers.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::simd {

template <class D>
HWY_INLINE std::int64_t count_of(WholePortion<D> /*at*/) {
  return lanes_of<D>;
}
template <class D>
HWY_INLINE std::int64_t count_of(PartialPortion<D> at) {
  return at.count;
}

/// Only AVX-512 can mask 16-bit lanes without touching their memory.
template <class Portion>
inline constexpr bool moves_halves = HWY_TARGET == HWY_AVX3 || !requires(Portion at) { at.count; };

template <template <class> class Portion, class D, class S>
HWY_INLINE auto load(Portion<D> at, const S* array) {
  [[maybe_unused]] const hn::Rebind<float, D> d;
  if constexpr (!HalfPrecision<S>) {
    return at.load(array);
#if SPOOL_HAS_VECTORS
  } else if constexpr (moves_halves<Portion<D>> && std::same_as<S, BFloat16>) {
    const hn::Rebind<std::uint32_t, D> words;
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(words, at.load(&array->bits))));
  } else if constexpr (moves_halves<Portion<D>>) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), at.load(&array->bits)));
#endif
  } else {
    float lanes[lanes_of<D>] = {};
    for (std::int64_t i = 0; i < count_of(at); ++i) lanes[i] = array[at.offset + i];
    return hn::LoadU(d, lanes);
  }
}

template <template <class> class Portion, class D, class S>
HWY_INLINE void store(Portion<D> at, hn::Vec<D> values, S* array) {
  if constexpr (!HalfPrecision<S>) {
    at.store(values, array);
  } else {
    S rounded[2 * lanes_of<D>];
#if SPOOL_HAS_VECTORS
    Halves::store(values, values, rounded);
#else
    float lanes[lanes_of<D>];
    hn::StoreU(values, D(), lanes);
    for (std::int64_t i = 0; i < lanes_of<D>; ++i) rounded[i] = S(lanes[i]);
#endif
    if constexpr (SPOOL_HAS_VECTORS && moves_halves<Portion<D>>) {
      const hn::Rebind<std::uint16_t, D> bits;
      const auto halves = hn::LoadU(bits, &rounded->bits);
      store_first(halves, bits, &array[at.offset].bits, count_of(at));
    } else {
      std::memcpy(array + at.offset, rounded, count_of(at) * sizeof(S));
    }
  }
}

}  // namespace spool::detail::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();

#endif
