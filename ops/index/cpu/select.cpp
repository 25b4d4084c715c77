// Selection takes two passes. The first deals the elements into at least 2 k groups and finds the
// best of each. The k-th best of those is a bound that k elements meet, and seldom many more. The
// second pass collects the elements that meet it. Both are plain loops, which the compiler
// vectorises for each target.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <utility>

#include <spool/core/cpu/radix_sort.h>
#include <spool/core/layout.h>
#include <spool/ops/index/cpu/select.h>
#include <spool/ops/index/detail/sort_key.h>

#define HWY_TARGET_INCLUDE "spool/ops/index/cpu/select.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;
using std::int64_t;

/// The numbers of groups are multiples of this, so that they fill whole vectors.
constexpr int64_t group_step = 16;

/// The `rank`-th least key, counted from 1. `keys` has room for as many again.
template <class Key>
HWY_INLINE Key nth_least(Key* keys, int64_t size, int64_t rank) {
  constexpr int64_t most_counted = 64;
  if (size > most_counted) return radix_sort(keys, keys + size, size)[rank - 1];
  // Counting the keys below each takes no branch that depends on them.
  Key found = 0;
  for (int64_t first = 0; first < size; first += group_step) {
    Key below[group_step] = {};
    for (int64_t i = 0; i < size; ++i) {
#pragma omp simd
      for (int64_t j = 0; j < group_step; ++j) below[j] += keys[i] < keys[first + j] ? 1 : 0;
    }
#pragma omp simd reduction(max : found)
    for (int64_t j = 0; j < group_step; ++j) {
      found = std::max(found, below[j] < static_cast<Key>(rank) ? keys[first + j] : 0);
    }
  }
  return found;
}

/// A key that at least `count` of the elements do not exceed.
template <class T, class Key>
HWY_INLINE Key find_bound(Key* __restrict bests, const T* x, int64_t size, int64_t count,
                          Key flip) {
  const int64_t groups = ceil_div(2 * count, group_step) * group_step;
  // Few groups would each wait for their last update, so a long row starts with more.
  int64_t width = groups;
  while (width < 128 && 16 * width <= size) width *= 2;
  std::fill_n(bests, width, std::numeric_limits<Key>::max());
  for (int64_t start = 0; start < size; start += width) {
    const int64_t length = std::min(width, size - start);
#pragma omp simd
    for (int64_t j = 0; j < length; ++j) {
      const Key key = sort_key(x[start + j], false) ^ flip;
      bests[j] = key < bests[j] ? key : bests[j];
    }
  }
  for (width /= 2; width >= groups; width /= 2) {
#pragma omp simd
    for (int64_t j = 0; j < width; ++j) bests[j] = std::min(bests[j], bests[width + j]);
  }
  return nth_least(bests, groups, count);
}

/// Bit j tells whether element j meets the bound. There are no more elements than bits.
template <class T, class Key>
HWY_INLINE Key meeting(const T* x, Key size, Key flip, Key bound) {
  Key bits = 0;
#pragma omp simd reduction(| : bits)
  for (Key j = 0; j < size; ++j) bits |= Key{(sort_key(x[j], false) ^ flip) <= bound} << j;
  return bits;
}

template <class T>
const Ranked* select(Ranked* scratch, const T* row, int64_t begin, int64_t end, int64_t count,
                     bool descending) {
  using Key = SortKey<T>;
  constexpr int64_t block = std::numeric_limits<Key>::digits;
  const Key flip = descending ? ~Key{0} : 0;
  Key bound = find_bound(reinterpret_cast<Key*>(scratch), row + begin, end - begin, count, flip);

  const int64_t room = selection_room(count) / 2;
  Ranked* found = scratch;
  Ranked* spare = scratch + room;
  int64_t held = 0;
  for (int64_t start = begin; start < end; start += block) {
    if (held + block > room) {
      // Ties can fill the room. From here on an element must beat the k-th best so far.
      if (radix_sort(found, spare, held) == spare) std::swap(found, spare);
      held = count;
      if (found[count - 1].key == 0) return found;
      bound = static_cast<Key>(found[count - 1].key - 1);
    }
    Key bits = start + block <= end ? meeting<T, Key>(row + start, block, flip, bound)
                                    : meeting<T, Key>(row + start, end - start, flip, bound);
    for (; bits != 0; bits &= bits - 1) {
      const std::uint64_t i = start + std::countr_zero(bits);
      found[held++] = {sort_key(row[i], descending), i};
    }
  }
  return radix_sort(found, spare, held);
}

Selections selections() {
  return {select<float>, select<double>, select<int64_t>, select<std::uint64_t>};
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(selections)
#endif
