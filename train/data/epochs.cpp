// Starting an epoch, and saving and restoring the position in one.
#include <algorithm>
#include <mutex>
#include <set>

#include <spool/autograd/grad_mode.h>
#include <spool/core/fork.h>
#include <spool/train/data/stage.h>
#include <spool/train/ranks.h>
#include <spool/train/state_transfer.h>

namespace spool::data::detail {

/// A reader's progress through an epoch, which its dataset can save.
struct Progress {
  enum Status : std::uint8_t { under_way, displaced, ended };

  const Stage* root = nullptr;
  EpochKeys keys;
  std::atomic<std::int64_t> position = 0;
  /// An epoch is displaced when a state is loaded into its dataset.
  std::atomic<Status> status = under_way;
};

namespace {

using namespace spool::detail;

/// Stands for no position, and for no known size.
constexpr std::int64_t none = -1;

/// Guards every stage's history.
constinit ForkSafeMutex history_mutex;

/// The stages that draw random numbers, each with the start of its names in a state. The others
/// have no state, so that `prefetch` or `copy_to` may be added or removed between a save and a
/// load.
std::vector<std::pair<const Stage*, std::string>> random_stages(const Plan& plan) {
  std::vector<std::pair<const Stage*, std::string>> named;
  for (const Stage* stage : stages_of(*plan)) {
    if (const char* name = stage->traits.state_name) {
      named.emplace_back(stage, fmt::format("{}.{}.", named.size(), name));
    }
  }
  return named;
}

/// The newest epoch under way whose last stage is `root`, or null.
std::shared_ptr<Progress> current_progress(const Stage& root) {
  std::shared_ptr<Progress> newest;
  bool is_read_indirectly = false;
  for (const auto& handle : root.history.readers) {
    const std::shared_ptr<Progress> progress = handle.lock();
    if (progress == nullptr || progress->status != Progress::under_way) continue;
    if (progress->root == &root) newest = progress;
    is_read_indirectly |= progress->root != &root;
  }
  if (newest == nullptr && is_read_indirectly) {
    fail(
        "Dataset: its position is unknown, as it is being read through further stages; save and "
        "load the state of the dataset that the loop reads");
  }
  return newest;
}

/// The stages that draw before a shard, or none if their draws cannot change its order.
std::vector<const Stage*> deciding_stages(const Stage& shard) {
  std::vector<const Stage*> stages = stages_of(shard);
  std::erase_if(stages, [](const Stage* stage) { return stage->traits.state_name == nullptr; });
  const auto affects_order = [](const Stage* stage) { return stage->traits.affects_order; };
  if (std::ranges::none_of(stages, affects_order)) stages.clear();
  return stages;
}

/// The stages that feed a shard, and so are common to all ranks.
std::set<const Stage*> stages_before_shards(const Stage& last) {
  std::set<const Stage*> common;
  for (const Stage* stage : stages_of(last)) {
    if (!stage->traits.sharding) continue;
    for (const Stage* earlier : stages_of(*stage)) common.insert(earlier);
  }
  return common;
}

/// Shards partition an epoch only if every rank orders it the same way. For the stages
/// before a World::shard, this returns rank 0's keys, to replace those in `keys`. For a
/// Dataset::shard it records the seeds, so that the next collective call can compare them between
/// the ranks.
EpochKeys align_shards(const Stage& last, const EpochKeys& keys, bool is_resumed) {
  const auto [rank, size] = membership();
  EpochKeys agreed;
  if (size == 1) return agreed;
  for (const Stage* shard : stages_of(last)) {
    const std::optional<Sharding>& sharding = shard->traits.sharding;
    if (!sharding || sharding->count != size || sharding->index != rank) continue;
    const std::vector<const Stage*> stages = deciding_stages(*shard);
    if (stages.empty()) continue;

    const std::string description =
        fmt::format("{} {}", source_size(*shard), describe_stages(*shard));
    std::vector<std::uint64_t> numbers;
    for (const Stage* stage : stages) {
      numbers.insert(numbers.end(), {keys.at(stage).seed, keys.at(stage).number});
    }
    if (sharding->agree) {
      sharding->agree(fmt::format("a {} pass over {}", is_resumed ? "resumed" : "new", description),
                      numbers);
    }
    std::string seeds;
    for (std::size_t i = 0; i < stages.size(); ++i) {
      const EpochKey key{numbers[2 * i], numbers[2 * i + 1]};
      if (sharding->agree) agreed[stages[i]] = key;
      // The other stages have seeds whether or not their functions draw.
      if (std::string_view(stages[i]->traits.state_name) == "shuffle")
        seeds += fmt::format("{} ", key.seed);
    }
    note_shard({digest_of(description), digest_of(seeds)});
  }
  return agreed;
}

/// Gives each stage its next epoch number, or resumes the epoch that was loaded.
std::shared_ptr<Progress> begin_epoch(const Plan& plan, std::optional<std::uint64_t> number) {
  const auto progress = std::make_shared<Progress>();
  progress->root = plan.get();
  std::unique_lock lock(history_mutex);
  std::optional<Bookmark> bookmark = std::exchange(plan->history.bookmark, std::nullopt);
  const auto is_of_another_epoch = [&](const auto& entry) {
    return entry.second.number != *number;
  };
  if (number && bookmark && std::ranges::any_of(bookmark->keys, is_of_another_epoch)) {
    bookmark.reset();
  }
  for (const Stage* stage : stages_of(*plan)) {
    History& history = stage->history;
    std::erase_if(history.readers, [](const auto& handle) { return handle.expired(); });
    history.readers.push_back(progress);
    if (bookmark || stage->traits.state_name == nullptr) continue;
    if (number) history.next.number = *number;
    progress->keys[stage] = history.next;
    ++history.next.number;
  }
  if (bookmark) {
    progress->keys = std::move(bookmark->keys);
    progress->position = bookmark->position;
  }

  // align_shards may wait for the other ranks, so the lock is released.
  const EpochKeys own = progress->keys;
  lock.unlock();
  const EpochKeys agreed = align_shards(*plan, own, bookmark.has_value());
  lock.lock();
  for (const auto& [stage, key] : agreed) {
    progress->keys[stage] = key;
    EpochKey& next = stage->history.next;
    next = {key.seed, bookmark ? next.number : key.number + 1};
  }
  return progress;
}

/// A cursor from the epoch's first element on. Where the size is unknown, only reading the element
/// before it shows that a loaded position lies within the epoch.
CursorPtr open_checked(const Stage& stage, const Epoch& epoch) {
  const Cardinality cardinality = stage.cardinality;
  if (epoch.first == 0 || cardinality.size || cardinality.is_endless) return stage.open(epoch);
  return make_cursor(epoch, [input = stage.open(epoch.from(epoch.first - 1)),
                             position = epoch.first, is_checked = false]() mutable {
    if (!std::exchange(is_checked, true) && !input->next()) {
      fail(
          "Dataset: the loaded state is from after {} elements, but this pass has fewer; the data "
          "and the pipeline can change only between passes",
          position);
    }
    return input->next();
  });
}

/// Throws unless a position in the `saved` epoch means the same in the `present` one.
void check_same_epoch(const Stage& stage, const TensorMap& saved, const TensorMap& present) {
  const auto number = [](const TensorMap& state, const char* name) {
    return state.at(name).item<std::int64_t>();
  };
  const auto differs = [&](const char* name) {
    return number(saved, name) != number(present, name);
  };
  const auto refuse = [](const std::string& difference) {
    fail(
        "load_state: the state is from within a pass {}; the data, the stages and the batch size "
        "can change only between passes",
        difference);
  };
  const auto text = [&](const TensorMap& state, const char* name) {
    return number(state, name) == none ? "unknown" : std::to_string(number(state, name));
  };
  if (differs("size")) {
    refuse(fmt::format("whose size is {}, but this dataset's is {}", text(saved, "size"),
                       text(present, "size")));
  }
  // Ranks may each have data of their own.
  if (differs("source_size") && !is_other_rank(number(saved, "rank"))) {
    refuse(fmt::format("over {} rows, but this dataset has {}", text(saved, "source_size"),
                       text(present, "source_size")));
  }
  if (differs("stages")) {
    refuse(fmt::format("through other stages, or other arguments to them, than this dataset's: {}",
                       describe_stages(stage)));
  }
}

bool has_bookmark(const Plan& plan) {
  const std::lock_guard lock(history_mutex);
  return plan->history.bookmark.has_value();
}

}  // namespace

PlanReader::PlanReader(Plan plan, std::optional<std::uint64_t> number)
    : plan_(std::move(plan)), progress_(begin_epoch(plan_, number)) {
  const Epoch epoch{.keys = progress_->keys, .first = progress_->position};
  const NoGrad unrecorded;
  CursorPtr cursor = make_cursor(epoch, [input = open_checked(*plan_, epoch)] {
    Item item = input->next();
    if (item) item.open();
    return item;
  });
  cursor_ = {cursor.release(), [plan = plan_](const Cursor* last) { delete last; }};
}

Item PlanReader::next() {
  if (cursor_ == nullptr) fail("next: the reader was never started; get one from Dataset::start");
  if (progress_->status == Progress::displaced && has_bookmark(plan_)) {
    *this = PlanReader(plan_, std::nullopt);
  }
  const NoGrad unrecorded;
  Item item = progress_->status == Progress::under_way ? cursor_->next() : Item();
  if (item) {
    ++progress_->position;
  } else {
    progress_->status = Progress::ended;
  }
  return item;
}

TensorMap state(const Plan& plan) {
  const std::lock_guard lock(history_mutex);
  std::optional<Bookmark> place = plan->history.bookmark;
  if (const auto progress = current_progress(*plan)) place = {progress->keys, progress->position};
  TensorMap state{{"position", tensor({place ? place->position : none}, {})},
                  {"size", tensor({known_size(plan).value_or(none)}, {})},
                  {"source_size", tensor({source_size(*plan)}, {})},
                  {"stages", tensor({digest_of(describe_stages(*plan))}, {})},
                  {"rank", tensor<std::int64_t>({membership().rank}, {})}};
  for (const auto& [stage, prefix] : random_stages(plan)) {
    const EpochKey next = stage->history.next;
    state[prefix + "seed"] = tensor({next.seed}, {});
    state[prefix + "next_pass"] = tensor({next.number}, {});
    state[prefix + "pass"] = tensor({place ? place->keys.at(stage).number : next.number}, {});
  }
  return state;
}

SkippedState load_state(const Plan& plan, const TensorMap& state, const LoadStateOptions& options) {
  const TensorMap present = detail::state(plan);
  // Older states lack these three names, and count as saved by rank 0.
  TensorMap given = state;
  given.emplace("source_size", present.at("source_size"));
  given.emplace("stages", present.at("stages"));
  given.emplace("rank", tensor<std::int64_t>({0}, {}));
  const TensorMap loaded = copy_state(present);
  SkippedState skipped = write_state(loaded, given, options);
  std::optional<Bookmark> bookmark;
  if (loaded.at("position").item<std::int64_t>() != none) {
    bookmark = {{}, read_count(loaded, "position")};
    check_same_epoch(*plan, loaded, present);
  }

  const bool is_from_other_rank = is_other_rank(loaded.at("rank").item<std::int64_t>());
  const std::set<const Stage*> common = stages_before_shards(*plan);
  const std::lock_guard lock(history_mutex);
  if (const auto progress = current_progress(*plan)) progress->status = Progress::displaced;
  for (const auto& [stage, prefix] : random_stages(plan)) {
    const auto read = [&](const char* field) {
      return loaded.at(prefix + field).item<std::uint64_t>();
    };
    EpochKey& next = stage->history.next;
    const bool keeps_own_seed = is_from_other_rank && !common.contains(stage);
    next = {keeps_own_seed ? next.seed : read("seed"), read("next_pass")};
    if (bookmark) bookmark->keys[stage] = {next.seed, read("pass")};
  }
  plan->history.bookmark = std::move(bookmark);
  return skipped;
}

}  // namespace spool::data::detail
