// layer_norm's kernels. A team of threads sums a row, and then maps it while it is still cached.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include <spool/core/numbers.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/common/collective.h>
#include <spool/ops/norm/detail/formulas.h>

namespace spool::detail::cuda {

/// Gives each row of `size` elements, in packs of N, to a part of a warp or to a whole block.
template <int N>
class RowTeams {
 public:
  static constexpr int largest = 512;

  RowTeams(std::int64_t rows, std::int64_t size) : rows_(rows), size_(size) {
    constexpr std::int64_t packs_per_thread = 4;
    const std::int64_t packs = size / N;
    const std::int64_t wanted = std::clamp<std::int64_t>(ceil_div(packs, packs_per_thread),
                                                         std::min<std::int64_t>(packs, 8), largest);
    threads_ = static_cast<int>(std::bit_ceil(static_cast<unsigned>(wanted)));
  }

  int block() const { return threads_ > warp_size ? threads_ : 4 * warp_size; }
  unsigned grid() const { return blocks_for(rows_, block() / threads_); }
  __device__ std::int64_t size() const { return size_; }

  /// Adds up `sum(row, column)` over the packs of each row, and calls `finish(row, sums)`.
  template <class Sum, class Finish>
  __device__ void reduce_rows(const Sum& sum, const Finish& finish) const {
    const std::int64_t in_block = blockDim.x / threads_;
    for (std::int64_t first = blockIdx.x * in_block; first < rows_; first += gridDim.x * in_block) {
      const std::int64_t row = first + threadIdx.x / threads_;
      Sums sums{0, 0};
      if (row < rows_) for_each_pack([&](std::int64_t column) { sums = sums + sum(row, column); });
      sums = threads_ > warp_size ? block_reduce(sums) : warp_reduce(sums, Plus{}, threads_);
      if (row < rows_) finish(row, sums);
    }
  }

  /// Calls `visit(column)` for each of this thread's packs in a row.
  template <class Visit>
  __device__ void for_each_pack(const Visit& visit) const {
    const int start = member() * N;
    const int step = threads_ * N;
#pragma unroll 2
    for (std::int64_t column = start; column < size_; column += step) visit(column);
  }

  __device__ int member() const { return static_cast<int>(threadIdx.x) & (threads_ - 1); }

 private:
  std::int64_t rows_;
  std::int64_t size_;
  int threads_;
};

/// A pack of a weight or a bias, or of `absent` if that is null.
template <int N, class Real>
__device__ Pack<Real, N> load_or(const Real* parameter, std::int64_t column, Real absent) {
  if (parameter != nullptr) return load<N>(parameter + column);
  Pack<Real, N> pack;
#pragma unroll
  for (Real& lane : pack.lane) lane = absent;
  return pack;
}

template <class T, int N, class Real = Compute<T>>
__global__ void __launch_bounds__(RowTeams<N>::largest)
    normalize_layers(RowTeams<N> teams, bool centers, const T* x, const Real* weight,
                     const Real* bias, double eps, Statistics* statistics, T* y) {
  const std::int64_t size = teams.size();
  const auto pivot_of = [&](std::int64_t row) {
    return centers ? convert<double>(x[row * size]) : 0.0;
  };
  const auto sum = [&](std::int64_t row, std::int64_t column) {
    const double pivot = pivot_of(row);
    const Pack<T, N> xs = load<N>(x + row * size + column);
    Sums sums{0, 0};
#pragma unroll
    for (const T value : xs.lane) {
      const double deviation = convert<double>(value) - pivot;
      sums = sums + Sums{deviation, deviation * deviation};
    }
    return sums;
  };
  teams.reduce_rows(sum, [&](std::int64_t row, Sums sums) {
    const Statistics of_row =
        Statistics::from(moments_of(sums.with_mean_if(centers), pivot_of(row), size), eps);
    if (teams.member() == 0) statistics[row] = of_row;
    const Affine<Real> map = of_row.forward_map<Real>();
    teams.for_each_pack([&](std::int64_t column) {
      Pack<T, N> pack = load<N>(x + row * size + column);
      const Pack<Real, N> weights = load_or<N>(weight, column, Real{1});
      const Pack<Real, N> biases = load_or<N>(bias, column, Real{0});
#pragma unroll
      for (int i = 0; i < N; ++i) {
        pack.lane[i] = convert<T>(map(pack.lane[i]) * weights.lane[i] + biases.lane[i]);
      }
      store(y + row * size + column, pack);
    });
  });
}

template <class T, int N, class Real = Compute<T>>
__global__ void __launch_bounds__(RowTeams<N>::largest)
    differentiate_layers(RowTeams<N> teams, bool centers, const T* x, const T* grad,
                         const Real* weight, const Statistics* statistics, T* x_grad) {
  const std::int64_t size = teams.size();
  const auto weighted_grad = [&](std::int64_t row, std::int64_t column) {
    const Pack<T, N> grads = load<N>(grad + row * size + column);
    Pack<Real, N> products = load_or<N>(weight, column, Real{1});
#pragma unroll
    for (int i = 0; i < N; ++i) products.lane[i] *= grads.lane[i];
    return products;
  };
  const auto sum = [&](std::int64_t row, std::int64_t column) {
    const double pivot = static_cast<Real>(statistics[row].mean);
    const Pack<T, N> xs = load<N>(x + row * size + column);
    const Pack<Real, N> grads = weighted_grad(row, column);
    Sums sums{0, 0};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums = sums + Sums{grads.lane[i], grads.lane[i] * (convert<double>(xs.lane[i]) - pivot)};
    }
    return sums;
  };
  teams.reduce_rows(sum, [&](std::int64_t row, Sums sums) {
    const Affine<Real> map = statistics[row].backward_map<Real>(sums.with_mean_if(centers), size);
    teams.for_each_pack([&](std::int64_t column) {
      Pack<T, N> pack = load<N>(x + row * size + column);
      const Pack<Real, N> grads = weighted_grad(row, column);
#pragma unroll
      for (int i = 0; i < N; ++i) pack.lane[i] = convert<T>(map(pack.lane[i], grads.lane[i]));
      store(x_grad + row * size + column, pack);
    });
  });
}

}  // namespace spool::detail::cuda
