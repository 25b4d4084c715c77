// A stable counting sort on several threads.
#pragma once

#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include <spool/core/cpu/parts.h>

namespace spool::detail::cpu {

/// Writes `item_at(i)`, for i in [0, size), to `to` in the order of `bucket_of(item)`, which is
/// below `buckets`. Each of `parts` threads reads an even share. Returns where each bucket starts,
/// and then `size`.
template <class Item, class ItemAt, class BucketOf>
std::vector<std::int64_t> partition(Item* to, std::int64_t size, std::int64_t parts,
                                    std::int64_t buckets, const ItemAt& item_at,
                                    const BucketOf& bucket_of) {
  std::vector<std::int64_t> places(parts * buckets);
  const auto for_each_item = [&](const auto& visit) {
    for_each_part(parts, size, [&](std::int64_t part, std::int64_t begin, std::int64_t end) {
      // Copies, which no store can change.
      const auto [read, classify, act] = std::tuple(item_at, bucket_of, visit);
      std::int64_t* const own = places.data() + part * buckets;
      for (std::int64_t i = begin; i < end; ++i) {
        const Item item = read(i);
        act(item, own[classify(item)]);
      }
    });
  };
  for_each_item([](const Item& /*item*/, std::int64_t& count) { ++count; });
  std::vector<std::int64_t> starts(buckets + 1);
  for (std::int64_t bucket = 0, place = 0; bucket < buckets; ++bucket) {
    for (std::int64_t part = 0; part < parts; ++part) {
      place += std::exchange(places[part * buckets + bucket], place);
    }
    starts[bucket + 1] = place;
  }
  for_each_item([to](const Item& item, std::int64_t& next) { to[next++] = item; });
  return starts;
}

}  // namespace spool::detail::cpu
