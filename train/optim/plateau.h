#pragma once

#include <cstdint>

#include <spool/train/optim/optim.h>

namespace spool::optim {

struct PlateauOptions {
  ByName by_name = ByName();
  /// What a cut multiplies the rates by.
  double factor = 0.1;
  /// How many reports in a row may fail to improve. The next such report brings a cut.
  std::int64_t patience = 10;
  /// An improvement must beat the best report by this share of its magnitude.
  double threshold = 1e-4;
  /// How many reports after a cut do not count towards the patience.
  std::int64_t cooldown = 0;
  /// No cut goes below this.
  double min_rate = 0;
  /// Whether higher is better, as for an accuracy.
  bool maximize = false;
};

/// Cuts the rate of each of an optimiser's groups when a metric stops improving, as PyTorch's
/// ReduceLROnPlateau does. A cut fixes the group's rate, which ends its schedule. The optimiser
/// must outlive this, `step` throws if it has been moved, and a checkpoint needs both.
class ReduceOnPlateau {
 public:
  explicit ReduceOnPlateau(Optimizer& optimizer, const PlateauOptions& options = {});

  /// Reports the metric, usually once an epoch. NaN is never an improvement.
  void step(double metric);

  /// "best", "stalls" and "cooldown".
  TensorMap state() const;
  /// If it throws, nothing has changed.
  SkippedState load_state(const TensorMap& state, const LoadStateOptions& options = {});

 private:
  Optimizer* optimizer_;
  PlateauOptions options_;
  double best_;
  std::int64_t stalls_ = 0;
  std::int64_t cooldown_ = 0;
};

}  // namespace spool::optim
