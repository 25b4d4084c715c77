// Attention in the dtypes that a GPU multiplies on its tensor cores, beside float64 on the CPU.
#include <cstdint>

#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;

/// The gradients of the query, key, value and any bias, and then the result.
Tensors differentiated(Tensors inputs, AttentionOptions options, const Tensor& seed) {
  if (options.bias.defined()) inputs.push_back(options.bias);
  for (Tensor& x : inputs)
    x = detach(astype(to(x, seed.device()), seed.dtype())).set_requires_grad(true);
  if (options.bias.defined()) options.bias = inputs.back();
  if (options.allowed.defined()) options.allowed = to(options.allowed, seed.device());
  const Tensor y = scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], options);
  Tensors all = grad(y, inputs, {.seed = seed});
  all.push_back(detach(y));
  return all;
}

Tensor exact(const Tensor& x) { return astype(to(x, Device::cpu()), DType::float64); }

/// Allows a few roundings of the norm, so one wrong element in ten thousand shows in float32.
void check_against_float64(const Tensors& inputs, const AttentionOptions& options = {}) {
  const DType dtype = inputs[0].dtype();
  const double limit = dtype == DType::float32 ? 1.5e-6 : dtype == DType::float16 ? 4e-4 : 3e-3;
  Shape shape = inputs[0].shape();
  shape[shape.rank() - 1] = inputs[2].size(-1);
  const Tensor seed = normal(shape, dtype);
  const Tensors found = differentiated(inputs, options, seed);
  const Tensors expected = differentiated(inputs, options, exact(seed));
  for (std::size_t i = 0; i < found.size(); ++i) {
    INFO("result " << i);
    CHECK((norm(exact(found[i]) - expected[i]) / norm(expected[i])).item<double>() < limit);
  }
}

TEST_CASE("attention keeps its dtype's precision at every width of head", "[attention]") {
  const DType dtype = GENERATE(DType::float32, DType::bfloat16, DType::float16);
  using Widths = std::pair<int64_t, int64_t>;
  const auto [features, value_features] =
      GENERATE(Widths(64, 64), Widths(24, 96), Widths(137, 5), Widths(8, 130));
  CAPTURE(dtype, features, value_features);
  const int64_t queries = features == 64 ? 130 : 20;
  const Tensors inputs{normal({queries, features}, dtype), normal({70, features}, dtype),
                       normal({70, value_features}, dtype)};
  check_against_float64(inputs);
  check_against_float64(inputs,
                        {.bias = normal({queries, 70}, dtype), .causal = true, .query_offset = 40});
}

TEST_CASE("a few queries on many keys are as precise", "[attention]") {
  const DType dtype = GENERATE(DType::float32, DType::bfloat16);
  CAPTURE(dtype);
  const Tensors inputs{normal({2, 3, 8}, dtype), normal({700, 8}, dtype), normal({700, 8}, dtype)};
  check_against_float64(inputs);
  // One query sees nothing, one only the last keys, and one nearly all.
  const Tensor allowed = arange(700, {.device = device()}) > values({700, 650, 3}, {3, 1});
  check_against_float64(inputs, {.allowed = allowed, .bias = normal({700}, dtype)});
}

TEST_CASE("both passes find the same scores, down to the last bit", "[attention]") {
  const DType dtype = GENERATE(DType::float32, DType::bfloat16, DType::float16);
  const int64_t features = GENERATE(64, 128, 150);
  CAPTURE(dtype, features);
  // Each query is certain of one key, whose weight one bit of its score would more than double.
  constexpr int64_t length = 70;
  const Tensor v = normal({length, 1}, dtype).set_requires_grad(true);
  const Tensor y = scaled_dot_product_attention(
      normal({length, features}, dtype), normal({length, features}, dtype), v, {.scale = 3e6});
  CHECK(sum(exact(grad(sum(y), {v})[0])).item<double>() == length);
}

TEST_CASE("a hidden key, value or query has no effect in any dtype", "[attention]") {
  const DType dtype = GENERATE(DType::float32, DType::bfloat16, DType::float16);
  const double junk = GENERATE(nan, inf);
  CAPTURE(dtype, junk);
  const Tensor is_real = unsqueeze(arange(12, {.device = device()}) != 5, 1);
  Tensors inputs;
  for (int i = 0; i < 3; ++i) inputs.push_back(where(is_real, normal({12, 16}, dtype), junk));
  check_against_float64(inputs, {.allowed = logical_and(is_real, transpose(is_real))});
}

TEST_CASE("a score of minus infinity gives its key no weight", "[attention]") {
  const DType dtype = GENERATE(DType::float32, DType::bfloat16, DType::float16);
  const Tensor query = values({1, 3}, {2, 1}, dtype);
  CHECK_THAT(scaled_dot_product_attention(query, values({-inf, 1, 1}, {3, 1}, dtype),
                                          values({9, 2, 4}, {3, 1}, dtype)),
             equals(values({3, 3}, {2, 1}, dtype)));
}

}  // namespace
}  // namespace spool::test
