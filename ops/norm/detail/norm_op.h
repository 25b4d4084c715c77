#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <spool/autograd/op.h>
#include <spool/ops/norm/detail/kernels.h>

namespace spool::detail {

/// The parameters of any normalisation.
struct Normalization {
  enum class Over : std::uint8_t {
    batch,    ///< The outer and inner axes of `split`.
    nothing,  ///< The statistics of each channel are given.
    layer,    ///< The middle axis.
  };

  const char* name;
  /// x around the axis along which the weight lies.
  AxisSplit split;
  Over over;
  double eps;
  /// If false, the mean is taken as zero.
  bool centers = true;
};

/// Gives y and the statistics. The weight and the bias may be unset. Running statistics, if they
/// are set, are updated where those of the batch are used.
struct NormOp : Normalization {
  static constexpr std::size_t by_products = 1;
  using Results = std::array<Tensor, 2>;

  Results forward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const RunningStatistics& running) const;
  static void save(Node& node, const Results& results, const Tensor& x, const Tensor& weight,
                   const Tensor& /*bias*/, const RunningStatistics& /*running*/) {
    node.save(x, weight, results[1]);
  }
  void vjp(Backward& tape) const;
};

}  // namespace spool::detail
