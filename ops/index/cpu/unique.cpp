// Distinct elements, as the runs of equal keys that a sort leaves.
#include <spool/ops/index/cpu/unique.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <numeric>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/parts.h>
#include <spool/core/cpu/radix_sort.h>
#include <spool/core/raw.h>
#include <spool/ops/index/detail/sort_key.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

/// Numbers the runs of equal keys in sorted items.
template <class Item>
class Runs {
 public:
  Runs(const Item* items, int64_t size)
      : items_(items), size_(size), parts_(threads_for(2 * size)), before_(parts_ + 1) {
    for_each_part(parts_, size - 1, [&](int64_t part, int64_t begin, int64_t end) {
      int64_t ends = 0;
      for (int64_t i = begin; i < end; ++i) ends += ends_run(items + i);
      before_[part + 1] = ends;
    });
    std::partial_sum(before_.begin(), before_.end(), before_.begin());
  }

  int64_t count() const { return before_.back() + 1; }

  /// Calls `each(i, run)` for every item, and leaves `starts[run]` as `start(i)` for the first item
  /// of each run.
  template <class T, class Start, class Each>
  void list(T* starts, const Start& start, const Each& each) const {
    starts[0] = start(0);
    each(0, 0);
    for_each_part(parts_, size_ - 1, [&](int64_t part, int64_t begin, int64_t end) {
      // Backwards, the first item of a run writes last, so no branch has to pick it out. The items
      // of a run that starts in an earlier part must not write at all.
      const Item* const items = items_;
      const int64_t earlier = before_[part];
      int64_t run = before_[part + 1];
      int64_t i = end;
      for (; run > earlier; --i) {
        starts[run] = start(i);
        each(i, run);
        run -= ends_run(items + i - 1);
      }
      for (; i > begin; --i) each(i, run);
    });
  }

 private:
  static int ends_run(const Item* item) { return key_of(item[0]) != key_of(item[1]) ? 1 : 0; }

  const Item* items_;
  int64_t size_;
  int64_t parts_;
  std::vector<int64_t> before_;  ///< How many runs end before each part.
};

/// Gives the zero and the NaN among the distinct `values` the bits that they first have in x.
template <std::floating_point T>
void restore_bits(T* values, int64_t count, const T* x, int64_t size) {
  T& last = values[count - 1];
  if (std::isnan(last)) last = *std::find_if(x, x + size, [](T a) { return std::isnan(a); });
  T& zero = *std::partition_point(values, &last, [](T a) { return a < 0; });
  if (zero == 0) zero = *std::find(x, x + size, T{0});
}

/// Sort keys less a base, in a type that may be narrower than T's own keys.
template <class Key, class T>
struct Keys {
  Key of(int64_t i) const { return static_cast<Key>(sort_key(x[i], false) - base); }
  T value_of(Key key) const { return value_with_key<T>(static_cast<SortKey<T>>(key + base)); }

  const T* x;
  SortKey<T> base;
};

/// Calls `body(keys)` with 32-bit Keys if those and the positions fit, which halves a sort's
/// traffic.
template <class T, class Body>
void with_narrowest_keys(const T* x, int64_t size, const Body& body) {
  using std::uint64_t;
  SortKey<T> base = 0;
  std::atomic<bool> fits = size <= UINT32_MAX && !std::same_as<T, double>;
  if constexpr (std::integral<T>) {
    constexpr uint64_t reach = uint64_t{1} << 31;
    base = std::clamp(sort_key(x[0], false), reach, 0 - reach) - reach;
    parallel_for(size, 1, [&](int64_t begin, int64_t end) {
      uint64_t bits = 0;
      for (int64_t i = begin; i < end; ++i) bits |= sort_key(x[i], false) - base;
      if (bits > UINT32_MAX) fits = false;
    });
  }
  fits ? body(Keys<std::uint32_t, T>{x, base}) : body(Keys<uint64_t, T>{x, 0});
}

template <class Key, class T>
Tensor distinct_of(Keys<Key, T> keys, int64_t size) {
  const SortedItems<Key> sorted(size, [keys](int64_t i) { return keys.of(i); });
  const Runs runs(sorted.data(), size);
  Tensor values = allocate({runs.count()}, dtype_of<T>, Device::cpu());
  const auto value_at = [keys, items = sorted.data()](int64_t i) {
    return keys.value_of(items[i]);
  };
  if (runs.count() == size) {  // This loop is vectorised.
    parallel_for_each(size, 1,
                      [value_at, to = values.data<T>()](int64_t i) { to[i] = value_at(i); });
  } else {
    runs.list(values.data<T>(), value_at, [](int64_t /*item*/, int64_t /*run*/) {});
  }
  if constexpr (std::floating_point<T>) restore_bits(values.data<T>(), runs.count(), keys.x, size);
  return values;
}

template <class Key, class T>
Occurrences occurrences_of(Keys<Key, T> keys, int64_t size) {
  const SortedItems<Keyed<Key>> sorted(
      size, [keys](int64_t i) { return Keyed<Key>{keys.of(i), static_cast<Key>(i)}; });
  const Keyed<Key>* const items = sorted.data();
  const Runs runs(items, size);
  const auto indices = [](int64_t count) { return allocate({count}, DType::int64, Device::cpu()); };
  const Tensor bounds = indices(runs.count() + 1);
  Occurrences found{indices(runs.count()), indices(size), indices(runs.count())};

  auto* const starts = bounds.data<int64_t>();
  runs.list(
      starts, [](int64_t i) { return i; },
      [items, inverse = found.inverse.data<int64_t>()](int64_t i, int64_t run) {
        inverse[items[i].position] = run;
      });
  starts[runs.count()] = size;
  auto* const first = found.first.data<int64_t>();
  auto* const counts = found.counts.data<int64_t>();
  parallel_for_each(runs.count(), 4, [=](int64_t run) {
    first[run] = static_cast<int64_t>(items[starts[run]].position);
    counts[run] = starts[run + 1] - starts[run];
  });
  return found;
}

}  // namespace

Tensor find_distinct(const Tensor& x) {
  Tensor values;
  dispatch<SortedTypes>(x.dtype(), [&]<class T>() {
    with_narrowest_keys(x.data<T>(), x.numel(),
                        [&](auto keys) { values = distinct_of(keys, x.numel()); });
  });
  return values;
}

Occurrences find_occurrences(const Tensor& x) {
  Occurrences found;
  dispatch<SortedTypes>(x.dtype(), [&]<class T>() {
    with_narrowest_keys(x.data<T>(), x.numel(),
                        [&](auto keys) { found = occurrences_of(keys, x.numel()); });
  });
  return found;
}

}  // namespace spool::detail::cpu
