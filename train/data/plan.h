// The untyped core of a pipeline. Dataset<T> only puts values into items and takes them out again,
// so that the stages and their threads are compiled once, in the library.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <spool/core/tensor.h>
#include <spool/train/state.h>

namespace spool::data::detail {

struct PendingCopy;
struct DeviceParts;
class Cursor;
struct Stage;
struct Progress;

struct Box {
  virtual ~Box() = default;
  /// Set while the value's tensors may still be on their way to a GPU.
  std::shared_ptr<PendingCopy> pending_copy;
};

template <class T>
struct BoxOf final : Box {
  explicit BoxOf(T contents) : value(std::move(contents)) {}
  T value;
};

template <class T>
std::unique_ptr<Box> box(T value) {
  return std::make_unique<BoxOf<T>>(std::move(value));
}

/// A source that can be read in any order, by any thread.
struct Table {
  virtual ~Table() = default;
  virtual std::unique_ptr<Box> row(std::int64_t index) const = 0;
  /// What `batch` would make of those rows, or null if there is no quicker way than that.
  virtual std::unique_ptr<Box> batch(std::span<const std::int64_t> /*rows*/) const {
    return nullptr;
  }
};

/// One element, or the end if it is empty. A row of a table is not read until its value is needed,
/// so shuffling moves only indices, and a batch of rows can be fetched at once.
class Item {
 public:
  Item() = default;
  explicit Item(std::unique_ptr<Box> contents) : box_(std::move(contents)) {}
  Item(const Table& table, std::int64_t row) : table_(&table), row_(row) {}

  explicit operator bool() const { return box_ != nullptr || table_ != nullptr; }
  /// Reads the row, unless it has been read.
  void load();
  /// Frees a row that has been read, keeping only its index.
  void unload();
  /// The contents, safe to use on this thread's current streams.
  Box& open();
  template <class T>
  T& value() {
    return static_cast<BoxOf<T>&>(open()).value;
  }
  /// Takes the contents out of an open item.
  std::unique_ptr<Box> release() { return std::move(box_); }

  /// Table::batch if all the items are rows of one table, and otherwise an empty item.
  static Item batch_of_rows(std::span<const Item> items);

 private:
  std::unique_ptr<Box> box_;
  const Table* table_ = nullptr;
  std::int64_t row_ = 0;
};

/// The value of an item that `group`, `bucket` or `zip` yields.
using Items = std::vector<Item>;
using Plan = std::shared_ptr<const Stage>;
using Seed = std::optional<std::uint64_t>;
using Transform = std::function<Item(Item&)>;
/// Gives one pass's items, and then an empty one.
using Generator = std::function<Item()>;
/// A collective call that replaces `numbers` by rank 0's. All ranks must give the same description.
using Agree = std::function<void(const std::string& description, std::span<std::uint64_t> numbers)>;

Plan read_table(std::shared_ptr<const Table> table, std::int64_t size);
Plan generate(std::function<Generator()> start);
/// For spool's own functions, which draw no random numbers.
Plan convert(const Plan& input, Transform transform);
Plan map(const Plan& input, Transform transform, std::int64_t workers, Seed seed);
Plan filter(const Plan& input, std::function<bool(Item&)> keep);
Plan shuffle(const Plan& input, Seed seed, std::optional<std::int64_t> buffer);
Plan group(const char* op, const Plan& input, std::int64_t size, bool drop_last);
Plan bucket(const Plan& input, std::function<std::int64_t(Item&)> length, const Shape& boundaries,
            std::int64_t size, bool drop_last);
Plan take(const Plan& input, std::int64_t count);
Plan repeat(const Plan& input, std::optional<std::int64_t> count);
/// With `agree`, every rank takes rank 0's order of the input at the start of each pass.
Plan shard(const Plan& input, std::int64_t count, std::int64_t index, Agree agree = {});
Plan zip(std::vector<Plan> inputs);
Plan prefetch(const Plan& input, std::int64_t depth);
Plan copy_to(const Plan& input, Device device, void (*find)(Item&, DeviceParts&));

std::optional<std::int64_t> known_size(const Plan& plan);
TensorMap state(const Plan& plan);
SkippedState load_state(const Plan& plan, const TensorMap& state, const LoadStateOptions& options);

/// One pass over a plan.
class PlanReader {
 public:
  PlanReader() = default;
  PlanReader(Plan plan, std::optional<std::uint64_t> number);
  /// An item that is already open, or an empty one.
  Item next();

 private:
  Plan plan_;
  std::shared_ptr<Progress> progress_;
  std::shared_ptr<Cursor> cursor_;  ///< Also owns the plan, as assignment frees plan_ first.
};

}  // namespace spool::data::detail
