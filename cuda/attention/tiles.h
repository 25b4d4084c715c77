// How attention is cut up. A block owns 64 rows of a result, 16 for each warp, and streams the rows
// that sum into them through shared memory. So no sum needs an atomic.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include <spool/cuda/common/access.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/common/ptx.h>
#include <spool/ops/attention/detail/problem.h>

namespace spool::detail::cuda::flash {

using attention::Matrix;
using std::int64_t;

inline constexpr int threads = 128;
inline constexpr int owned = 64;
/// The rows that pass at a time, which are as many as the registers allow.
inline constexpr int streamed = 32;
inline constexpr int rows_per_warp = owned * warp_size / threads;

__device__ inline int lane() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ inline int first_row_of_warp() {
  return static_cast<int>(threadIdx.x / warp_size) * rows_per_warp;
}

/// Not inlined, since a job needs a dozen of these, each with a division for every axis.
__device__ inline __attribute__((noinline)) int64_t offset_of(const attention::MemberLayout& layout,
                                                              int64_t member) {
  return layout.offset(member);
}

template <class T>
__device__ Matrix<T> member_of(const attention::Matrices<T>& all, int64_t member) {
  Matrix<T> matrix = all.first;
  if (matrix) matrix.data += offset_of(all.layout, member);
  return matrix;
}

/// Part of a matrix, in shared memory. The padding spreads any eight rows over all the banks.
template <class Element, int Rows, int Columns>
struct alignas(16) Tile {
  Element at[Rows][Columns + widest_pack<Element>];
};

/// A block takes `width` features at a time. A result with more is the work of several blocks, each
/// of which makes the scores for itself.
template <class Element>
struct Tiling {
  using Stored = Element;
  using T = Compute<Stored>;
  static constexpr int width = 256 / sizeof(Stored);
  using Owned = Tile<Stored, owned, width>;
  using Streamed = Tile<Stored, streamed, width>;
};

/// Shows any part of a matrix with contiguous rows in a tile, with zeros beyond its edges. The
/// whole block makes every call, and must not end while a fetch is unfinished.
template <class Element, int Rows, int Columns>
class Window {
 public:
  __device__ Window(Tile<Element, Rows, Columns>& tile, Matrix<const Element> matrix, int64_t rows,
                    int64_t columns)
      : tile_(tile), matrix_(matrix), rows_(rows), columns_(columns) {}

  __device__ const Tile<Element, Rows, Columns>& tile() const { return tile_; }
  /// How many of the tile's columns lie within the matrix.
  __device__ int width() const { return within(column_, columns_, Columns); }
  __device__ bool shows_last_column() const { return column_ + Columns >= columns_; }
  __device__ bool has_rows_for_warp() const { return row_ + first_row_of_warp() < rows_; }

  /// Starts to bring the part from (row, column) on, unless it is there.
  __device__ void fetch(int64_t row, int64_t column) {
    if (row == row_ && column == column_) return;
    if (is_arriving_) ptx::await_copies();
    __syncthreads();
    row_ = row;
    column_ = column;
    is_arriving_ = true;
    start_copy(tile_, matrix_.row(row) + column, matrix_.row_stride, within(row, rows_, Rows),
               width());
  }

  /// The same, and waits for it. That also waits for any other window's fetch.
  __device__ void show(int64_t row, int64_t column) {
    fetch(row, column);
    if (!is_arriving_) return;
    ptx::await_copies();
    __syncthreads();
    is_arriving_ = false;
  }

 private:
  static constexpr int pack = widest_pack<Element>;

  __device__ static int within(int64_t first, int64_t end, int most) {
    return first >= end ? 0 : end - first < most ? static_cast<int>(end - first) : most;
  }

  /// Inlined, it would keep the address of every piece in a register.
  __device__ __attribute__((noinline)) static void start_copy(Tile<Element, Rows, Columns>& to,
                                                              const Element* from, int64_t stride,
                                                              int height, int width) {
    const auto thread = static_cast<int>(threadIdx.x);
    if (reinterpret_cast<std::uintptr_t>(from) % 16 != 0 || (stride | width) % pack != 0) {
#pragma unroll 4
      for (int at = thread; at < Rows * Columns; at += threads) {
        const int i = at / Columns;
        const int j = at % Columns;
        to.at[i][j] = i < height && j < width ? from[i * stride + j] : Element{};
      }
      return;
    }
    constexpr int across = Columns / pack;
    constexpr int down = threads / across;
    const int i = thread / across;
    const int j = thread % across * pack;
    if (i >= Rows) return;
    const int rows_left = j < width ? height - i : 0;
    from += i * stride + j;
#pragma unroll
    for (int top = 0; top < Rows; top += down, from += down * stride)
      ptx::copy_async(&to.at[top + i][j], from, top < rows_left);
  }

  Tile<Element, Rows, Columns>& tile_;
  Matrix<const Element> matrix_;
  int64_t rows_;
  int64_t columns_;
  int64_t row_ = -1;
  int64_t column_ = 0;
  bool is_arriving_ = false;
};

/// The tiles of some matrices, one for each block.
struct TileJobs {
  struct Job {
    int64_t matrix;
    int64_t first_row;
    int64_t first_column;
  };

  TileJobs(int64_t matrices, int64_t rows, int64_t columns, int width)
      : down(ceil_div(rows, owned)),
        across(ceil_div(columns, width)),
        count(matrices * down.value() * across.value()),
        tile_width(width) {}

  __device__ Job operator[](int64_t i) const {
    const int64_t first_column = across.take(i) * tile_width;
    const int64_t first_row = down.take(i) * owned;
    return {i, first_row, first_column};
  }
  /// For tiles of queries, of which the last see the most keys if attention is causal.
  __device__ Job from_last(int64_t i) const { return (*this)[count - 1 - i]; }
  unsigned grid() const { return blocks_for(count, 1); }

  Divisor down;
  Divisor across;
  int64_t count;
  int tile_width;
};

}  // namespace spool::detail::cuda::flash
