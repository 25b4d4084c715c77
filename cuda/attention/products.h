// Attention's two kinds of product, by each warp for its own rows. From Ampere on, all but float64
// use the tensor cores.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <concepts>
#include <cstdint>

#include <spool/cuda/attention/tiles.h>
#include <spool/cuda/common/ptx.h>

namespace spool::detail::cuda::flash {

/// The lanes that share two rows.
inline constexpr int quad = 4;

/// One thread's elements of the owned rows, laid out as ptx::mma wants them.
template <class T, int Columns>
struct Fragment {
  static constexpr int held = Columns / quad;
  T blocks[Columns / 8][4] = {};

  __device__ T& operator()(int i, int j) { return blocks[j / 2][2 * i + j % 2]; }
  __device__ T operator()(int i, int j) const { return blocks[j / 2][2 * i + j % 2]; }

  __device__ static int row(int i) { return first_row_of_warp() + lane() / quad + 8 * i; }
  __device__ static int column(int j, int of_lane = lane()) {
    return j / 2 * 8 + of_lane % quad * 2 + j % 2;
  }

  /// Calls `visit(i, j)` for each element.
  template <class Visit>
  __device__ static void for_each(const Visit& visit) {
#pragma unroll
    for (int j = 0; j < held; ++j) {
      visit(0, j);
      visit(1, j);
    }
  }

  __device__ bool is_finite() const {
    T zero = 0;
    for_each([&](int i, int j) { zero += 0 * (*this)(i, j); });
    return zero == 0;
  }

  /// Writes what lies within a contiguous matrix of `rows` by `columns`, times `factor(i)`.
  template <class Factor>
  __device__ void store(T* matrix, int64_t rows, int64_t columns, const TileJobs::Job& job,
                        const Factor& factor) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (job.first_row + row(i) >= rows) continue;
      T* const to = matrix + (job.first_row + row(i)) * columns + job.first_column;
#pragma unroll
      for (int j = 0; j < held; j += 2) {
        const int64_t room = columns - job.first_column - column(j);
        const auto value = [&](int next) { return (*this)(i, j + next) * factor(i); };
        if (columns % 2 == 0) {
          if (room > 0) store_each<2>(to + column(j), value);
        } else {
          if (room > 0) to[column(j)] = value(0);
          if (room > 1) to[column(j) + 1] = value(1);
        }
      }
    }
  }
};

template <class Stored>
inline constexpr bool uses_mma = ptx::has_mma && !std::same_as<Stored, double>;
template <class Stored>
inline constexpr ptx::Format format_of =
    std::same_as<Stored, Float16> ? ptx::Format::f16 : ptx::Format::bf16;

/// The products take this many features at a time, and pass over those that are padding.
inline constexpr int feature_group = 32;

/// float32 operands of ptx::mma, each as the sum of two TF32 numbers. Three products of those keep
/// float32's precision (Ootomo and Yokota, 2022), but turn infinities into NaN.
template <int N>
struct Split {
  unsigned high[N];
  unsigned low[N];

  __device__ void set(int i, float x) {
    high[i] = (bit_cast<unsigned>(x) + 0x1000U) & ~0x1fffU;
    low[i] = bit_cast<unsigned>(x - bit_cast<float>(high[i]));
  }
};

/// 16 rows of 32 bytes.
template <class Stored, int Rows, int Columns>
__device__ void load_square(unsigned (&words)[4], const Tile<Stored, Rows, Columns>& tile, int row,
                            int column) {
  ptx::load_matrices<false>(
      words, &tile.at[row + lane() % 16][column + lane() / 16 * widest_pack<Stored>]);
}

/// The products of two tiles' rows, as a = Tiling::Owned and b = Tiling::Streamed.
template <class Tiling>
struct RowProducts {
  using Stored = typename Tiling::Stored;
  using T = typename Tiling::T;
  using Sums = Fragment<T, streamed>;

  const typename Tiling::Owned& a;
  const typename Tiling::Streamed& b;
  int depth;

  /// Exchanging the parts of a and b changes no bits, provided that one call `is_mirrored`. That
  /// takes an mma which treats its two factors alike. PTX does not promise one, so a test checks
  /// it.
  template <bool is_mirrored>
  __device__ void add_to(Sums& sums) const {
    if constexpr (!uses_mma<Stored>) {
      add_plainly(sums);
    } else if constexpr (HalfPrecision<Stored>) {
      for_each_step([&](const unsigned(&left)[4], const unsigned(&right)[4], int block) {
        ptx::mma<format_of<Stored>>(sums.blocks[block], left, right[0], right[2]);
        ptx::mma<format_of<Stored>>(sums.blocks[block + 1], left, right[1], right[3]);
      });
    } else {
      Sums found = by_splitting<is_mirrored>();
      if (!found.is_finite()) {
        Sums plain;
        add_plainly(plain);
        Sums::for_each([&](int i, int j) {
          if (!std::isfinite(found(i, j))) found(i, j) = plain(i, j);
        });
      }
      Sums::for_each([&](int i, int j) { sums(i, j) += found(i, j); });
    }
  }

 private:
  __device__ void add_plainly(Sums& sums) const {
#pragma unroll 1
    for (int k = 0; k < depth; ++k) {
      Sums::for_each([&](int i, int j) {
        sums(i, j) +=
            static_cast<T>(a.at[Sums::row(i)][k]) * static_cast<T>(b.at[Sums::column(j)][k]);
      });
    }
  }

  /// Calls `step` with 32 bytes of the warp's rows of a, and of the rows of two blocks of b.
  template <class Step>
  __device__ void for_each_step(const Step& step) const {
#pragma unroll
    for (int k = 0; k < Tiling::width; k += 2 * widest_pack<Stored>) {
      if (k % feature_group == 0 && k > 0 && k >= depth) break;
      unsigned left[4];
      load_square(left, a, first_row_of_warp(), k);
#pragma unroll
      for (int row = 0; row < streamed; row += 16) {
        unsigned right[4];
        load_square(right, b, row, k);
        step(left, right, row / 8);
      }
    }
  }

  template <bool is_mirrored>
  __device__ Sums by_splitting() const {
    // The tensor cores round their sums towards zero, so the small terms are kept apart.
    Sums large;
    Sums small;
    for_each_step([&](const unsigned(&left)[4], const unsigned(&right)[4], int block) {
      Split<4> x;
      Split<4> y;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x.set(i, bit_cast<float>(left[i]));
        y.set(i, bit_cast<float>(right[i]));
      }
      const auto add = [&](Sums& to, const unsigned(&of_a)[4], const unsigned(&of_b)[4]) {
        ptx::mma<ptx::Format::tf32>(to.blocks[block], of_a, of_b[0], of_b[2]);
        ptx::mma<ptx::Format::tf32>(to.blocks[block + 1], of_a, of_b[1], of_b[3]);
      };
      add(small, is_mirrored ? x.high : x.low, is_mirrored ? y.low : y.high);
      add(large, x.high, y.high);
      add(small, is_mirrored ? x.low : x.high, is_mirrored ? y.high : y.low);
    });
    Sums::for_each([&](int i, int j) { large(i, j) += small(i, j); });
    return large;
  }
};

/// a b^T, for the rows of two matrices from `a_row` and `b_row` on.
template <class Tiling, bool is_mirrored = false, class Owned, class Streamed>
__device__ __forceinline__ auto dot_rows(Owned& a, int64_t a_row, Streamed& b, int64_t b_row) {
  typename RowProducts<Tiling>::Sums sums;
#pragma unroll 1
  for (int64_t column = 0;; column += Tiling::width) {
    a.fetch(a_row, column);
    b.show(b_row, column);
    a.show(a_row, column);
    if (a.has_rows_for_warp())
      RowProducts<Tiling>{a.tile(), b.tile(), a.width()}.template add_to<is_mirrored>(sums);
    if (a.shows_last_column()) return sums;
  }
}

/// Sums of the rows of a streamed tile, `x`, with weights for each owned row.
template <class Tiling>
struct WeightedRows {
  using Stored = typename Tiling::Stored;
  using T = typename Tiling::T;
  using Weights = Fragment<T, streamed>;
  using Sums = Fragment<T, Tiling::width>;

  const Weights& weights;
  const typename Tiling::Streamed& x;
  int width;

  /// Only with `is_careful` is a hidden weight sure to add nothing, whatever its row holds.
  __device__ void add_to(Sums& sums, bool is_careful) const {
    if constexpr (uses_mma<Stored>) {
      if (!is_careful) return add_by_mma(sums);
    }
#pragma unroll 1
    for (int holder = 0; holder < quad; ++holder) {
      Weights::for_each([&](int i, int j) {
        const T weight = __shfl_sync(whole_warp, weights(i, j), holder, quad);
        if (attention::is_hidden(weight)) return;
#pragma unroll
        for (int k = 0; k < Sums::held; ++k)
          sums(i, k) += weight * static_cast<T>(x.at[Weights::column(j, holder)][Sums::column(k)]);
      });
    }
  }

 private:
  static constexpr int blocks = feature_group / 8;

  /// The weights keep float32's precision, so a 16-bit result is still rounded only once.
  __device__ void add_by_mma(Sums& sums) const {
#pragma unroll
    for (int first = 0; first < Tiling::width; first += feature_group) {
      if (first >= width) break;
      // Rounding towards zero would add up over a long sequence, so each tile starts afresh.
      Fragment<float, feature_group> part;
#pragma unroll
      for (int j = 0; j < Weights::held; j += 2) {
        // The order of the terms is free, so each lane brings the two weights that it holds.
        Split<4> left;
#pragma unroll
        for (int at = 0; at < 4; ++at) left.set(at, weights(at % 2, j + at / 2));
        Split<2> right[blocks];
        read_rows(right, j, first);
#pragma unroll
        for (int block = 0; block < blocks; ++block) {
          const auto add = [&](const unsigned(&a)[4], const unsigned(&b)[2]) {
            ptx::mma<ptx::Format::tf32>(part.blocks[block], a, b[0], b[1]);
          };
          add(left.low, right[block].high);
          if constexpr (!HalfPrecision<Stored>) add(left.high, right[block].low);
          add(left.high, right[block].high);
        }
      }
      part.for_each([&](int i, int j) { sums(i, first / quad + j) += part(i, j); });
    }
  }

  /// The rows that go with weights j and j + 1, at the lane's column of each block from `first` on.
  /// TF32 holds any 16-bit number, so those have no low parts.
  __device__ void read_rows(Split<2> (&right)[blocks], int j, int first) const {
    unsigned words[blocks] = {};
    if constexpr (HalfPrecision<Stored>)
      ptx::load_matrices<true>(words, &x.at[4 * j + lane() % 8][first + lane() / 8 * 8]);
#pragma unroll
    for (int at = 0; at < 2 * blocks; ++at) {
      const int block = at / 2;
      const int next = at % 2;
      if constexpr (HalfPrecision<Stored>) {
        const auto element =
            bit_cast<Stored>(static_cast<std::uint16_t>(words[block] >> 16 * next));
        right[block].high[next] = bit_cast<unsigned>(static_cast<float>(element));
      } else {
        right[block].set(next, x.at[Weights::column(j + next)][first + 8 * block + lane() / quad]);
      }
    }
  }
};

/// Calls `attempt(is_careful)`, which says whether the thread's sums are finite. The tensor cores
/// cannot pass over a hidden key, so if any are not, the block makes them again without.
template <class Stored, class Attempt>
__device__ __forceinline__ void repeat_unless_finite(const Attempt& attempt) {
#pragma unroll 1
  for (bool is_careful = !uses_mma<Stored>;; is_careful = true) {
    const bool is_finite = attempt(is_careful);
    if (is_careful || __syncthreads_or(!is_finite) == 0) return;
  }
}

}  // namespace spool::detail::cuda::flash
