#include <spool/train/distributed/replicas.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/core/wrap.h>

namespace spool::detail {
namespace {

constexpr std::int64_t sample_size = 16;
/// Two units in the last place of a bfloat16. Unlike processors may round an update differently.
constexpr double tolerance = 1.0 / 64;

/// Evenly spaced elements, padded with zeros.
std::vector<double> sample_of(const Tensor& parameter) {
  const Tensor reals = as_reals(packed(parameter));
  const std::int64_t count = std::min(reals.numel(), sample_size);
  std::vector<double> sample;
  if (count > 0) sample = view(reals, {count}, {reals.numel() / count}).to_vector<double>();
  sample.resize(sample_size);
  return sample;
}

}  // namespace

void check_replicas(Group& group, std::span<const nn::NamedTensor> parameters) {
  if (group.size == 1 || parameters.empty()) return;
  std::vector<double> highest;
  for (const nn::NamedTensor& parameter : parameters) {
    for (const double value : sample_of(parameter.tensor)) {
      highest.push_back(std::isfinite(value) ? value : 0);
    }
  }
  std::vector<double> lowest = highest;
  group.host().all_reduce(wrap(highest.data(), {highest.size()}), distributed::Reduce::max);
  group.host().all_reduce(wrap(lowest.data(), {lowest.size()}), distributed::Reduce::min);

  for (std::size_t i = 0; i < parameters.size(); ++i) {
    double spread = 0;
    double magnitude = 0;
    for (std::size_t at = i * sample_size; at < (i + 1) * sample_size; ++at) {
      spread = std::max(spread, highest[at] - lowest[at]);
      magnitude = std::max({magnitude, highest[at], -lowest[at]});
    }
    if (spread <= tolerance * magnitude) continue;
    fail<Error>(
        "DataParallel::backward: the ranks' copies of '{}' differ, by {:g}; every rank must load "
        "the same checkpoint and take the same steps, or call world.broadcast(module) afterwards",
        parameters[i].name, spread);
  }
}

}  // namespace spool::detail
