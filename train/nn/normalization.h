// Layers that normalise.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <spool/core/options.h>
#include <spool/ops/common/window.h>
#include <spool/train/nn/module.h>

namespace spool::nn {

struct BatchNormOptions {
  ByName by_name = ByName();
  /// The share of each batch in the running statistics.
  double momentum = 0.1;
  double eps = 1e-5;
  Layout layout = Layout::channels_first;
  /// Whether there are a weight and a bias.
  bool affine = true;
};

/// Normalises each channel of an input of rank 2 to 5: in training mode by the batch's statistics,
/// which update the running ones, and otherwise by the running ones. Those are at least float32.
class BatchNorm : public Module {
 public:
  explicit BatchNorm(std::int64_t channels, const BatchNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  void list(Members& members) override;
  std::string settings() const override;

  Tensor weight;               ///< [channels], ones at the start.
  Tensor bias;                 ///< [channels], zeros.
  Tensor running_mean;         ///< [channels], zeros.
  Tensor running_var;          ///< [channels], ones.
  Tensor num_batches_tracked;  ///< An int64 scalar.

 private:
  BatchNormOptions options_;
};

struct LayerNormOptions {
  ByName by_name = ByName();
  double eps = 1e-5;
  /// Whether there is a weight, and with that whether there is a bias.
  bool affine = true;
  bool bias = true;
};

/// Normalises over the last axes of the input, which have the sizes `shape`.
class LayerNorm : public Module {
 public:
  explicit LayerNorm(const Ints& shape, const LayerNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  void list(Members& members) override;
  std::string settings() const override;

  Tensor weight;  ///< Ones at the start.
  Tensor bias;    ///< Zeros.

 private:
  Shape shape_;
  double eps_;
};

struct RmsNormOptions {
  ByName by_name = ByName();
  /// Unset means the machine epsilon, as in `rms_norm`.
  std::optional<double> eps = std::nullopt;
  bool affine = true;
};

/// Divides by the root mean square over the last axes of the input, which have the sizes `shape`.
class RmsNorm : public Module {
 public:
  explicit RmsNorm(const Ints& shape, const RmsNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  void list(Members& members) override;
  std::string settings() const override;

  Tensor weight;  ///< Ones at the start.

 private:
  Shape shape_;
  std::optional<double> eps_;
};

struct GroupNormOptions {
  ByName by_name = ByName();
  double eps = 1e-5;
  Layout layout = Layout::channels_first;
  bool affine = true;
};

/// Normalises each of `groups` runs of channels in each sample.
class GroupNorm : public Module {
 public:
  GroupNorm(std::int64_t groups, std::int64_t channels, const GroupNormOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  void list(Members& members) override;
  std::string settings() const override;

  Tensor weight;  ///< [channels], ones at the start.
  Tensor bias;    ///< [channels], zeros.

 private:
  std::int64_t groups_;
  std::int64_t channels_;
  GroupNormOptions options_;
};

}  // namespace spool::nn
