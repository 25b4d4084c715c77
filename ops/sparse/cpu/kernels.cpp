#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/radix_sort.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/ops/reduce/detail/reducers.h>
#include <spool/ops/softmax/detail/kernels.h>
#include <spool/ops/sparse/cpu/kernels.h>
#include <spool/ops/sparse/cpu/loops.h>
#include <spool/ops/sparse/cpu/split.h>
#include <spool/ops/sparse/detail/kernels.h>

namespace spool::detail::cpu {
namespace {

using namespace sparse;

template <class T>
SoftmaxLoops<T> loops() {
  return std::get<SoftmaxLoops<T>>(sparse_softmax_loops());
}

/// One row, as the dense kernels take it. They share a long row among the threads.
struct DenseRow {
  DenseRow(const Segments& segments, std::int64_t copy, std::int64_t segment)
      : start(copy * segments.entries + segments.offsets[segment]),
        split{1, segments.offsets[segment + 1] - segments.offsets[segment], 1} {}

  Tensor of(const Tensor& values) const { return view(values, {split.size}, {1}, start); }

  std::int64_t start;
  AxisSplit split;
};

Softmax softmax_kind(bool is_log) { return is_log ? Softmax::log : Softmax::plain; }

/// `fold(count, value)` gives the result for a segment whose i-th value is `value(i)`.
template <class T, class Fold>
void fold_as(T* out, const T* values, const Segments& segments, const Fold& fold) {
  for_each_range(segments, 6, [&](std::int64_t copy, std::int64_t first, std::int64_t last) {
    const T* block = values + copy * segments.entries;
    T* results = out + copy * segments.count;
    for (std::int64_t segment = first; segment < last; ++segment) {
      const std::int64_t begin = segments.offsets[segment];
      const std::int64_t count = segments.offsets[segment + 1] - begin;
      results[segment] =
          segments.order == nullptr
              ? fold(count, [&](std::int64_t i) { return block[begin + i]; })
              : fold(count, [&](std::int64_t i) { return block[segments.order[begin + i]]; });
    }
  });
}

/// offsets[k], for each k up to `limit`, is how many of the ascending `key(keys[i])` are below k.
template <class Item, class Key = std::identity>
void find_offsets(std::int64_t* offsets, std::int64_t limit, const Item* keys, std::int64_t count,
                  const Key& key = {}) {
  // A thread takes a range of the offsets, and the keys that fall in it.
  parallel_for(limit + 1, 1 + count / (limit + 1), [&](std::int64_t begin, std::int64_t end) {
    const auto keys_below = [&](std::int64_t k) {
      return std::ranges::lower_bound(keys, keys + count, k, {}, key) - keys;
    };
    const std::int64_t first = keys_below(begin);
    std::fill(offsets + begin, offsets + end, first);
    for (auto i = first, last = keys_below(end - 1); i < last; ++i)
      offsets[key(keys[i]) + 1] = i + 1;
    // An empty run ends where the one before does.
    std::inclusive_scan(offsets + begin, offsets + end, offsets + begin,
                        [](std::int64_t a, std::int64_t b) { return std::max(a, b); });
  });
}

bool are_sorted(const std::int64_t* keys, std::int64_t count) {
  std::atomic<bool> ascend = true;
  parallel_for(count - 1, 1, [&](std::int64_t begin, std::int64_t end) {
    if (!std::is_sorted(keys + begin, keys + end + 1)) ascend = false;
  });
  return ascend;
}

/// A stable argsort of keys below `limit`. Run k then starts at offsets[k], of limit + 2.
void sort_keys(std::int64_t* order, std::int64_t* offsets, const std::int64_t* keys,
               std::int64_t count, std::int64_t limit) {
  if (are_sorted(keys, count)) {
    parallel_for_each(count, 1, [=](std::int64_t i) { order[i] = i; });
    return find_offsets(offsets, limit, keys, count);
  }
  // A counting sort does a few times less work than a radix sort, but on one thread.
  if (threads_for(count) < 8) {
    // offsets[k + 1] is first where run k starts, and moves on to its end as the run is filled.
    std::fill_n(offsets, limit + 2, 0);
    for (std::int64_t i = 0; i < count; ++i) ++offsets[keys[i] + 2];
    std::inclusive_scan(offsets, offsets + limit + 2, offsets);
    for (std::int64_t i = 0; i < count; ++i) order[offsets[keys[i] + 1]++] = i;
    return;
  }
  using Item = Keyed<std::uint64_t>;
  const SortedItems<Item> sorted(count, [=](std::int64_t i) {
    return Item{static_cast<std::uint64_t>(keys[i]), static_cast<std::uint64_t>(i)};
  });
  const Item* const items = sorted.data();
  parallel_for_each(count, 1, [=](std::int64_t i) { order[i] = items[i].position; });
  find_offsets(offsets, limit, items, count,
               [](const Item& item) { return static_cast<std::int64_t>(item.key); });
}

constexpr std::int32_t most_ranked = 32;

/// A stable sort of a few positions by their keys, which are below 2^31. Counting the keys before
/// each takes no branch that depends on them.
void rank_sort(std::int64_t* positions, std::int32_t count, const std::int64_t* keys) {
  constexpr std::int32_t abreast = 8;
  std::int64_t unsorted[most_ranked];
  std::int32_t own[most_ranked] = {};
  for (std::int32_t i = 0; i < count; ++i) {
    unsorted[i] = positions[i];
    own[i] = static_cast<std::int32_t>(keys[positions[i]]);
  }
  for (std::int32_t first = 0; first < count; first += abreast) {
    std::int32_t ranks[abreast] = {};
    for (std::int32_t i = 0; i < count; ++i) {
#pragma omp simd
      for (std::int32_t j = 0; j < abreast; ++j) {
        ranks[j] += own[i] - (i < first + j ? 1 : 0) < own[first + j] ? 1 : 0;
      }
    }
    for (std::int32_t j = 0; j < std::min(abreast, count - first); ++j) {
      positions[ranks[j]] = unsorted[first + j];
    }
  }
}

struct CpuSparse final : LargeKernels {
  void segment_of_entries(const Tensor& out, const Segments& segments) const override {
    auto* of_entry = out.data<std::int64_t>();
    for_each_range(segments, 1, [&](std::int64_t /*copy*/, std::int64_t first, std::int64_t last) {
      for (std::int64_t s = first; s < last; ++s) {
        std::fill(of_entry + segments.offsets[s], of_entry + segments.offsets[s + 1], s);
      }
    });
  }

  void offsets_of_segments(const Tensor& out, const Tensor& segments) const override {
    const auto* of_entry = segments.data<std::int64_t>();
    find_offsets(out.data<std::int64_t>(), out.numel() - 1, of_entry, segments.numel());
  }

  /// By the major coordinate, and then by comparisons within each run.
  Tensor sort(const Tensor& major, std::int64_t major_limit, const Tensor& minor,
              std::int64_t minor_limit) const override {
    const std::int64_t count = major.numel();
    const auto* keys = major.data<std::int64_t>();
    Tensor result = allocate({count}, major);
    auto* order = result.data<std::int64_t>();

    const Tensor workspace = allocate({major_limit + 2}, major);
    auto* offsets = workspace.data<std::int64_t>();
    sort_keys(order, offsets, keys, count, major_limit);
    if (!minor.defined()) return result;

    const auto* ties = minor.data<std::int64_t>();
    const auto before = [ties](std::int64_t a, std::int64_t b) {
      return ties[a] < ties[b] || (ties[a] == ties[b] && a < b);
    };
    const Segments runs{1, major_limit, count, offsets};
    for_each_range(runs, 16, [&](std::int64_t /*copy*/, std::int64_t first, std::int64_t last) {
      for (std::int64_t run = first; run < last; ++run) {
        std::int64_t* begin = order + offsets[run];
        std::int64_t* end = order + offsets[run + 1];
        if (std::is_sorted(begin, end, before)) continue;
        if (end - begin <= most_ranked && minor_limit <= INT32_MAX) {
          rank_sort(begin, static_cast<std::int32_t>(end - begin), ties);
        } else {
          std::sort(begin, end, before);
        }
      }
    });
    return result;
  }

  void locate(const Tensor& out, const CsrView& pattern, const Tensor& segments,
              const Tensor& columns) const override {
    auto* entries = out.data<std::int64_t>();
    const auto* segment = segments.data<std::int64_t>();
    const auto* column = columns.data<std::int64_t>();
    parallel_for(out.numel(), 16, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        entries[i] = pattern.find(segment[i], static_cast<std::int32_t>(column[i]));
      }
    });
  }

  void put(const Tensor& out, const Tensor& values, const Tensor& positions) const override {
    const std::int64_t count = positions.numel();
    const auto* at = positions.data<std::int64_t>();
    dispatch_size(out.dtype(), [&]<class T>() {
      const auto run = [&](std::int64_t copy, std::int64_t from, std::int64_t to) {
        T* target = static_cast<T*>(out.raw_data()) + copy * out.size(1);
        const T* source = static_cast<const T*>(values.raw_data()) + copy * count;
        for (std::int64_t i = from; i < to; ++i) target[at[i]] = source[i];
      };
      parallel_for_copies(values.size(0), count, 2, run);
    });
  }

  void fold(SegmentFold fold, const Tensor& out, const Tensor& values,
            const Segments& segments) const override {
    if (fold == SegmentFold::max) {
      return dispatch<NativeFloats>(out.dtype(), [&]<class T>() {
        fold_as(out.data<T>(), values.data<T>(), segments, [](std::int64_t count, auto value) {
          T greatest = count == 0 ? 0 : value(0);
          for (std::int64_t i = 1; i < count; ++i) {
            if (value(i) > greatest || std::isnan(value(i))) greatest = value(i);
          }
          return greatest;
        });
      });
    }
    dispatch<Join<NativeFloats, Complexes, Types<std::int64_t>>>(out.dtype(), [&]<class T>() {
      fold_as(out.data<T>(), values.data<T>(), segments, [](std::int64_t count, auto value) {
        Wide<T> total = 0;
        for (std::int64_t i = 0; i < count; ++i) total += convert<Wide<T>>(value(i));
        return convert<T>(total);
      });
    });
  }

  void softmax(bool is_log, const Tensor& y, const Tensor& x,
               const Segments& segments) const override {
    dispatch<NativeFloats>(x.dtype(), [&]<class T>() {
      const auto of_rows = [&](std::int64_t copy, std::int64_t first, std::int64_t last) {
        const std::int64_t base = copy * segments.entries;
        loops<T>().forward(is_log, y.data<T>() + base, x.data<T>() + base, segments.offsets + first,
                           last - first);
      };
      for_each_range(segments, 6, of_rows, [&](std::int64_t copy, std::int64_t segment) {
        const DenseRow row(segments, copy, segment);
        softmax_kernels().softmax(softmax_kind(is_log), row.of(y), row.of(x), row.split);
      });
    });
  }

  void softmax_backward(bool is_log, const Tensor& dx, const Tensor& dy, const Tensor& y,
                        const Segments& segments) const override {
    dispatch<NativeFloats>(y.dtype(), [&]<class T>() {
      const auto of_rows = [&](std::int64_t copy, std::int64_t first, std::int64_t last) {
        const std::int64_t base = copy * segments.entries;
        loops<T>().backward(is_log, dx.data<T>() + base, dy.data<T>() + base, y.data<T>() + base,
                            segments.offsets + first, last - first);
      };
      for_each_range(segments, 3, of_rows, [&](std::int64_t copy, std::int64_t segment) {
        const DenseRow row(segments, copy, segment);
        softmax_kernels().softmax_backward(softmax_kind(is_log), row.of(dx), row.of(dy), row.of(y),
                                           row.split);
      });
    });
  }
};

}  // namespace

const SparseKernels& sparse_kernels() { return immortal<CpuSparse>(); }

}  // namespace spool::detail::cpu
