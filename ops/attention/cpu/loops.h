// The vectorised loops of attention on the CPU.
//
// A tile holds a number for each key of a block and each query of a block. Its rows are the keys,
// so that the queries lie along the vectors and softmax needs no sums across lanes. Queries that
// are too few for that have a row each instead.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <tuple>

#include <spool/core/cpu/gemm/gemm.h>
#include <spool/ops/attention/detail/problem.h>

namespace spool::detail::cpu {

/// The queries in a block, and so the pitch of a tile.
template <class T>
inline constexpr std::int64_t block_queries = 256 / sizeof(T);
inline constexpr std::int64_t block_keys = 96;

template <class T>
inline constexpr T hidden_score = -std::numeric_limits<T>::infinity();

template <class T>
struct ScoreTile {
  T* data;
  std::int64_t rows;
  std::int64_t width;  ///< A whole number of vectors.
  /// Tiles of the same size, or null. The first is added to the scores, and -inf hides a key. The
  /// second is dropout's factors.
  const T* mask;
  const T* factors;
};

/// Arrays with an element for each query of a block.
template <class T>
struct QuerySlopes {
  T maximum[block_queries<T>];
  T inverse_sum[block_queries<T>];
  T dominance[block_queries<T>];
  T mean[block_queries<T>];  ///< Of the weights' gradients, under the weights.
  /// Written: the sum of the score gradients so far, and the tile's row that has the dominant
  /// weight, or -1. That weight's gradient is left as 0.
  T total[block_queries<T>];
  T dominant[block_queries<T>];
};

/// What a mask holds.
struct Coverage {
  bool has_visible = false;
  bool has_nonzero = false;
};

/// Rows that will soon be read. The processor's own prefetcher is idle during the arithmetic
/// between two blocks, and cannot follow rows that lie apart.
class ByteRows {
 public:
  ByteRows() = default;
  template <class T>
  ByteRows(const T* first, std::int64_t width, std::int64_t pitch)
      : first_(reinterpret_cast<const std::byte*>(first)),
        width_(width * sizeof(T)),
        pitch_(pitch * sizeof(T)) {}

  /// `Count` rows, into the second-level cache. They need not exist.
  template <int Count>
  [[gnu::always_inline]] void prefetch(std::int64_t first_row) const {
    for (std::int64_t at = 0; at < width_; at += 64) {
      for (int i = 0; i < Count; ++i)
        __builtin_prefetch(first_ + (first_row + i) * pitch_ + at, 0, 2);
    }
  }

 private:
  const std::byte* first_ = nullptr;
  std::int64_t width_ = 0;
  std::int64_t pitch_ = 0;
};

/// The keys and the values that come next.
using Upcoming = std::array<ByteRows, 2>;

template <class T>
struct AttentionLoops {
  std::int64_t lanes;
  /// One step of the online softmax. Turns scores into exponentials about the new maxima, updates
  /// the maxima and sums, and rescales the `features` rows of `totals`.
  void (*exponentiate)(ScoreTile<T> scores, T* maxima, T* sums, T* totals, std::int64_t features);
  /// Turns scores into weights, and `slopes` from the weights' gradients into the scores'.
  void (*differentiate)(ScoreTile<T> scores, T* slopes, QuerySlopes<T>& queries);
  /// Scores with a row for each query, as dot products. The rows of a and the columns of b must be
  /// contiguous. The addend, if any, is a mask. Each row is written up to a multiple of 4 scores.
  /// Meanwhile it prefetches a row of each of `upcoming` for each key.
  void (*score_rows)(const Gemm<T>& g, const Upcoming& upcoming);
  /// Softmax of one query's scores, without the division. A hidden score gives hidden_weight.
  attention::Normalizer<T> (*exponentiate_row)(T* scores, std::int64_t count);
  /// Joins part of one row of each mask. Either may be null, and `bias` may be `out`.
  void (*join_masks)(T* out, const T* bias, std::int64_t bias_stride, const bool* allowed,
                     std::int64_t allowed_stride, std::int64_t count, Coverage& coverage);
  bool (*is_finite)(const T* values, std::int64_t count);
};

using AllAttentionLoops = std::tuple<AttentionLoops<float>, AttentionLoops<double>>;

/// The loops for the best instruction set that this processor has.
const AllAttentionLoops& attention_loops();

/// score_rows where each element of a and b holds two bfloat16, with the products times `scale`.
/// They are exact, but subnormal numbers count as 0.
using PairScorer = void (*)(const Gemm<float>& g, float scale, const Upcoming& upcoming);
/// Null unless this processor is known to multiply pairs faster than floats.
PairScorer pair_scorer();

template <class T>
const AttentionLoops<T>& loops_for() {
  return std::get<AttentionLoops<T>>(attention_loops());
}

}  // namespace spool::detail::cpu
