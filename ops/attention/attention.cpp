#include <spool/ops/attention/attention.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include <spool/autograd/convert.h>
#include <spool/core/check.h>
#include <spool/core/check_number.h>
#include <spool/core/create.h>
#include <spool/core/factory.h>
#include <spool/core/op_scope.h>
#include <spool/ops/elementwise/activation.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/loss/loss.h>
#include <spool/ops/matmul/matmul.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;

constexpr double hidden = -std::numeric_limits<double>::infinity();

Shape batch_of(const Tensor& x) { return x.shape().sub(0, x.rank() - 2); }

Shape shape_of_scores(const char* op, const Tensor& query, const Tensor& key) {
  check_floating(op, "the query", query);
  check_same_type(op, "the key", key, "the query", query);
  if (query.rank() < 2 || key.rank() < 2 || query.size(-1) != key.size(-1)) {
    fail(
        "{}: the query has shape {} and the key has {}, but they must be [..., L, E] and [..., S, "
        "E]",
        op, query.shape(), key.shape());
  }
  Shape shape = broadcast_shapes(op, batch_of(query), batch_of(key));
  shape.push_back(query.size(-2));
  shape.push_back(key.size(-2));
  return shape;
}

void check_options(const char* op, const Tensor& query, const Shape& scores,
                   const AttentionOptions& options) {
  const auto check_mask = [&](const char* name, const Tensor& mask) {
    check_same_device(op, name, mask, "the query", query);
    if (!broadcasts_to(mask.shape(), scores)) {
      fail("{}: {} has shape {}, and must broadcast to that of the scores, {}", op, name,
           mask.shape(), scores);
    }
  };
  if (options.allowed.defined()) {
    check_mask("`allowed`", options.allowed);
    if (options.allowed.dtype() != DType::boolean) {
      fail("{}: `allowed` has dtype {}, but must be boolean; numbers to add go in `bias`", op,
           options.allowed.dtype());
    }
  }
  if (options.bias.defined()) {
    check_mask("the bias", options.bias);
    check_floating(op, "the bias", options.bias);
  }
  check_fraction(op, "dropout", options.dropout);
}

/// All the masks as one term for the scores, and no larger than they are. Unset if there are none.
Tensor joint_bias(const Tensor& scores, const AttentionOptions& options) {
  Tensor bias = options.bias.defined() ? astype(options.bias, scores.dtype()) : Tensor();
  const auto allow = [&](const Tensor& allowed) {
    bias = where(allowed, bias.defined() ? bias : zeros({1}, like(scores, {})), hidden);
  };
  if (options.allowed.defined()) allow(options.allowed);
  if (options.causal) {
    const TensorOptions beside{.device = scores.device()};
    allow(arange(scores.size(-1), beside) <= unsqueeze(arange(scores.size(-2), beside), 1));
  }
  return bias.defined() && bias.rank() == 0 ? unsqueeze(bias, 0) : bias;
}

struct Weights {
  /// Its rows for the blind queries are finite, but have no meaning.
  Tensor values;
  /// Whether each query may attend to nothing, or unset if there can be no such query.
  Tensor is_blind;

  /// `rows` has one for each query.
  Tensor zero_blind(const Tensor& rows) const {
    return is_blind.defined() ? where(is_blind, 0, rows) : rows;
  }
};

Weights weigh(const char* op, const Tensor& query, const Tensor& key,
              const AttentionOptions& options) {
  check_options(op, query, shape_of_scores(op, query, key), options);
  const double scale =
      options.scale.value_or(1 / std::sqrt(std::max<std::int64_t>(query.size(-1), 1)));
  Tensor scores = matmul(query * scale, key, {.b = Transform::transpose});
  Tensor bias = joint_bias(scores, options);
  Tensor is_blind;
  if (options.allowed.defined() || options.bias.defined()) {
    is_blind = all(bias == hidden, {.axes = -1, .keepdims = true});
    bias = where(is_blind, 0, bias);
  }
  if (bias.defined()) scores = scores + bias;
  return {dropout(softmax(scores), options.dropout, {.training = options.dropout > 0}), is_blind};
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  constexpr const char* op = "scaled_dot_product_attention";
  const OpScope scope(op);
  const Shape scores = shape_of_scores(op, query, key);
  check_same_type(op, "the value", value, "the query", query);
  if (value.rank() < 2 || value.size(-2) != key.size(-2)) {
    fail(
        "{}: the key has shape {} and the value has {}, but they must be [..., S, E] and [..., S, "
        "V]",
        op, key.shape(), value.shape());
  }
  broadcast_shapes(op, scores.sub(0, scores.rank() - 2), batch_of(value));
  const Weights weights = weigh(op, query, key, options);
  return scope.checked(weights.zero_blind(matmul(weights.values, value)), query, key, value,
                       options.bias);
}

Tensor attention_weights(const Tensor& query, const Tensor& key, const AttentionOptions& options) {
  constexpr const char* op = "attention_weights";
  const OpScope scope(op);
  const Weights weights = weigh(op, query, key, options);
  return scope.checked(weights.zero_blind(weights.values), query, key, options.bias);
}

}  // namespace spool
