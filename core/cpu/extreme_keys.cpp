// A plain loop, which the compiler vectorises for each target. The baseline of x86 has no vector
// minimum of unsigned numbers.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <tuple>

#include <spool/core/cpu/extreme_keys.h>

#define HWY_TARGET_INCLUDE "spool/core/cpu/extreme_keys.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;

template <class Item>
KeyPair<Item> extremes(const Item* items, std::int64_t size) {
  using Key = decltype(key_of(*items));
  Key low = std::numeric_limits<Key>::max();
  Key high = 0;
  for (std::int64_t i = 0; i < size; ++i) {
    low = std::min(low, key_of(items[i]));
    high = std::max(high, key_of(items[i]));
  }
  return {low, high};
}

auto extreme_key_loops() {
  return std::tuple{&extremes<std::uint32_t>, &extremes<std::uint64_t>,
                    &extremes<Keyed<std::uint32_t>>, &extremes<Keyed<std::uint64_t>>};
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(extreme_key_loops);

template <class Item>
cpu::KeyPair<Item> cpu::extreme_keys(const Item* items, std::int64_t size) {
  using Loop = KeyPair<Item> (*)(const Item*, std::int64_t);
  return std::get<Loop>(HWY_DYNAMIC_DISPATCH(extreme_key_loops)())(items, size);
}

namespace cpu {

using std::uint32_t;
using std::uint64_t;
template KeyPair<uint32_t> extreme_keys(const uint32_t*, std::int64_t);
template KeyPair<uint64_t> extreme_keys(const uint64_t*, std::int64_t);
template KeyPair<Keyed<uint32_t>> extreme_keys(const Keyed<uint32_t>*, std::int64_t);
template KeyPair<Keyed<uint64_t>> extreme_keys(const Keyed<uint64_t>*, std::int64_t);

}  // namespace cpu
}  // namespace spool::detail
#endif
