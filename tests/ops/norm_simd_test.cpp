// The CPU kernels on every instruction set that this processor has, and not only on its best.
#include <spool/core/cpu/simd.h>

#include <cstdint>
#include <vector>

#include <spool/spool.h>

#include "support/simd_targets.h"
#include "support/testing.h"

namespace spool::test {
namespace {

void check_against_float32(DType dtype, Layout layout, std::int64_t cells) {
  const Shape shape = layout == Layout::channels_first ? Shape{5, 6, cells} : Shape{5, cells, 6};
  const Tensor weight = normal({6}, DType::float32).set_requires_grad(true);
  const Tensor x = normal(shape, dtype);
  const Tensor seed = normal(shape, dtype);
  const auto check = [&](const auto& normalize) {
    const auto results = [&](DType as) {
      const Tensor input = detach(astype(x, as)).set_requires_grad(true);
      const Tensor y = normalize(input);
      return Tensors{y, grad(y, {input}, {.seed = astype(seed, as)})[0]};
    };
    const Tensors found = results(dtype);
    const Tensors expected = results(DType::float32);
    const double last_place = dtype == DType::float16 ? 0x1p-10 : 0x1p-7;
    for (const int i : {0, 1})
      CHECK_THAT(found[i], close_to(astype(expected[i], dtype), last_place));
  };
  check(
      [&](const Tensor& in) { return batch_norm(in, weight, weight, {}, {}, {.layout = layout}); });
  check([&](const Tensor& in) { return group_norm(in, 2, weight, weight, {.layout = layout}); });
  check([&](const Tensor& in) { return layer_norm(in, ones({shape[2]}, {.device = device()})); });
}

TEST_CASE("a 16-bit input gives the rounded results of float32 on every SIMD target") {
  on_every_target([&] {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      // Runs shorter than a vector, with a partial one, and long enough to be summed while mapping.
      for (const std::int64_t cells : {1, 3, 37, 205}) {
        check_against_float32(dtype, Layout::channels_first, cells);
        check_against_float32(dtype, Layout::channels_last, cells);
      }
    }
  });
}

}  // namespace
}  // namespace spool::test
