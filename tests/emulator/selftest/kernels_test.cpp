// Correct kernels give the same results in every order, and planted bugs are caught.
#include <emulator/ptx.h>

#include <algorithm>
#include <cmath>

#include "../src/sanitizers.h"
#include "support.h"

namespace selftest {
namespace {

using emulator::ThreadOrder;
constexpr unsigned all_lanes = ~0U;

__global__ void count_visits(int* visits) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(&visits[block * blockDim.x * blockDim.y * blockDim.z + thread], 1);
}

/// Sums `first + threadIdx.x` over a block of 128 threads, into thread `reader`.
__global__ void __launch_bounds__(128)
    block_sum(double* sum, int first, unsigned reader, bool barrier) {
  __shared__ __align__(16) double partial[4];
  double value = first + threadIdx.x;
#pragma unroll
  for (int delta = 16; delta > 0; delta /= 2) value += __shfl_down_sync(all_lanes, value, delta);
  if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = value;
  if (barrier) __syncthreads();
  if (threadIdx.x == reader) *sum = partial[0] + partial[1] + partial[2] + partial[3];
}

bool block_sum_is_right(ThreadOrder order, unsigned reader, bool barrier) {
  static int first = 0;  // New values each time, since shared memory keeps the old ones.
  ++first;
  emulator::set_thread_order(order);
  const Buffer<double> sum(1);
  REQUIRE(launch(block_sum, 1, 128, nullptr, sum.get(), first, reader, barrier) == cudaSuccess);
  return sum.read()[0] == 128 * first + 127 * 64;
}

__global__ void exchange(unsigned* out) {
  const unsigned lane = threadIdx.x;
  const unsigned half = lane < 16 ? 0xFFFF : 0xFFFF0000;
  const unsigned results[] = {__shfl_sync(all_lanes, lane, 1, 8),
                              __shfl_up_sync(all_lanes, lane, 2, 8),
                              __shfl_down_sync(all_lanes, lane, 6, 8),
                              __shfl_xor_sync(half, lane, 3),
                              __shfl_sync(half, lane, 0),
                              __ballot_sync(half, lane % 2 == 1),
                              __match_any_sync(all_lanes, lane / 4),
                              static_cast<unsigned>(__any_sync(all_lanes, lane == 3)),
                              static_cast<unsigned>(__all_sync(all_lanes, lane != 3)),
                              static_cast<unsigned>(__syncthreads_or(lane == 3)),
                              static_cast<unsigned>(__syncthreads_or(0))};
  if (lane == 18) std::ranges::copy(results, out);
}

/// Reads its copy before and after waiting for it.
__global__ void copy_to_shared(const float* from, float* seen, bool waits) {
  auto* const shared = static_cast<float*>(emulator::ptx::dynamic_shared_memory());
  emulator::ptx::copy_async(shared, from, true);
  seen[0] = shared[3];
  if (waits) emulator::ptx::await_copies();
  seen[1] = shared[3];
}

/// `a` is 16 by 8, `b` is 8 by 8 and holds the right factor's columns, and `c` is 16 by 8.
__global__ void multiply_tf32(const float* a, const float* b, float* c) {
  const size_t lane = threadIdx.x;
  unsigned left[4];
  unsigned right[4];
  emulator::ptx::load_matrices<false>(left, a + lane % 16 * 8 + lane / 16 * 4);
  emulator::ptx::load_matrices<false>(right, b + lane % 8 * 8 + lane / 8 % 2 * 4);
  float sums[4] = {};
  emulator::ptx::mma<emulator::ptx::Format::tf32>(sums, left, right[0], right[1]);
  for (size_t i = 0; i < 4; ++i) c[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[i];
}

__global__ void skip_barrier() {
  if (threadIdx.x < 40) __syncthreads();
}
__global__ void split_barrier() {
  if (threadIdx.x < 32) __syncthreads();
  if (threadIdx.x >= 32) __syncthreads();
}
__global__ void shuffle_with_exited_lanes() {
  if (threadIdx.x < 8) __shfl_xor_sync(all_lanes, 1, 1);
}
__global__ void omit_own_lane() { __syncwarp(1); }

struct View {
  float* data;
};
__global__ void write_at(View view, int index) { view.data[index] = 1; }
__global__ void copy_one(const float* from, int index, float* to) { *to = from[index]; }

template <class T>
__global__ void write_shared(int index, T* out) {
  __shared__ T slots[8];
  slots[index] = 1;
  *out = slots[0];
}
__global__ void copy_four(const float* from, float4* to) {
  *to = *reinterpret_cast<const float4*>(from);
}

__global__ void add_two(const float* from, float4* to) {
  const float4& quad = *reinterpret_cast<const float4*>(from);
  to->x = quad.x + quad.y;
}

struct Oversized {
  char bytes[32765];
};
__global__ void take_oversized(Oversized /*unused*/) {}

TEST_CASE_METHOD(FreshDevice, "correct kernels work in every order", "[emulator]") {
  const auto order = GENERATE(ThreadOrder::forward, ThreadOrder::reversed, ThreadOrder::shuffled);
  CHECK(block_sum_is_right(order, 0, true));
  CHECK(block_sum_is_right(order, 127, true));

  const Buffer<int> visits(std::vector<int>(size_t{12} * 70, 0));
  launch(count_visits, {3, 2, 2}, {5, 7, 2}, nullptr, visits.get());
  CHECK(visits.read() == std::vector<int>(size_t{12} * 70, 1));

  const Buffer<unsigned> out(11);
  launch(exchange, 1, 32, nullptr, out.get());
  CHECK(out.read() == std::vector<unsigned>{17, 16, 18, 17, ~0U, 0xAAAA0000, 0xF0000, 1, 0, 1, 0});
}

TEST_CASE_METHOD(FreshDevice, "a missing barrier shows in some order", "[emulator]") {
  CHECK_FALSE(block_sum_is_right(ThreadOrder::forward, 0, false));
  CHECK(block_sum_is_right(ThreadOrder::forward, 127, false));
  CHECK_FALSE(block_sum_is_right(ThreadOrder::reversed, 127, false));
  int wrong = 0;
  for (int run = 0; run < 8; ++run) wrong += !block_sum_is_right(ThreadOrder::shuffled, 64, false);
  CHECK(wrong > 0);
}

TEST_CASE_METHOD(FreshDevice, "misused barriers and shuffles are sticky faults", "[emulator]") {
  const auto [kernel, complaint] =
      GENERATE(table<void (*)(), std::string>({{skip_barrier, "exited without reaching"},
                                               {split_barrier, "different __syncthreads"},
                                               {shuffle_with_exited_lanes, "lane that has exited"},
                                               {omit_own_lane, "omits its caller"}}));
  CHECK(launch(kernel, 2, 64, nullptr) == cudaSuccess);
  CHECK(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
  CHECK(complained_of(complaint));
  CHECK(cudaGetLastError() == cudaErrorLaunchFailure);
  CHECK(cudaGetLastError() == cudaErrorLaunchFailure);

  emulator::clear_fault();
  CHECK(block_sum_is_right(ThreadOrder::forward, 0, true));
}

TEST_CASE_METHOD(FreshDevice, "a copy to shared memory needs its room and its wait", "[emulator]") {
  const Buffer<float> from(std::vector<float>{1, 2, 3, 4});
  const Buffer<float> seen(2);
  constexpr int bytes = 50'000;
  const auto copy = [&](bool waits) {
    const cudaLaunchConfig_t config{1, 1, bytes, nullptr, nullptr, 0};
    return cudaLaunchKernelEx(&config, copy_to_shared, from.get(), seen.get(), waits);
  };
  const auto reserve = [](int size) {
    return cudaFuncSetAttribute(copy_to_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, size);
  };
  CHECK(copy(true) == cudaErrorInvalidValue);
  CHECK(reserve(70'000) == cudaErrorInvalidValue);
  REQUIRE(reserve(bytes) == cudaSuccess);
  REQUIRE(copy(true) == cudaSuccess);
  CHECK(std::isnan(seen.read()[0]));
  CHECK(seen.read()[1] == 4);
  REQUIRE(copy(false) == cudaSuccess);
  CHECK(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
  CHECK(complained_of("without waiting"));
}

TEST_CASE_METHOD(FreshDevice, "a warp multiplies matrices, at TF32's precision", "[emulator]") {
  std::vector<float> a(128);
  std::vector<float> b(64);
  for (size_t i = 0; i < a.size(); ++i) a[i] = static_cast<float>(i);
  for (size_t i = 0; i < b.size(); ++i) b[i] = static_cast<float>(i % 7);
  std::vector<float> expected(128);
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t k = 0; k < 8; ++k) expected[i] += a[i / 8 * 8 + k] * b[i % 8 * 8 + k];
  }
  a[1] += 0x1p-11F;
  const Buffer<float> left(a);
  const Buffer<float> right(b);
  const Buffer<float> product(128);
  launch(multiply_tf32, 1, 32, nullptr, left.get(), right.get(), product.get());
  CHECK(product.read() == expected);
}

TEST_CASE_METHOD(FreshDevice, "overruns are caught", "[emulator]") {
  const Buffer<float> buffer(std::vector<float>(10, 0));
  const auto write = [&](int index) {
    launch(write_at, 1, 1, nullptr, View{buffer.get()}, index);
    return cudaDeviceSynchronize();
  };
  CHECK(write(9) == cudaSuccess);
  if (emulator::has_guard_pages()) CHECK(crashes([&] { write(200); }));

  const int outside = GENERATE(-1, 10, 100);
  if (EMULATOR_ASAN) {
    CHECK(crashes([&] { write(outside); }));
    return;
  }
  const Buffer<float> seen(std::vector<float>{0});
  launch(copy_one, 1, 1, nullptr, buffer.get(), outside, seen.get());
  CHECK(std::isnan(seen.read()[0]));
  CHECK(write(outside) == cudaErrorIllegalAddress);
}

TEST_CASE_METHOD(FreshDevice, "misaligned loads and overruns of shared memory end the process",
                 "[emulator]") {
  const Buffer<float> floats(8);
  const Buffer<float4> quad(1);
  const auto is_fatal = [](auto kernel, auto... arguments) {
    return crashes([&] {
      launch(kernel, 1, 1, nullptr, arguments...);
      cudaDeviceSynchronize();
    });
  };
  CHECK_FALSE(is_fatal(copy_four, floats.get() + 4, quad.get()));
#ifndef __clang__  // Clang's sanitizer does not check the copy of a whole struct.
  CHECK(is_fatal(copy_four, floats.get() + 2, quad.get()));
#endif
  CHECK_FALSE(is_fatal(add_two, floats.get() + 4, quad.get()));
  CHECK(is_fatal(add_two, floats.get() + 2, quad.get()));
  CHECK_FALSE(is_fatal(write_shared<float>, 7, floats.get()));
  CHECK(is_fatal(write_shared<float>, 8, floats.get()));
}

TEST_CASE_METHOD(FreshDevice, "bad launches are refused", "[emulator]") {
  const Buffer<int> visits(1);
  int on_host = 0;
  CHECK(launch(count_visits, 0, 1, nullptr, visits.get()) == cudaErrorInvalidConfiguration);
  CHECK(launch(count_visits, {1, 65536}, 1, nullptr, visits.get()) ==
        cudaErrorInvalidConfiguration);
  CHECK(launch(count_visits, 1, {32, 33}, nullptr, visits.get()) == cudaErrorInvalidConfiguration);
  CHECK(launch(take_oversized, 1, 1, nullptr, Oversized{}) == cudaErrorInvalidValue);
  CHECK(launch(count_visits, 1, 1, nullptr, &on_host) == cudaErrorInvalidValue);
  const cudaLaunchConfig_t greedy{1, 1, (48 << 10) + 1, nullptr, nullptr, 0};
  CHECK(cudaLaunchKernelEx(&greedy, count_visits, visits.get()) == cudaErrorInvalidValue);
  cudaSetDevice(1);
  CHECK(launch(count_visits, 1, 1, nullptr, visits.get()) == cudaErrorInvalidValue);

  CHECK(cudaGetLastError() == cudaErrorInvalidValue);
  CHECK(cudaGetLastError() == cudaSuccess);
}

}  // namespace
}  // namespace selftest
