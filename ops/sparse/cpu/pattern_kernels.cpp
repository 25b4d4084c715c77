#include <spool/ops/sparse/detail/pattern_kernels.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/partition.h>
#include <spool/core/cpu/radix_sort.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/ops/sparse/cpu/split.h>

namespace spool::detail::cpu {
namespace {

/// How many items ahead a loop over scattered memory prefetches.
constexpr std::int64_t look_ahead = 16;

/// Calls `body(segment, from, to)` on ranges of entries that each lie within one segment. Threads
/// take equal numbers of entries, wherever the segments end.
template <class Body>
void for_each_run(const Segments& segments, const Body& body) {
  parallel_for(segments.entries, 2, [&](std::int64_t from, std::int64_t end) {
    for (std::int64_t segment = segments.segment_of(from); from < end; ++segment) {
      const std::int64_t to = std::min(segments.offsets[segment + 1], end);
      if (from < to) body(segment, from, to);
      from = to;
    }
  });
}

using Occurrence = Keyed<std::uint32_t>;

/// A hash that is one to one, so that it can stand for the key.
std::uint32_t mixed(std::uint32_t key) {
  key *= 0x9E3779B1U;
  return (key ^ key >> 15) * 0x9E3779B1U;
}

/// Sets out[position] for each of the items that repeats the key of an earlier one. Keys are
/// hashes, whose leading `shared_bits` are the same. `table` is scratch.
void mark_repeats(std::int64_t* out, const Occurrence* items, std::int64_t count, int shared_bits,
                  std::vector<std::uint32_t>& table) {
  // A collision costs a mispredicted branch, so a table that fits the cache is kept nearly empty.
  constexpr std::int64_t cached_slots = 1 << 15;
  const auto size = static_cast<std::uint64_t>(std::clamp(cached_slots, 2 * count, 16 * count));
  table.assign(size, 0);
  std::uint32_t* const slots = table.data();  // Each holds 0, or the number of an item plus 1.
  for (std::int64_t i = 0; i < count; ++i) {
    const auto [key, position] = items[i];
    std::uint64_t slot = size * (key << shared_bits) >> 32;
    while (slots[slot] != 0 && items[slots[slot] - 1].key != key) {
      slot = slot + 1 < size ? slot + 1 : 0;
    }
    if (slots[slot] == 0) {
      slots[slot] = static_cast<std::uint32_t>(i + 1);
    } else {
      out[position] = items[slots[slot] - 1].position;
    }
  }
}

struct CpuPattern final : PatternKernels {
  void row_lengths(const Tensor& out, const Segments& source, const Tensor& rows,
                   std::int64_t most) const override {
    auto* lengths = out.data<std::int64_t>();
    const auto* row = rows.data<std::int64_t>();
    lengths[0] = 0;
    const std::int64_t count = rows.numel();
    parallel_for_each(count, 16, [=, offsets = source.offsets](std::int64_t i) {
      __builtin_prefetch(offsets + row[std::min(i + 2 * look_ahead, count - 1)]);
      lengths[i + 1] = std::min(offsets[row[i] + 1] - offsets[row[i]], most);
    });
  }

  void copy_rows(const Tensor& columns, const Tensor& entries, const RowSelection& selection,
                 const Tensor& values) const override {
    auto* column = columns.data<std::int32_t>();
    auto* entry = entries.data<std::int64_t>();
    const std::int32_t* source = selection.source.indices;
    const auto* value_bytes = data_or_null<const char>(values);
    const std::int64_t pitch = values.defined() ? values.strides()[0] * size_of(values.dtype()) : 0;
    for_each_run(selection.result, [=](std::int64_t row, std::int64_t from, std::int64_t to) {
      if (row + look_ahead < selection.result.count) {
        // Both ends of a row. The hardware follows a long one by itself.
        const std::int64_t* bounds = selection.source.offsets + selection.rows[row + look_ahead];
        for (const std::int64_t e : {bounds[0], std::max(bounds[0], bounds[1] - 1)}) {
          __builtin_prefetch(source + e);
          __builtin_prefetch(value_bytes + e * pitch);
        }
      }
      const std::int64_t shift = selection.source_begin(row) - selection.result.offsets[row];
      for (std::int64_t e = from; e < to; ++e) {
        column[e] = source[e + shift];
        entry[e] = e + shift;
      }
    });
  }

  void sample_rows(const Tensor& entries, const Tensor& scratch, const RowSelection& selection,
                   RandomState state) const override {
    auto* out = entries.data<std::int64_t>();
    auto* slots = scratch.data<std::int32_t>();
    const std::int64_t rows = selection.result.count;
    parallel_for(rows, 16 * (1 + entries.numel() / rows), [&](std::int64_t row, std::int64_t end) {
      const RowSelection own = selection;  // A copy, which no store can change.
      constexpr std::int64_t batch = 64;
      for (; row < end; row += batch) {
        const std::int64_t last = std::min(row + batch, end);
        // Cache misses overlap only if little arithmetic lies between them. The columns are read
        // next, and two lines hold those of a short row.
        for (std::int64_t i = row; i < last; ++i) {
          const std::int64_t* bounds = own.source.offsets + own.rows[i];
          __builtin_prefetch(own.source.indices + bounds[0]);
          __builtin_prefetch(own.source.indices + std::max(bounds[0], bounds[1] - 1));
        }
        for (std::int64_t i = row; i < last; ++i) own.sample(i, state, out, slots);
      }
    });
  }

  /// Threads that shared the table would pass its cache lines back and forth. So the keys are
  /// partitioned by their hashes, into the table's memory, and one thread takes each bucket.
  void first_positions(const Tensor& out, const Tensor& keys,
                       const FirstPositions& table) const override {
    auto* result = out.data<std::int64_t>();
    const auto* key = keys.data<std::int64_t>();
    auto* items = reinterpret_cast<Occurrence*>(table.slots);
    const std::int64_t count = keys.numel();
    // Buckets have about a thousand keys, unless they would be too many to write to at once.
    const int bits = std::min<int>(std::bit_width(static_cast<std::uint64_t>(count) >> 11), 11);
    const std::vector<std::int64_t> starts = partition(
        items, count, threads_for(4 * count), std::int64_t{1} << bits,
        [key](std::int64_t i) {
          return Occurrence{mixed(static_cast<std::uint32_t>(key[i])),
                            static_cast<std::uint32_t>(i)};
        },
        [bits](const Occurrence& item) { return std::uint64_t{item.key} << bits >> 32; });
    parallel_for_each(count, 1, [result](std::int64_t i) { result[i] = i; });
    const Segments buckets{1, std::ssize(starts) - 1, count, starts.data()};
    for_each_range(buckets, 4, [&](std::int64_t /*copy*/, std::int64_t first, std::int64_t last) {
      std::vector<std::uint32_t> scratch;
      for (std::int64_t b = first; b < last; ++b) {
        mark_repeats(result, items + starts[b], starts[b + 1] - starts[b], bits, scratch);
      }
    });
  }

  void kron(const CompressedRows& out, const Tensor& in_a, const Tensor& in_b,
            const Kronecker& product) const override {
    auto* offsets = out.offsets.data<std::int64_t>();
    auto* columns = out.indices.data<std::int32_t>();
    auto* left = in_a.data<std::int64_t>();
    auto* right = in_b.data<std::int64_t>();
    parallel_for_each(out.offsets.numel(), 16,
                      [=](std::int64_t row) { offsets[row] = product.offset(row); });
    const Segments rows{1, out.offsets.numel() - 1, out.indices.numel(), offsets};
    for_each_run(rows, [=](std::int64_t stacked, std::int64_t from, std::int64_t to) {
      const Kronecker::Row row = product.row(stacked);
      std::int64_t i = row.a_begin + (from - row.begin) / row.b_length;
      std::int64_t k = (from - row.begin) % row.b_length;
      for (std::int64_t e = from; e < to; ++e) {
        left[e] = i;
        right[e] = row.b_begin + k;
        columns[e] = product.column(i, row.b_begin + k);
        if (++k == row.b_length) {
          k = 0;
          ++i;
        }
      }
    });
  }

  void sampled_add(const Tensor& out, const Tensor& a, const Tensor& in_a, const Tensor& b,
                   const Tensor& in_b) const override {
    const auto* left = in_a.data<std::int64_t>();
    const auto* right = in_b.data<std::int64_t>();
    dispatch<NativeFloats>(out.dtype(), [&]<class T>() {
      const auto run = [&](std::int64_t copy, std::int64_t from, std::int64_t to) {
        T* sums = out.data<T>() + copy * out.size(1);
        const T* x = a.data<T>() + copy * a.size(1);
        const T* y = b.data<T>() + copy * b.size(1);
        for (std::int64_t e = from; e < to; ++e) sums[e] = x[left[e]] + y[right[e]];
      };
      parallel_for_copies(out.size(0), out.size(1), 2, run);
    });
  }
};

}  // namespace

const PatternKernels& pattern_kernels() { return immortal<CpuPattern>(); }

}  // namespace spool::detail::cpu
