// Linear maps, table look-up and dropout.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <spool/core/options.h>
#include <spool/ops/common/window.h>
#include <spool/ops/conv/conv.h>
#include <spool/train/nn/module.h>

namespace spool::nn {

struct LinearOptions {
  ByName by_name = ByName();
  bool bias = true;
};

/// [..., inputs] to [..., outputs]. Both tensors start uniform within 1 / sqrt(inputs) of zero.
class Linear : public Module {
 public:
  Linear(std::int64_t inputs, std::int64_t outputs, const LinearOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  void list(Members& members) override;
  std::string settings() const override;

  Tensor weight;  ///< [outputs, inputs]
  Tensor bias;    ///< [outputs]
};

/// The fields before `bias` are those of `conv`.
struct ConvOptions {
  ByName by_name = ByName();
  Ints stride = 1;
  Padding padding = Padding::valid();
  Ints dilation = 1;
  std::int64_t groups = 1;
  Layout layout = Layout::channels_first;
  bool bias = true;
};

/// Convolution over as many spatial axes as `kernel` has sizes: `Conv(1, 32, {3, 3})`. Both tensors
/// start uniform within 1 / sqrt(n) of zero, where n is the number of weights in a filter.
class Conv : public Module {
 public:
  Conv(std::int64_t channels, std::int64_t filters, const Shape& kernel,
       const ConvOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  void list(Members& members) override;
  std::string settings() const override;

  Tensor weight;  ///< [filters, channels / groups, kernel...] in both layouts.
  Tensor bias;    ///< [filters]

 private:
  spool::ConvOptions options_;
};

/// The fields before `bias` are those of `conv_transpose`.
struct ConvTransposeOptions {
  ByName by_name = ByName();
  Ints stride = 1;
  Padding padding = Padding::valid();
  Ints dilation = 1;
  std::int64_t groups = 1;
  Layout layout = Layout::channels_first;
  Ints output_padding = 0;
  bool bias = true;
};

/// Transposed convolution over as many spatial axes as `kernel` has sizes. Both tensors start
/// uniform within 1 / sqrt(n) of zero, where n is the number of weights for one input channel.
class ConvTranspose : public Module {
 public:
  ConvTranspose(std::int64_t channels, std::int64_t filters, const Shape& kernel,
                const ConvTransposeOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  void list(Members& members) override;
  std::string settings() const override;

  Tensor weight;  ///< [channels, filters / groups, kernel...] in both layouts.
  Tensor bias;    ///< [filters]

 private:
  spool::ConvTransposeOptions options_;
};

struct EmbeddingOptions {
  ByName by_name = ByName();
  /// A row that starts as zeros and whose gradient is zero. It may count from the end.
  std::optional<std::int64_t> padding_index = std::nullopt;
  /// Gives the weight a RowSparse gradient, whose cost does not grow with the table.
  bool sparse_grad = false;
};

/// Integer indices [...] to their rows of a table, [..., features], which starts normal.
class Embedding : public Module {
 public:
  Embedding(std::int64_t rows, std::int64_t features, const EmbeddingOptions& options = {});
  Tensor operator()(const Tensor& indices) const;
  void list(Members& members) override;
  std::string settings() const override;

  Tensor weight;  ///< [rows, features]

 private:
  EmbeddingOptions options_;
};

/// `dropout` in training mode, and otherwise nothing.
class Dropout : public Module {
 public:
  explicit Dropout(double probability);
  Tensor operator()(const Tensor& x) const;
  void list(Members& /*members*/) override {}
  std::string settings() const override;

 private:
  double probability_;
};

}  // namespace spool::nn
