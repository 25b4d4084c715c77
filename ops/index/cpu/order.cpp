#include <spool/ops/index/cpu/order.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <utility>

#include <spool/core/cpu/parallel.h>
#include <spool/core/raw.h>
#include <spool/ops/index/detail/sort_key.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

struct Entry {
  std::uint64_t key;
  int64_t position;

  friend bool operator<(const Entry& a, const Entry& b) {
    return a.key != b.key ? a.key < b.key : a.position < b.position;
  }
};

/// An LSD radix sort by bytes. Returns whichever array has the result.
Entry* radix_sort(Entry* entries, Entry* spare, int64_t size) {
  std::uint64_t varying = 0;
  for (int64_t i = 0; i < size; ++i) varying |= entries[i].key ^ entries[0].key;
  for (int shift = 0; shift < 64; shift += 8) {
    const auto digit = [shift](std::uint64_t key) { return (key >> shift) & 255; };
    if (digit(varying) == 0) continue;
    std::array<int64_t, 256> places{};
    for (int64_t i = 0; i < size; ++i) ++places[digit(entries[i].key)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
    for (int64_t i = 0; i < size; ++i) spare[places[digit(entries[i].key)]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

/// Finds the first `count` elements of rows of `size`, one row at a time.
class RowSorter {
 public:
  RowSorter(int64_t size, int64_t count)
      : size_(size),
        count_(count),
        selects_(count <= size / 8),
        room_(selects_ ? 2 * count + 32 : 2 * size),
        memory_(allocate({room_, 2}, DType::int64, Device::cpu())),
        entries_(static_cast<Entry*>(memory_.raw_data())) {}

  template <class KeyAt>
  const Entry* leading(const KeyAt& key_at) const {
    if (selects_) return select(key_at);
    for (int64_t i = 0; i < size_; ++i) entries_[i] = {key_at(i), i};
    if (size_ >= 64) return radix_sort(entries_, entries_ + size_, size_);
    std::sort(entries_, entries_ + size_);
    return entries_;
  }

 private:
  /// Top-k selection: keeps only keys below the k-th best so far, and those soon become rare.
  template <class KeyAt>
  const Entry* select(const KeyAt& key_at) const {
    int64_t held = 0;
    int64_t i = 0;
    for (; i < count_; ++i) entries_[held++] = {key_at(i), i};
    std::uint64_t worst = keep_best(held);
    for (const int64_t size = size_; i < size; ++i) {
      const std::uint64_t key = key_at(i);
      if (key >= worst) continue;
      entries_[held++] = {key, i};
      if (held == room_) worst = keep_best(std::exchange(held, count_));
    }
    keep_best(held);
    std::sort(entries_, entries_ + count_);
    return entries_;
  }

  /// Moves the best of the first `held` entries to the front, and returns the worst key there.
  std::uint64_t keep_best(int64_t held) const {
    std::nth_element(entries_, entries_ + count_ - 1, entries_ + held);
    return entries_[count_ - 1].key;
  }

  int64_t size_;
  int64_t count_;
  bool selects_;
  int64_t room_;
  Tensor memory_;
  Entry* entries_;
};

}  // namespace

void order_rows(const Tensor& positions, const Tensor& x, bool descending) {
  const int64_t size = x.size(1);
  const int64_t count = positions.size(1);
  parallel_for(x.size(0), 2 * size + 32 * count, [&](int64_t begin, int64_t end) {
    const RowSorter sorter(size, count);
    dispatch<SortedTypes>(x.dtype(), [&]<class T>() {
      for (int64_t row = begin; row < end; ++row) {
        const T* const values = x.data<T>() + row * size;
        const Entry* best = sorter.leading(
            [values, descending](int64_t i) { return sort_key(values[i], descending); });
        std::transform(best, best + count, positions.data<int64_t>() + row * count,
                       [](const Entry& entry) { return entry.position; });
      }
    });
  });
}

}  // namespace spool::detail::cpu
