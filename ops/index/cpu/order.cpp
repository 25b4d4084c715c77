#include <spool/ops/index/cpu/order.h>

#include <algorithm>
#include <cstdint>
#include <tuple>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/parts.h>
#include <spool/core/cpu/radix_sort.h>
#include <spool/core/raw.h>
#include <spool/ops/index/cpu/select.h>
#include <spool/ops/index/detail/sort_key.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

/// Selection pays if there are this many elements for each that is kept.
constexpr int64_t least_sifted = 4;

bool selects(int64_t size, int64_t count) { return count <= size / least_sifted; }

/// In simple operations.
int64_t row_cost(int64_t size, int64_t count) {
  return (selects(size, count) ? size / 2 : 2 * size) + 32 * count;
}

/// Among how many threads to share the selection from a row, or 0 if it is faster to sort the row.
int64_t selecting_parts(int64_t size, int64_t count) {
  constexpr int64_t gain_over_sorting = 4;
  const int64_t threads = threads_for(row_cost(size, count));
  const int64_t parts = std::min(threads, size / least_sifted / count);
  return gain_over_sorting * parts < threads ? 0 : parts;
}

/// Finds the first `count` elements of rows of `size`, one row at a time, on the available threads.
template <class T>
class RowSorter {
 public:
  RowSorter(int64_t size, int64_t count, bool descending)
      : size_(size),
        count_(count),
        descending_(descending),
        parts_(selecting_parts(size, count)),
        sorted_(parts_ == 0 ? size : parts_ * count),
        memory_(allocate({2 * sorted_ + parts_ * selection_room(count), 2}, DType::int64,
                         Device::cpu())),
        items_(static_cast<Ranked*>(memory_.raw_data())) {}

  const Ranked* leading(const T* row) const {
    Ranked* const scratch = items_ + 2 * sorted_;
    if (parts_ == 1) return select_(scratch, row, 0, size_, count_, descending_);
    if (parts_ == 0) {
      parallel_for_each(size_, 2, [row, to = items_, descending = descending_](std::uint64_t i) {
        to[i] = {sort_key(row[i], descending), i};
      });
    } else {
      for_each_part(parts_, size_, [&](int64_t part, int64_t begin, int64_t end) {
        Ranked* const own = scratch + part * selection_room(count_);
        std::copy_n(select_(own, row, begin, end, count_, descending_), count_,
                    items_ + part * count_);
      });
    }
    return radix_sort(items_, items_ + sorted_, sorted_);
  }

 private:
  int64_t size_;
  int64_t count_;
  bool descending_;
  int64_t parts_;
  int64_t sorted_;  ///< How many items the last step sorts.
  Tensor memory_;
  Ranked* items_;
  Select<T> select_ = std::get<Select<T>>(selections());
};

}  // namespace

void order_rows(const Tensor& positions, const Tensor& x, bool descending) {
  const int64_t size = x.size(1);
  const int64_t count = positions.size(1);
  const auto order = [&](int64_t begin, int64_t end) {
    dispatch<SortedTypes>(x.dtype(), [&]<class T>() {
      const RowSorter<T> sorter(size, count, descending);
      const T* const values = x.data<T>();
      auto* const out = positions.data<int64_t>();
      for (int64_t row = begin; row < end; ++row) {
        parallel_for_each(count, 1,
                          [best = sorter.leading(values + row * size), to = out + row * count](
                              int64_t i) { to[i] = static_cast<int64_t>(best[i].position); });
      }
    });
  };
  // Rows that are too few for the threads are taken in turn, each by them all.
  const int64_t cost = row_cost(size, count);
  2 * x.size(0) <= threads_for(cost) ? order(0, x.size(0)) : parallel_for(x.size(0), cost, order);
}

}  // namespace spool::detail::cpu
