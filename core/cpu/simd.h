// Include this first in a file of SIMD kernels: it settles the targets, which are few to keep
// builds short. On x86 they are AVX-512, AVX2 and a portable fallback. The file then goes on:
//
//   #define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/kernels.cpp"
//   #include <hwy/foreach_target.h>
//   #include <hwy/highway.h>
//   #include <spool/core/cpu/simd_math-inl.h>  // if it needs exp, log and the like
#pragma once

// Not every release of Highway names all of these. A better target has a lower bit.
#define SPOOL_TARGETS_BEYOND_AVX3 (HWY_AVX3 - 1)
#define SPOOL_TARGET_SSE2 (HWY_SSSE3 << 2)

#define HWY_DISABLED_TARGETS                                                                   \
  (SPOOL_TARGETS_BEYOND_AVX3 | HWY_SSE4 | HWY_SSSE3 | SPOOL_TARGET_SSE2 | HWY_SVE | HWY_SVE2 | \
   HWY_SVE_256 | HWY_SVE2_128)

/// Whether the target being compiled has real vectors.
#define SPOOL_HAS_VECTORS (HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

/// Defines `cpu::name()`, which is declared already, as a call of `name()` in the namespace of the
/// best target for this processor. It goes at the end of the file, under `#if HWY_ONCE`.
#define SPOOL_DISPATCH(name)                                                         \
  namespace spool::detail {                                                          \
  HWY_EXPORT(name);                                                                  \
  auto cpu::name() -> decltype(cpu::name()) { return HWY_DYNAMIC_DISPATCH(name)(); } \
  }
