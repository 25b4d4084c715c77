#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <numeric>
#include <vector>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/parts.h>
#include <spool/core/cpu/prefetch.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/ops/index/cpu/order.h>
#include <spool/ops/index/cpu/reduce.h>
#include <spool/ops/index/cpu/resample.h>
#include <spool/ops/index/cpu/sample.h>
#include <spool/ops/index/cpu/shares.h>
#include <spool/ops/index/cpu/unique.h>
#include <spool/ops/index/detail/binary_search.h>
#include <spool/ops/index/detail/kernels.h>

namespace spool::detail::cpu {
namespace {

IndexReport validate_range(const std::int64_t* indices, std::int64_t begin, std::int64_t end,
                           const IndexRule rule) {
  if (!rule.can_ignore && rule.contains(reducing_scatters().largest_in(indices, begin, end))) {
    return {IndexReport::none, 0};
  }
  std::int64_t ignored = 0;
  for (std::int64_t i = begin; i < end; ++i) {
    if (rule.ignores(indices[i])) {
      ++ignored;
    } else if (!rule.contains(indices[i])) {
      return {i, ignored};
    }
  }
  return {IndexReport::none, ignored};
}

/// Calls `body(matrix's first row, table's first row, begin, end)` on ranges of the positions among
/// `count`, which cover the rows of the values.
template <class Body>
void for_each_range(const Lookup& lookup, std::int64_t row_cost, const Body& shared_body) {
  const std::int64_t count = lookup.count;
  parallel_for(lookup.outer * count, row_cost, [&](std::int64_t begin, std::int64_t end) {
    const Body body = shared_body;  // A copy, which the compiler knows that no store changes.
    for (std::int64_t outer = begin / count; outer * count < end; ++outer) {
      const std::int64_t first = outer * count;
      body(first, outer * lookup.size, std::max<std::int64_t>(begin - first, 0),
           std::min(count, end - first));
    }
  });
}

/// Calls `body(row, table's first row, position among count)` for each row of the values.
template <class Body>
void for_each_row(const Lookup& lookup, std::int64_t row_cost, const Body& body) {
  for_each_range(
      lookup, row_cost,
      [body](std::int64_t first, std::int64_t table_row, std::int64_t k, std::int64_t end) {
        for (; k < end; ++k) body(first + k, table_row, k);
      });
}

template <class T>
void take_as(T* values, const T* table, const std::int64_t* indices, const Lookup& lookup) {
  const std::int64_t inner = lookup.inner;
  if (inner == 1) {
    const bool per_element = lookup.per_element;
    for_each_range(
        lookup, 2,
        [=](std::int64_t first, std::int64_t table_row, std::int64_t k, std::int64_t end) {
          const std::int64_t* const names = indices + (per_element ? first : 0);
          const T* const from = table + table_row;
          T* const to = values + first;
#pragma GCC unroll 8
          for (; k < end; ++k) to[k] = from[names[k]];
        });
  } else if (lookup.per_element) {
    for_each_row(lookup, 2 * inner, [=](std::int64_t row, std::int64_t first, std::int64_t /*k*/) {
      for (std::int64_t i = 0; i < inner; ++i) {
        values[row * inner + i] = table[(first + indices[row * inner + i]) * inner + i];
      }
    });
  } else {
    const std::int64_t last = lookup.count - 1;
    for_each_row(lookup, inner + 8, [=](std::int64_t row, std::int64_t first, std::int64_t k) {
      prefetch_row(table + (first + indices[std::min(k + prefetched_rows, last)]) * inner, inner);
      std::memcpy(values + row * inner, table + (first + indices[k]) * inner, inner * sizeof(T));
    });
  }
}

template <class T>
void search_as(std::int64_t* positions, const T* sorted, std::int64_t size, const T* x,
               std::int64_t rows, std::int64_t count, bool right) {
  constexpr int abreast = 16;
  const auto steps = static_cast<std::int64_t>(std::bit_width(static_cast<std::uint64_t>(size)));
  parallel_for(rows * count, 4 * steps, [=](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin, row = begin / count; i < end; ++row) {
      const T* const line = sorted + row * size;
      const std::int64_t stop = std::min((row + 1) * count, end);
      for (; i + abreast <= stop; i += abreast) {
        find_insertion_points<abreast>(positions + i, line, size, x + i, right);
      }
      for (; i < stop; ++i) find_insertion_points<1>(positions + i, line, size, x + i, right);
    }
  });
}

/// Counts in bytes, since a vector holds many more of them.
std::int64_t count_true(const bool* flags, std::int64_t begin, std::int64_t end) {
  constexpr std::int64_t stretch = 240;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(flags);
  std::int64_t count = 0;
  for (; begin < end; begin += stretch) {
    count +=
        std::accumulate(bytes + begin, bytes + std::min(begin + stretch, end), std::uint8_t{0});
  }
  return count;
}

struct CpuIndex final : IndexKernels {
  IndexReport validate(const Tensor& indices, const IndexRule& rule) const override {
    IndexReport found{IndexReport::none, 0};
    std::mutex mutex;
    parallel_for(indices.numel(), 1, [&](std::int64_t begin, std::int64_t end) {
      const IndexReport part = validate_range(indices.data<std::int64_t>(), begin, end, rule);
      const std::lock_guard lock(mutex);
      found = merged(found, part);
    });
    return found;
  }

  void take(const Tensor& values, const Tensor& table, const Tensor& indices,
            const Lookup& lookup) const override {
    dispatch_size(table.dtype(), [&]<class T>() {
      take_as(static_cast<T*>(values.raw_data()), static_cast<const T*>(table.raw_data()),
              indices.data<std::int64_t>(), lookup);
    });
  }

  void add(const Tensor& table, const Tensor& values, const Tensor& indices,
           const Lookup& lookup) const override {
    reducing_scatters().add(table, values, indices, lookup);
  }

  void spmm(const Tensor& values, const Tensor& table, const CsrMap& map,
            const Lookup& lookup) const override {
    resample(values, table, map, lookup);
  }

  Tensor find_true(const Tensor& mask) const override {
    const bool* flags = mask.data<bool>();
    const std::int64_t parts = threads_for(mask.numel());
    std::vector<std::int64_t> before(parts + 1);
    for_each_part(parts, mask.numel(),
                  [&](std::int64_t part, std::int64_t begin, std::int64_t end) {
                    before[part + 1] = count_true(flags, begin, end);
                  });
    std::partial_sum(before.begin(), before.end(), before.begin());
    Tensor result = allocate({before.back()}, DType::int64, mask.device());
    auto* positions = result.data<std::int64_t>();
    for_each_part(
        parts, mask.numel(), [&](std::int64_t part, std::int64_t i, std::int64_t /*end*/) {
          for (std::int64_t found = before[part], last = before[part + 1]; found < last; ++i) {
            positions[found] = i;
            found += static_cast<std::int64_t>(flags[i]);
          }
        });
    return result;
  }

  void order(const Tensor& positions, const Tensor& x, bool descending) const override {
    order_rows(positions, x, descending);
  }

  void sample(const Tensor& positions, const Tensor& weights, const Tensor& peaks,
              const Tensor& bits) const override {
    sample_rows(positions, weights, peaks, bits);
  }

  void put(const Tensor& table, const Tensor& values, const Tensor& indices,
           const Lookup& lookup) const override {
    dispatch_size(table.dtype(), [&]<class T>() {
      T* const to = data_or_null<T>(table);
      const T* const from = data_or_null<T>(values);
      for_each_share(indices.data<std::int64_t>(), lookup, [=](const auto& share) {
        share.for_each([=](std::int64_t cell, std::int64_t value) { to[cell] = from[value]; },
                       from);
      });
    });
  }

  void take_out(const Tensor& values, const Tensor& table, const Tensor& indices,
                const Lookup& lookup) const override {
    dispatch_size(table.dtype(), [&]<class T>() {
      T* const to = data_or_null<T>(values);
      T* const from = data_or_null<T>(table);
      for_each_share(indices.data<std::int64_t>(), lookup, [=](const auto& share) {
        // The last value to name an element comes first, and leaves a zero for the others.
        share.template for_each<Direction::backwards>(
            [=](std::int64_t cell, std::int64_t value) {
              to[value] = from[cell];
              from[cell] = T{};
            },
            to);
      });
    });
  }

  void keep_extremes(const Tensor& table, const Tensor& values, const Tensor& indices,
                     const Lookup& lookup, const ScatterExtreme& task) const override {
    reducing_scatters().keep_extremes(table, values, indices, lookup, task);
  }

  void count(const Tensor& table, const Tensor& indices, const Lookup& lookup) const override {
    reducing_scatters().count(table, indices, lookup);
  }

  std::int64_t largest(const Tensor& indices) const override {
    std::int64_t found = 0;
    std::mutex mutex;
    parallel_for(indices.numel(), 1, [&](std::int64_t begin, std::int64_t end) {
      const std::int64_t part =
          reducing_scatters().largest_in(indices.data<std::int64_t>(), begin, end);
      const std::lock_guard lock(mutex);
      found = std::max(found, part);
    });
    return found;
  }

  void search(const Tensor& positions, const Tensor& sorted, const Tensor& x,
              bool right) const override {
    dispatch<Reals>(x.dtype(), [&]<class T>() {
      search_as(positions.data<std::int64_t>(), sorted.data<T>(), sorted.size(1), x.data<T>(),
                x.size(0), x.size(1), right);
    });
  }

  Tensor distinct(const Tensor& x) const override { return find_distinct(x); }
  Occurrences occurrences(const Tensor& x) const override { return find_occurrences(x); }
};

}  // namespace

const IndexKernels& index_kernels() { return immortal<CpuIndex>(); }

}  // namespace spool::detail::cpu
