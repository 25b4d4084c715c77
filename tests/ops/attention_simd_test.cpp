// The CPU kernels on every instruction set that this processor has, and not only on its best.
#include <spool/core/cpu/simd.h>

#include <cstdint>
#include <vector>

#include <spool/spool.h>

#include "support/simd_targets.h"
#include "support/testing.h"

namespace spool::test {
namespace {

void check_attention(std::int64_t queries, DType dtype) {
  const Tensor q = normal({2, queries, 37}, dtype);
  const Tensor k = normal({2, 103, 37}, dtype);
  const Tensor v = normal({2, 103, 21}, dtype);
  const AttentionOptions options{.allowed = normal({queries, 103}) > -1,
                                 .bias = normal({103}, dtype)};
  CHECK_THAT(scaled_dot_product_attention(q, k, v, options),
             close_to(matmul(attention_weights(q, k, options), v),
                      dtype == DType::float32 ? 1e-5 : 1e-12));
}

TEST_CASE("attention is right on every SIMD target") {
  on_every_target([&] {
    for (const DType dtype : {DType::float32, DType::float64}) {
      for (const std::int64_t queries : {1, 3, 7, 11, 40}) check_attention(queries, dtype);
    }
  });
}

}  // namespace
}  // namespace spool::test
