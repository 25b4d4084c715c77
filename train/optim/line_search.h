#pragma once

#include <cstdint>

#include <spool/core/function_ref.h>
#include <spool/core/tensor.h>

namespace spool::detail {

/// The objective at some distance along a line.
struct Probe {
  double distance;
  double loss;
  double slope;  ///< Along the line.
  Tensor gradient;
};

struct SearchLimits {
  std::int64_t probes;  ///< How many may follow the first.
  double resolution;    ///< An interval shorter than this is not divided.
};

/// A point that meets the strong Wolfe conditions or, once a limit is reached, the best end of the
/// last interval, which may be `start`. `start` is at distance 0 and has a negative slope. A loss
/// that is not finite counts as too far. This is Nocedal and Wright's Algorithms 3.5 and 3.6 with
/// the constants and safeguards that PyTorch uses, so that the two take the same steps.
Probe strong_wolfe_search(FunctionRef<Probe(double)> probe_at, const Probe& start, double guess,
                          const SearchLimits& limits);

}  // namespace spool::detail
