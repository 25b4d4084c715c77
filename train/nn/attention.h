// Multi-head attention.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <spool/core/options.h>
#include <spool/train/nn/layers.h>

namespace spool::nn {

struct MultiheadAttentionOptions {
  ByName by_name = ByName();
  /// In training mode, on the attention weights.
  double dropout = 0;
  bool bias = true;
  /// The last size of the keys and of the values. Unset means that of the queries.
  std::optional<std::int64_t> key_features = std::nullopt;
  std::optional<std::int64_t> value_features = std::nullopt;
  /// The inputs and the output are [B, length, ...].
  bool batch_first = false;
};

/// PyTorch's masks, for L queries and S keys. A boolean one is true where attention is forbidden,
/// and a floating one is added to the scores. Any may be combined.
struct AttentionMasks {
  ByName by_name = ByName();
  Tensor key_padding_mask = Tensor();  ///< [B, S]
  /// [L, S], [B * heads, L, S], or of rank 4 and broadcasting to [B, heads, L, S].
  Tensor attn_mask = Tensor();
  /// Query i attends only to the keys up to i. It needs no attn_mask beside it.
  bool causal = false;
};

struct AttentionResult {
  Tensor output;
  Tensor weights;  ///< [B, heads, L, S]
};

/// Queries [L, B, features] attend to keys and values [S, B, ...], and give [L, B, features]. A
/// head of a query that may attend to nothing gives zeros, never NaN.
class MultiheadAttention : public Module {
 public:
  MultiheadAttention(std::int64_t features, std::int64_t heads,
                     const MultiheadAttentionOptions& options = {});
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                    const AttentionMasks& masks = {}) const;
  /// Self-attention.
  Tensor operator()(const Tensor& x, const AttentionMasks& masks = {}) const {
    return (*this)(x, x, x, masks);
  }
  AttentionResult with_weights(const Tensor& query, const Tensor& key, const Tensor& value,
                               const AttentionMasks& masks = {}) const;
  void list(Members& members) override;
  std::string settings() const override;

  /// [3 * features, features]: the projections of the queries, keys and values, as xavier_uniform
  /// draws them. If their sizes differ, the next three take its place.
  Tensor in_proj_weight;
  Tensor q_proj_weight;
  Tensor k_proj_weight;
  Tensor v_proj_weight;
  Tensor in_proj_bias;  ///< [3 * features], zeros at the start, as is the bias of out_proj.
  Linear out_proj;

 private:
  struct Heads;
  Heads project(const Tensor& query, const Tensor& key, const Tensor& value,
                const Tensor& padding_mask) const;
  Tensor join(const Tensor& heads) const;

  std::int64_t heads_;
  double dropout_;
  bool batch_first_;
};

}  // namespace spool::nn
