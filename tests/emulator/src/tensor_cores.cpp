// The warp's matrix instructions, with the layouts of the PTX manual.
#include <cuda_runtime.h>
#include <emulator/ptx.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "elements.h"
#include "grid.h"
#include "launch_limits.h"

namespace emulator::ptx {
namespace {

/// Calls `use` with the `value` of every lane of the warp.
template <class T, class Use>
void with_whole_warp(const T& value, const Use& use) {
  static std::array<std::array<T, warpSize>, max_threads_per_block / warpSize> of_warps;
  std::array<T, warpSize>& lanes = of_warps[current_thread() / warpSize];
  lanes[current_lane()] = value;
  __syncwarp();
  use(lanes);
  __syncwarp();
}

cudaDataType type_of(Format format) { return format == Format::f16 ? CUDA_R_16F : CUDA_R_16BF; }

/// The numbers in one register. TF32 has only one.
using Pair = std::array<double, 2>;

Pair unpack(unsigned word, Format format) {
  if (format == Format::tf32) return {std::bit_cast<float>(word >> 13 << 13), 0};
  const auto halves = std::bit_cast<std::array<uint16_t, 2>>(word);
  return {load<float>(halves.data(), type_of(format), 0),
          load<float>(halves.data(), type_of(format), 1)};
}

float towards_zero(double x) {
  const auto nearest = static_cast<float>(x);
  return std::isfinite(nearest) && std::abs(nearest) > std::abs(x) ? std::nextafter(nearest, 0.0F)
                                                                   : nearest;
}

}  // namespace

void load_matrices(unsigned (&words)[4], const void* row, bool is_transposed) {
  require_aligned(row, 16);
  const int group = current_lane() / 4;
  const int member = current_lane() % 4;
  std::array<uint16_t, 8> own;
  std::memcpy(own.data(), row, sizeof own);
  with_whole_warp(own, [&](const auto& rows) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int column) -> unsigned {
        return is_transposed ? rows[8 * matrix + column][group] : rows[8 * matrix + group][column];
      };
      words[matrix] = element(2 * member) | element(2 * member + 1) << 16;
    }
  });
}

void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Format format) {
  struct Operands {
    std::array<Pair, 4> a;
    std::array<Pair, 2> b;
  };
  Operands own{.a = {}, .b = {unpack(b0, format), unpack(b1, format)}};
  for (int i = 0; i < 4; ++i) own.a[i] = unpack(a[i], format);
  with_whole_warp(own, [&](const auto& lanes) {
    for (int i = 0; i < 4; ++i) {
      // A group of four lanes holds two rows of a, and one column of b.
      const int row_group = current_lane() / 4;
      const int column = current_lane() % 4 * 2 + i % 2;
      double sum = c[i];
      for (int half = 0; half < 2; ++half) {
        for (int member = 0; member < 4; ++member) {
          const Pair& left = lanes[4 * row_group + member].a[2 * half + i / 2];
          const Pair& right = lanes[4 * column + member].b[half];
          sum += left[0] * right[0] + left[1] * right[1];
        }
      }
      c[i] = towards_zero(sum);
    }
  });
}

}  // namespace emulator::ptx
