// SpGEMM, a row at a time: row i of the product combines the rows of b that are indexed by the
// columns in row i of a (Gustavson, 1978). Threads take equal numbers of terms.
#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <numeric>
#include <optional>
#include <tuple>
#include <vector>

#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>
#include <spool/ops/reduce/detail/reducers.h>
#include <spool/ops/sparse/cpu/kernels.h>
#include <spool/ops/sparse/cpu/spgemm_loops.h>
#include <spool/ops/sparse/cpu/split.h>

namespace spool::detail::cpu::sparse {
namespace {

/// [rows + 1]: how many terms come before each row's.
Tensor term_offsets(const CsrView& a, const CsrView& b) {
  Tensor result = allocate({a.count + 1}, DType::int64, Device::cpu());
  auto* terms = result.data<std::int64_t>();
  terms[0] = 0;
  const Segments one_copy{1, a.count, a.entries, a.offsets};
  for_each_range(one_copy, 2, [&](std::int64_t /*copy*/, std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      const std::int64_t* b_offsets = b.offsets_for(a, row);
      std::int64_t count = 0;
      for (std::int64_t e = a.offsets[row]; e < a.offsets[row + 1]; ++e) {
        count += b_offsets[a.indices[e] + 1] - b_offsets[a.indices[e]];
      }
      terms[row + 1] = count;
    }
  });
  std::inclusive_scan(terms, terms + a.count + 1, terms);
  return result;
}

/// Whether a thread should fill an array of `size` elements to speed up the rows [first, last).
bool is_worth_filling(std::int64_t size, const std::int64_t* terms, std::int64_t first,
                      std::int64_t last) {
  return size <= 32 * (terms[last] - terms[first] + last - first);
}

ColumnWord word_of(std::uint32_t column) {
  return {column / columns_per_word, 1U << column % columns_per_word};
}

/// The rows of a pattern as bitmaps, less the words that are zero. Columns tend to cluster, so a
/// row has fewer words than entries (Deveci, Trott and Rajamanickam, 2018).
class BitmapRows {
 public:
  explicit BitmapRows(const CsrView& pattern)
      : ranges_(allocate({pattern.count, 2}, DType::int64, Device::cpu())),
        words_(allocate({pattern.entries + spgemm_slack, 2}, DType::int32, Device::cpu())) {
    for_each_range(pattern, 2, [&](std::int64_t /*copy*/, std::int64_t first, std::int64_t last) {
      compress(pattern, first, last);
    });
  }

  WordRange* ranges() const { return static_cast<WordRange*>(ranges_.raw_data()); }
  ColumnWord* words() const { return static_cast<ColumnWord*>(words_.raw_data()); }

 private:
  /// A thread's words start where its entries do, so that threads need not wait for one another.
  void compress(const CsrView& pattern, std::int64_t first, std::int64_t last) const {
    WordRange* const of_row = ranges();
    ColumnWord* const out = words();
    const std::int32_t* const columns = pattern.indices;
    std::int64_t end = pattern.offsets[first];
    for (std::int64_t row = first; row < last; ++row) {
      const std::int64_t begin = end;
      ColumnWord word{UINT32_MAX, 0};
      for (std::int64_t e = pattern.offsets[row], stop = pattern.offsets[row + 1]; e < stop; ++e) {
        const ColumnWord own = word_of(columns[e]);
        const std::uint32_t is_same = own.number == word.number ? 1 : 0;
        word = {own.number, (word.bits & (0 - is_same)) | own.bits};
        end += 1 - is_same;
        out[end - 1] = word;
      }
      of_row[row] = {begin, end};
    }
  }

  Tensor ranges_;
  Tensor words_;
};

/// Lists the distinct columns of some rows of a product, as words in ascending order: through a
/// bitmap as wide as b, or without `bitmaps` by sorting, which suits far more columns than there is
/// work.
class ColumnMerger {
 public:
  ColumnMerger(const CsrView& a, const CsrView& b, const BitmapRows* bitmaps)
      : a_(a), b_(b), bitmaps_(bitmaps) {
    if (bitmaps == nullptr) return;
    const std::int64_t words = ceil_div(b.columns, columns_per_word);
    memory_ = allocate({2 * words + spgemm_slack}, DType::int32, Device::cpu());
    auto* const first = static_cast<std::uint32_t*>(memory_.raw_data());
    std::fill_n(first, words, 0);
    set_ = {words, first, first + words};
  }

  /// The most words that `merge` lists for a row with that many terms.
  std::int64_t room_for(std::int64_t terms) const {
    return bitmaps_ != nullptr ? std::min(terms, set_.words) : terms;
  }

  /// `top` is the first row of the member of b.
  RowSize merge(std::int64_t row, std::int64_t terms, std::int64_t top, ColumnWord* out) {
    if (bitmaps_ != nullptr) {
      return by_bitmap_(a_, row, terms, bitmaps_->ranges() + top, bitmaps_->words(), set_, out);
    }
    columns_.clear();
    for (std::int64_t e = a_.offsets[row]; e < a_.offsets[row + 1]; ++e) {
      const std::int64_t* b_row = b_.offsets + top + a_.indices[e];
      columns_.insert(columns_.end(), b_.indices + b_row[0], b_.indices + b_row[1]);
    }
    std::ranges::sort(columns_);
    const auto end = std::unique(columns_.begin(), columns_.end());
    const std::int64_t count = std::transform(columns_.begin(), end, out, word_of) - out;
    return {count, count};
  }

 private:
  const CsrView& a_;
  const CsrView& b_;
  const BitmapRows* bitmaps_;
  SpgemmLoops::MergeWords by_bitmap_ = spgemm_loops(b_).merge_words;
  Tensor memory_;
  ColumnSet set_ = {};
  std::vector<std::int32_t> columns_;
};

/// Looks up the entry of c for each term. With `uses_table` that is done in a table as wide as c,
/// and otherwise by bisection, which suits matrices with far more columns than there is work.
template <class T, bool uses_table>
void lookup_rows(Unknown unknown, TypedCsr<T> a, TypedCsr<T> b, TypedCsr<T> c, std::int64_t first,
                 std::int64_t last) {
  const Tensor memory = allocate({uses_table ? c.columns : 0}, DType::int64, Device::cpu());
  auto* const table = memory.data<std::int64_t>();
  std::fill_n(table, memory.numel(), -1);
  std::vector<Wide<T>> sums;
  for (std::int64_t row = first; row < last; ++row) {
    const std::int64_t begin = c.offsets[row];
    const std::int64_t end = c.offsets[row + 1];
    if constexpr (uses_table) {
      // What earlier rows left in the table is below `begin`, so it is never cleared.
      for (std::int64_t e = begin; e < end; ++e) table[c.indices[e]] = e;
    }
    if (unknown == Unknown::c) sums.assign(end - begin, 0);
    const std::int64_t* b_offsets = b.offsets_for(a, row);
    for (std::int64_t e = a.offsets[row]; e < a.offsets[row + 1]; ++e) {
      const auto for_each_term = [&](const auto& visit) {
        const std::int64_t* b_row = b_offsets + a.indices[e];
        for (std::int64_t f = b_row[0], stop = b_row[1]; f < stop; ++f) {
          const std::int64_t at = uses_table ? table[b.indices[f]] : c.find(row, b.indices[f]);
          if (at >= begin) visit(b.values[f], at);
        }
      };
      if (unknown == Unknown::c) {
        for_each_term([&, scale = a.values[e]](T of_b, std::int64_t at) {
          sums[at - begin] += convert<Wide<T>>(scale * of_b);
        });
      } else {
        Wide<T> total = 0;
        for_each_term(
            [&](T of_b, std::int64_t at) { total += convert<Wide<T>>(c.values[at] * of_b); });
        a.values[e] = convert<T>(total);
      }
    }
    std::ranges::transform(sums, c.values + begin, convert<T, Wide<T>>);
  }
}

/// Adds each term of a row of the product to `sums` at its column.
template <class T, class Sum>
void add_terms(const SpgemmLoops& loops, Sum* sums, const TypedCsr<T>& a, std::int64_t row,
               const TypedCsr<T>& b) {
  const std::int64_t* b_offsets = b.offsets_for(a, row);
  if constexpr (std::floating_point<T> && std::same_as<Sum, T>) {
    std::get<SpgemmLoops::AddTerms<T>>(loops.add_terms)(sums, a, row, b, b_offsets - b.offsets);
  } else {
    for (std::int64_t e = a.offsets[row]; e < a.offsets[row + 1]; ++e) {
      const std::int64_t* b_row = b_offsets + a.indices[e];
      const T scale = a.values[e];
      for (std::int64_t f = b_row[0]; f < b_row[1]; ++f) {
        sums[b.indices[f]] += convert<Sum>(scale * b.values[f]);
      }
    }
  }
}

/// Computes rows of c in a dense accumulator. Terms that c does not store are added there and never
/// read, which is cheaper than looking up each.
template <class T>
void accumulate_rows(TypedCsr<T> a, TypedCsr<T> b, TypedCsr<T> c, std::int64_t first,
                     std::int64_t last) {
  const SpgemmLoops loops = spgemm_loops(b);
  const auto sum_row = [&]<class Sum>(std::int64_t row, std::vector<Sum>& accumulator) {
    if (accumulator.empty()) accumulator.assign(c.columns, Sum(0));
    Sum* const sums = accumulator.data();
    const std::int64_t begin = c.offsets[row];
    const std::int64_t end = c.offsets[row + 1];
    if (begin == end) return;
    const std::int32_t* const columns = c.indices;
    // A store of a vector clears several columns, wanted or not.
    if (const std::int64_t span = columns[end - 1] + 1 - columns[begin];
        span * sizeof(Sum) <= 64 * static_cast<std::size_t>(end - begin)) {
      std::fill_n(sums + columns[begin], span, Sum(0));
    } else {
#pragma GCC unroll 4
      for (std::int64_t e = begin; e < end; ++e) sums[columns[e]] = Sum(0);
    }
    add_terms(loops, sums, a, row, b);
    // These bursts are too short for the hardware to prefetch well.
    constexpr std::int64_t line = 64 / sizeof(T);
    constexpr std::int64_t lead = 512;
    T* const values = c.values;
    std::int64_t e = begin;
    for (; e + line <= end; e += line) {
      __builtin_prefetch(columns + e + lead);
      __builtin_prefetch(values + e + lead, 1);
      for (std::int64_t i = e; i < e + line; ++i) values[i] = convert<T>(sums[columns[i]]);
    }
    for (; e < end; ++e) values[e] = convert<T>(sums[columns[e]]);
  };

  // No sum has more terms than its row of a has entries.
  std::vector<T> short_sums;
  std::vector<Wide<T>> long_sums;
  for (std::int64_t row = first; row < last; ++row) {
    const bool is_long = a.offsets[row + 1] - a.offsets[row] > longest_serial_sum;
    is_long&& is_single_precision(dtype_of<T>) ? sum_row(row, long_sums) : sum_row(row, short_sums);
  }
}

/// The ColumnWords of the rows [first, last) of a product.
struct Piece {
  std::int64_t first;
  std::int64_t last;
  Tensor words;
};

}  // namespace

CompressedRows LargeKernels::spgemm_symbolic(Device /*device*/, const CsrView& a,
                                             const CsrView& b) const {
  const Tensor term_counts = term_offsets(a, b);
  const auto* terms = term_counts.data<std::int64_t>();
  const Tensor result = allocate({a.count + 1}, term_counts);
  auto* offsets = result.data<std::int64_t>();
  offsets[0] = 0;

  // The length of a row is known only once it is merged, so the words of rows are first gathered in
  // pieces.
  constexpr std::int64_t piece_size = std::int64_t{1} << 15;
  const Segments work{1, a.count, terms[a.count], terms};
  std::optional<BitmapRows> bitmaps;
  if (is_worth_filling(b.count + b.entries, terms, 0, a.count)) bitmaps.emplace(b);
  std::mutex mutex;
  std::vector<Piece> pieces;
  for_each_range(work, 4, [&](std::int64_t /*copy*/, std::int64_t row, std::int64_t last) {
    const bool uses_bitmap =
        bitmaps && is_worth_filling(b.columns / columns_per_word, terms, row, last);
    ColumnMerger merger(a, b, uses_bitmap ? &*bitmaps : nullptr);
    const auto room_for = [&](std::int64_t i) { return merger.room_for(terms[i + 1] - terms[i]); };
    while (row < last) {
      const std::int64_t first = row;
      const std::int64_t size = std::min(piece_size, terms[last] - terms[row]) + room_for(row);
      const Tensor piece = allocate({size, 2}, DType::int32, Device::cpu());
      auto* const words = static_cast<ColumnWord*>(piece.raw_data());
      for (std::int64_t used = 0; row < last && used + room_for(row) <= size; ++row) {
        const std::int64_t top = b.offsets_for(a, row) - b.offsets;
        const RowSize merged = merger.merge(row, terms[row + 1] - terms[row], top, words + used);
        offsets[row + 1] = merged.columns;
        used += merged.words;
      }
      const std::lock_guard lock(mutex);
      pieces.push_back({first, row, piece});
    }
  });
  std::inclusive_scan(offsets, offsets + a.count + 1, offsets);

  const Tensor indices = allocate({offsets[a.count]}, DType::int32, Device::cpu());
  auto* const columns = indices.data<std::int32_t>();
  std::ranges::sort(pieces, {}, &Piece::first);
  // A thread takes the pieces that start in its range of the entries.
  parallel_for(indices.numel(), 1, [&](std::int64_t begin, std::int64_t end) {
    const auto start_of = [offsets](const Piece& piece) { return offsets[piece.first]; };
    for (auto piece = std::ranges::lower_bound(pieces, begin, {}, start_of);
         piece != pieces.end() && start_of(*piece) < end; ++piece) {
      spgemm_loops(b).list_columns(columns + start_of(*piece), columns + offsets[piece->last],
                                   static_cast<const ColumnWord*>(piece->words.raw_data()));
    }
  });
  return {result, indices};
}

void LargeKernels::spgemm_numeric(Unknown unknown, const CsrOperand& a, const CsrOperand& b,
                                  const CsrOperand& c) const {
  const Tensor term_counts = term_offsets(a.pattern, b.pattern);
  const auto* terms = term_counts.data<std::int64_t>();
  const Segments work{a.pattern.copies, a.pattern.count, terms[a.pattern.count], terms};
  dispatch<Join<NativeFloats, Complexes>>(a.values.dtype(), [&]<class T>() {
    for_each_range(work, 4, [&](std::int64_t copy, std::int64_t first, std::int64_t last) {
      const TypedCsr<T> left(a, copy);
      const TypedCsr<T> right(b, copy);
      const TypedCsr<T> product(c, copy);
      if (!is_worth_filling(product.columns, terms, first, last)) {
        return lookup_rows<T, false>(unknown, left, right, product, first, last);
      }
      if (unknown == Unknown::c) return accumulate_rows(left, right, product, first, last);
      lookup_rows<T, true>(unknown, left, right, product, first, last);
    });
  });
}

}  // namespace spool::detail::cpu::sparse
