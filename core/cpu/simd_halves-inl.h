// The 16-bit floats in memory, as vectors of float. Highway converts them wrongly with its
// emulated vectors, so these exist only where SPOOL_HAS_VECTORS is true.
//
// Highway compiles a file once for each target, hence the toggling include guard.
#if defined(SPOOL_SIMD_HALVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_SIMD_HALVES_INL_H
#undef SPOOL_SIMD_HALVES_INL_H
#else
#define SPOOL_SIMD_HALVES_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>
#include <cstdint>

#include <spool/core/float16.h>

#if SPOOL_HAS_VECTORS
HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::simd {

namespace hn = hwy::HWY_NAMESPACE;

struct Halves {
  static constexpr hn::ScalableTag<float> d{};
  static constexpr std::int64_t lanes = hn::MaxLanes(d);
  using V = hn::Vec<decltype(d)>;

  static HWY_INLINE V load(const Float16* from) {
    return hn::PromoteTo(d, hn::BitCast(halves, hn::LoadU(bits, &from->bits)));
  }
  static HWY_INLINE V load(const BFloat16* from) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(words, hn::LoadU(bits, &from->bits))));
  }

  /// Stores two vectors, rounded to the nearest, ties to even.
  static HWY_INLINE void store(V first, V second, Float16* to) {
    hn::StoreU(hn::BitCast(bits, hn::DemoteTo(halves, first)), bits, &to->bits);
    hn::StoreU(hn::BitCast(bits, hn::DemoteTo(halves, second)), bits, &to[lanes].bits);
  }
  /// Highway's own conversion truncates in some releases.
  static HWY_INLINE void store(V first, V second, BFloat16* to) {
    const hn::Repartition<std::uint16_t, decltype(d)> both;
    const auto rounded = [&](V x) HWY_ATTR {
      const auto word = hn::BitCast(words, hn::IfThenElse(x == x, x, hn::Set(d, NAN)));
      const auto is_odd = hn::ShiftRight<16>(word) & hn::Set(words, 1);
      return hn::BitCast(both, word + hn::Set(words, 0x7fff) + is_odd);
    };
    hn::StoreU(hn::ConcatOdd(both, rounded(second), rounded(first)), both, &to->bits);
  }

 private:
  static constexpr hn::Rebind<std::uint16_t, decltype(d)> bits{};
  static constexpr hn::Rebind<std::uint32_t, decltype(d)> words{};
  static constexpr hn::Rebind<hwy::float16_t, decltype(d)> halves{};
};

}  // namespace spool::detail::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();
#endif

#endif
