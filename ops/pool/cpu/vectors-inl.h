// What pooling's SIMD kernels share.
//
// Highway compiles a file once for each target, hence the toggling include guard.
#if defined(SPOOL_POOL_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_POOL_VECTORS_INL_H
#undef SPOOL_POOL_VECTORS_INL_H
#else
#define SPOOL_POOL_VECTORS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::simd {

/// Prefetches into the L2 cache, which allows more outstanding misses than L1.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

/// Whether a later value displaces the best so far: it is larger, or the first NaN.
template <class V>
HWY_INLINE auto displaces(V value, V best) {
  return hn::AndNot(hn::Le(value, best), hn::Eq(best, best));
}

template <class D, class To>
HWY_INLINE void store_as(D d, hn::Vec<D> values, To* to) {
  if constexpr (std::is_same_v<hn::TFromD<D>, To>) {
    hn::StoreU(values, d, to);
  } else {
    const hn::Rebind<To, D> narrow;
    hn::StoreU(hn::TruncateTo(narrow, values), narrow, to);
  }
}

/// The bits of a vector of windows' values, but 0 for those that chose another tap.
template <class D>
HWY_INLINE hn::Vec<D> values_with_tap(D d, const void* values, const std::uint8_t* taps,
                                      hn::Vec<D> tap) {
  const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, D>(), taps);
  hn::Vec<D> chosen;
  if constexpr (sizeof(hn::TFromD<D>) == 8) {
    chosen = hn::PromoteTo(d, hn::PromoteTo(hn::Rebind<std::uint32_t, D>(), bytes));
  } else {
    chosen = hn::PromoteTo(d, bytes);
  }
  // A select would become a masked load, which is much slower from memory on Zen 5.
  return hn::And(hn::VecFromMask(d, hn::Eq(chosen, tap)),
                 hn::LoadU(d, static_cast<const hn::TFromD<D>*>(values)));
}

/// Prefetches the windows some way past `at`.
template <class T>
HWY_INLINE void prefetch_windows(const T* values, const std::uint8_t* taps, std::int64_t at) {
  constexpr std::int64_t lead = 1024;
  prefetch(values + at + lead);
  prefetch(taps + at + lead);
}

/// A memcpy from the first-level cache, with non-temporal stores. A fence would take as long as the
/// copy, so the thread calls hwy::FlushStream once, after its last.
HWY_INLINE void stream_out(void* destination, const void* source, std::int64_t bytes) {
  constexpr std::int64_t line = 64;
  auto* const to = static_cast<std::byte*>(destination);
  const auto* const from = static_cast<const std::byte*>(source);
  const Full<std::uint32_t> d;
  const auto begin = std::min<std::int64_t>(-reinterpret_cast<std::uintptr_t>(to) % line, bytes);
  const std::int64_t end = bytes - (bytes - begin) % line;
  std::memcpy(to, from, begin);
  for (std::int64_t i = begin; i < end; i += 4 * full_lanes<std::uint32_t>) {
    hn::Stream(hn::LoadU(d, reinterpret_cast<const std::uint32_t*>(from + i)), d,
               reinterpret_cast<std::uint32_t*>(to + i));
  }
  std::memcpy(to + end, from + end, bytes - end);
}

}  // namespace spool::detail::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();

#endif
