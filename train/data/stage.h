// What the stages of a pipeline are made of. A Stage is a recipe, and a Cursor is one pass over it.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <spool/core/check.h>
#include <spool/core/stream.h>
#include <spool/ops/create/random.h>
#include <spool/train/data/plan.h>

namespace spool::data::detail {

using spool::detail::fail;

/// Copies that `copy_to` has queued on a stream of its own.
struct Arrival {
  Device device;
  Event done;
  std::vector<Tensor> tensors;
};

/// Tells the cursors that feed a thread to give up. It counts as raised once its parent is.
class StopSignal {
 public:
  explicit StopSignal(const StopSignal* parent) : parent_(parent) {}
  void raise() { raised_ = true; }
  bool is_raised() const { return raised_ || (parent_ != nullptr && parent_->is_raised()); }

 private:
  const StopSignal* parent_;
  std::atomic<bool> raised_ = false;
};

/// What decides a stage's random numbers in a pass.
struct PassKey {
  std::uint64_t seed = 0;
  /// How many passes over the stage came before. Stages count for themselves, so that a shuffle
  /// gives a new order even if the stages after it are built anew for each epoch.
  std::uint64_t pass = 0;
};

/// One for each stage that draws.
using PassKeys = std::map<const Stage*, PassKey>;

struct Pass {
  PassKeys keys;
  /// Tells apart the passes that `repeat` makes within this one.
  std::uint64_t repetition = 0;
  const StopSignal* stop = nullptr;
  /// The index of the element with which to begin, which may be past the end.
  std::int64_t first = 0;

  /// A round of this pass, from its beginning.
  Pass repeated(std::uint64_t round) const;
  /// This pass from the element index * stride.
  Pass from(std::int64_t index, std::int64_t stride = 1) const;
  /// The key of the stage's random numbers in this pass.
  std::uint64_t key(const Stage& stage) const;
};

/// The given seed, or else one drawn from the random state.
std::uint64_t settle_seed(Seed seed);
/// The random state of the element at `index`, for a RandomScope.
RandomState element_state(std::uint64_t key, std::int64_t index);

class Cursor {
 public:
  explicit Cursor(const Pass& pass) : stop_(pass.stop) {}
  Cursor(const Cursor&) = delete;
  Cursor& operator=(const Cursor&) = delete;
  virtual ~Cursor() = default;

  /// The end and an exception both repeat on every later call.
  Item next();

 private:
  /// Not called again once it has ended or thrown.
  virtual Item advance() = 0;

  const StopSignal* stop_;
  bool has_ended_ = false;
  std::exception_ptr failure_;
};

using CursorPtr = std::unique_ptr<Cursor>;

/// A cursor whose items come from `advance`, a lambda that holds the state of the pass.
template <class Advance>
CursorPtr make_cursor(const Pass& pass, Advance advance) {
  struct Adapter final : Cursor {
    Adapter(const Pass& run, Advance&& body) : Cursor(run), function(std::move(body)) {}
    Item advance() override { return function(); }
    Advance function;
  };
  return std::make_unique<Adapter>(pass, std::move(advance));
}

/// How many elements a pass has.
struct Extent {
  std::optional<std::int64_t> size = std::nullopt;
  bool is_endless = false;
};

struct Sharding {
  std::int64_t count;
  std::int64_t index;
  Agree agree;
};

struct Traits {
  /// Whether the stage heeds Pass::first. Any other is read from its beginning to get there.
  bool can_seek = false;
  /// For a stage that draws random numbers: its name in a saved state, and its seed.
  const char* draws_as = nullptr;
  std::uint64_t seed = 0;
  /// The stage and those of its arguments that decide which element has which position, such as
  /// "batch(16)". Empty if it may come and go between a save and a load. Saved states hold a digest
  /// of it, so the wording must not change.
  std::string signature = {};
  /// Whether its draws can decide which elements come, or in what order.
  bool orders = false;
  std::optional<Sharding> sharding = std::nullopt;
};

/// A place within a pass.
struct Bookmark {
  PassKeys keys;
  std::int64_t position = 0;
};

/// All that changes in a stage. It belongs to passes.cpp.
struct History {
  PassKey next;
  /// The passes that go through the stage, oldest first.
  std::vector<std::weak_ptr<Reading>> readings = {};
  /// Where the next pass that ends in this stage is to begin.
  std::optional<Bookmark> bookmark = std::nullopt;
};

class Stage {
 public:
  /// The stage outlives its cursors, which may therefore refer to what `Open` has captured.
  using Open = std::function<CursorPtr(const Stage&, const Pass&)>;

  Stage(std::vector<Plan> inputs, Extent extent, Traits traits, Open open)
      : inputs_(std::move(inputs)),
        extent_(extent),
        traits_(std::move(traits)),
        open_(std::move(open)),
        history_{.next = {traits_.seed}} {}

  const std::vector<Plan>& inputs() const { return inputs_; }
  Extent extent() const { return extent_; }
  const Traits& traits() const { return traits_; }
  History& history() const { return history_; }
  CursorPtr open(const Pass& pass) const;
  CursorPtr open_input(const Pass& pass) const { return inputs_[0]->open(pass); }

 private:
  std::vector<Plan> inputs_;
  Extent extent_;
  Traits traits_;
  Open open_;
  mutable History history_;
};

Plan make_stage(std::vector<Plan> inputs, Extent extent, Stage::Open open, Traits traits);

/// The stage and all that feed it, each once, from the sources on.
std::vector<const Stage*> stages_of(const Stage& last);
/// Their signatures, as in "rows, shuffle, batch(16)".
std::string describe_stages(const Stage& last);
/// The number of rows in the sources among them.
std::uint64_t source_size(const Stage& last);

/// Throws unless value >= least.
void check_at_least(const char* op, const char* name, std::int64_t value, std::int64_t least);

}  // namespace spool::data::detail
