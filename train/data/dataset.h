// Typed, restartable streams of elements.
//
// Nothing in a pipeline is recorded. Random draws inside the functions given to it depend only on
// the stage's seed, the pass and the element's index, and not on threads. A stage with no seed of
// its own takes one draw of the random state when it is built.
//
// Every element owns its tensors, so a function or a loop may write to them. A tensor that a source
// or a function would share with anything else is copied, unless it needs a gradient.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <spool/core/options.h>
#include <spool/train/data/plan.h>
#include <spool/train/data/structure.h>
#include <spool/train/data/unshare.h>

namespace spool::data {

struct MapOptions {
  ByName by_name = ByName();
  /// Threads that call the function at once, each at most two elements ahead of the reader. With
  /// none, it runs on the thread that asks for the element.
  std::int64_t workers = 0;
  std::optional<std::uint64_t> seed = std::nullopt;
};

struct ShuffleOptions {
  ByName by_name = ByName();
  std::optional<std::uint64_t> seed = std::nullopt;
  /// Draws each element from a window of this many. Unset, the window is the whole pass.
  std::optional<std::int64_t> buffer = std::nullopt;
};

struct BatchOptions {
  ByName by_name = ByName();
  /// Drops a batch that the end of the pass leaves short.
  bool drop_last = false;
};

struct PaddedBatchOptions {
  ByName by_name = ByName();
  bool drop_last = false;
  /// What the padding holds.
  Scalar value = 0;
};

template <class T>
class Dataset;

/// One pass over a dataset, for one thread at a time. Dropping it stops the pass's threads, and
/// waits only for calls of your functions that are under way.
template <class T>
class Reader {
 public:
  /// Not started: next() throws.
  Reader() = default;
  Reader(Reader&&) = default;
  Reader& operator=(Reader&&) = default;

  /// The next element; at the end nothing, on every later call too. An exception in the pipeline
  /// is thrown at its element's position, and again on every later call.
  std::optional<T> next() {
    detail::Item item = reader_.next();
    if (!item) return std::nullopt;
    return std::optional<T>(std::in_place, std::move(item.value<T>()));
  }

 private:
  friend class Dataset<T>;
  explicit Reader(detail::PlanReader reader) : reader_(std::move(reader)) {}

  detail::PlanReader reader_;
};

namespace detail {

template <class T>
const Plan& plan_of(const Dataset<T>& dataset) {
  return dataset.plan_;
}

/// f(value), or else f(parts of the tuple...).
template <class F, class T>
auto call(F& f, T&& value) {
  if constexpr (std::is_invocable_v<F&, T>) {
    return f(std::forward<T>(value));
  } else {
    static_assert(TupleLike<std::remove_cvref_t<T>>, "the function does not take this element");
    return std::apply(f, std::forward<T>(value));
  }
}

template <class T>
std::unique_ptr<Box> box_unshared(T value) {
  unshare(value);
  return box(std::move(value));
}

template <class T>
std::vector<T> take_values(Items& items) {
  std::vector<T> values;
  values.reserve(items.size());
  for (Item& item : items) values.push_back(std::move(item.value<T>()));
  return values;
}

}  // namespace detail

/// A recipe for a sequence of T. It is cheap to copy, each method gives a new one, and every loop
/// over it is a new pass (an epoch). A function given to `map`, `filter` or `bucket_by_length`
/// takes an element or, of a tuple, its parts.
template <class T>
class [[nodiscard]] Dataset {
 public:
  using value_type = T;

  /// f of each element, in order.
  template <class F>
  auto map(F f, const MapOptions& options = {}) const {
    using Result = decltype(detail::call(f, std::declval<T>()));
    auto transform = [f = std::move(f)](detail::Item& item) mutable {
      Result result = detail::call(f, std::move(item.value<T>()));
      item = {};  // What the result shares only with the input needs no copy.
      return detail::Item(detail::box_unshared(std::move(result)));
    };
    return Dataset<Result>(detail::map(plan_, std::move(transform), options.workers, options.seed));
  }

  /// The elements for which `keep` is true.
  template <class F>
  Dataset filter(F keep) const {
    return Dataset(detail::filter(plan_, peek<bool>(std::move(keep))));
  }

  /// A new order on each pass. Straight after range, from_tensors or from_vector it holds only
  /// indices; after `map` it holds the elements in its window.
  Dataset shuffle(const ShuffleOptions& options = {}) const {
    return Dataset(detail::shuffle(plan_, options.seed, options.buffer));
  }

  /// Joins runs of `size` elements. Tensors and sparse matrices are stacked along a new first axis,
  /// and numbers become a tensor. Tuples and maps are batched part by part. So is a type with
  /// `fields`, which keeps its type if the fields can hold their batches and otherwise becomes a
  /// tuple. Anything else, such as a string, is gathered into a std::vector.
  auto batch(std::int64_t size, const BatchOptions& options = {}) const {
    return collated(detail::group("batch", plan_, size, options.drop_last), detail::Stack());
  }

  /// The same with your own `collate`, which takes a std::vector<T>.
  template <std::invocable<std::vector<T>> Collate>
  auto batch(std::int64_t size, Collate collate, const BatchOptions& options = {}) const {
    return Dataset<detail::Items>(detail::group("batch", plan_, size, options.drop_last))
        .map([collate = std::move(collate)](detail::Items items) mutable {
          return collate(detail::take_values<T>(items));
        });
  }

  /// As `batch`, but the tensors of one rank may differ in size, and each becomes a Padded.
  auto padded_batch(std::int64_t size, const PaddedBatchOptions& options = {}) const {
    return collated(detail::group("padded_batch", plan_, size, options.drop_last),
                    detail::Pad{options.value});
  }

  /// As `padded_batch`, but a batch holds only elements whose `length` falls between the same two
  /// of the increasing `boundaries`: {10, 20} makes buckets below 10, from 10 to 19, and from 20.
  /// A bucket is yielded when it fills, and what remains at the end, shortest first.
  template <class F>
  auto bucket_by_length(F length, const Shape& boundaries, std::int64_t size,
                        const PaddedBatchOptions& options = {}) const {
    return collated(detail::bucket(plan_, peek<std::int64_t>(std::move(length)), boundaries, size,
                                   options.drop_last),
                    detail::Pad{options.value});
  }

  /// At most the first `count` elements.
  Dataset take(std::int64_t count) const { return Dataset(detail::take(plan_, count)); }

  /// `count` passes as one, each with its own order and draws. With no count it goes on for ever,
  /// or until a pass is empty.
  Dataset repeat(std::optional<std::int64_t> count = std::nullopt) const {
    return Dataset(detail::repeat(plan_, count));
  }

  /// The elements index, index + count, index + 2 * count...
  Dataset shard(std::int64_t count, std::int64_t index) const {
    return Dataset(detail::shard(plan_, count, index));
  }

  /// Keeps up to `depth` elements ready, on a thread of its own.
  Dataset prefetch(std::int64_t depth) const { return Dataset(detail::prefetch(plan_, depth)); }

  /// Copies each element's tensors, sparse matrices and patterns to `device`; numbers and strings
  /// stay as they are. Copies to a GPU run on a stream of their own, and the stream that receives
  /// an element waits for it.
  Dataset copy_to(Device device) const {
    return Dataset(
        detail::copy_to(plan_, device, [](detail::Item& item, detail::DeviceParts& found) {
          detail::find_device_parts(item.value<T>(), found);
        }));
  }

  /// The number of elements in a pass, if it is finite and known without reading them. It assumes
  /// that a pass of unknown size which is repeated for ever is not empty.
  std::optional<std::int64_t> size() const { return detail::known_size(plan_); }

  /// Begins the next pass. Its threads queue device work on the streams that are current now.
  Reader<T> start() const { return Reader<T>(detail::PlanReader(plan_, std::nullopt)); }
  /// Begins the pass of that number, counted from 0, or goes on with it if a state from within it
  /// has been loaded. Later passes follow.
  Reader<T> start(std::uint64_t pass) const { return Reader<T>(detail::PlanReader(plan_, pass)); }

  /// The stages' seeds and counts of passes, and how many elements the pass that is under way has
  /// delivered. A pass is over once its end is seen or its reader is dropped.
  TensorMap state() const { return detail::state(plan_); }
  /// The next pass goes on from the saved position, or is the one that would have come next. A
  /// pass that is under way jumps to that position, or ends if the state has none. The functions
  /// in the pipeline must carry nothing over from one element to the next, except a generator
  /// within a pass. A state from within a pass fits only a dataset with the same stages and sizes.
  /// If it throws, nothing has changed.
  SkippedState load_state(const TensorMap& state, const LoadStateOptions& options = {}) const {
    return detail::load_state(plan_, state, options);
  }

  struct End {};
  class Iterator {
   public:
    explicit Iterator(Reader<T> reader) : reader_(std::move(reader)), current_(reader_.next()) {}
    T& operator*() { return current_.value(); }
    Iterator& operator++() {
      // Freeing an element makes the stream that copied it wait for the work that reads it. The
      // next copy is queued first, so that it overlaps that work.
      std::optional<T> next = reader_.next();
      current_.reset();
      if (next) current_.emplace(std::move(*next));
      return *this;
    }
    bool operator==(End /*end*/) const { return !current_.has_value(); }

   private:
    Reader<T> reader_;
    std::optional<T> current_;
  };
  Iterator begin() const { return Iterator(start()); }
  End end() const { return {}; }

  Dataset(const Dataset&) = default;  // With no move, a dataset is never left empty.
  Dataset& operator=(const Dataset&) = default;

  /// For spool's own use.
  explicit Dataset(detail::Plan plan) : plan_(std::move(plan)) {}

 private:
  friend const detail::Plan& detail::plan_of<T>(const Dataset& dataset);

  template <class Result, class F>
  static auto peek(F f) {
    return [f = std::move(f)](detail::Item& item) mutable {
      return static_cast<Result>(detail::call(f, std::as_const(item.value<T>())));
    };
  }

  template <class Join>
  static auto collated(const detail::Plan& groups, Join join) {
    using Batch = decltype(detail::collate(std::vector<T>(), join));
    return Dataset<Batch>(detail::convert(groups, [join](detail::Item& group) {
      auto& items = group.value<detail::Items>();
      if constexpr (std::same_as<Join, detail::Stack>) {
        if (detail::Item batch = detail::Item::batch_of_rows(items)) return batch;
      }
      return detail::Item(detail::box(detail::collate(detail::take_values<T>(items), join)));
    }));
  }

  detail::Plan plan_;
};

}  // namespace spool::data
