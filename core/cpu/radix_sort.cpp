// A long array is first partitioned by its most significant digit (MSD), into buckets that fit the
// cache and that threads sort on their own. A short one gets least-significant-digit (LSD) passes,
// over only as many leading bits as tell nearly all of its keys apart. Digits are taken from a
// key's distance to the least key, so a narrow range needs few passes wherever it lies.
#include <spool/core/cpu/radix_sort.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <tuple>
#include <utility>
#include <vector>

#include <spool/core/cpu/extreme_keys.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/partition.h>
#include <spool/core/cpu/parts.h>
#include <spool/core/layout.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

constexpr int64_t most_by_insertion = 24;
constexpr int64_t most_by_lsd = int64_t{1} << 15;
constexpr int widest_digit = 11;
/// A wider digit still pays if it is the whole key.
constexpr int widest_only_digit = 14;
/// Of sorting one item, in simple operations.
constexpr int64_t item_cost = 8;

int bits_in(std::uint64_t number) { return static_cast<int>(std::bit_width(number)); }

/// The least and the greatest of some keys, and whether they ascend.
template <class Key>
struct KeyRange {
  Key low = std::numeric_limits<Key>::max();
  Key high = 0;
  bool is_sorted = true;

  /// Takes in keys that come after these.
  void append(const KeyRange& later) {
    is_sorted = is_sorted && later.is_sorted && high <= later.low;
    low = std::min(low, later.low);
    high = std::max(high, later.high);
  }
  int bits() const { return bits_in(high - low); }
};

template <class Item>
auto range_of(const Item* items, int64_t size) {
  KeyRange<decltype(key_of(*items))> range;
  std::tie(range.low, range.high) = extreme_keys(items, size);
  range.is_sorted = std::is_sorted(
      items, items + size, [](const Item& a, const Item& b) { return key_of(a) < key_of(b); });
  return range;
}

template <class Item>
void insertion_sort(Item* items, int64_t size) {
  for (int64_t i = 1; i < size; ++i) {
    const Item item = items[i];
    int64_t place = i;
    for (; place > 0 && key_of(item) < key_of(items[place - 1]); --place) {
      items[place] = items[place - 1];
    }
    items[place] = item;
  }
}

/// Sorts `items`, and leaves the result in `result`, which is either of the two arrays.
template <class Item>
void sort_into(Item* result, Item* items, Item* spare, int64_t size) {
  const Item* sorted = radix_sort(items, spare, size);
  if (sorted != result) std::copy_n(sorted, size, result);
}

/// Finishes items that are in the order of `prefix_of`.
template <class Item, class PrefixOf>
void sort_equal_prefixes(Item* items, Item* spare, int64_t size, const PrefixOf& prefix_of) {
  for (int64_t i = 1; i < size; ++i) {
    if (key_of(items[i - 1]) <= key_of(items[i])) continue;
    const auto prefix = prefix_of(items[i]);
    int64_t begin = i - 1;
    while (begin > 0 && prefix_of(items[begin - 1]) == prefix) --begin;
    while (i < size && prefix_of(items[i]) == prefix) ++i;
    sort_into(items + begin, items + begin, spare + begin, i - begin);
  }
}

/// A short array's counters, of which a word holds four.
using Counter = std::uint16_t;
constexpr unsigned counters_per_word = 4;
static_assert(most_by_lsd <= std::numeric_limits<Counter>::max());
static_assert(std::endian::native == std::endian::little);

/// An exclusive scan of whole words. One product adds each counter of a word to the later ones.
void counts_to_places(Counter* counters, unsigned size) {
  constexpr std::uint64_t each = 0x0001'0001'0001'0001;
  std::uint64_t before = 0;
  for (unsigned i = 0; i < size; i += counters_per_word) {
    std::uint64_t word = 0;
    std::memcpy(&word, counters + i, sizeof word);
    const std::uint64_t sums = word * each;
    word = (sums << 16) + before * each;
    before += sums >> 48;
    std::memcpy(counters + i, &word, sizeof word);
  }
}

/// Moves the items to `to` in the order of their digits. Inlining it would put its counters on the
/// stack of a recursion.
template <class Item, class DigitOf>
[[gnu::noinline]] void counting_sort(Item* to, const Item* items, int64_t size, unsigned digits,
                                     const DigitOf digit_of) {
  std::array<Counter, 1 << widest_only_digit> places;
  std::fill_n(places.begin(), std::max(digits, counters_per_word), 0);
#pragma GCC unroll 4
  for (int64_t i = 0; i < size; ++i) ++places[digit_of(items[i])];
  counts_to_places(places.data(), digits);
#pragma GCC unroll 4
  for (int64_t i = 0; i < size; ++i) to[places[digit_of(items[i])]++] = items[i];
}

template <class Item>
Item* lsd_sort(Item* items, Item* spare, int64_t size) {
  const auto range = range_of(items, size);
  if (range.is_sorted) return items;
  // With this many bits more than the size has, few keys share their prefix.
  constexpr int margin = 10;
  const bool is_one_digit = range.bits() <= std::min(bits_in(size), widest_only_digit);
  const int widest = is_one_digit ? range.bits() : std::min(bits_in(size), widest_digit);
  const int64_t passes = ceil_div(std::min(range.bits(), bits_in(size) + margin), widest);
  const auto width = static_cast<int>(std::min<int64_t>(ceil_div(range.bits(), passes), widest));
  const auto unsorted_bits = static_cast<int>(std::max<int64_t>(range.bits() - passes * width, 0));
  const unsigned digits = 1U << width;

  for (int pass = 0; pass < passes; ++pass) {
    counting_sort(spare, items, size, digits,
                  [low = range.low, shift = unsorted_bits + pass * width, mask = digits - 1](
                      const Item& item) { return (key_of(item) - low) >> shift & mask; });
    std::swap(items, spare);
  }
  if (unsorted_bits > 0) {
    sort_equal_prefixes(items, spare, size, [&](const Item& item) {
      return (key_of(item) - range.low) >> unsorted_bits;
    });
  }
  return items;
}

template <class Item>
Item* msd_sort(Item* items, Item* spare, int64_t size) {
  using Range = decltype(range_of(items, size));
  const int64_t parts = threads_for(size * item_cost);
  std::vector<Range> ranges(parts);
  for_each_part(parts, size, [&](int64_t part, int64_t begin, int64_t end) {
    ranges[part] = range_of(items + begin, end - begin);
  });
  Range range;
  for (const Range& later : ranges) range.append(later);
  if (range.is_sorted) return items;

  const int width = std::min(bits_in(size) - 9, widest_digit);
  const int64_t digits = int64_t{1} << width;
  const int shift = std::max(range.bits() - width, 0);
  const std::vector<int64_t> starts = partition(
      spare, size, parts, digits, [items](int64_t i) { return items[i]; },
      [low = range.low, shift](const Item& item) { return (key_of(item) - low) >> shift; });
  if (shift == 0) return spare;

  // A bucket that would unbalance the threads is sorted by them all.
  const int64_t most_for_one = std::max(size / (4 * parts), most_by_lsd);
  const auto sort_buckets = [&](int64_t begin, int64_t end, bool large) {
    for (auto start = std::ranges::lower_bound(starts, begin); *start < end; ++start) {
      const int64_t length = start[1] - start[0];
      if ((length > most_for_one) != large) continue;
      sort_into(items + *start, spare + *start, items + *start, length);
    }
  };
  parallel_for(size, item_cost,
               [&](int64_t begin, int64_t end) { sort_buckets(begin, end, false); });
  sort_buckets(0, size, true);
  return items;
}

}  // namespace

template <class Item>
Item* radix_sort(Item* items, Item* spare, int64_t size) {
  if (size > most_by_lsd) return msd_sort(items, spare, size);
  if (size > most_by_insertion) return lsd_sort(items, spare, size);
  insertion_sort(items, size);
  return items;
}

using std::uint32_t;
using std::uint64_t;
template uint32_t* radix_sort(uint32_t*, uint32_t*, int64_t);
template uint64_t* radix_sort(uint64_t*, uint64_t*, int64_t);
template Keyed<uint32_t>* radix_sort(Keyed<uint32_t>*, Keyed<uint32_t>*, int64_t);
template Keyed<uint64_t>* radix_sort(Keyed<uint64_t>*, Keyed<uint64_t>*, int64_t);

}  // namespace spool::detail::cpu
