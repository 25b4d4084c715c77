// The stages of a pipeline. A Stage describes a sequence, and a Cursor iterates over it for one
// epoch.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/core/stream.h>
#include <spool/ops/create/random.h>
#include <spool/train/data/plan.h>

namespace spool::data::detail {

using spool::detail::check_at_least;
using spool::detail::fail;

/// Copies that `copy_to` has queued on a stream of its own.
struct PendingCopy {
  Device device;
  Event done;
  std::vector<Tensor> tensors;
};

/// Cancels the cursors that feed a thread. Raising a parent raises its children too.
class StopSignal {
 public:
  explicit StopSignal(const StopSignal* parent) : parent_(parent) {}
  void raise() { raised_ = true; }
  bool is_raised() const { return raised_ || (parent_ != nullptr && parent_->is_raised()); }

 private:
  const StopSignal* parent_;
  std::atomic<bool> raised_ = false;
};

/// What decides a stage's random numbers in an epoch.
struct EpochKey {
  std::uint64_t seed = 0;
  /// How many epochs over the stage came before. Stages count for themselves, so that a shuffle
  /// gives a new order even if the stages after it are built anew for each epoch.
  std::uint64_t number = 0;
};

/// One for each stage that draws random numbers.
using EpochKeys = std::map<const Stage*, EpochKey>;

/// What a cursor needs to read one epoch, which the public interface calls a pass.
struct Epoch {
  EpochKeys keys;
  /// Distinguishes the rounds that `repeat` makes within this epoch.
  std::uint64_t repetition = 0;
  const StopSignal* stop = nullptr;
  /// The index of the element with which to begin, which may be past the end.
  std::int64_t first = 0;

  /// A round of this epoch, from its beginning.
  Epoch repeated(std::uint64_t round) const;
  /// The same epoch, starting at the element index * stride.
  Epoch from(std::int64_t index, std::int64_t stride = 1) const;
  /// The key of the stage's random numbers in this epoch.
  std::uint64_t key(const Stage& stage) const;
};

/// The given seed, or else one drawn from the random state.
std::uint64_t resolve_seed(Seed seed);
/// The random state of the element at `index`, for a RandomScope.
RandomState element_state(std::uint64_t key, std::int64_t index);

class Cursor {
 public:
  explicit Cursor(const Epoch& epoch) : stop_(epoch.stop) {}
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

/// A cursor whose items come from `advance`, a lambda that holds the state of the epoch.
template <class Advance>
CursorPtr make_cursor(const Epoch& epoch, Advance advance) {
  struct Adapter final : Cursor {
    Adapter(const Epoch& own, Advance&& body) : Cursor(own), function(std::move(body)) {}
    Item advance() override { return function(); }
    Advance function;
  };
  return std::make_unique<Adapter>(epoch, std::move(advance));
}

/// How many elements an epoch has.
struct Cardinality {
  std::optional<std::int64_t> size = std::nullopt;
  bool is_endless = false;
};

struct Sharding {
  std::int64_t count;
  std::int64_t index;
  Agree agree;
};

struct Traits {
  /// Whether the stage can start at Epoch::first. If not, earlier elements are read and dropped.
  bool can_seek = false;
  /// For a stage that draws random numbers: its name in a saved state, and its seed.
  const char* state_name = nullptr;
  std::uint64_t seed = 0;
  /// The stage and those of its arguments that decide which element has which position, such as
  /// "batch(16)". Empty if the stage may be added or removed between a save and a load. Saved
  /// states hold a digest of it, so the wording must not change.
  std::string signature = {};
  /// Whether its draws can decide which elements come, or in what order.
  bool affects_order = false;
  std::optional<Sharding> sharding = std::nullopt;
};

/// For a stage whose random draws can select or reorder elements.
Traits ordering_traits(const char* name, std::string signature, Seed seed = std::nullopt);

/// A position within an epoch.
struct Bookmark {
  EpochKeys keys;
  std::int64_t position = 0;
};

/// A stage's mutable state. Only epochs.cpp uses it, under a lock.
struct History {
  EpochKey next;
  /// The epochs that go through the stage, oldest first.
  std::vector<std::weak_ptr<Progress>> readers = {};
  /// Where the next epoch that ends in this stage is to begin.
  std::optional<Bookmark> bookmark = std::nullopt;
};

struct Stage {
  /// The stage outlives its cursors, which may therefore refer to what `Open` has captured.
  using Open = std::function<CursorPtr(const Stage&, const Epoch&)>;

  /// A cursor at element `epoch.first`, whether or not the stage can seek.
  CursorPtr open(const Epoch& epoch) const;
  CursorPtr open_input(const Epoch& epoch) const { return inputs[0]->open(epoch); }

  std::vector<Plan> inputs;
  Cardinality cardinality;
  Open open_cursor;
  Traits traits;
  mutable History history{.next = {traits.seed}};
};

Plan make_stage(std::vector<Plan> inputs, Cardinality cardinality, Stage::Open open, Traits traits);

/// Transforms an element, given its index in the epoch.
using Work = std::function<Item(Item&, std::int64_t)>;

/// A cursor whose threads read the stage's input and apply `work`, with at most `depth` elements
/// begun and not yet delivered. Results and exceptions come out in the input's order.
CursorPtr work_ahead(const Stage& stage, const Epoch& epoch, std::int64_t threads,
                     std::int64_t depth, Work work);

/// The stage and all that feed it, each once, from the sources on.
std::vector<const Stage*> stages_of(const Stage& last);
/// Their signatures, as in "rows, shuffle, batch(16)".
std::string describe_stages(const Stage& last);
/// The number of rows in the sources among them.
std::uint64_t source_size(const Stage& last);

}  // namespace spool::data::detail
