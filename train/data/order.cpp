// The stages that choose, reorder and group elements, and leave their values alone.
#include <algorithm>
#include <functional>

#include <spool/core/philox.h>
#include <spool/train/data/stage.h>

namespace spool::data::detail {
namespace {

/// ceil(count / divisor), for any count that is not negative.
std::int64_t runs_in(std::int64_t count, std::int64_t divisor) {
  return count / divisor + (count % divisor != 0 ? 1 : 0);
}

/// Appends items until there are `count` or the input ends.
void fill(Items& items, Cursor& input, std::int64_t count) {
  while (std::ssize(items) < count) {
    Item item = input.next();
    if (!item) return;
    items.push_back(std::move(item));
  }
}

}  // namespace

Plan filter(const Plan& input, std::function<bool(Item&)> keep) {
  const Cardinality output{.is_endless = input->cardinality.is_endless};
  auto open = [keep = std::move(keep)](const Stage& stage, const Epoch& epoch) {
    return make_cursor(epoch, [&, source = stage.open_input(epoch), key = epoch.key(stage),
                               index = std::int64_t{0}]() mutable {
      while (Item item = source->next()) {
        const RandomScope draws(element_state(key, index++));
        if (!keep(item)) continue;
        item.unload();
        return item;
      }
      return Item();
    });
  };
  return make_stage({input}, output, std::move(open), ordering_traits("filter", "filter"));
}

Plan shuffle(const Plan& input, Seed seed, std::optional<std::int64_t> buffer) {
  if (!buffer && input->cardinality.is_endless) {
    fail("shuffle: the input never ends; shuffle before repeat, or give a .buffer");
  }
  const std::int64_t capacity = buffer.value_or(INT64_MAX);
  check_at_least("shuffle", "the buffer", capacity, 1);
  const auto open = [capacity](const Stage& stage, const Epoch& epoch) {
    return make_cursor(epoch, [capacity, source = stage.open_input(epoch), window = Items(),
                               key = epoch.key(stage), draws = std::uint64_t{0}]() mutable {
      fill(window, *source, capacity);
      if (window.empty()) return Item();
      // The other half of the bits seeds the draws of a map, which may have the same key.
      const std::uint64_t bits = spool::detail::philox(key, draws++, 0).wide(1);
      std::swap(window[spool::detail::below(window.size(), bits)], window.back());
      Item chosen = std::move(window.back());
      window.pop_back();
      return chosen;
    });
  };
  return make_stage(
      {input}, input->cardinality, open,
      ordering_traits("shuffle", buffer ? fmt::format("shuffle(buffer {})", capacity) : "shuffle",
                      seed));
}

Plan group(const char* op, const Plan& input, std::int64_t size, bool drop_last) {
  check_at_least(op, "the size", size, 1);
  Cardinality output = input->cardinality;
  if (output.size) output.size = drop_last ? *output.size / size : runs_in(*output.size, size);
  const auto open = [=](const Stage& stage, const Epoch& epoch) {
    return make_cursor(epoch, [=, source = stage.open_input(epoch.from(epoch.first, size))] {
      constexpr std::int64_t most_reserved = 4096;  // The size may be far more than the input's.
      Items items;
      items.reserve(std::min(size, most_reserved));
      fill(items, *source, size);
      return std::ssize(items) < (drop_last ? size : 1) ? Item() : Item(box(std::move(items)));
    });
  };
  return make_stage(
      {input}, output, open,
      {.can_seek = true,
       .signature = fmt::format("batch({}{})", size, drop_last ? ", drop_last" : "")});
}

Plan bucket(const Plan& input, std::function<std::int64_t(Item&)> length, const Shape& boundaries,
            std::int64_t size, bool drop_last) {
  check_at_least("bucket_by_length", "the size", size, 1);
  if (std::ranges::adjacent_find(boundaries, std::greater_equal()) != boundaries.end()) {
    fail("bucket_by_length: the boundaries are {}, but must increase", boundaries);
  }
  const Cardinality output{.is_endless = input->cardinality.is_endless};
  auto open = [=, length = std::move(length)](const Stage& stage, const Epoch& epoch) {
    return make_cursor(epoch, [&, source = stage.open_input(epoch), key = epoch.key(stage),
                               buckets = std::vector<Items>(boundaries.size() + 1),
                               index = std::int64_t{0}]() mutable {
      while (Item item = source->next()) {
        const RandomScope draws(element_state(key, index++));
        Items& items =
            buckets[std::ranges::upper_bound(boundaries, length(item)) - boundaries.begin()];
        items.push_back(std::move(item));
        if (std::ssize(items) == size) return Item(box(std::exchange(items, {})));
      }
      for (Items& items : buckets) {
        if (!items.empty() && !drop_last) return Item(box(std::exchange(items, {})));
      }
      return Item();
    });
  };
  return make_stage(
      {input}, output, std::move(open),
      ordering_traits("bucket_by_length", fmt::format("bucket_by_length({}, {}{})", boundaries,
                                                      size, drop_last ? ", drop_last" : "")));
}

Plan take(const Plan& input, std::int64_t count) {
  check_at_least("take", "the count", count, 0);
  Cardinality output;
  if (input->cardinality.size) output.size = std::min(*input->cardinality.size, count);
  if (input->cardinality.is_endless) output.size = count;
  const auto open = [count](const Stage& stage, const Epoch& epoch) {
    return make_cursor(epoch,
                       [left = count - epoch.first, source = stage.open_input(epoch)]() mutable {
                         return left-- > 0 ? source->next() : Item();
                       });
  };
  return make_stage({input}, output, open,
                    {.can_seek = true, .signature = fmt::format("take({})", count)});
}

Plan repeat(const Plan& input, std::optional<std::int64_t> count) {
  if (count) check_at_least("repeat", "the count", *count, 0);
  Cardinality output = input->cardinality;
  if (count == 0 || output.size == 0) {
    output = {.size = 0};
  } else if (!count) {
    output = {.is_endless = true};
  } else if (output.size && __builtin_mul_overflow(*output.size, *count, &*output.size)) {
    output = {};
  }
  const std::int64_t period = input->cardinality.size.value_or(0);
  const auto open = [count, period](const Stage& stage, const Epoch& epoch) {
    const std::int64_t whole_rounds = period > 0 ? epoch.first / period : 0;
    return make_cursor(epoch, [&stage, epoch, count, source = CursorPtr(), round = whole_rounds,
                               skip = epoch.first - whole_rounds * period]() mutable {
      Item item = source ? source->next() : Item();
      while (!item && (!count || round < *count)) {
        source.reset();
        source = stage.open_input(epoch.repeated(round++).from(std::exchange(skip, 0)));
        item = source->next();
        if (!count) break;
      }
      return item;
    });
  };
  return make_stage(
      {input}, output, open,
      {.can_seek = period > 0, .signature = count ? fmt::format("repeat({})", *count) : "repeat"});
}

Plan shard(const Plan& input, std::int64_t count, std::int64_t index, Agree agree) {
  check_at_least("shard", "the count", count, 1);
  if (index < 0 || index >= count)
    fail("shard: the index is {}, but must be in [0, {})", index, count);
  Cardinality output = input->cardinality;
  if (output.size) output.size = runs_in(std::max<std::int64_t>(*output.size - index, 0), count);
  const auto open = [=](const Stage& stage, const Epoch& epoch) {
    CursorPtr cursor = stage.open_input(epoch.from(epoch.first, count));
    return make_cursor(epoch, [count, skip = index, source = std::move(cursor)]() mutable {
      Item item = source->next();
      for (; item && skip > 0; --skip) item = source->next();
      skip = count - 1;
      return item;
    });
  };
  return make_stage({input}, output, open,
                    {.can_seek = true,
                     .signature = fmt::format("shard({})", count),
                     .sharding = Sharding{count, index, std::move(agree)}});
}

Plan zip(std::vector<Plan> inputs) {
  Cardinality output{.is_endless = true};
  for (const Plan& input : inputs) {
    const Cardinality other = input->cardinality;
    if (output.is_endless) {
      output = other;
    } else if (!other.is_endless) {
      output.size = std::min(output.size, other.size);  // An unknown size counts as the least.
    }
  }
  const auto open = [](const Stage& stage, const Epoch& epoch) {
    std::vector<CursorPtr> cursors;
    cursors.reserve(stage.inputs.size());
    for (const Plan& input : stage.inputs) cursors.push_back(input->open(epoch));
    return make_cursor(epoch, [sources = std::move(cursors)] {
      Items items;
      for (const CursorPtr& source : sources) {
        if (!items.emplace_back(source->next())) return Item();
      }
      return Item(box(std::move(items)));
    });
  };
  return make_stage(std::move(inputs), output, open, {.can_seek = true, .signature = "zip"});
}

}  // namespace spool::data::detail
