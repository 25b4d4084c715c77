#include <spool/train/data/shards.h>

#include <algorithm>

#include <spool/train/ranks.h>

namespace spool::data::detail {
namespace {

using spool::detail::digest_of;

/// The stages that draw before a shard, or none if their draws cannot change its order.
std::vector<const Stage*> deciding_stages(const Stage& shard) {
  std::vector<const Stage*> stages = stages_of(shard);
  std::erase_if(stages, [](const Stage* stage) { return stage->traits().draws_as == nullptr; });
  const auto orders = [](const Stage* stage) { return stage->traits().orders; };
  if (std::ranges::none_of(stages, orders)) stages.clear();
  return stages;
}

}  // namespace

std::set<const Stage*> stages_before_shards(const Stage& last) {
  std::set<const Stage*> common;
  for (const Stage* stage : stages_of(last)) {
    if (!stage->traits().sharding) continue;
    for (const Stage* earlier : stages_of(*stage)) common.insert(earlier);
  }
  return common;
}

PassKeys align_shards(const Stage& last, const PassKeys& keys, bool is_resumed) {
  const auto [rank, size] = spool::detail::membership();
  PassKeys agreed;
  if (size == 1) return agreed;
  for (const Stage* shard : stages_of(last)) {
    const std::optional<Sharding>& sharding = shard->traits().sharding;
    if (!sharding || sharding->count != size || sharding->index != rank) continue;
    const std::vector<const Stage*> stages = deciding_stages(*shard);
    if (stages.empty()) continue;

    const std::string description =
        fmt::format("{} {}", source_size(*shard), describe_stages(*shard));
    std::vector<std::uint64_t> numbers;
    for (const Stage* stage : stages) {
      numbers.insert(numbers.end(), {keys.at(stage).seed, keys.at(stage).pass});
    }
    if (sharding->agree) {
      sharding->agree(fmt::format("a {} pass over {}", is_resumed ? "resumed" : "new", description),
                      numbers);
    }
    std::string seeds;
    for (std::size_t i = 0; i < stages.size(); ++i) {
      const PassKey key{numbers[2 * i], numbers[2 * i + 1]};
      if (sharding->agree) agreed[stages[i]] = key;
      // The other stages have seeds whether or not their functions draw.
      if (std::string_view(stages[i]->traits().draws_as) == "shuffle")
        seeds += fmt::format("{} ", key.seed);
    }
    spool::detail::note_shard({digest_of(description), digest_of(seeds)});
  }
  return agreed;
}

}  // namespace spool::data::detail
