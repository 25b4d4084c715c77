// Loops over arrays whose length need not be a whole number of vectors, with one body for both the
// whole vectors and the rest:
//
//   for_each_portion(d, count, [&](auto at) HWY_ATTR { at.store(hn::Neg(at.load(x)), y); });
//
// Highway compiles a file once for each target, hence the toggling include guard.
#if defined(SPOOL_SIMD_PORTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_SIMD_PORTION_INL_H
#undef SPOOL_SIMD_PORTION_INL_H
#else
#define SPOOL_SIMD_PORTION_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <concepts>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::simd {

namespace hn = hwy::HWY_NAMESPACE;

/// The widest vector of T.
template <class T>
using Full = hn::ScalableTag<T>;
template <class D>
inline constexpr std::int64_t lanes_of = hn::MaxLanes(D());
template <class T>
inline constexpr std::int64_t full_lanes = lanes_of<Full<T>>;

/// One vector of D, from `offset`. It reads arrays of any type, as many elements as D has lanes.
template <class D>
struct WholePortion {
  std::int64_t offset;

  template <class T>
  HWY_INLINE auto load(const T* array) const {
    return hn::LoadU(hn::Rebind<T, D>(), array + offset);
  }
  HWY_INLINE void store(hn::Vec<D> values, hn::TFromD<D>* array) const {
    hn::StoreU(values, D(), array + offset);
  }
  HWY_INLINE hn::Vec<D> zero_unused(hn::Vec<D> values) const { return values; }
};

/// The same for the first `count` lanes. The others load as zero, and their memory is not touched.
template <class D>
struct PartialPortion {
  /// Elsewhere Highway's masked accesses may touch the whole vector.
  static constexpr bool has_masked_access =
      !HWY_MEM_OPS_MIGHT_FAULT || (HWY_TARGET == HWY_AVX2 && !HWY_IS_ASAN);

  std::int64_t offset;
  std::int64_t count;

  template <class T>
  HWY_INLINE auto load(const T* array) const {
    const hn::Rebind<T, D> d;
    if constexpr (has_masked_access) {
      return hn::MaskedLoad(hn::FirstN(d, count), d, array + offset);
    } else {
      T lanes[hn::MaxLanes(D())] = {};
      std::copy_n(array + offset, count, lanes);
      return hn::LoadU(d, lanes);
    }
  }
  HWY_INLINE void store(hn::Vec<D> values, hn::TFromD<D>* array) const {
    if constexpr (has_masked_access) {
      hn::BlendedStore(values, hn::FirstN(D(), count), D(), array + offset);
    } else {
      hn::TFromD<D> lanes[hn::MaxLanes(D())];
      hn::StoreU(values, D(), lanes);
      std::copy_n(lanes, count, array + offset);
    }
  }
  HWY_INLINE hn::Vec<D> zero_unused(hn::Vec<D> values) const {
    return hn::IfThenElseZero(hn::FirstN(D(), count), values);
  }
};

/// Calls `body` on portions that cover [begin, end), in order.
template <class D, class Body>
HWY_INLINE void for_each_portion(D /*d*/, std::int64_t begin, std::int64_t end, const Body& body) {
  for (; begin + lanes_of<D> <= end; begin += lanes_of<D>) body(WholePortion<D>{begin});
  if constexpr (lanes_of<D> > 1) {
    if (begin < end) body(PartialPortion<D>{begin, end - begin});
  }
}

template <class D, class Body>
HWY_INLINE void for_each_portion(D d, std::int64_t count, const Body& body) {
  for_each_portion(d, 0, count, body);
}

/// `count` elements, at most a vector's worth, and zeros after them.
template <class D, class T>
HWY_INLINE hn::Vec<D> load_first(D d, const T* from, std::int64_t count) {
  return count == lanes_of<D> ? hn::LoadU(d, from) : PartialPortion<D>{0, count}.load(from);
}

template <class D, class T>
HWY_INLINE void store_first(hn::Vec<D> values, D d, T* to, std::int64_t count) {
  if (count == lanes_of<D>) return hn::StoreU(values, d, to);
  PartialPortion<D>{0, count}.store(values, to);
}

/// `values` in the first `count` lanes, and `padding` in the others.
template <class D>
HWY_INLINE hn::Vec<D> keep_first(D d, hn::Vec<D> values, std::int64_t count, hn::Vec<D> padding) {
  return count == lanes_of<D> ? values : hn::IfThenElse(hn::FirstN(d, count), values, padding);
}

/// `values` has as many lanes as a full vector of doubles.
template <class V>
HWY_INLINE hn::Vec<Full<double>> to_doubles(V values) {
  if constexpr (std::same_as<V, hn::Vec<Full<double>>>) {
    return values;
  } else {
    return hn::PromoteTo(Full<double>(), values);
  }
}

}  // namespace spool::detail::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();

#endif
