#pragma once

#include <cstdint>
#include <utility>

#include <spool/core/cpu/radix_sort.h>

namespace spool::detail::cpu {

template <class Item>
using KeyPair = std::pair<decltype(key_of(Item())), decltype(key_of(Item()))>;

/// The least and the greatest key of some items of radix_sort, on the calling thread.
template <class Item>
KeyPair<Item> extreme_keys(const Item* items, std::int64_t size);

}  // namespace spool::detail::cpu
