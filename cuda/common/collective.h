// Reductions and scans across a warp or a block, in a fixed order.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstring>

#include <spool/cuda/common/launch.h>

namespace spool::detail::cuda {

/// `value` as held by the lane whose number differs from this one's by the bits of `distance`.
template <class T>
__device__ T exchange(T value, int distance) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
  for (unsigned& word : words) word = __shfl_xor_sync(whole_warp, word, distance);
  memcpy(&value, words, sizeof value);
  return value;
}

struct Plus {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

/// The larger operand, or the one that is not NaN.
struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return fmax(a, b);
  }
};

/// Combines each aligned group of `width` lanes, a power of two, and gives all of them the result.
/// The whole warp must call it, and `combine` must be commutative.
template <class T, class Combine = Plus>
__device__ T warp_reduce(T value, Combine combine = {}, int width = warp_size) {
  for (int distance = width / 2; distance > 0; distance /= 2) {
    value = combine(value, exchange(value, distance));
  }
  return value;
}

/// The same across a one-dimensional block of whole warps. T needs a trivial default constructor.
template <class T, class Combine = Plus>
__device__ T block_reduce(T value, Combine combine = {}) {
  __shared__ T of_warp[warp_size];
  value = warp_reduce(value, combine);
  __syncthreads();  // An earlier call's results may still be being read.
  if (threadIdx.x % warp_size == 0) of_warp[threadIdx.x / warp_size] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / warp_size; ++warp) {
    value = combine(value, of_warp[warp]);
  }
  return value;
}

/// The sum of `value` over this lane and the earlier ones. The whole warp must call it.
template <class T>
__device__ T warp_scan(T value) {
  for (unsigned distance = 1; distance < warp_size; distance *= 2) {
    const T earlier = __shfl_up_sync(whole_warp, value, distance);
    if (threadIdx.x % warp_size >= distance) value += earlier;
  }
  return value;
}

}  // namespace spool::detail::cuda
