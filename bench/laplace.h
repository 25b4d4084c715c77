// The rows that fit examples/spatial_counts, beside TMB.
#pragma once

#include <filesystem>
#include <vector>

#include <spool/core/device.h>

#include "result.h"

namespace bench {

struct LaplaceSettings {
  spool::Device device;
  int threads;
  int repeats;
  /// The folder peer/tmb and one in which to compile its model, or nothing.
  std::vector<std::filesystem::path> tmb;
};

std::vector<Job> laplace_rows(const LaplaceSettings& settings);

}  // namespace bench
