// The arithmetic on tiles, each by one thread block in its shared memory. Every thread makes every
// call, and the caller puts a barrier after it. They are not inlined, since each step has many
// calls.
#pragma once

#include <cstdint>

#include <spool/cuda/cholesky/team.h>
#include <spool/cuda/common/launch.h>
#include <spool/ops/cholesky/detail/block.h>

namespace spool::detail::cuda::tiles {

/// The most rows and columns of a tile, but for a product's, which may have `tall` rows.
inline constexpr int size = 32;
inline constexpr int tall = 64;
/// The terms of a product that are staged at a time.
inline constexpr int slab = 16;

/// A tile in shared memory. An odd pitch spreads both its rows and its columns over the banks.
template <class T, int Rows>
struct Staged {
  static constexpr int pitch = Rows + 1;
  T* data;

  __device__ T& operator()(int i, int j) const { return data[i + j * pitch]; }
};

/// Room for the operands of any one function here.
template <class T>
__device__ T* shared_room() {
  __shared__ __align__(16) unsigned char bytes[sizeof(T) * (slab * (tall + 1) + size * (slab + 1))];
  return reinterpret_cast<T*>(bytes);
}

/// A thread's share of a tile of up to Rows by Columns, on its way to shared memory. All its loads
/// are under way before any store, and neighbouring threads read neighbouring elements.
template <class T, int Rows, int Columns>
class Fetched {
 public:
  __device__ explicit Fetched(Multiplicand<T> from) : is_adjoint_(from.is_adjoint) {
    for_each([&](int turn, int i, int j) {
      values_[turn] = i < from.rows() && j < from.columns() ? from(i, j) : T(0);
    });
  }
  __device__ void stage(Staged<T, Rows> to) const {
    for_each([&](int turn, int i, int j) { to(i, j) = values_[turn]; });
  }

 private:
  static constexpr int turns = Rows * Columns / Team::threads;

  template <class F>
  __device__ void for_each(const F& f) const {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int at = turn * Team::threads + static_cast<int>(threadIdx.x);
      f(turn, is_adjoint_ ? at / Columns : at % Rows, is_adjoint_ ? at % Columns : at / Rows);
    }
  }

  bool is_adjoint_;
  T values_[turns];
};

/// For a result of up to `tall` by `size`. Each thread sums 4 by 4 elements in registers.
template <class T>
__device__ __attribute__((noinline)) void subtract(const Product<T> product) {
  constexpr int held = 4;
  constexpr int down = tall / held;
  constexpr int across = size / held;
  static_assert(down * across == Team::threads);
  const Staged<T, tall> a{shared_room<T>()};
  const Staged<T, slab> b{a.data + a.pitch * slab};
  const int first_i = static_cast<int>(threadIdx.x) % down;
  const int first_j = static_cast<int>(threadIdx.x) / down;
  const bool has_work = first_i < product.c.rows && first_j < product.c.columns;

  T sums[held][held] = {};
  // Each slab is fetched during the arithmetic on the one before it.
  Fetched<T, tall, slab> next_a(product.a);
  Fetched<T, slab, size> next_b(product.b);
  for (std::int64_t left = product.depth(); left > 0; left -= slab) {
    next_a.stage(a);
    next_b.stage(b);
    __syncthreads();
    if (left > slab) {
      const std::int64_t next = product.depth() - left + slab;
      next_a = Fetched<T, tall, slab>(product.a.column_range(next, product.depth()));
      next_b = Fetched<T, slab, size>(product.b.row_range(next, product.depth()));
    }
    const int terms = !has_work ? 0 : left < slab ? static_cast<int>(left) : slab;
#pragma unroll 4
    for (int p = 0; p < terms; ++p) {
#pragma unroll
      for (int i = 0; i < held; ++i) {
#pragma unroll
        for (int j = 0; j < held; ++j) {
          sums[i][j] += -(a(first_i + i * down, p) * b(p, first_j + j * across));
        }
      }
    }
    if (left > slab) __syncthreads();
  }
  const auto for_each_wanted = [&](const auto& f) {
#pragma unroll
    for (int at = 0; at < held * held; ++at) {
      const int i = first_i + at % held * down;
      const int j = first_j + at / held * across;
      if (i < product.c.rows && j < product.c.columns && product.wants(i, j)) {
        f(sums[at % held][at / held], product.c(i, j));
      }
    }
  };
  // Starting the sums from the result would round every term at its size.
  if (product.from == From::result) for_each_wanted([](T& sum, T& result) { sum += result; });
  for_each_wanted([](T& sum, T& result) { result = sum; });
}

/// For a result that is too thin for tiles: its elements from `first` on, in column-major order,
/// with `lanes` threads of a warp for each.
template <class T>
__device__ __attribute__((noinline)) void subtract_by_dots(const Product<T> product,
                                                           std::int64_t first, int lanes) {
  const std::int64_t at = first + static_cast<int>(threadIdx.x) / lanes;
  const int lane = static_cast<int>(threadIdx.x) % lanes;
  const std::int64_t i = at % product.c.rows;
  const std::int64_t j = at / product.c.rows;
  const bool is_inside = j < product.c.columns;
  T sum(0);
  for (std::int64_t p = lane; is_inside && p < product.depth(); p += lanes) {
    sum += product.a(i, p) * product.b(p, j);
  }
  for (int gap = lanes / 2; gap > 0; gap /= 2) {
    if constexpr (ComplexNumber<T>) {
      sum += T(__shfl_xor_sync(whole_warp, sum.re, gap), __shfl_xor_sync(whole_warp, sum.im, gap));
    } else {
      sum += __shfl_xor_sync(whole_warp, sum, gap);
    }
  }
  if (!is_inside || lane > 0 || !product.wants(i, j)) return;
  product.c(i, j) = product.from == From::zero ? -sum : product.c(i, j) - sum;
}

/// A thread's row of a tile, from the column that is being eliminated on. Shifting it at each step
/// keeps it in registers without unrolling the steps.
template <class T>
class RestOfRow {
 public:
  template <class Element>
  __device__ explicit RestOfRow(const Element& element) {
#pragma unroll
    for (int j = 0; j < size; ++j) values_[j] = element(j);
  }

  __device__ T first() const { return values_[0]; }

  /// Takes `multiple` times `pivot_row` from it, and drops its first element.
  __device__ void eliminate(T multiple, const T* pivot_row) {
#pragma unroll
    for (int j = 1; j < size; ++j) values_[j - 1] = values_[j] - multiple * pivot_row[j];
  }

 private:
  T values_[size];
};

/// For a square tile, by one warp. It leaves zeros above the diagonal.
template <class T>
__device__ __attribute__((noinline)) void potrf(const Block<T> block) {
  const auto n = static_cast<int>(block.rows);
  const auto i = static_cast<int>(threadIdx.x);
  if (i >= warp_size) return;
  RestOfRow<T> row([&](int j) { return j <= i && i < n ? block(i, j) : T(0); });
#pragma unroll 1
  for (int p = 0; p < n; ++p) {
    T* const pivot_row = shared_room<T>() + p * size;
    pivot_row[(i - p) & (size - 1)] = conjugate(row.first());
    __syncwarp();
    const auto pivot = sqrt(real_part(pivot_row[0]));
    const T scale(1 / pivot);
    const T entry = row.first() * scale;
    if (i < n) block(i, p) = i < p ? T(0) : i == p ? T(pivot) : entry;
    row.eliminate(entry * scale, pivot_row);
  }
}

/// The Executor's trsm, for a square `triangle` and a row of `block` for each thread.
template <class T>
__device__ __attribute__((noinline)) void trsm(const Block<T> block, const Block<T> triangle,
                                               bool adjoint) {
  const auto n = static_cast<int>(block.columns);
  const auto i = static_cast<int>(threadIdx.x);
  const auto column_of = [&](int step) { return adjoint ? step : n - 1 - step; };
  const bool has_row = i < block.rows;
  RestOfRow<T> row([&](int j) { return has_row && j < n ? block(i, column_of(j)) : T(0); });

  // Each step's pivot row, from the reciprocal of its pivot on.
  constexpr int pitch = size + 2;
  T* const pivot_rows = shared_room<T>();
  const Multiplicand<T> divisor(triangle, adjoint);
#pragma unroll
  for (int first = 0; first < size * size; first += Team::threads) {
    const int step = adjoint ? (first + i) / size : i % size;
    const int j = adjoint ? i % size : (first + i) / size;
    pivot_rows[step * pitch + j] =
        step + j < n ? divisor(column_of(step), column_of(step + j)) : T(0);
  }
  __syncthreads();
  T* const own_pivot = &pivot_rows[std::int64_t{i % size} * pitch];
  if (i < n) *own_pivot = T(1) / *own_pivot;
  __syncthreads();
  if (!has_row) return;
#pragma unroll 1
  for (int step = 0; step < n; ++step) {
    const T* const pivot_row = pivot_rows + step * pitch;
    const T known = row.first() * pivot_row[0];
    block(i, column_of(step)) = known;
    row.eliminate(known, pivot_row);
  }
}

}  // namespace spool::detail::cuda::tiles
