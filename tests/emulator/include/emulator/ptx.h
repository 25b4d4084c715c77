// Stand-ins for the instructions of cuda/common/ptx.h, which gives their contracts.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

namespace emulator::ptx {

inline constexpr bool has_mma = true;

enum class Format : std::uint8_t { f16, bf16, tf32 };

/// It has just the size that the launch asked for, and starts as NaN.
void* dynamic_shared_memory();

/// The destination holds NaN until the thread waits.
void copy_async(void* to, const void* from, bool is_read);
void await_copies();

void load_matrices(unsigned (&words)[4], const void* row, bool is_transposed);
template <bool is_transposed>
void load_matrices(unsigned (&words)[4], const void* row) {
  load_matrices(words, row, is_transposed);
}

/// As a card's does, it drops the low bits of TF32 operands, and rounds its sums towards zero.
void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Format format);
template <Format format>
void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma(c, a, b0, b1, format);
}

inline float exp2(float x) {
  const float power = std::exp2(x);
  return power < std::numeric_limits<float>::min() ? 0 : power;
}

}  // namespace emulator::ptx
