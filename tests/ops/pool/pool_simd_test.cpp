// The CPU kernels on every instruction set that this processor has, and not only on its best.
#include <spool/core/cpu/simd.h>

#include "ops/pool/pool_case.h"
#include "support/simd_targets.h"

namespace spool::test {
namespace {

TEST_CASE("pooling is right on every SIMD target") {
  on_every_target([&] {
    for (const DType dtype : {DType::float32, DType::float64}) {
      for (const int channels : {1, 5, 19}) {
        check_kernels({.channels = channels, .size = {7, 19}, .kernel = 2, .stride = 2}, dtype);
        check_kernels(
            {.channels = channels, .size = {3, 5, 9}, .kernel = 3, .stride = 2, .padding = 1},
            dtype);
      }
      // Windows side by side, with cells left over on every axis.
      check_kernels({.channels = 9, .size = {5, 7, 19}, .kernel = {2, 3, 2}, .stride = {2, 3, 2}},
                    dtype);
      check_kernels({.channels = 8, .size = {67, 71}, .kernel = 3, .stride = 3}, dtype);
      // Vectors along the rows: each reach of the loads, then cells that lie under no window.
      for (const int stride : {1, 2, 3, 4}) {
        check_kernels({.size = {3, 71}, .kernel = {2, 5}, .stride = {1, stride}, .padding = {0, 2}},
                      dtype);
        check_kernels({.size = {37}, .kernel = 2, .stride = stride}, dtype);
      }
      check_kernels({.channels = 2, .size = {4, 37}, .output_size = {3, 21}}, dtype);
      check_kernels({.channels = 2, .size = {9}, .output_size = 31}, dtype);
      check_kernels({.channels = 5, .size = {21, 21}, .kernel = 17}, dtype);
      check_kernels({.channels = 3, .size = {7, 7}, .output_size = 1}, dtype);
      check_kernels({.channels = 5, .size = {300}, .output_size = 2}, dtype);
    }
    // The stencils: rows that nearly fill a vector and that overlap their last, with each padding.
    for (const int kernel : {2, 3}) {
      for (const int stride : {1, 2}) {
        for (int before = 0; before < kernel; ++before) {
          const Padding padding = Padding::uneven(before, kernel - 1 - before);
          check_kernels({1, 2, {4, 9, 13 * stride + 1}, kernel, stride, padding});
          check_kernels({1, 1, {10, 38}, kernel, stride, before});
        }
      }
    }
  });
}

}  // namespace
}  // namespace spool::test
