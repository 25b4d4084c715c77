// Initialisers for a weight of rank 2 or more, which write in place and are never recorded. The
// fan-in is the number of elements per index of axis 0, and the fan-out per index of axis 1.
#pragma once

#include <spool/core/options.h>
#include <spool/core/tensor.h>

namespace spool::nn {

/// Glorot initialisation: mean 0, and variance gain^2 * 2 / (fan-in + fan-out).
void xavier_uniform(const Tensor& weight, double gain = 1);
void xavier_normal(const Tensor& weight, double gain = 1);

struct KaimingOptions {
  ByName by_name = ByName();
  /// Of the leaky_relu that follows the layer.
  double slope = 0;
  /// Keeps the variance of the gradients, and not that of the activations.
  bool fan_out = false;
};

/// He initialisation: mean 0, and variance 2 / ((1 + slope^2) * fan).
void kaiming_uniform(const Tensor& weight, const KaimingOptions& options = {});
void kaiming_normal(const Tensor& weight, const KaimingOptions& options = {});

}  // namespace spool::nn
