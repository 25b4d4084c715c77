// tests/exchange compares these layers with PyTorch itself.
#include <sstream>

#include <spool/spool.h>

#include "support/testing.h"

namespace spool::test {
namespace {

/// In float64, on the test device.
template <class M>
M exact(M module) {
  module.cast_to(DType::float64);
  module.move_to(device());
  return module;
}

/// Such as "weight[2, 3] bias[2]".
std::string layout_of(const nn::Module& module) {
  std::string text;
  for (const auto& [name, tensor] : module.named_parameters()) {
    text += (text.empty() ? "" : " ") + name + to_string(tensor.shape());
  }
  return text;
}

/// Whether many values fill [-bound, bound].
bool spans(const Tensor& x, double bound) {
  const auto reaches = [&](const Tensor& end) {
    return end.item<double>() > 0.97 * bound && end.item<double>() < 1.000001 * bound;
  };
  return reaches(max(x)) && reaches(-min(x));
}

bool deviates_by(const Tensor& x, double expected) {
  return std::abs(stddev(x).item<double>() / expected - 1) < 0.05;
}

Tensor flags(const std::vector<double>& elements, const Shape& shape) {
  return values(elements, shape, DType::boolean);
}

TEST_CASE("layers have PyTorch's parameter names, order and shapes") {
  CHECK(layout_of(nn::Embedding(5, 2)) == "weight[5, 2]");
  CHECK(layout_of(nn::ConvTranspose(4, 6, {3}, {.groups = 2})) == "weight[4, 3, 3] bias[6]");
  CHECK(layout_of(nn::GroupNorm(2, 4)) == "weight[4] bias[4]");
  CHECK(layout_of(nn::RmsNorm({2, 3})) == "weight[2, 3]");
  CHECK(layout_of(nn::LayerNorm(3, {.bias = false})) == "weight[3]");
  CHECK(layout_of(nn::LayerNorm(3, {.affine = false})).empty());
  CHECK(layout_of(nn::Lstm(3, 2)) ==
        "weight_ih_l0[8, 3] weight_hh_l0[8, 2] bias_ih_l0[8] bias_hh_l0[8]");
  CHECK(layout_of(nn::Gru(3, 2, {.layers = 2, .bias = false, .bidirectional = true})) ==
        "weight_ih_l0[6, 3] weight_hh_l0[6, 2] weight_ih_l0_reverse[6, 3] "
        "weight_hh_l0_reverse[6, 2] weight_ih_l1[6, 4] weight_hh_l1[6, 2] "
        "weight_ih_l1_reverse[6, 4] weight_hh_l1_reverse[6, 2]");
  CHECK(layout_of(nn::GruCell(3, 2)) == "weight_ih[6, 3] weight_hh[6, 2] bias_ih[6] bias_hh[6]");
  CHECK(layout_of(nn::MultiheadAttention(4, 2, {.key_features = 3})) ==
        "q_proj_weight[4, 4] k_proj_weight[4, 3] v_proj_weight[4, 4] in_proj_bias[12] "
        "out_proj.weight[4, 4] out_proj.bias[4]");
  CHECK(layout_of(nn::TransformerEncoderLayer(4, 2, {.feedforward = 5, .bias = false})) ==
        "self_attn.in_proj_weight[12, 4] self_attn.out_proj.weight[4, 4] linear1.weight[5, 4] "
        "linear2.weight[4, 5] norm1.weight[4] norm2.weight[4]");
}

TEST_CASE("layers and initialisers draw PyTorch's distributions") {
  CHECK(deviates_by(nn::Embedding(100, 50).weight, 1));
  CHECK(spans(nn::ConvTranspose(100, 8, {2, 2}, {.groups = 2}).weight, 0.25));
  CHECK(spans(nn::Lstm(7, 100).weights[0].bias_hh, 0.1));
  CHECK(spans(nn::GruCell(7, 100).weights.weight_ih, 0.1));
  const nn::MultiheadAttention attention(24, 2);
  CHECK(spans(attention.in_proj_weight, 0.25));
  CHECK(spans(attention.out_proj.weight, 1 / std::sqrt(24)));
  CHECK(!any(concat({attention.in_proj_bias, attention.out_proj.bias})).item<bool>());

  const Tensor weight = empty({100, 25, 2}, {.device = device(), .requires_grad = true});
  nn::xavier_normal(weight, 2);
  CHECK(deviates_by(weight, 2 / std::sqrt(125)));
  nn::kaiming_normal(weight, {.fan_out = true});
  CHECK(deviates_by(weight, 0.1));
  nn::kaiming_uniform(weight, {.slope = std::sqrt(2)});
  CHECK(spans(weight, 0.2));
}

TEST_CASE("an embedding has row-sparse gradients if asked, and none for its padding") {
  const bool is_sparse = GENERATE(false, true);
  const auto table = exact(nn::Embedding(4, 2, {.padding_index = -1, .sparse_grad = is_sparse}));
  const Tensor rows = table(values({1, 3, 1, 0}, {2, 2}, DType::int32));
  CHECK_THAT(select(rows, 1, 0), equals(stack(Tensors(2, select(table.weight, 0, 1)))));
  CHECK_THAT(select(table.weight, 0, 3), equals(values({0, 0})));
  backward(sum(rows));
  CHECK(table.weight.has_sparse_grad() == is_sparse);
  CHECK_THAT(table.weight.grad(), equals(values({1, 1, 2, 2, 0, 0, 0, 0}, {4, 2})));
}

TEST_CASE("the layers of an image model are their ops") {
  const auto net = exact(nn::Sequential{
      nn::ConvTranspose(2, 4, {3, 2}, {.stride = 2, .padding = 1, .output_padding = 1}),
      nn::GroupNorm(2, 4, {.eps = 0.5}), nn::MaxPool({.kernel = 2, .stride = 1}),
      nn::Upsample({1, 2}, {.mode = Interpolation::linear}), nn::AvgPool({.kernel = 2}),
      nn::AdaptiveMaxPool(2), nn::AdaptiveAvgPool({1, 2}), nn::Flatten(),
      nn::RmsNorm(8, {.eps = 0.25})});
  const auto& first = net.at<nn::ConvTranspose>(0);
  const Tensor x = normal({3, 2, 4, 3});
  Tensor y =
      conv_transpose(x, first.weight, first.bias, {.stride = 2, .padding = 1, .output_padding = 1});
  y = max_pool(group_norm(y, 2, {}, {}, {.eps = 0.5}), {.kernel = 2, .stride = 1});
  y = avg_pool(resize(y, {7, 8}, {.mode = Interpolation::linear}), {.kernel = 2});
  y = adaptive_avg_pool(adaptive_max_pool(y, 2), {1, 2});
  CHECK_THAT(net(x), close_to(rms_norm(flatten(y, 1), {}, {.eps = 0.25}), 1e-12));
}

TEST_CASE("a stacked, two-way LSTM treats each sequence of a batch as if alone") {
  const auto net = exact(nn::Lstm(3, 2, {.layers = 2, .batch_first = true, .bidirectional = true}));
  const Tensor x = normal({2, 4, 3});
  const Tensor first_cell = normal({4, 2, 2});
  const LstmResult all = net(x, {.cell = first_cell, .lengths = values({2, 4}, DType::int64)});
  const auto same = [](const Tensor& found, const Tensor& expected) {
    CHECK_THAT(found, close_to(expected, 1e-12));
  };
  Tensor y = slice(slice(x, 0, 0, 1), 1, 0, 2);
  for (const int layer : {0, 1}) {
    Tensors outputs;
    for (const int i : {2 * layer, 2 * layer + 1}) {
      const Tensor cell = slice(select(first_cell, 0, i), 0, 0, 1);
      const auto turned = [&](const Tensor& steps) { return i % 2 == 1 ? flip(steps, 1) : steps; };
      const LstmResult alone = lstm(turned(y), net.weights[i], {.cell = cell, .batch_first = true});
      same(slice(select(all.hidden, 0, i), 0, 0, 1), alone.hidden);
      same(slice(select(all.cell, 0, i), 0, 0, 1), alone.cell);
      outputs.push_back(turned(alone.output));
    }
    y = concat(outputs, -1);
  }
  same(slice(all.output, 0, 0, 1), pad(y, {0, 0}, {2, 0}));
}

TEST_CASE("cells take the steps that whole layers take") {
  const Tensor x = normal({5, 2, 3});
  auto whole_lstm = exact(nn::Lstm(3, 4));
  auto whole_gru = exact(nn::Gru(3, 4));
  nn::LstmCell lstm_cell(3, 4);
  nn::GruCell gru_cell(3, 4);
  lstm_cell.weights = whole_lstm.weights[0];
  gru_cell.weights = whole_gru.weights[0];
  nn::LstmState state;
  Tensor hidden;
  for (const Tensor& step : unstack(x)) {
    state = lstm_cell(step, state);
    hidden = gru_cell(step, hidden);
  }
  const Tensor stepped = concat({state.cell, hidden});
  const Tensor at_once = flatten(concat({whole_lstm(x).cell, whole_gru(x).hidden}), 0, 1);
  CHECK_THAT(stepped, close_to(at_once, 1e-12));
  const Tensors weights = {lstm_cell.weights.weight_hh, gru_cell.weights.weight_hh};
  const Tensors found = grad(sum(stepped), weights);
  const Tensors expected = grad(sum(at_once), weights);
  for (const int i : {0, 1}) CHECK_THAT(found[i], close_to(expected[i], 1e-12));
}

TEST_CASE("dropout acts between recurrent layers, and only in training") {
  auto net = exact(nn::Gru(3, 4, {.layers = 2, .dropout = 1}));
  const Tensor x = normal({2, 2, 3});
  CHECK_THAT(net(x).output, equals(gru(normal({2, 2, 4}) * 0, net.weights[1]).output));
  net.eval();
  CHECK_THAT(net(x).output, equals(gru(gru(x, net.weights[0]).output, net.weights[1]).output));
}

TEST_CASE("multi-head attention attends head by head") {
  const auto attention = exact(nn::MultiheadAttention(6, 2, {.batch_first = true}));
  assign(detach(attention.in_proj_bias), normal({18}));
  const Tensor x = normal({2, 3, 6});
  const Tensor bias = normal({4, 3, 3});
  const Tensors parts =
      split(linear(x, attention.in_proj_weight, attention.in_proj_bias), Shape::filled(6, 3), -1);
  Tensors weights;
  Tensors heads;
  for (const int head : {0, 1}) {
    const Tensor scores = matmul(parts[head], transpose(parts[2 + head])) / std::sqrt(3);
    weights.push_back(softmax(scores + slice(bias, 0, head, 4, 2)));
    heads.push_back(matmul(weights.back(), parts[4 + head]));
  }
  const Tensor expected = attention.out_proj(concat(heads, -1));
  CHECK_THAT(attention(x, {.attn_mask = bias}), close_to(expected, 1e-12));
  const auto found = attention.with_weights(x, clone(x), clone(x), {.attn_mask = bias});
  CHECK_THAT(found.output, close_to(expected, 1e-12));
  CHECK_THAT(found.weights, close_to(stack(weights, 1), 1e-12));
}

TEST_CASE("attention's masks hide keys, and hiding all of them gives no NaN") {
  const auto attention = exact(nn::MultiheadAttention(4, 2, {.value_features = 3}));
  const Tensor query = normal({3, 2, 4});
  const Tensor key = normal({3, 2, 4});
  const Tensor value = normal({3, 2, 3});
  const Tensor later = flags({0, 1, 1, 0, 0, 1, 0, 0, 0}, {3, 3});
  CHECK_THAT(attention(query, key, value, {.causal = true}),
             close_to(attention(query, key, value, {.attn_mask = later}), 1e-12));

  const Tensor y =
      attention(query, key, value, {.key_padding_mask = flags({0, 0, 1, 1, 1, 1}, {2, 3})});
  const Tensor shorter = attention(query, slice(key, 0, 0, 2), slice(value, 0, 0, 2));
  CHECK_THAT(select(y, 1, 0), close_to(select(shorter, 1, 0), 1e-12));
  CHECK(!any(select(y, 1, 1)).item<bool>());
  for (const Tensor& g : grad(sum(y), attention.parameters())) CHECK(all(isfinite(g)).item<bool>());
}

TEST_CASE("transformer layers put their norms before or after each branch") {
  const Tensor x = normal({3, 2, 4});
  const Tensor memory = normal({5, 2, 4});
  auto encoder = exact(nn::TransformerEncoderLayer(4, 2, {.feedforward = 6}));
  const Tensor noisy = encoder(x);
  encoder.eval();
  Tensor y = layer_norm(x + encoder.self_attn(x));
  y = layer_norm(y + encoder.linear2(relu(encoder.linear1(y))));
  CHECK_THAT(encoder(x), close_to(y, 1e-12));
  CHECK_THAT(noisy, !close_to(y));

  const auto decoder = exact(nn::TransformerDecoderLayer(
      4, 2, {.feedforward = 6, .dropout = 0, .activation = gelu, .norm_first = true}));
  y = x + decoder.self_attn(layer_norm(x), {.causal = true});
  y = y + decoder.multihead_attn(layer_norm(y), memory, memory);
  y = y + decoder.linear2(gelu(decoder.linear1(layer_norm(y))));
  const auto decode = [&] { return decoder(x, memory, {.causal = true}); };
  CHECK_THAT(decode(), close_to(y, 1e-12));
  CHECK_THAT(
      gradcheck(decode, {decoder.self_attn.in_proj_weight, decoder.norm2.weight}, {.fast = true}),
      testing::passes());
}

TEST_CASE("a batch that is recomputed counts once") {
  const auto norm = exact(nn::BatchNorm(3));
  backward(sum(square(recompute(norm, normal({4, 3})))));
  CHECK(norm.weight.has_grad());
  CHECK(norm.num_batches_tracked.item<std::int64_t>() == 1);
}

TEST_CASE("anomaly mode names a layer's op, and passes over masks and padding") {
  const auto net = exact(nn::Lstm(1, 2));
  const auto attention = exact(nn::MultiheadAttention(2, 1));
  const Tensor x = values({1, nan}, {2, 1, 1});
  const AnomalyMode watching;
  CHECK_THROWS_WITH(net(x), mentions({"lstm"}));
  const Tensor y = net(x, {.lengths = tensor<int>({1})}).output;
  CHECK_NOTHROW(backward(sum(attention(y, {.key_padding_mask = flags({1, 1}, {1, 2})}))));
}

struct Tagger : nn::Module {
  nn::Embedding words{1000, 8};
  std::vector<nn::Gru> blocks = {nn::Gru(8, 8), nn::Gru(8, 4, {.bidirectional = true})};
  nn::Sequential head{nn::Dropout(0.25), relu, nn::Linear(8, 1000)};

  Tagger() { head.at<nn::Linear>(2).weight = words.weight; }
  void list(nn::Members& members) override {
    members.child("words", words);
    members.children("blocks", blocks);
    members.child("head", head);
  }
  Tensor operator()(const Tensor& x) const {
    return head(blocks[1](blocks[0](words(x)).output).output);
  }
};

TEST_CASE("a module prints as a tree, and counts a shared parameter once") {
  Tagger tagger;
  tagger.freeze("blocks.0");
  std::ostringstream text;
  text << tagger << '\n';
  CHECK(text.str() == R"(Tagger                                9,768  432 frozen
  words: Embedding(1000, 8)           8,000
  blocks.0: Gru(8, 8)                   432  frozen
  blocks.1: Gru(8, 4, bidirectional)    336
  head: Sequential                    9,000
    0: Dropout(0.25)
    2: Linear(8, 1000)                9,000
)");
  CHECK(to_string(nn::Conv(4, 2, {3}, {.stride = 2, .groups = 2})) ==
        "Conv(4, 2, [3], stride [2], 2 groups)  14");
}

TEST_CASE("a frozen part stays as it is while the rest trains") {
  auto tagger = exact(Tagger());
  optim::Sgd sgd(tagger.parameters(), {.learning_rate = 1});
  const auto changed_by_a_step = [&] {
    const TensorMap before = tagger.state();
    backward(sum(tagger(values({1, 2, 3}, {3, 1}, DType::int64))));
    sgd.step();
    std::string names;
    for (const auto& [name, tensor] : tagger.state()) {
      if (any(tensor != before.at(name)).item<bool>()) names += name + ' ';
    }
    return names;
  };
  tagger.freeze();
  tagger.unfreeze("head.2.bias");
  CHECK(changed_by_a_step() == "head.2.bias ");
  tagger.unfreeze("words");
  tagger.freeze("head.2.bias");
  CHECK(changed_by_a_step() == "head.2.weight words.weight ");
  tagger.unfreeze("blocks");
  CHECK(tagger.parameter_count().frozen == 1000);
  CHECK_THROWS_WITH(tagger.freeze("block"), mentions({"freeze", "'block'"}));
}

TEST_CASE("layers name what is wrong with their sizes and inputs") {
  CHECK_THROWS_WITH(nn::Embedding(3, 2, {.padding_index = 3}), mentions({"padding_index is 3"}));
  CHECK_THROWS_WITH(nn::Embedding(3, 2)(tensor<int>({3})), mentions({"index 3", "[0, 3)"}));
  CHECK_THROWS_WITH(nn::GroupNorm(3, 4), mentions({"GroupNorm", "3", "4 channels"}));
  CHECK_THROWS_WITH(nn::RmsNorm(3, {.affine = false})(ones({2})), mentions({"end in [3]"}));
  CHECK_THROWS_WITH(nn::Upsample(0)(ones({1, 1, 2})), mentions({"Upsample", "factor"}));
  CHECK_THROWS_WITH(nn::Lstm(2, 0), mentions({"Lstm", "units is 0"}));
  CHECK_THROWS_WITH(nn::Gru(2, 2, {.layers = 0}), mentions({"Gru", "layers is 0"}));
  const Tensor x = ones({3, 2, 4});
  CHECK_THROWS_WITH(nn::Gru(4, 2)(x, {.hidden = ones({2, 2})}), mentions({"[1, batch, units]"}));
  CHECK_THROWS_WITH(nn::LstmCell(4, 2)(x), mentions({"LstmCell", "[batch, features]"}));
  CHECK_THROWS_WITH(nn::MultiheadAttention(5, 2), mentions({"5 features", "2 heads"}));
  const nn::MultiheadAttention attention(4, 2);
  CHECK_THROWS_WITH(attention(ones({3, 4})), mentions({"[3, 4]", "[length, batch, 4]"}));
  CHECK_THROWS_WITH(attention(x, x, ones({2, 2, 4})), mentions({"as many values as keys"}));
  CHECK_THROWS_WITH(attention(x, {.key_padding_mask = ones({3, 2})}), mentions({"[2, 3]"}));
  CHECK_THROWS_WITH(attention(x, {.attn_mask = ones({2, 3, 3})}), mentions({"[4, 3, 3]"}));
  CHECK_THROWS_WITH(nn::xavier_uniform(ones({3})), mentions({"xavier_uniform", "two axes"}));
}

TEST_CASE("NaN in padded keys reaches neither attention's output nor its parameters") {
  nn::MultiheadAttention attention(4, 2);
  attention.cast_to(DType::float64);
  attention.move_to(device());
  const Tensor is_padding = values({0, 0, 1}, {1, 3}, DType::boolean);
  const Tensor query = normal({2, 1, 4});
  const Tensor memory = normal({3, 1, 4});
  const auto results = [&](double filler) {
    const Tensor padded = where(reshape(is_padding, {3, 1, 1}), filler, memory);
    const Tensor y = attention(query, padded, padded, {.key_padding_mask = is_padding});
    Tensors all = grad(sum(y * y), attention.parameters());
    all.push_back(detach(y));
    for (Tensor& x : all) x = flatten(x);
    return concat(all);
  };
  CHECK_THAT(results(nan), close_to(results(1), 1e-14));
}

}  // namespace
}  // namespace spool::test
