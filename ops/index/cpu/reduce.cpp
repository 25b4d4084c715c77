// The scatters that reduce. Their loops are plain, and the compiler vectorises them for each
// target.
#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/crowded_rows.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/parts.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>
#include <spool/ops/index/cpu/reduce.h>
#include <spool/ops/index/cpu/shares.h>
#include <spool/ops/index/detail/sort_key.h>
#include <spool/ops/reduce/detail/reducers.h>

#define HWY_TARGET_INCLUDE "spool/ops/index/cpu/reduce.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;
using std::int64_t;

/// Adds to one matrix of a single-precision table, if any of its sums is long.
template <class T>
bool try_add_long_sums(T* matrix, const T* values, const int64_t* indices, const Lookup& lookup) {
  if (!is_single_precision(dtype_of<T>) || lookup.count <= longest_serial_sum) return false;
  const int64_t parts = ComplexNumber<T> ? 2 : 1;
  auto* const out = reinterpret_cast<float*>(matrix);
  const auto* const terms = reinterpret_cast<const float*>(values);
  const int64_t inner = lookup.inner;
  if (!lookup.per_element || inner == 1) {
    return try_add_crowded_rows(out, lookup.size, inner * parts, terms, lookup.count,
                                [=](int64_t k) { return indices[k]; });
  }
  return try_add_crowded_rows(out, lookup.size * inner, parts, terms, lookup.count * inner,
                              [=](int64_t k) { return indices[k] * inner + k % inner; });
}

template <class T, class Value>
void add_by_segments(T* table, const Value* values, const int64_t* indices, const Lookup& lookup) {
  const int64_t count = lookup.count;
  const int64_t inner = lookup.inner;
  const auto sorted = sorted_by_target(count, [indices](int64_t k) { return indices[k]; });
  const ScatteredRow* const rows = sorted.data();
  for (int64_t outer = 0; outer < lookup.outer; ++outer) {
    const auto add = [=]<class Sum>(Sum* sums, int64_t begin, int64_t end) HWY_ATTR {
      const Segment segment{.rows = rows + begin,
                            .length = end - begin,
                            .rows_left = count - begin,
                            .inner = inner,
                            .cell = 0,
                            .matrix = outer * count * inner};
      segment.for_each([=](int64_t cell, int64_t value)
                           HWY_ATTR { sums[cell] += convert<Sum>(values[value]); },
                       values);
    };
    add_sorted_rows<Wide<T>>(table + outer * lookup.size * inner, inner, rows, count, add);
  }
}

/// table[indices[k]] += term(k), for one long list into a much shorter table, as a histogram is
/// made: each thread has Totals of its own. Returns false, having done nothing, for any other.
template <class Total, class T, class Term>
bool try_add_as_histogram(T* table, const int64_t* indices, const Lookup& lookup, const Term term) {
  constexpr int64_t least_terms_per_total = 4;
  const int64_t size = lookup.size;
  // A few totals would each wait for their last addition, so terms go to several sets in turn.
  const int64_t sets = size <= 32 ? 8 : 1;
  const int64_t pitch = sets * size + 64;  // So that threads share no cache line.
  const int64_t parts =
      std::min(threads_for(lookup.count), lookup.count / (least_terms_per_total * pitch));
  if (lookup.outer * lookup.inner > 1 || parts == 0) return false;

  const Tensor memory = allocate({parts, pitch}, dtype_of<Total>, Device::cpu());
  auto* const totals = memory.data<Total>();
  for_each_part(parts, lookup.count, [=](int64_t part, int64_t begin, int64_t end) HWY_ATTR {
    Total* const own = totals + part * pitch;
    const int64_t step = sets;  // A copy, which no store can change.
    std::fill_n(own, size * step, 0);
    for (int64_t k = begin; k < end; ++k) {
      own[indices[k] * step + (k & (step - 1))] += convert<Total>(term(k));
    }
  });
  parallel_for(size, parts * sets, [=](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) {
      auto total = convert<Wide<T>>(table[i]);
      for (int64_t part = 0; part < parts; ++part) {
        for (int64_t set = 0; set < sets; ++set) total += totals[part * pitch + i * sets + set];
      }
      table[i] = convert<T>(total);
    }
  });
  return true;
}

template <class T>
void add_as(T* table, const T* values, const int64_t* indices, const Lookup& lookup) {
  const auto term = [values](int64_t k) HWY_ATTR { return values[k]; };
  if (try_add_as_histogram<Wide<T>>(table, indices, lookup, term)) return;
  const auto add = [=](int64_t cell, int64_t value) HWY_ATTR { table[cell] += values[value]; };
  if (prefers_segments(lookup)) return add_by_segments(table, values, indices, lookup);
  if (lookup.inner == 1 && lookup.count <= longest_serial_sum) {
    // Lists this short cost less than setting up a share for each.
    return parallel_for(lookup.outer, lookup.count + 2, [&](int64_t begin, int64_t end) HWY_ATTR {
      const Lookup own = lookup;  // A copy, which no store can change.
      for (int64_t outer = begin; outer < end; ++outer) {
        const int64_t* const names = indices + (own.per_element ? outer * own.count : 0);
#pragma GCC unroll 4
        for (int64_t k = 0; k < own.count; ++k)
          add(outer * own.size + names[k], outer * own.count + k);
      }
    });
  }
  const int64_t terms = lookup.count * lookup.inner;
  parallel_for_each(lookup.outer, terms, [&](int64_t outer) HWY_ATTR {
    if (try_add_long_sums(table + outer * lookup.size * lookup.inner, values + outer * terms,
                          indices + (lookup.per_element ? outer * terms : 0), lookup)) {
      return;
    }
    for_each_columns(indices, lookup, outer,
                     [&](const Columns& columns) HWY_ATTR { columns.for_each(add); });
  });
}

template <bool Largest, class T>
HWY_INLINE T better_of(T held, T x) {
  // This keeps a NaN that is held, and is one instruction with no branch.
  const T better = (Largest ? x > held : x < held) ? x : held;
  return is_nan(x) ? x : better;
}

template <bool Largest, class Share, class T>
HWY_INLINE void keep_better(const Share& share, T* table, const T* values) {
  share.for_each([=](int64_t cell, int64_t value)
                     HWY_ATTR { table[cell] = better_of<Largest>(table[cell], values[value]); },
                 values);
}

template <class Share, class T>
HWY_INLINE void mark_winners(const Share& share, const T* table, const T* values,
                             std::uint8_t* winners, std::int32_t* ties) {
  share.for_each(
      [=](int64_t cell, int64_t value) HWY_ATTR {
        const T x = values[value];
        const int wins = static_cast<int>(x == table[cell]) | static_cast<int>(is_nan(x));
        winners[value] = static_cast<std::uint8_t>(wins);
        ties[cell] += wins;
      },
      winners);
}

/// Into how many parts to cut the values for a table with few rows, whose segments would be too
/// long to share out.
int64_t parts_for_extremes(const Lookup& lookup) {
  constexpr int64_t least_values_per_cell = 16;
  const int64_t threads = threads_for(lookup.count * lookup.inner);
  const int64_t parts = std::min(threads, lookup.count / (least_values_per_cell * lookup.size));
  return lookup.outer > 1 || (parts < threads && prefers_segments(lookup)) ? 1 : parts;
}

/// Each part has a table of its own. They are merged in order, which gives one thread's bits.
template <bool Largest, class T>
void keep_extremes_in_parts(int64_t parts, T* table, const T* values, const int64_t* indices,
                            const Lookup& lookup, const ScatterExtreme& task) {
  const T identity = ExtremeReducer<T>(Largest).identity;
  const int64_t inner = lookup.inner;
  const int64_t cells = lookup.size * inner;
  const int64_t pitch = cells + 64;  // So that threads share no cache line.
  const Tensor memory[] = {allocate({parts, pitch}, dtype_of<T>, Device::cpu()),
                           allocate({parts, pitch}, DType::int32, Device::cpu())};
  T* const extremes = data_or_null<T>(memory[0]);
  // First whether a part names the cell, and then how many winners it has there.
  auto* const counts = data_or_null<std::int32_t>(memory[1]);
  // Calls `pass(share, offset of its values, offset of its table)`, with its counts at zero.
  const auto for_each_own = [&](const auto& pass) HWY_ATTR {
    for_each_part(parts, lookup.count, [&](int64_t part, int64_t begin, int64_t end) HWY_ATTR {
      const Lookup own{1, lookup.size, end - begin, inner, lookup.per_element};
      std::fill_n(counts + part * pitch, cells, 0);
      pass(Columns{indices + begin * (own.per_element ? inner : 1), own, 0, 0, inner},
           begin * inner, part * pitch);
    });
  };
  const auto total_count = [=](int64_t cell) HWY_ATTR {
    std::int32_t total = 0;
    for (int64_t part = 0; part < parts; ++part) total += counts[part * pitch + cell];
    return total;
  };

  for_each_own([&](const Columns& share, int64_t first, int64_t own) HWY_ATTR {
    if (!task.include_self) {
      share.for_each_cell([named = counts + own](int64_t cell, int64_t /*value*/)
                              HWY_ATTR { named[cell] = 1; });
    }
    std::fill_n(extremes + own, cells, identity);
    keep_better<Largest>(share, extremes + own, values + first);
  });
  parallel_for_each(cells, 2 * parts, [&](int64_t cell) HWY_ATTR {
    T best = total_count(cell) > 0 ? identity : table[cell];
    for (int64_t part = 0; part < parts; ++part) {
      best = better_of<Largest>(best, extremes[part * pitch + cell]);
    }
    table[cell] = best;
  });
  if (!task.winners.defined()) return;

  for_each_own([&](const Columns& share, int64_t first, int64_t own) HWY_ATTR {
    mark_winners(share, table, values + first, data_or_null<std::uint8_t>(task.winners) + first,
                 counts + own);
  });
  auto* const ties = data_or_null<std::int32_t>(task.ties);
  parallel_for_each(cells, parts, [&](int64_t cell) HWY_ATTR { ties[cell] += total_count(cell); });
}

template <bool Largest, class T>
void keep_extremes_as(T* table, const T* values, const int64_t* indices, const Lookup& lookup,
                      const ScatterExtreme& task) {
  if (const int64_t parts = parts_for_extremes(lookup); parts > 1) {
    return keep_extremes_in_parts<Largest>(parts, table, values, indices, lookup, task);
  }
  const T identity = ExtremeReducer<T>(Largest).identity;
  auto* const winners = data_or_null<std::uint8_t>(task.winners);
  auto* const ties = data_or_null<std::int32_t>(task.ties);
  for_each_share(indices, lookup, [&](const auto& share) HWY_ATTR {
    if (!task.include_self) {
      share.for_each_cell([=](int64_t cell, int64_t /*value*/)
                              HWY_ATTR { table[cell] = identity; });
    }
    keep_better<Largest>(share, table, values);
    if (winners != nullptr) mark_winners(share, table, values, winners, ties);
  });
}

void add(const Tensor& table, const Tensor& values, const Tensor& indices, const Lookup& lookup) {
  if (is_half(values.dtype())) {
    if (!prefers_segments(lookup))
      return add(table, packed(values, DType::float32), indices, lookup);
    return dispatch<Types<Float16, BFloat16>>(values.dtype(), [&]<class T>() {
      add_by_segments(table.data<float>(), values.data<T>(), indices.data<int64_t>(), lookup);
    });
  }
  // Unsigned sums have the same bits, and may wrap.
  const DType dtype = table.dtype() == DType::int64 ? DType::uint64 : table.dtype();
  dispatch<Join<NativeFloats, Complexes, Types<std::uint64_t>>>(dtype, [&]<class T>() {
    add_as(data_or_null<T>(table), data_or_null<const T>(values), indices.data<int64_t>(), lookup);
  });
}

void keep_extremes(const Tensor& table, const Tensor& values, const Tensor& indices,
                   const Lookup& lookup, const ScatterExtreme& task) {
  dispatch<SortedTypes>(table.dtype(), [&]<class T>() {
    const auto keep = task.largest ? keep_extremes_as<true, T> : keep_extremes_as<false, T>;
    keep(table.data<T>(), values.data<T>(), indices.data<int64_t>(), lookup, task);
  });
}

void count(const Tensor& table, const Tensor& indices, const Lookup& lookup) {
  auto* const counts = table.data<int64_t>();
  const auto* const places = indices.data<int64_t>();
  const auto one = [](int64_t /*k*/) { return 1; };
  if (lookup.count <= UINT32_MAX &&
      try_add_as_histogram<std::uint32_t>(counts, places, lookup, one))
    return;
  for_each_share(places, lookup, [=](const auto& share) HWY_ATTR {
    share.for_each([=](int64_t cell, int64_t /*value*/) HWY_ATTR { ++counts[cell]; });
  });
}

/// More processors can compare 32-bit lanes than 64-bit ones.
int64_t largest_in(const int64_t* indices, int64_t begin, int64_t end) {
  std::uint64_t bits = 0;
  std::uint32_t largest = 0;
  for (int64_t i = begin; i < end; ++i) {
    bits |= static_cast<std::uint64_t>(indices[i]);
    largest = std::max(largest, static_cast<std::uint32_t>(indices[i]));
  }
  return bits > UINT32_MAX ? INT64_MAX : largest;
}

const ReducingScatters& reducing_scatters() {
  static constexpr ReducingScatters kernels{add, keep_extremes, count, largest_in};
  return kernels;
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(reducing_scatters)
#endif
