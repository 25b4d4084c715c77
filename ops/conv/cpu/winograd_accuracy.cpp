#include <spool/ops/conv/cpu/winograd_accuracy.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/parts.h>
#include <spool/core/function_ref.h>
#include <spool/core/layout.h>

namespace spool::detail::cpu::winograd {
namespace {

using std::int64_t;

constexpr int64_t taps = 9;

/// Statistics of the weights that write each of a few channels.
class Profile {
 public:
  static constexpr int64_t most_filters = 64;

  Profile(const Tensor& weight, int64_t first)
      : filters_(std::min(most_filters, weight.size(2) - first)) {
    std::ranges::fill(smallest_, INFINITY);
    const int64_t pitch = weight.size(2);
    const float* row = weight.data<float>() + first;
    for (int64_t c = 0, channels = weight.size(0); c < channels; ++c, row += taps * pitch) {
#pragma omp simd
      for (int64_t f = 0; f < filters_; ++f) {
        float lowest = lowest_[f];
        float highest = highest_[f];
        float smallest = smallest_[f];
#pragma GCC unroll 9
        for (int64_t tap = 0; tap < taps; ++tap) {
          const float value = row[tap * pitch + f];
          const float magnitude = std::abs(value);
          lowest = value < lowest ? value : lowest;
          highest = value > highest ? value : highest;
          smallest = magnitude < smallest ? magnitude : smallest;
          masses_[tap][f] += magnitude;
        }
        lowest_[f] = lowest;
        highest_[f] = highest;
        smallest_[f] = smallest;
      }
    }
  }

  /// Whether no position of the window is masked, or nearly so, in any filter.
  bool is_balanced() const {
    constexpr float most_imbalance = 64;
    for (int64_t f = 0; f < filters_; ++f) {
      float least = INFINITY;
      float most = 0;
      for (const auto& masses : masses_) {
        least = std::min(least, masses[f]);
        most = std::max(most, masses[f]);
      }
      if (most > most_imbalance * least) return false;
    }
    return true;
  }

  /// Whether each filter is all zeros, or has both signs and no negligible tap.
  bool is_dense_and_signed() const {
    // Low enough that one of millions of random weights seldom falls below it.
    constexpr float negligible = 0x1p-28F;
    for (int64_t f = 0; f < filters_; ++f) {
      const float largest = std::max(highest_[f], -lowest_[f]);
      if (largest == 0) continue;
      if (lowest_[f] == 0 || highest_[f] == 0 || smallest_[f] <= negligible * largest) return false;
    }
    return true;
  }

 private:
  int64_t filters_;
  float lowest_[most_filters] = {};        ///< At most 0.
  float highest_[most_filters] = {};       ///< At least 0.
  float smallest_[most_filters] = {};      ///< In magnitude.
  float masses_[taps][most_filters] = {};  ///< Sums of magnitudes.
};

bool all_profiles(const Tensor& weight, FunctionRef<bool(const Profile&)> holds) {
  constexpr int64_t unit = Profile::most_filters;
  std::atomic<bool> all = true;
  parallel_for_each(ceil_div(weight.size(2), unit), unit * taps * weight.size(0) / 4,
                    [&](int64_t i) {
                      if (!holds(Profile(weight, i * unit))) all = false;
                    });
  return all;
}

/// The positions in `weight` of taps so small that Winograd's rounding error may dominate them.
std::vector<int64_t> find_small_taps(const Tensor& weight) {
  constexpr float small = 0x1p-15F;
  const float* const data = weight.data<float>();
  const int64_t filters = weight.size(2);
  const int64_t parts = threads_for(weight.numel());
  std::vector<std::vector<int64_t>> by_part(parts);
  for_each_part(parts, weight.size(0), [&](int64_t part, int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      const int64_t stop = (c + 1) * taps * filters;
      for (int64_t f = 0; f < filters; ++f) {
        const int64_t first = c * taps * filters + f;
        float largest = 0;
        for (int64_t at = first; at < stop; at += filters) {
          largest = std::max(largest, std::abs(data[at]));
        }
        for (int64_t at = first; at < stop; at += filters) {
          if (std::abs(data[at]) < small * largest) by_part[part].push_back(at);
        }
      }
    }
  });
  std::vector<int64_t> found;
  for (const std::vector<int64_t>& own : by_part) found.insert(found.end(), own.begin(), own.end());
  return found;
}

/// One element of the weight's gradient.
double sum_directly(const Correlation& job, int64_t position) {
  const auto& [depth, height, width] = job.window.axes;
  const int64_t channels = job.weight.size(0);
  const int64_t filters = job.weight.size(2);
  const int64_t tap = position / filters % taps;
  const int64_t down = tap / width.kernel - height.before;
  const int64_t across = tap % width.kernel - width.before;
  const float* const x = job.input.data<float>() + position / (taps * filters);
  const float* const y = job.output.data<float>() + position % filters;
  const int64_t bottom = std::min(height.output, height.input - down);
  const int64_t right = std::min(width.output, width.input - across);
  double total = 0;
  for (int64_t image = 0; image < job.window.batch; ++image) {
    for (int64_t i = std::max<int64_t>(-down, 0); i < bottom; ++i) {
      const int64_t x_row = (image * height.input + i + down) * width.input + across;
      const int64_t y_row = (image * height.output + i) * width.output;
      for (int64_t j = std::max<int64_t>(-across, 0); j < right; ++j) {
        total += double{x[(x_row + j) * channels]} * y[(y_row + j) * filters];
      }
    }
  }
  return total;
}

}  // namespace

bool is_safe_to_transform(const Tensor& weight) {
  return all_profiles(weight, [](const Profile& profile) {
    return profile.is_dense_and_signed() && profile.is_balanced();
  });
}

bool repair_small_taps(const Correlation& job) {
  if (!all_profiles(job.weight, [](const Profile& profile) { return profile.is_balanced(); })) {
    return false;
  }
  const std::vector<int64_t> small = find_small_taps(job.weight);
  // A sum by itself takes about this many times as long as one in a matrix product.
  constexpr int64_t slowdown = 256;
  if (std::ssize(small) > job.weight.numel() / slowdown) return false;
  const int64_t cells = job.output.numel() / job.weight.size(2);
  parallel_for_each(std::ssize(small), 4 * cells, [&](int64_t i) {
    job.weight.data<float>()[small[i]] = static_cast<float>(sum_directly(job, small[i]));
  });
  return true;
}

}  // namespace spool::detail::cpu::winograd
