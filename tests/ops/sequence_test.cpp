// The ops on sequences: recurrent layers and attention.
#include <cmath>

#include <spool/core/threads.h>
#include <spool/ops/attention/attention.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/index/mask.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/recurrent/recurrent.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

#include "support/testing.h"

namespace spool::test {
namespace {

using std::int64_t;
using Numbers = std::vector<double>;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

/// One call of lstm or gru. Its tensors are x, the four weights and the first states.
struct Layer {
  bool is_lstm;
  int64_t steps;
  int64_t batch;
  int64_t inputs;
  int64_t units;
  std::vector<int64_t> lengths = {};
  bool reverse = false;

  int64_t width() const { return (is_lstm ? 4 : 3) * units; }

  Tensors draw() const {
    const double scale = 1 / std::sqrt(static_cast<double>(units + inputs + 1));
    Tensors tensors = {normal({steps, batch, inputs}),   normal({width(), inputs}) * scale,
                       normal({width(), units}) * scale, normal({width()}) * scale,
                       normal({width()}) * scale,        normal({batch, units})};
    if (is_lstm) tensors.push_back(normal({batch, units}));
    return tensors;
  }

  /// The output, and after it each last state as one more step.
  Tensor operator()(const Tensors& t) const {
    const RecurrentWeights weights{t[1], t[2], t[3], t[4]};
    const RecurrentOptions options{.hidden = t[5],
                                   .cell = is_lstm ? t[6] : Tensor(),
                                   .lengths = lengths.empty() ? Tensor() : tensor(lengths),
                                   .reverse = reverse};
    if (is_lstm) {
      const auto [output, hidden, cell] = lstm(t[0], weights, options);
      return concat({output, stack({hidden, cell})});
    }
    const auto [output, hidden] = gru(t[0], weights, options);
    return concat({output, unsqueeze(hidden, 0)});
  }

  /// The same from the formulas, one sequence at a time.
  Tensor plain(const Tensors& tensors) const {
    std::vector<Numbers> t;
    for (const Tensor& x : tensors) t.push_back(x.to_vector<double>());
    const auto affine = [&](const Numbers& weight, Numbers sums, const double* x, int64_t size) {
      for (int64_t i = 0; i < width() * size; ++i) sums[i / size] += weight[i] * x[i % size];
      return sums;
    };
    Numbers y(steps * batch * units);
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t length = lengths.empty() ? steps : lengths[b];
      for (int64_t i = 0; i < length; ++i) {
        const int64_t row = (reverse ? length - 1 - i : i) * batch + b;
        double* const h = t[5].data() + b * units;
        const Numbers given = affine(t[1], t[3], t[0].data() + row * inputs, inputs);
        const Numbers recalled = affine(t[2], t[4], h, units);
        for (int64_t u = 0; u < units; ++u) {
          const auto gate = [&](int64_t g) {
            return given[g * units + u] + recalled[g * units + u];
          };
          if (is_lstm) {
            double& c = t[6][b * units + u];
            c = logistic(gate(1)) * c + logistic(gate(0)) * std::tanh(gate(2));
            h[u] = logistic(gate(3)) * std::tanh(c);
          } else {
            const int64_t n = 2 * units + u;
            const double candidate = std::tanh(given[n] + logistic(gate(0)) * recalled[n]);
            h[u] = logistic(gate(1)) * h[u] + (1 - logistic(gate(1))) * candidate;
          }
          y[row * units + u] = h[u];
        }
      }
    }
    for (std::size_t state = 5; state < t.size(); ++state) {
      y.insert(y.end(), t[state].begin(), t[state].end());
    }
    return tensor(y, {steps + (is_lstm ? 2 : 1), batch, units});
  }

  void check(int order) const {
    check_op({.op = *this,
              .inputs = draw(),
              .reference = [this](const Tensors& t) { return plain(t); },
              .order = order});
  }
};

Tensors leaves(Tensors tensors) {
  for (Tensor& x : tensors) x = detach(x).set_requires_grad(true);
  return tensors;
}

TEST_CASE("lstm and gru follow their formulas, either way and with lengths", "[recurrent]") {
  const bool is_lstm = GENERATE(true, false);
  Layer{is_lstm, 3, 2, 2, 2}.check(2);
  Layer{is_lstm, 1, 1, 1, 1}.check(1);
  Layer{is_lstm, 5, 3, 4, 19, {}, true}.check(1);
  Layer{is_lstm, 4, 4, 1, 2, {2, 0, 3, 2}, true}.check(2);
  Layer{is_lstm, 6, 5, 3, 9, {1, 6, 4, 6, 0}}.check(1);
}

TEST_CASE("recurrent layers with nothing to do pass their states on", "[recurrent]") {
  const bool is_lstm = GENERATE(true, false);
  Layer{is_lstm, 0, 2, 2, 2}.check(2);
  Layer{is_lstm, 2, 2, 2, 2, {0, 0}}.check(2);
  Layer{is_lstm, 3, 0, 2, 2}.check(1);
  Layer{is_lstm, 2, 2, 0, 2}.check(1);
}

TEST_CASE("large recurrent layers are right however threads share them", "[recurrent]") {
  const bool is_lstm = GENERATE(true, false);
  std::vector<int64_t> uneven(130);
  for (int64_t b = 0; b < std::ssize(uneven); ++b) uneven[b] = b * 5 % 8;
  // Threads take sequences in the first, and units in the last.
  const Layer layer =
      GENERATE_COPY(Layer{is_lstm, 7, 130, 3, 21, uneven}, Layer{is_lstm, 4, 2, 2, 64},
                    Layer{is_lstm, 5, 7, 2, 270, {5, 5, 2, 5, 4, 5, 5}});
  const Threads threads(3);
  const Tensors t = leaves(layer.draw());
  const Tensor y = layer(t);
  const Tensor seed = normal(y.shape());
  const Tensors fused = grad(y, t, {.seed = seed, .retain_graph = true});
  CHECK_THAT(y, close_to(layer.plain(t), 1e-12));
  const Tensors composed = grad(y, t, {.seed = seed, .create_graph = true});
  for (std::size_t i = 0; i < t.size(); ++i) CHECK_THAT(fused[i], close_to(composed[i], 1e-11));
}

TEST_CASE("padding is never read, and has no gradient", "[recurrent]") {
  const Layer layer{GENERATE(true, false), 3, 2, 2, 3, {1, 3}, true};
  const Tensors clean = leaves(layer.draw());
  const Tensor is_padding = values({0, 0, 1, 0, 1, 0}, {3, 2, 1}, DType::boolean);
  Tensors dirty = clean;
  dirty[0] = masked_fill(clean[0], is_padding, nan);
  dirty = leaves(dirty);
  CHECK_THAT(layer(dirty), equals(layer(clean)));
  const Tensors expected = grad(sum(layer(clean)), clean);
  const Tensors found = grad(sum(layer(dirty)), dirty);
  for (std::size_t i = 0; i < found.size(); ++i) CHECK_THAT(found[i], equals(expected[i]));
  CHECK_THAT(masked_select(found[0], is_padding), equals(values({0, 0, 0, 0})));
}

TEST_CASE("absent biases and states are zeros, and the batch may come first", "[recurrent]") {
  const Layer layer{true, 3, 2, 4, 5, {2, 3}};
  Tensors t = layer.draw();
  for (std::size_t i = 3; i < t.size(); ++i) t[i] = zeros_like(t[i]);
  const Tensor expected = layer.plain(t);
  const LstmResult found = lstm(transpose(t[0], 0, 1), {t[1], t[2]},
                                {.lengths = values({2, 3}, DType::int32), .batch_first = true});
  CHECK_THAT(transpose(found.output, 0, 1), close_to(slice(expected, 0, 0, 3), 1e-12));
  CHECK_THAT(found.cell, close_to(select(expected, 0, 4), 1e-12));
}

TEST_CASE("a state that depends on the weights has the right second derivatives", "[recurrent]") {
  const auto twice = [](const Tensors& t) {
    const LstmResult first = lstm(t[0], {t[1], t[1]});
    return lstm(first.output, {t[1], t[1]}, {.hidden = first.hidden, .cell = first.cell}).cell;
  };
  CHECK_THAT(gradcheck(twice, {normal({2, 1, 2}), normal({8, 2})}, {.order = 2, .fast = true}),
             testing::passes());
}

TEST_CASE("saturated gates stay finite, and NaN stays in its own sequence", "[recurrent]") {
  const Tensor x = values({1e30, -1e30, nan}, {1, 3, 1}, DType::float32);
  const Tensor weight = ones({4, 1}, {.device = device()});
  CHECK_THAT(lstm(x, {weight, weight}).hidden,
             close_to(values({std::tanh(1), 0, nan}, {3, 1}, DType::float32)));
}

TEST_CASE("lstm and gru name what is wrong with their arguments", "[recurrent]") {
  const Tensor x = normal({4, 2, 3});
  const RecurrentWeights w{normal({20, 3}), normal({20, 5})};
  CHECK_THROWS_WITH(lstm(normal({4, 3}), w), mentions({"lstm", "[4, 3]", "steps, batch"}));
  CHECK_THROWS_WITH(gru(x, w), mentions({"gru", "[20, 5]", "3 * units"}));
  CHECK_THROWS_WITH(lstm(normal({4, 2, 6}), w), mentions({"weight_ih", "[20, 6]"}));
  CHECK_THROWS_WITH(lstm(x, {w.weight_ih, {}}), mentions({"weight_hh", "unset"}));
  CHECK_THROWS_WITH(lstm(x, w, {.cell = normal({4, 5})}), mentions({"cell state", "[2, 5]"}));
  CHECK_THROWS_WITH(lstm(astype(x, DType::float32), w), mentions({"float32", "float64"}));
  CHECK_THROWS_WITH(lstm(x, w, {.lengths = tensor<int>({4, 5})}), mentions({"5 for sample 1"}));
  CHECK_THROWS_WITH(lstm(x, w, {.lengths = tensor<int>({4})}), mentions({"lengths", "[2]"}));
  CHECK_THROWS_WITH(gru(x, {normal({3, 3}), normal({3, 1})}, {.cell = normal({2, 1})}),
                    mentions({"gru", "only an LSTM"}));
}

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

}  // namespace
}  // namespace spool::test
