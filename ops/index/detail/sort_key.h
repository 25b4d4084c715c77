// The one order by which all devices sort.
#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <spool/core/dispatch.h>
#include <spool/core/portable.h>

namespace spool::detail {

/// One of these holds any real dtype exactly.
using SortedTypes = Types<float, double, std::int64_t, std::uint64_t>;

template <class T>
using SortKey = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

/// An unsigned number that is smaller for a value that comes earlier.
template <class T>
SPOOL_HOST_DEVICE SortKey<T> sort_key(T value, bool descending) {
  using Key = SortKey<T>;
  constexpr Key ones = ~Key{0};
  constexpr Key sign = ones - ones / 2;
  Key key;
  memcpy(&key, &value, sizeof key);
  if constexpr (std::floating_point<T>) {
    constexpr auto infinity = static_cast<Key>(sizeof(T) == 4 ? 0xffULL << 23 : 0x7ffULL << 52);
    const Key magnitude = key & ~sign;
    key = key == magnitude ? sign + magnitude : sign - magnitude;
    if (magnitude > infinity) key = ones;
  } else if constexpr (std::is_signed_v<T>) {
    key ^= sign;
  }
  return descending ? ~key : key;
}

}  // namespace spool::detail
