// The blocks of a transformer. Each takes [length, B, features] to the same shape.
#pragma once

#include <cstdint>

#include <spool/core/options.h>
#include <spool/ops/elementwise/activation.h>
#include <spool/train/nn/attention.h>
#include <spool/train/nn/normalization.h>

namespace spool::nn {

struct TransformerOptions {
  ByName by_name = ByName();
  /// The width between linear1 and linear2.
  std::int64_t feedforward = 2048;
  /// In training mode, on the attention weights, after the activation, and at each branch's end.
  double dropout = 0.1;
  Tensor (*activation)(const Tensor&) = relu;
  double eps = 1e-5;
  bool batch_first = false;
  /// Pre-norm: normalises the input of each branch instead of the residual sum.
  bool norm_first = false;
  bool bias = true;
};

/// Self-attention and then a feed-forward network, each as a residual branch.
class TransformerEncoderLayer : public Module {
 public:
  TransformerEncoderLayer(std::int64_t features, std::int64_t heads,
                          const TransformerOptions& options = {});
  Tensor operator()(const Tensor& x, const AttentionMasks& masks = {}) const;
  void list(Members& members) override;

  MultiheadAttention self_attn;
  Linear linear1;
  Linear linear2;
  LayerNorm norm1;
  LayerNorm norm2;

 private:
  TransformerOptions options_;
};

/// The same with a cross-attention branch in between, over `memory`, an encoder's output.
class TransformerDecoderLayer : public Module {
 public:
  TransformerDecoderLayer(std::int64_t features, std::int64_t heads,
                          const TransformerOptions& options = {});
  Tensor operator()(const Tensor& x, const Tensor& memory, const AttentionMasks& masks = {},
                    const AttentionMasks& memory_masks = {}) const;
  void list(Members& members) override;

  MultiheadAttention self_attn;
  MultiheadAttention multihead_attn;
  Linear linear1;
  Linear linear2;
  LayerNorm norm1;
  LayerNorm norm2;
  LayerNorm norm3;

 private:
  TransformerOptions options_;
};

}  // namespace spool::nn
