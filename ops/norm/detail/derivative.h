#pragma once

#include <cstdint>

#include <spool/autograd/record.h>
#include <spool/core/layout.h>

namespace spool::detail {

/// The rule of every normalisation. The node's inputs are x, the weight and the bias, and it
/// saves x, the weight and the statistics.
struct NormDerivative {
  enum class Over : std::uint8_t {
    batch,    ///< The outer and inner axes of `split`.
    nothing,  ///< The statistics of each channel were given.
    layer,    ///< The middle axis.
  };

  /// x around the axis along which the weight lies.
  AxisSplit split;
  Over over;
  double eps;
  /// If false, the mean is taken as zero.
  bool centers = true;

  void operator()(Backward& tape) const;
};

}  // namespace spool::detail
