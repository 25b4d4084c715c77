// The resize of 16-bit floats, on every SIMD target.
#include <spool/core/cpu/simd.h>

#include <tuple>

#include <spool/ops/index/resize.h>

#include "support/simd_targets.h"
#include "support/testing.h"

namespace spool::test {
namespace {

TEST_CASE("a 16-bit resize and its gradient are those of float32, rounded", "[resize]") {
  const DType dtype = GENERATE(DType::float16, DType::bfloat16);
  const ResizeOptions options{
      .mode = GENERATE(Interpolation::nearest, Interpolation::nearest_exact),
      .layout = Layout::channels_last};
  const auto shapes = GENERATE(table<Shape, Shape>({{{4, 5, 32}, {13}},
                                                    {{3, 3, 7, 45}, {8, 4}},
                                                    {{1, 2, 3, 2, 130}, {5, 3, 7}},
                                                    {{4, 1, 1, 32}, {17, 17}},
                                                    {{2, 3, 3, 5}, {7, 7}}}));
  const Shape& shape = std::get<0>(shapes);
  const Shape& size = std::get<1>(shapes);
  CAPTURE(dtype, shape);
  // Their sums are exact in float32, but not in 16 bits.
  const auto whole_numbers = [&](const Shape& sizes) {
    return to(astype(randint(-2000, 2000, sizes), dtype), device());
  };
  const Tensor narrow = whole_numbers(shape).set_requires_grad(true);
  const Tensor wide = astype(detach(narrow), DType::float32).set_requires_grad(true);
  const Tensor exact = resize(wide, size, options);
  const Tensor seed = whole_numbers(exact.shape());
  const Tensor gradient = grad(exact, {wide}, {.seed = astype(seed, DType::float32)})[0];
  on_every_target([&] {
    const Tensor y = resize(narrow, size, options);
    CHECK_THAT(y, equals(astype(exact, dtype)));
    CHECK_THAT(grad(y, {narrow}, {.seed = seed})[0], equals(astype(gradient, dtype)));
  });
}

}  // namespace
}  // namespace spool::test
