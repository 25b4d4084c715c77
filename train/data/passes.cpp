// Beginning passes, and saving and restoring how far they have got.
#include <algorithm>
#include <mutex>
#include <set>

#include <spool/autograd/grad_mode.h>
#include <spool/core/fork.h>
#include <spool/train/data/shards.h>
#include <spool/train/data/stage.h>
#include <spool/train/ranks.h>
#include <spool/train/state_transfer.h>

namespace spool::data::detail {

/// A reader's pass, as its dataset sees it.
struct Reading {
  enum Status : std::uint8_t { under_way, displaced, ended };

  const Stage* root = nullptr;
  PassKeys keys;
  std::atomic<std::int64_t> position = 0;
  /// A pass is displaced when a state is loaded into its dataset.
  std::atomic<Status> status = under_way;
};

namespace {

using spool::detail::is_other_rank;
using spool::detail::read_count;

/// Stands for no position, and for no known size.
constexpr std::int64_t none = -1;

/// Guards every stage's history.
constinit spool::detail::ForkSafeMutex history_mutex;

/// The stages that draw random numbers, each with the start of its names in a state. The others
/// have no state, so that `prefetch` or `copy_to` may come and go between a save and a load.
std::vector<std::pair<const Stage*, std::string>> drawing_stages(const Plan& plan) {
  std::vector<std::pair<const Stage*, std::string>> named;
  for (const Stage* stage : stages_of(*plan)) {
    if (const char* name = stage->traits().draws_as) {
      named.emplace_back(stage, fmt::format("{}.{}.", named.size(), name));
    }
  }
  return named;
}

/// The newest pass of this very dataset that is under way, or null.
std::shared_ptr<Reading> current_reading(const Stage& root) {
  std::shared_ptr<Reading> newest;
  bool is_read_indirectly = false;
  for (const auto& handle : root.history().readings) {
    const std::shared_ptr<Reading> reading = handle.lock();
    if (reading == nullptr || reading->status != Reading::under_way) continue;
    if (reading->root == &root) newest = reading;
    is_read_indirectly |= reading->root != &root;
  }
  if (newest == nullptr && is_read_indirectly) {
    fail(
        "Dataset: its position is unknown, as it is being read through further stages; save and "
        "load the state of the dataset that the loop reads");
  }
  return newest;
}

/// Numbers a new pass for each stage, or takes up the pass that was loaded.
std::shared_ptr<Reading> begin_reading(const Plan& plan, std::optional<std::uint64_t> number) {
  const auto reading = std::make_shared<Reading>();
  reading->root = plan.get();
  std::unique_lock lock(history_mutex);
  std::optional<Bookmark> bookmark = std::exchange(plan->history().bookmark, std::nullopt);
  const auto is_of_another_pass = [&](const auto& entry) { return entry.second.pass != *number; };
  if (number && bookmark && std::ranges::any_of(bookmark->keys, is_of_another_pass)) {
    bookmark.reset();
  }
  for (const Stage* stage : stages_of(*plan)) {
    History& history = stage->history();
    std::erase_if(history.readings, [](const auto& handle) { return handle.expired(); });
    history.readings.push_back(reading);
    if (bookmark || stage->traits().draws_as == nullptr) continue;
    if (number) history.next.pass = *number;
    reading->keys[stage] = history.next;
    ++history.next.pass;
  }
  if (bookmark) {
    reading->keys = std::move(bookmark->keys);
    reading->position = bookmark->position;
  }

  // The other ranks may be slow to come, so the lock is not held meanwhile.
  const PassKeys own = reading->keys;
  lock.unlock();
  const PassKeys agreed = align_shards(*plan, own, bookmark.has_value());
  lock.lock();
  for (const auto& [stage, key] : agreed) {
    reading->keys[stage] = key;
    PassKey& next = stage->history().next;
    next = {key.seed, bookmark ? next.pass : key.pass + 1};
  }
  return reading;
}

/// A cursor from the pass's first element on. Where the size is unknown, only reading the element
/// before it shows that a loaded position lies within the pass.
CursorPtr open_checked(const Stage& stage, const Pass& pass) {
  const Extent extent = stage.extent();
  if (pass.first == 0 || extent.size || extent.is_endless) return stage.open(pass);
  return make_cursor(pass, [input = stage.open(pass.from(pass.first - 1)), position = pass.first,
                            is_checked = false]() mutable {
    if (!std::exchange(is_checked, true) && !input->next()) {
      fail(
          "Dataset: the loaded state is from after {} elements, but this pass has fewer; the data "
          "and the pipeline can change only between passes",
          position);
    }
    return input->next();
  });
}

/// Throws unless a position in the `saved` pass means the same in the `present` one.
void check_same_pass(const Stage& stage, const TensorMap& saved, const TensorMap& present) {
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
  return plan->history().bookmark.has_value();
}

}  // namespace

Run::Run(Plan plan, std::optional<std::uint64_t> number)
    : plan_(std::move(plan)), reading_(begin_reading(plan_, number)) {
  const Pass pass{.keys = reading_->keys, .first = reading_->position};
  const NoGrad unrecorded;
  CursorPtr cursor = make_cursor(pass, [input = open_checked(*plan_, pass)] {
    Item item = input->next();
    if (item) item.open();
    return item;
  });
  cursor_ = {cursor.release(), [plan = plan_](const Cursor* last) { delete last; }};
}

Item Run::next() {
  if (cursor_ == nullptr) fail("next: the reader was never started; get one from Dataset::start");
  if (reading_->status == Reading::displaced && has_bookmark(plan_)) {
    *this = Run(plan_, std::nullopt);
  }
  const NoGrad unrecorded;
  Item item = reading_->status == Reading::under_way ? cursor_->next() : Item();
  if (item) {
    ++reading_->position;
  } else {
    reading_->status = Reading::ended;
  }
  return item;
}

TensorMap state(const Plan& plan) {
  const std::lock_guard lock(history_mutex);
  std::optional<Bookmark> place = plan->history().bookmark;
  if (const auto reading = current_reading(*plan)) place = {reading->keys, reading->position};
  TensorMap state{{"position", tensor({place ? place->position : none}, {})},
                  {"size", tensor({known_size(plan).value_or(none)}, {})},
                  {"source_size", tensor({source_size(*plan)}, {})},
                  {"stages", tensor({spool::detail::digest_of(describe_stages(*plan))}, {})},
                  {"rank", tensor<std::int64_t>({spool::detail::membership().rank}, {})}};
  for (const auto& [stage, prefix] : drawing_stages(plan)) {
    const PassKey next = stage->history().next;
    state[prefix + "seed"] = tensor({next.seed}, {});
    state[prefix + "next_pass"] = tensor({next.pass}, {});
    state[prefix + "pass"] = tensor({place ? place->keys.at(stage).pass : next.pass}, {});
  }
  return state;
}

SkippedState load_state(const Plan& plan, const TensorMap& state, const LoadStateOptions& options) {
  const TensorMap present = detail::state(plan);
  // The first states had none of these three, and in a job they were rank 0's.
  TensorMap given = state;
  given.emplace("source_size", present.at("source_size"));
  given.emplace("stages", present.at("stages"));
  given.emplace("rank", tensor<std::int64_t>({0}, {}));
  const TensorMap loaded = spool::detail::copy_state(present);
  SkippedState skipped = spool::detail::write_state(loaded, given, options);
  std::optional<Bookmark> bookmark;
  if (loaded.at("position").item<std::int64_t>() != none) {
    bookmark = {{}, read_count(loaded, "position")};
    check_same_pass(*plan, loaded, present);
  }

  const bool is_from_other_rank = is_other_rank(loaded.at("rank").item<std::int64_t>());
  const std::set<const Stage*> common = stages_before_shards(*plan);
  const std::lock_guard lock(history_mutex);
  if (const auto reading = current_reading(*plan)) reading->status = Reading::displaced;
  for (const auto& [stage, prefix] : drawing_stages(plan)) {
    const auto read = [&](const char* field) {
      return loaded.at(prefix + field).item<std::uint64_t>();
    };
    PassKey& next = stage->history().next;
    const bool keeps_own_seed = is_from_other_rank && !common.contains(stage);
    next = {keeps_own_seed ? next.seed : read("seed"), read("next_pass")};
    if (bookmark) bookmark->keys[stage] = {next.seed, read("pass")};
  }
  plan->history().bookmark = std::move(bookmark);
  return skipped;
}

}  // namespace spool::data::detail
