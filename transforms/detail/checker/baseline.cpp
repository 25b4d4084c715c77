#include <array>
#include <deque>
#include <exception>

#include <spool/core/philox.h>
#include <spool/transforms/detail/checker/baseline.h>

namespace spool::detail {
namespace {

/// Most precise first. docs/autograd.md repeats the last two columns.
constexpr Precision precisions[] = {
    {DType::float64, 0x1p-52, 0x1p-1074, 0x1p-26, 1e-6, 0.09},
    {DType::float32, 0x1p-23, 0x1p-149, 0x1p-16, 4e-6, 0.09},
    {DType::float16, 0x1p-10, 0x1p-24, 0x1p-8, 4e-3, 0.09},
    {DType::bfloat16, 0x1p-7, 0x1p-133, 0x1p-6, 3e-2, 0.4},
};

/// For a floating or complex dtype.
constexpr const Precision& precision_of(DType dtype) {
  for (const Precision& precision : precisions) {
    if (precision.dtype == real_dtype(dtype)) return precision;
  }
  return precisions[0];
}

/// How many points the noise is measured at.
constexpr int noise_points = 9;

double median_of(Coordinates values, double otherwise) {
  if (values.empty()) return otherwise;
  const auto middle = values.begin() + values.size() / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

double typical_size(const Coordinates& values) {
  Coordinates magnitudes;
  for (const double value : values) {
    if (value != 0 && std::isfinite(value)) magnitudes.push_back(std::abs(value));
  }
  return median_of(std::move(magnitudes), 1);
}

std::vector<std::size_t> positions_in_use(const std::vector<Coordinates>& lists) {
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < lists.size(); ++i) {
    if (!lists[i].empty()) positions.push_back(i);
  }
  return positions;
}

const Precision& least_precision(const Subject& subject) {
  const Precision* least = precisions;
  for (const auto* tensors : {&subject.variables(), &subject.outputs()}) {
    for (const Tensor& x : *tensors) {
      if (coordinate_count(x) > 0) least = std::max(least, &precision_of(x.dtype()));
    }
  }
  return *least;
}

Coordinates scaled_seed(Coordinates seed, double factor, const Tensor& output) {
  for (double& value : seed) value = rounded_to(output.dtype(), value * factor);
  return seed;
}

Direction relative_direction(std::size_t x, const Coordinates& point, double typical) {
  Direction direction{x, 0, random_weights(point.size(), 4 * x + 1)};
  for (std::size_t i = 0; i < point.size(); ++i) {
    const double size = std::isfinite(point[i]) && point[i] != 0 ? std::abs(point[i]) : typical;
    // A small coordinate moves by more than its size, or rounding in a sum would hide the move.
    direction.weights[i] *= std::max(size, std::sqrt(size) * std::sqrt(typical));
  }
  return direction;
}

using NoiseSamples = std::array<std::vector<Coordinates>, noise_points>;

/// Three standard deviations of the noise in each coordinate of an output, from the fourth
/// differences of its values. Empty if none of them changed.
Coordinates noise_in(const NoiseSamples& samples, std::size_t y) {
  Coordinates noise(samples[0][y].size(), NAN);
  Coordinates measured;
  Coordinates values(noise_points);
  Coordinates differences(noise_points - 4);
  for (std::size_t row = 0; row < noise.size(); ++row) {
    for (int i = 0; i < noise_points; ++i) values[i] = samples[i][y][row] - samples[0][y][row];
    if (largest_magnitude(values) == 0) continue;
    for (int i = 0; i < noise_points - 4; ++i) differences[i] = fourth_difference(&values[i]);
    noise[row] = 3 * norm_of(differences) / std::sqrt(70.0 * (noise_points - 4));
    measured.push_back(noise[row]);
  }
  if (measured.empty()) return {};
  // A coordinate that did not change may lie between two roundings of some large intermediate.
  std::ranges::replace_if(
      noise, [](double bound) { return std::isnan(bound); }, median_of(std::move(measured), 0));
  return noise;
}

double power_of_two_below(double value) { return std::exp2(std::floor(std::log2(value))); }

}  // namespace

Coordinates random_weights(std::size_t count, std::uint64_t draw) {
  Coordinates weights(count);
  RandomBits bits{};
  for (std::size_t i = 0; i < count; ++i) {
    if (i % 4 == 0) bits = philox(0x5b001, draw, i / 4);
    const std::uint32_t word = bits.word[i % 4];
    weights[i] = (0.5 + word * 0x1p-33) * (word % 2 == 0 ? 1 : -1);
  }
  return weights;
}

double largest_magnitude(const Coordinates& values) {
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

double norm_of(const Coordinates& values) {
  const double largest = largest_magnitude(values);
  if (largest == 0) return 0;
  double sum = 0;
  for (const double value : values) {
    if (std::isfinite(value)) sum += (value / largest) * (value / largest);
  }
  return largest * std::sqrt(sum);
}

Baseline::Baseline(const Subject& checked, const GradcheckOptions& settings)
    : subject(checked),
      options(settings),
      precision(least_precision(checked)),
      variables(positions_in_use(checked.point())),
      outputs(positions_in_use(checked.values())),
      seeds(checked.outputs().size()),
      gradients(seeds.size()),
      noise(seeds.size()) {
  for (std::size_t x = 0; x < subject.point().size(); ++x) {
    sizes.push_back(typical_size(subject.point()[x]));
    relative_directions.push_back(relative_direction(x, subject.point()[x], sizes[x]));
  }
  for (const std::size_t y : outputs) {
    seeds[y] =
        scaled_seed(random_weights(subject.values()[y].size(), 4 * y), 1, subject.outputs()[y]);
    gradients[y] = subject.pull_back(y, seeds[y]);
  }
  if (!variables.empty() && !outputs.empty()) measure_noise();
}

std::deque<Perturbation> Baseline::jitter_by(double amount) const {
  std::deque<Perturbation> moves;
  for (const std::size_t x : variables) moves.emplace_back(subject, relative_directions[x], amount);
  return moves;
}

double Baseline::jitter_within_step(double jitter) const {
  if (!options.step) return jitter;
  for (const std::size_t x : variables) {
    const double largest = largest_magnitude(relative_directions[x].weights);
    jitter = std::min(jitter, *options.step / (noise_points * largest));
  }
  return jitter;
}

// The size of an output says little about its rounding error, which cancellation may have made far
// larger. So the error is measured, along a line too short for anything smooth to bend.
void Baseline::measure_noise() {
  const double longest = 0x1p-7 / std::min(1.0, *std::ranges::min_element(sizes));
  std::vector<std::size_t> pending = outputs;
  for (double spacing = precision.jitter; !pending.empty(); spacing *= 64) {
    NoiseSamples samples;
    const double amount = jitter_within_step(spacing);
    for (int i = 0; i < noise_points; ++i) {
      const auto moved = jitter_by((i + 1) * amount);
      samples[i] = subject.evaluate();
    }
    // An output that should have changed and did not rounds coarsely, and needs a longer line.
    std::erase_if(pending, [&](std::size_t y) {
      noise[y] = noise_in(samples, y);
      const auto has_slope = [](const Coordinates& g) { return largest_magnitude(g) > 0; };
      return !noise[y].empty() || 64 * spacing > longest ||
             std::ranges::none_of(gradients[y], has_slope);
    });
  }
  for (const std::size_t y : outputs) {
    noise[y].resize(seeds[y].size());
    for (std::size_t row = 0; row < noise[y].size(); ++row) {
      noise[y][row] = noise_at(y, row, subject.values()[y][row]);
    }
  }
}

double Baseline::noise_at(std::size_t y, std::size_t row, double value) const {
  if (!std::isfinite(value)) return noise[y][row];
  const Precision& own = precision_of(subject.outputs()[y].dtype());
  return std::max({noise[y][row], own.epsilon * std::abs(value), own.smallest});
}

bool Baseline::holds_despite_rounding(Test test) const {
  for (int i = 1; i <= 6; ++i) {
    const auto moved = jitter_by(i * jitter_within_step(precision.jitter));
    std::vector<Coordinates> other_seeds = seeds;
    for (const std::size_t y : outputs) {
      other_seeds[y] = scaled_seed(seeds[y], 1 + i * precision.jitter, subject.outputs()[y]);
    }
    if (!test(subject.recorded_again(), other_seeds)) return false;
  }
  return true;
}

Steps Baseline::steps_along(const Direction& direction, double slope, double bound) const {
  const std::size_t x = direction.variable;
  const double epsilon = precision_of(subject.variables()[x].dtype()).epsilon;
  const double* point = subject.point()[x].data() + direction.first;
  // Every coordinate must move, or it has not been checked.
  double least = 0;
  for (std::size_t i = 0; i < direction.weights.size(); ++i) {
    if (direction.weights[i] == 0 || !std::isfinite(point[i])) continue;
    least = std::max(least, epsilon * std::abs(point[i] / direction.weights[i]));
  }
  if (least == 0) least = epsilon * sizes[x];
  if (options.step) return {least, *options.step, *options.step};

  // This balances rounding with truncation, for a function that bends over the given length.
  const auto balanced = [&](double length) {
    return length * std::cbrt(3 * bound / (slope * length)) / 2;
  };
  // Small inputs suggest a function that bends as quickly, unless it hardly changes over them.
  const double most = std::max({sizes[x], 1.0, 8 * least});
  const double length = bound < 1e-3 * slope * sizes[x] ? sizes[x] : most;
  const double first = slope > 0 ? std::max(balanced(length), 4 * least) : most;
  return {least, power_of_two_below(first < most / 2 ? first : most / 2), most};
}

Tolerance Baseline::tolerance(std::size_t x, double terms) const {
  const double underflow = terms * precision_of(subject.variables()[x].dtype()).smallest;
  return {.atol = options.atol.value_or(0) + underflow,
          .rtol = options.rtol.value_or(precision.rtol)};
}

Evaluation Baseline::evaluate(const Direction& direction, double distance) const {
  const Perturbation moved(subject, direction, distance);
  try {
    return {subject.evaluate(), moved.rounding()};
  } catch (const std::exception&) {
    return {};
  }
}

double Baseline::derivative_at(const Direction& direction, double distance, std::size_t y,
                               const Coordinates& seed) const {
  const Perturbation moved(subject, direction, distance);
  try {
    const Subject there = subject.recorded_again();
    if (there.values().at(y).size() != seed.size()) return NAN;
    return direction.dot(there.pull_back(y, seed)[direction.variable]);
  } catch (const std::exception&) {
    return NAN;
  }
}

}  // namespace spool::detail
