// What nvcc builds into device code: qualifiers, vector types, thread indices and intrinsics.
#pragma once

#include <math.h>  // nvcc has the overloads of <cmath> in the global namespace.

#include <bit>
#include <concepts>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <emulator/collectives.h>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time, so one copy serves them all.
#define __shared__ static

struct uint3 {
  unsigned x, y, z;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline double2 make_double2(double x, double y) { return {x, y}; }

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) noexcept : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

// One device thread runs at a time in the whole process; the scheduler sets these for it.
inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;
inline constexpr int warpSize = 32;

namespace emulator {

template <class T>
concept WarpValue = std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8);

/// The types that CUDA's integer atomics take. `int64_t` and `uint64_t`, being `long`, are not.
template <class T>
concept AtomicInteger =
    std::same_as<T, int> || std::same_as<T, unsigned> || std::same_as<T, unsigned long long>;
template <class T>
concept AtomicOrdered = AtomicInteger<T> || std::same_as<T, long long>;

template <WarpValue T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

/// The `value` of lane `source`, or the caller's own if that lane is outside [first, last].
template <WarpValue T>
T shuffle(unsigned mask, T value, int source, int first, int last) {
  if (source < first || source > last) source = current_lane();
  const uint64_t bits =
      meet_warp({WarpOperation::shuffle, mask, std::bit_cast<BitsOf<T>>(value), source});
  return std::bit_cast<T>(static_cast<BitsOf<T>>(bits));
}

}  // namespace emulator

// Barriers

inline void __syncthreads(int line = __builtin_LINE()) { emulator::meet_block(false, line); }
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return emulator::meet_block(predicate != 0, line);
}
inline void __syncwarp(unsigned mask = ~0U) {
  emulator::meet_warp({emulator::WarpOperation::sync, mask});
}
/// Threads share one host core's view of memory, which is already ordered.
inline void __threadfence() {}

// Shuffles and votes. A shuffle from a lane outside the mask gives all ones, a NaN.

template <emulator::WarpValue T>
T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize) {
  const int first = emulator::segment_start(width);
  return emulator::shuffle(mask, value, first + (lane & (width - 1)), first, first + width - 1);
}
template <emulator::WarpValue T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const int first = emulator::segment_start(width);
  const int source = emulator::current_lane() - static_cast<int>(delta % warpSize);
  return emulator::shuffle(mask, value, source, first, first + width - 1);
}
template <emulator::WarpValue T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const int first = emulator::segment_start(width);
  const int source = emulator::current_lane() + static_cast<int>(delta % warpSize);
  return emulator::shuffle(mask, value, source, first, first + width - 1);
}
template <emulator::WarpValue T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  // Unlike the other shuffles, this one may read from earlier segments.
  const int source = emulator::current_lane() ^ (lane_mask & (warpSize - 1));
  return emulator::shuffle(mask, value, source, 0, emulator::segment_start(width) + width - 1);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return static_cast<unsigned>(
      emulator::meet_warp({emulator::WarpOperation::ballot, mask, predicate != 0}));
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }
template <emulator::WarpValue T>
unsigned __match_any_sync(unsigned mask, T value) {
  return static_cast<unsigned>(emulator::meet_warp(
      {emulator::WarpOperation::match, mask, std::bit_cast<emulator::BitsOf<T>>(value)}));
}

// Atomics. Threads switch only at barriers, so plain updates do. Floating-point forms are left out
// on purpose: their results depend on the schedule.

template <emulator::AtomicInteger T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  using Wrapping = std::make_unsigned_t<T>;
  return std::exchange(*address, static_cast<T>(Wrapping(*address) + Wrapping(value)));
}
template <emulator::AtomicOrdered T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, value < *address ? value : *address);
}
template <emulator::AtomicOrdered T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, value > *address ? value : *address);
}
template <emulator::AtomicOrdered T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address | value);
}
template <emulator::AtomicInteger T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return *address == expected ? std::exchange(*address, value) : *address;
}

// Arithmetic and loads

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned>(uint64_t{a} * b >> 32);
}
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned long long>(__uint128_t{a} * b >> 64);
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }

template <class T>
T __ldg(const T* address) {
  return *address;
}
