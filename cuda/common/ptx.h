// The instructions that CUDA C++ has no function for. The emulator has a stand-in for each.
#pragma once

#include <cuda_runtime.h>

#ifdef SPOOL_EMULATED

#include <emulator/ptx.h>

namespace spool::detail::cuda {
namespace ptx = emulator::ptx;
}  // namespace spool::detail::cuda

#else

namespace spool::detail::cuda::ptx {

/// Whether the card has mma. That and copy_async came with Ampere.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool has_mma = false;
#else
inline constexpr bool has_mma = true;
#endif

enum class Format { f16, bf16, tf32 };

__device__ inline void* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Starts to copy 16 aligned bytes to shared memory, or to clear them if `is_read` is false.
/// `from` is then not read, and may lie outside any allocation.
__device__ inline void copy_async(void* to, const void* from, bool is_read) {
  if constexpr (has_mma) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(is_read ? 16 : 0)
                 : "memory");
  } else {
    *static_cast<uint4*>(to) = is_read ? *static_cast<const uint4*>(from) : uint4{};
  }
}

/// Waits for the calling thread's copies.
__device__ inline void await_copies() {
  if constexpr (has_mma) asm volatile("cp.async.wait_all;" ::: "memory");
}

/// The warp loads four matrices, of 8 rows of 16 bytes. Lane i names row i % 8 of matrix i / 8, and
/// gets word i % 4 of row i / 4 of each. They may first be transposed, as 16-bit elements.
template <bool is_transposed>
__device__ void load_matrices(unsigned (&words)[4], const void* row) {
  if constexpr (is_transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// c += a b across the warp, for 16 rows, 8 columns and a depth of 32 bytes. The PTX manual's
/// "Matrix Fragments for mma" says which lane holds what.
template <Format format>
__device__ void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define SPOOL_MMA(shape, type)                                                        \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (format == Format::f16) SPOOL_MMA("m16n8k16", "f16");
  if constexpr (format == Format::bf16) SPOOL_MMA("m16n8k16", "bf16");
  if constexpr (format == Format::tf32) SPOOL_MMA("m16n8k8", "tf32");
#undef SPOOL_MMA
}

/// Within 2 units in the last place, but a subnormal result is 0.
__device__ inline float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace spool::detail::cuda::ptx

#endif

namespace spool::detail::cuda {

/// The block's shared memory, in a kernel that was queued by launch<Shared>.
template <class Shared>
__device__ Shared& dynamic_shared() {
  return *static_cast<Shared*>(ptx::dynamic_shared_memory());
}

}  // namespace spool::detail::cuda
