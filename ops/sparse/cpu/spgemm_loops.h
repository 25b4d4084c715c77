// The vector loops of SpGEMM. Each takes one row of a, on the calling thread.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>

#include <spool/ops/sparse/detail/kernels.h>

namespace spool::detail::cpu {
namespace sparse {

/// The loops move whole vectors, and so may go this many elements past the end of a scratch array.
inline constexpr std::int64_t spgemm_slack = 32;
inline constexpr std::uint32_t columns_per_word = 32;

/// One word of a bitmap of columns.
struct ColumnWord {
  std::uint32_t number;
  std::uint32_t bits;
};

/// Where the words of a row lie.
struct WordRange {
  std::int64_t begin;
  std::int64_t end;
};

/// A thread's scratch for sets of columns.
struct ColumnSet {
  std::int64_t words;
  std::uint32_t* bitmap;   ///< [words], all zero between rows.
  std::uint32_t* touched;  ///< [words + slack], for the numbers of those that are not zero.
};

/// How many words and columns a row has.
struct RowSize {
  std::int64_t words;
  std::int64_t columns;
};

struct SpgemmLoops {
  /// Lists the words of a row of the product, which has that many `terms`, in ascending order.
  /// `b_rows` start at the right member of b. `b_words` needs slack.
  using MergeWords = RowSize (*)(const CsrView& a, std::int64_t row, std::int64_t terms,
                                 const WordRange* b_rows, const ColumnWord* b_words, ColumnSet set,
                                 ColumnWord* out);
  /// Fills [out, end) with the columns of the words.
  using ListColumns = void (*)(std::int32_t* out, const std::int32_t* end, const ColumnWord* words);
  /// Adds each term of a row of the product to `sums` at its column. `top` is the first row of the
  /// right member of b.
  template <class T>
  using AddTerms = void (*)(T* sums, const TypedCsr<T>& a, std::int64_t row, const TypedCsr<T>& b,
                            std::int64_t top);

  MergeWords merge_words;
  ListColumns list_columns;
  std::tuple<AddTerms<float>, AddTerms<double>> add_terms;
};

}  // namespace sparse

/// The loops for the best instruction set that this processor has: those that take each row of b as
/// it comes, and those that queue the rows first.
std::array<sparse::SpgemmLoops, 2> all_spgemm_loops();

/// The loops that suit b. The queue does not repay rows of a few entries.
inline sparse::SpgemmLoops spgemm_loops(const CsrView& b) {
  return all_spgemm_loops()[b.entries > 5 * b.count ? 1 : 0];
}

}  // namespace spool::detail::cpu
