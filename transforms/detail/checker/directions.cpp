// Compares directional derivatives with finite differences, in a number of calls that does not grow
// with the size of a variable.
//
// Each block of the Jacobian is tested along two directions. A random one shows an error in any
// entry. One that follows the signs of the gradient adds up its entries, and so shows a wrong scale
// even where rounding hides every single entry.
#include <map>
#include <numeric>

#include <spool/transforms/detail/checker/jacobian.h>

namespace spool::detail {
namespace {

Coordinates products(Coordinates a, const double* b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] *= b[i];
  return a;
}

double sum_of_magnitudes(const Coordinates& values) {
  return std::accumulate(values.begin(), values.end(), 0.0,
                         [](double sum, double value) { return sum + std::abs(value); });
}

double least_magnitude(const Coordinates& values) {
  return std::abs(std::ranges::min(values, {}, [](double value) { return std::abs(value); }));
}

/// The function along one direction, with each output summed under its seed.
class Line {
 public:
  Line(const Baseline& baseline, Direction along)
      : direction(std::move(along)), baseline_(baseline) {}

  /// The size that the derivative would have if its terms had random signs.
  double spread(std::size_t y) const {
    return norm_of(products(direction.weights, gradient(y).data() + direction.first));
  }

  /// With a step, there is one difference and no verdict.
  Comparison compare_output(std::size_t y, std::optional<double> step = std::nullopt) {
    const auto sample_at = [&](double distance) { return samples(distance)[y]; };
    const auto derivative_at = [&](double distance) {
      return baseline_.derivative_at(direction, distance, y, baseline_.seeds[y]);
    };
    const double analytic = direction.dot(gradient(y));
    Tolerance tolerance =
        baseline_.tolerance(direction.variable, sum_of_magnitudes(direction.weights));
    tolerance.least_size = 2 * spread(y);
    const double size = std::max(spread(y), std::abs(analytic));
    const Steps steps = baseline_.steps_along(direction, size, noise_of(y, {}));
    const double goal = baseline_.precision.rtol * size / 4;
    const Claim claim{analytic, sample_at, derivative_at, steps, tolerance, goal};
    return step ? compare_at_step(claim, *step) : compare(claim);
  }

  const Direction direction;

 private:
  const Coordinates& gradient(std::size_t y) const {
    return baseline_.gradients[y][direction.variable];
  }

  /// Of an output's sum where it has these values, or else at the point.
  double noise_of(std::size_t y, const Coordinates& values) const {
    Coordinates noise = baseline_.noise[y];
    for (std::size_t row = 0; row < values.size(); ++row) {
      noise[row] = baseline_.noise_at(y, row, values[row]);
    }
    return norm_of(products(std::move(noise), baseline_.seeds[y].data()));
  }

  const std::vector<Sample>& samples(double distance) {
    std::vector<Sample>& found = samples_[distance];
    if (!found.empty()) return found;
    const Evaluation there = baseline_.evaluate(direction, distance);
    found.resize(baseline_.seeds.size());
    for (const std::size_t y : baseline_.outputs) {
      if (there.values.empty()) {
        found[y] = {NAN, noise_of(y, {})};
        continue;
      }
      const Coordinates& start = baseline_.subject.values()[y];
      double change = -there.rounding.dot(gradient(y));
      for (std::size_t row = 0; row < start.size(); ++row) {
        change += baseline_.seeds[y][row] * (there.values[y][row] - start[row]);
      }
      found[y] = {change, noise_of(y, there.values[y])};
    }
    return found;
  }

  const Baseline& baseline_;
  std::map<double, std::vector<Sample>> samples_;
};

/// Random weights, times the size of each coordinate against the variable's, or times `floor` if
/// that is more. A large coordinate needs a large weight to move at all.
Direction random_direction(const Baseline& baseline, std::size_t x, double floor,
                           std::uint64_t draw) {
  const Coordinates& point = baseline.subject.point()[x];
  Direction direction{x, 0, random_weights(point.size(), 4 * x + draw)};
  const double ceiling = baseline.options.step ? 1 : INFINITY;
  for (std::size_t i = 0; i < point.size(); ++i) {
    if (point[i] == 0 || !std::isfinite(point[i])) continue;
    direction.weights[i] *= std::clamp(std::abs(point[i]) / baseline.sizes[x] / 2, floor, ceiling);
  }
  return direction;
}

/// Gives the weights the gradient's signs. Where it is 0 they point away from 0, and mostly up,
/// which adds up a missing derivative whether that is an odd function or an even one.
Direction aligned_with(const Coordinates& gradient, const Coordinates& point, Direction direction) {
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    const double size = std::abs(direction.weights[i]);
    const double guess = point[i] < 0 ? -size / 4 : size;
    direction.weights[i] = gradient[i] == 0 ? guess : std::copysign(size, gradient[i]);
  }
  return direction;
}

/// The position in [0, size) that is left by always keeping the half with the larger error.
template <class Error>
std::size_t bisect(std::size_t size, Error error) {
  std::size_t begin = 0;
  for (std::size_t end = size; end - begin > 1;) {
    const std::size_t middle = (begin + end) / 2;
    if (error(begin, middle) >= error(middle, end)) {
      end = middle;
    } else {
      begin = middle;
    }
  }
  return begin;
}

/// Narrows a wrong directional derivative down to one entry.
Entry most_suspect(const Baseline& baseline, const Direction& direction, std::size_t y,
                   double step) {
  const std::size_t x = direction.variable;
  const Coordinates& weights = direction.weights;
  const auto part = [&](std::size_t begin, std::size_t end) {
    return Direction{x, begin, {weights.begin() + begin, weights.begin() + end}};
  };
  const std::size_t column = bisect(weights.size(), [&](std::size_t begin, std::size_t end) {
    return Line(baseline, part(begin, end)).compare_output(y, step).gap();
  });

  const Evaluation above = baseline.evaluate(part(column, column + 1), step);
  const Evaluation below = baseline.evaluate(part(column, column + 1), -step);
  const bool has_values = !above.values.empty() && !below.values.empty();
  const std::size_t row = bisect(baseline.seeds[y].size(), [&](std::size_t begin, std::size_t end) {
    Coordinates seed(baseline.seeds[y].size());
    double change = 0;
    for (std::size_t i = begin; i < end; ++i) {
      seed[i] = baseline.seeds[y][i];
      if (has_values) change += seed[i] * (above.values[y][i] - below.values[y][i]);
    }
    const double analytic = weights[column] * baseline.subject.pull_back(y, seed)[x][column];
    return Comparison{.analytic = analytic, .numeric = change / (2 * step)}.gap();
  });
  return {x, column, y, row};
}

/// The comparisons of one block.
class Block {
 public:
  Block(const Baseline& baseline, std::size_t y) : baseline_(baseline), y_(y) {}

  Comparison compare_along(Line& line) {
    Comparison found = line.compare_output(y_);
    known_.push_back(found);
    if (!found.is_wrong || fault_) return found;
    const Entry entry = most_suspect(baseline_, line.direction, y_, found.step);
    const Comparison at_entry = compare_entry(baseline_, entry);
    if (at_entry.is_wrong || found.gap() > found.allowed() + summed_atol(line)) {
      fault_ = Fault{entry, at_entry, found, {}};
    }
    return found;
  }

  /// The user's `atol` is for each entry, so a sum of entries may be off by this much.
  double summed_atol(const Line& line) const {
    return baseline_.options.atol.value_or(0) * std::max(sum_of_magnitudes(line.direction.weights),
                                                         sum_of_magnitudes(baseline_.seeds[y_]));
  }

  std::optional<Fault> take_fault() {
    if (fault_) fault_->known = std::move(known_);
    return std::move(fault_);
  }

 private:
  const Baseline& baseline_;
  std::size_t y_;
  std::vector<Comparison> known_;
  std::optional<Fault> fault_;
};

}  // namespace

DirectionalFindings compare_directions(const Baseline& baseline, std::size_t x) {
  const Coordinates& point = baseline.subject.point()[x];
  Line uniform(baseline, random_direction(baseline, x, 1, 2));
  // Along this one, small coordinates stay clear of a kink or a pole at 0.
  Line relative(baseline, random_direction(baseline, x, 0, 3));
  Line outward(baseline, aligned_with(Coordinates(point.size()), point, relative.direction));

  DirectionalFindings findings{std::nullopt, std::vector<Evidence>(baseline.seeds.size())};
  for (const std::size_t y : baseline.outputs) {
    const Coordinates& gradient = baseline.gradients[y][x];
    Block block(baseline, y);
    Line aligned(baseline, aligned_with(gradient, point, relative.direction));
    const Comparison random = block.compare_along(uniform);
    const Comparison summed =
        block.compare_along(largest_magnitude(gradient) > 0 ? aligned : outward);
    const bool knows_scale =
        summed.uncertainty() < baseline.precision.max_scale_error * std::abs(summed.analytic);
    const bool knows_entries =
        random.uncertainty() <= uniform.spread(y) / 2 ||
        (knows_scale && block.compare_along(relative).uncertainty() <= relative.spread(y) / 2);
    findings.fault = block.take_fault();
    if (findings.fault) break;

    const bool meets_atol = baseline.options.atol &&
                            random.uncertainty() <= block.summed_atol(uniform) &&
                            summed.uncertainty() <= block.summed_atol(aligned);
    const double least_weight =
        least_magnitude(uniform.direction.weights) * least_magnitude(baseline.seeds[y]);
    findings.evidence[y] = {
        .scale_resolution =
            summed.analytic != 0 ? summed.resolution() / std::abs(summed.analytic) : INFINITY,
        .entry_resolution = random.resolution() / least_weight,
        .is_conclusive = meets_atol || (knows_scale && knows_entries),
        .is_flat = random.is_flat && summed.is_flat,
        .limit = knows_scale ? random : summed};
  }
  return findings;
}

}  // namespace spool::detail
