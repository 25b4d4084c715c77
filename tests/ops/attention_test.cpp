#include <cmath>
#include <functional>

#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;
using Numbers = std::vector<double>;

/// For [B, L, E], [S, E], [S, V] and a bias [L, S], in which `hides` says who may not see whom.
Tensor plain_attention(const Tensors& t, bool (*hides)(int64_t, int64_t)) {
  const int64_t queries = t[3].size(0);
  const int64_t keys = t[3].size(1);
  const Tensor scores = matmul(t[0], transpose(t[1])) / std::sqrt(t[0].size(-1)) + t[3];
  Numbers weights = exp(scores).to_vector<double>();
  for (int64_t row = 0; row < scores.numel() / keys; ++row) {
    double total = 0;
    for (int64_t key = 0; key < keys; ++key) {
      total += weights[row * keys + key] *= hides(row % queries, key) ? 0 : 1;
    }
    for (int64_t key = 0; key < keys && total > 0; ++key) weights[row * keys + key] /= total;
  }
  return matmul(tensor(weights, scores.shape()), t[2]);
}

TEST_CASE("attention combines its masks, and a fully masked query gives zeros", "[attention]") {
  const Tensors inputs = {normal({2, 3, 2}), normal({4, 2}), normal({4, 3}), normal({3, 4})};
  check_op({.op =
                [](const Tensors& t) {
                  return scaled_dot_product_attention(t[0], t[1], t[2], {.bias = t[3]});
                },
            .inputs = inputs,
            .reference =
                [](const Tensors& t) {
                  return plain_attention(t, [](int64_t, int64_t) { return false; });
                }});
  // The first query may see only the first key, which nobody is allowed to.
  check_op({.op =
                [](const Tensors& t) {
                  const Tensor allowed = arange(4, {.device = t[0].device()}) > 0;
                  return scaled_dot_product_attention(
                      t[0], t[1], t[2], {.allowed = allowed, .bias = t[3], .causal = true});
                },
            .inputs = inputs,
            .reference =
                [](const Tensors& t) {
                  return plain_attention(t, [](int64_t i, int64_t j) { return j == 0 || j > i; });
                }});
}

TEST_CASE("attention weights follow the scale, the masks and dropout", "[attention]") {
  const Tensor query = values({1, 1}, {2, 1});
  const Tensor key = values({0, 1}, {2, 1});
  CHECK_THAT(attention_weights(query, key, {.causal = true, .scale = std::log(3)}),
             close_to(values({1, 0, 0.25, 0.75}, {2, 2})));
  CHECK_THAT(attention_weights(query, key, {.bias = values({-inf, 0, -inf, -inf}, {2, 2})}),
             equals(values({0, 1, 0, 0}, {2, 2})));
  const Tensor dropped = attention_weights(normal({500, 1}), key, {.dropout = 0.5, .scale = 0});
  CHECK(all(logical_or(dropped == 0, dropped == 1)).item<bool>());
  CHECK(std::abs(mean(dropped).item<double>() - 0.5) < 0.06);
  const Tensor nothing = normal({0, 1});
  CHECK_THAT(scaled_dot_product_attention(query, nothing, nothing, {.causal = true}),
             equals(values({0, 0}, {2, 1})));
}

TEST_CASE("attention names what is wrong with its arguments", "[attention]") {
  const Tensor x = normal({2, 3, 4});
  const auto attend = [&](const AttentionOptions& options) {
    return scaled_dot_product_attention(x, x, x, options);
  };
  CHECK_THROWS_WITH(attention_weights(x, normal({2, 3, 5})), mentions({"[2, 3, 5]", "S, E]"}));
  CHECK_THROWS_WITH(scaled_dot_product_attention(x, x, normal({2, 2, 4})), mentions({"S, V]"}));
  CHECK_THROWS_WITH(attend({.allowed = normal({3, 3})}), mentions({"boolean", "bias"}));
  CHECK_THROWS_WITH(attend({.bias = normal({2, 3})}), mentions({"[2, 3]", "[2, 3, 3]"}));
  CHECK_THROWS_WITH(attend({.dropout = 2}), mentions({"dropout is 2"}));
  CHECK_THROWS_WITH(attend({.query_offset = 2}), mentions({"query_offset is 2", "causal"}));
  CHECK_THROWS_WITH(attention_weights(normal({1, 8, 3, 2}), normal({1, 2, 3, 2})),
                    mentions({"8 heads", "grouped-query"}));
}

TEST_CASE("a key or value that is hidden has no effect, whatever it holds", "[attention]") {
  const double junk = GENERATE(nan, inf, 1e308);
  const Tensor is_real = values({1, 1, 0}, DType::boolean);
  const AttentionOptions masks[] = {
      {.allowed = is_real}, {.bias = values({0, 0, -inf})}, {.causal = true}};
  const Tensors clean{normal({2, 2}), normal({3, 2}), normal({3, 2})};
  for (const AttentionOptions& mask : masks) {
    const auto results = [&](double hidden) {
      Tensors in = clean;
      for (const int i : {1, 2}) in[i] = where(unsqueeze(is_real, 1), in[i], hidden);
      for (Tensor& x : in) x = detach(x).set_requires_grad(true);
      const Tensor y = scaled_dot_product_attention(in[0], in[1], in[2], mask);
      Tensors all = grad(sum(y * y), in);
      all.push_back(detach(y));
      return concat(all);
    };
    CHECK_THAT(results(junk), close_to(results(0), 1e-14));
  }
}

TEST_CASE("a NaN in a value reaches the queries that see it, and no others", "[attention]") {
  const Tensor x = values({0, 0}, {2, 1});
  CHECK_THAT(scaled_dot_product_attention(x, x, values({1, 2, nan, 4}, {2, 2}), {.causal = true}),
             equals(values({1, 2, nan, 3}, {2, 2})));
}

constexpr RandomState one_state{.seed = 7};

/// The result, and the gradients of the inputs that need one, from one random state.
Tensors with_gradients(const std::function<Tensor()>& attend, const Tensors& inputs) {
  const RandomScope draws(one_state);
  const Tensor y = attend();
  Tensors variables;
  std::ranges::copy_if(inputs, std::back_inserter(variables), &Tensor::requires_grad);
  const Tensor seed = cos(reshape(arange(y.numel(), {.device = device()}), y.shape()) * 1.0);
  Tensors all = grad(y, variables, {.seed = astype(seed, y.dtype())});
  all.push_back(detach(y));
  return all;
}

void check_against_weights(const Tensor& q, const Tensor& k, const Tensor& v,
                           const AttentionOptions& options) {
  const Tensors inputs{q, k, v, options.bias};
  const double tolerance = q.dtype() == DType::float32 ? 1e-4 : 1e-11;
  const Tensors found =
      with_gradients([&] { return scaled_dot_product_attention(q, k, v, options); }, inputs);
  const Tensors expected =
      with_gradients([&] { return matmul(attention_weights(q, k, options), v); }, inputs);
  for (std::size_t i = 0; i < found.size(); ++i) {
    INFO("result " << i);
    REQUIRE_THAT(found[i], close_to(expected[i], tolerance));
  }
  const NoGrad unrecorded;
  const RandomScope draws(one_state);
  REQUIRE_THAT(scaled_dot_product_attention(q, k, v, options),
               close_to(expected.back(), tolerance));
}

Tensor variable(const Shape& shape, DType dtype = DType::float64) {
  return normal(shape, dtype).set_requires_grad(true);
}

TEST_CASE("fused attention agrees with its weights, over many blocks", "[attention]") {
  const DType dtype = GENERATE(DType::float32, DType::float64);
  const int64_t keys = device().is_cpu() ? 301 : 77;
  const int64_t queries = GENERATE_COPY(1, 3, keys - 8);
  const Threads threads(3);
  // A large scale makes many queries all but certain of one key.
  const double scale = GENERATE(0.3, 6);
  const Tensor q = variable({2, queries, 5}, dtype);
  const Tensor k = variable({2, keys, 5}, dtype);
  const Tensor v = variable({2, keys, 7}, dtype);
  const Tensor columns = arange(keys, {.device = device()});
  const Tensor distances = columns - unsqueeze(arange(queries, {.device = device()}), 1);
  const Tensor is_real = columns < values({3, keys - 9.0}, {2, 1, 1});
  const AttentionOptions all[] = {
      {},
      {.causal = true},
      {.causal = true, .dropout = 0.3, .query_offset = 8},
      {.allowed = is_real, .bias = variable({keys}, dtype)},
      {.allowed = abs(distances - 40) < 20, .bias = variable({queries, keys}, dtype)},
      {.allowed = transpose(normal({keys, queries}) > 0), .bias = variable({2, queries, 1}, dtype)},
      {.allowed = normal({queries, 1}) > 0, .causal = true, .query_offset = 1'000'000}};
  for (AttentionOptions options : all) {
    options.scale = scale;
    check_against_weights(q, k, v, options);
  }
}

TEST_CASE("attention's batch axes broadcast, and its heads may have any strides", "[attention]") {
  const int64_t queries = GENERATE(1, 9);
  const AttentionOptions options{.bias = variable({3, 1, 6}), .dropout = 0.25};
  check_against_weights(variable({2, 3, queries, 4}), variable({2, 1, 6, 4}),
                        variable({2, 1, 6, 2}), options);
  check_against_weights(variable({2, 3, queries, 4}), variable({3, 6, 4}), variable({6, 2}),
                        options);
  check_against_weights(variable({queries, 4}), variable({3, 6, 4}), variable({2, 1, 6, 2}),
                        options);
  const Tensors qkv = unstack(permute(variable({2, 6, 3, 3, 4}), {2, 0, 3, 1, 4}));
  check_against_weights(slice(qkv[0], 2, 0, std::min<int64_t>(queries, 6)), qkv[1], qkv[2],
                        options);
  check_against_weights(normal({3, queries, 70}), normal({6, 70}), variable({6, 133}),
                        {.scale = 0.1});
  check_against_weights(variable({queries, 70}), variable({6, 70}), normal({6, 3}), {});
}

TEST_CASE("one sequence is shared among threads", "[attention]") {
  const int64_t length = device().is_cpu() ? 500 : 40;
  const Threads threads(3);
  const Tensor x = variable({length, 16});
  check_against_weights(x, x, x, {.bias = variable({length, length}), .causal = true});
}

TEST_CASE("threads share long keys, for few queries and for many", "[attention]") {
  const int64_t keys = device().is_cpu() ? 1703 : 70;
  const int64_t queries = GENERATE_COPY(1, 7, 13, device().is_cpu() ? 70 : 20);
  const Threads threads(GENERATE(1, 5));
  // Three heads share each set of keys, which is not contiguous.
  const Tensor q = variable({2, 3, queries, 9});
  const Tensor k = transpose(variable({keys, 1, 2, 9}), 0, 2);
  const Tensor v = transpose(variable({keys, 1, 2, 6}), 0, 2);
  const Tensor columns = arange(keys, {.device = device()});
  const AttentionOptions all[] = {
      {.bias = variable({2, 3, 1, keys}), .scale = 6},
      {.causal = true, .dropout = 0.3, .query_offset = keys - queries},
      {.bias = variable({queries, keys}), .causal = true, .query_offset = keys * 3 / 7},
      {.allowed = columns >= values({keys * 0.6, 0, keys + 1.0}, {3, 1, 1})}};
  for (const AttentionOptions& options : all) check_against_weights(q, k, v, options);
}

TEST_CASE("a cache may hold anything past the length of each sequence", "[attention]") {
  const DType dtype = GENERATE(DType::float32, DType::bfloat16);
  const int64_t keys = device().is_cpu() ? 2000 : 60;
  const Threads threads(3);
  const Tensor q = normal({2, GENERATE(1, 8, 40), 32}, dtype);
  const Tensor cache = normal({2, keys, 32}, dtype);
  const Tensor is_real =
      arange(keys, {.device = device()}) < values({keys * 0.1, keys * 0.9}, {2, 1, 1});
  const auto attend = [&](const Tensor& held) {
    return scaled_dot_product_attention(q, held, held, {.allowed = is_real});
  };
  const Tensor expected =
      matmul(attention_weights(astype(q, DType::float64), astype(cache, DType::float64),
                               {.allowed = is_real}),
             astype(cache, DType::float64));
  const Tensor with_nans = where(transpose(is_real, 1, 2), cache, nan);
  CHECK_THAT(astype(attend(with_nans), DType::float64),
             close_to(expected, dtype == DType::float32 ? 1e-5 : 1e-2));
  CHECK(all(isnan(scaled_dot_product_attention(q, cache, with_nans))).item<bool>());
  CHECK(all(isnan(scaled_dot_product_attention(q, with_nans, cache))).item<bool>());
}

TEST_CASE("decoding with a cache gives the rows of the whole causal result", "[attention]") {
  const DType dtype = GENERATE(DType::float64, DType::bfloat16, DType::float16);
  // Some processors read the second width as pairs of bfloat16, from any address.
  const Tensor x = slice(normal({2, 21, GENERATE(20, 66)}, dtype), 2, 1, 65);
  const Tensor whole = scaled_dot_product_attention(x, x, x, {.causal = true});
  for (const auto& [past, count] : {std::pair(0, 1), {1, 8}, {9, 2}, {20, 1}}) {
    const Tensor cache = slice(x, 1, 0, past + count);
    CHECK_THAT(
        scaled_dot_product_attention(slice(cache, 1, past), cache, cache,
                                     {.causal = true, .query_offset = past}),
        close_to(slice(whole, 1, past, past + count), dtype == DType::float64 ? 1e-12 : 1e-2));
  }
  CHECK_THROWS_WITH(scaled_dot_product_attention(x, x, x, {.query_offset = -1}),
                    mentions({"query_offset", "-1"}));
}

TEST_CASE("attention's dropout is the same at every order", "[attention]") {
  const auto attend = [](const Tensors& t) {
    const RandomScope draws({.seed = 3});
    return scaled_dot_product_attention(t[0], t[0], t[1], {.causal = true, .dropout = 0.4});
  };
  CHECK_THAT(gradcheck(attend, {normal({5, 2}), normal({5, 2})}, {.order = 2, .fast = true}),
             testing::passes());
}

TEST_CASE("a query that sees nothing has no effect, whatever it holds", "[attention]") {
  const Tensor is_real = values({1, 1, 0, 1, 1}, {5, 1}, DType::boolean);
  const Tensors clean{normal({5, 2}), variable({4, 2}), variable({4, 2})};
  const auto results = [&](double junk) {
    const Tensor q = where(is_real, clean[0], junk).set_requires_grad(true);
    const Tensor y = scaled_dot_product_attention(q, clean[1], clean[2], {.allowed = is_real});
    return concat(grad(y, {q, clean[1], clean[2]}, {.seed = where(is_real, ones_like(y), junk)}));
  };
  CHECK_THAT(results(nan), close_to(results(0), 1e-14));
}

TEST_CASE("a row that a huge finite bias masks is a plain mean, in its gradient too",
          "[attention]") {
  const Tensor v = variable({4, 1}, DType::float32);
  const Tensor x = normal({5, 2}, DType::float32);
  const Tensor y = scaled_dot_product_attention(x, slice(x, 0, 1), v,
                                                {.bias = values({-3.4e38}, {1}, DType::float32)});
  CHECK_THAT(y, close_to(broadcast_to(mean(v), {5, 1})));
  CHECK_THAT(grad(sum(y), {v})[0], close_to(full_like(v, 1.25)));
}

TEST_CASE("the backward pass finds the forward pass's weights, however large the scores",
          "[attention]") {
  const int64_t queries = GENERATE(1, 7);
  const Tensor v = variable({9, 1}, DType::float32);
  const Tensor y = scaled_dot_product_attention(normal({queries, 64}, v.dtype()) * 1e7,
                                                normal({9, 64}, v.dtype()), v);
  CHECK(sum(grad(sum(y), {v})[0]).item<double>() == queries);
}

TEST_CASE("a bias of any floating dtype is not expanded", "[attention]") {
  const DType dtype = GENERATE(DType::bfloat16, DType::float16, DType::float64);
  const int64_t queries = GENERATE(1, 100);
  const int64_t keys = device().is_cpu() ? 3000 : 200;
  const Threads threads(1);
  const Tensor q = normal({queries, 2}, DType::bfloat16);
  const Tensor k = normal({keys, 2}, DType::bfloat16);
  const Tensor bias = broadcast_to(normal({keys}, dtype), {queries, keys});
  const auto attend = [&](const Tensor& added) {
    return scaled_dot_product_attention(q, k, k, {.bias = added});
  };
  const Tensor expected = attend(astype(bias, DType::float32));
  CHECK_THAT(attend(transpose(contiguous(transpose(bias)))), equals(expected));
  const int64_t before = memory_stats(device()).live_bytes;
  reset_peak_memory(device());
  const Tensor found = attend(bias);
  CHECK(memory_stats(device()).peak_bytes - before < 100 * keys);
  CHECK_THAT(found, equals(expected));
}

TEST_CASE("attention's memory is linear in the length", "[attention]") {
  const Threads threads(1);  // Otherwise the peak depends on how their scratch overlaps in time.
  const auto peak_for = [](int64_t length) {
    const Tensor x = variable({2, length, 4}, DType::float32);
    const Tensor is_real = arange(length, {.device = device()}) < length - 5;
    const int64_t before = memory_stats(device()).live_bytes;
    reset_peak_memory(device());
    backward(sum(scaled_dot_product_attention(
        x, x, x, {.allowed = is_real, .causal = true, .dropout = 0.1})));
    return memory_stats(device()).peak_bytes - before;
  };
  const int64_t length = device().is_cpu() ? 1000 : 48;
  CHECK(peak_for(4 * length) <= 5 * peak_for(length));
}

TEST_CASE("a thread's scratch memory does not grow with the keys", "[attention]") {
  const Tensor q = variable({device().is_cpu() ? 1024 : 8, 16}, DType::bfloat16);
  const Tensor k = variable({device().is_cpu() ? 30'000 : 50, 16}, DType::bfloat16);
  const auto peak_with = [&](int count) {
    const Threads threads(count);
    const int64_t before = memory_stats(device()).live_bytes;
    reset_peak_memory(device());
    grad(sum(scaled_dot_product_attention(q, k, k, {.dropout = 0.1})), {q, k});
    return memory_stats(device()).peak_bytes - before;
  };
  CHECK(peak_with(16) - peak_with(1) < 15 * (int64_t{1} << 20));
}

}  // namespace
}  // namespace spool::test
