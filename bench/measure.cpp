#include "measure.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <set>

#include <spool/core/device.h>
#include <spool/ops/create/random.h>

namespace bench {
namespace {

/// A model that trains on one batch for much longer comes to compute with subnormal gradients.
constexpr double most_steps_per_sample = 200;

/// Beside a step this long, waking the threads and refilling the caches take no time.
constexpr double long_step_seconds = 0.1;

/// NaN if either holds a value that is not finite.
double relative_difference(const Array& actual, const Array& reference) {
  if (actual.shape != reference.shape) throw std::runtime_error("the outputs' shapes differ");
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < actual.values.size(); ++i) {
    const double expected = reference.values[i];
    difference += (actual.values[i] - expected) * (actual.values[i] - expected);
    norm += expected * expected;
  }
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

/// A variant, and the side that runs it.
class Contender {
 public:
  /// Adds `blank` to `timings`, and then its samples to that.
  Contender(const Row& row, Side& side, const std::string& settings, Timings& timings, Timing blank)
      : row_(row),
        side_(side),
        timings_(timings),
        timing_(timings.emplace_back(std::move(blank))),
        setup_(row.setup + " " + settings) {
    timing_.title = side.name();
  }

  std::vector<Array> outputs() {
    const std::string& extra = row_.checked_settings;
    std::vector<Array> arrays =
        side_.check(extra.empty() ? setup_ : setup_ + " " + extra, row_.checked_steps);
    if (row_.ends_with_residual) {
      timing_.residual = arrays.back().values.at(0);
      arrays.pop_back();
    }
    return arrays;
  }

  double difference_from(const std::vector<Array>& reference) {
    const std::vector<Array> actual = outputs();
    if (actual.size() != reference.size()) throw std::runtime_error("the output counts differ");
    double worst = 0;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const double difference = relative_difference(actual[i], reference[i]);
      if (std::isnan(difference) || difference > row_.tolerance) {
        throw std::runtime_error(fmt::format("output {} of {} ({}) is off by {:.2g}, above {}", i,
                                             side_.name(), setup_, difference, row_.tolerance));
      }
      worst = std::max(worst, difference);
    }
    return worst;
  }

  void calibrate() {
    if (Setup(setup_).is("keep", "on")) {
      estimate_ = side_.time(setup_, 0, 1);
      needs_warm_up_ = estimate_ < long_step_seconds;
    }
    if (needs_warm_up_) estimate_ = side_.time(setup_, warm_up_for(1), 1);
    const double steps = std::ceil(row_.sample_seconds / estimate_);
    steps_ = static_cast<int>(std::min(steps, most_steps_per_sample));
  }

  /// Whether it is slow to sample, and cannot be the best of its group. libtorch is reported apart,
  /// so only its own variants can outrun it.
  bool is_outrun_by(const Contender& other) const {
    const bool are_rivals = &timings_ == &other.timings_ &&
                            (timing_.side != "libtorch" || other.timing_.side == "libtorch");
    return are_rivals && steps_ == 1 && estimate_ > 2 * other.estimate_;
  }

  /// The warm-up wakes this side's threads and refills the caches that the other side used.
  void sample() {
    timing_.samples.push_back(side_.time(setup_, warm_up_for(steps_), steps_) / steps_);
    timing_.step_bytes = side_.step_bytes();
  }

 private:
  /// A compiled step is traced at each power of two, and is timed between two of those calls.
  /// The peer has captured its graph by then too.
  int warm_up_for(int steps) const {
    if (!needs_warm_up_) return 0;
    const Setup setup(setup_);
    if (!setup.is("compiled", "on") && !setup.is("graph", "on")) return (steps + 1) / 2;
    return static_cast<int>(std::bit_ceil(steps + 3U)) + 2;
  }

  const Row& row_;
  Side& side_;
  const Timings& timings_;
  Timing& timing_;
  std::string setup_;
  double estimate_ = 0;
  bool needs_warm_up_ = true;
  int steps_ = 1;
};

/// With `is_race`, only the fastest of each group matters.
void take_turns(std::vector<Contender>& contenders, int repeats, bool is_race) {
  for (Contender& contender : contenders) contender.calibrate();
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (Contender& contender : contenders) {
      const auto outruns = [&](const Contender& other) { return contender.is_outrun_by(other); };
      if (repeat == 0 || !is_race || std::ranges::none_of(contenders, outruns)) contender.sample();
    }
  }
}

/// Times spool's first variant of `row` under each of `settings`, and then that of `larger`.
Timings time_with_larger(const Row& row, Side& side, const Variants& settings, const Row& larger,
                         Side& second, int repeats) {
  spool::manual_seed(0);
  side.load(row.inputs());
  second.load(larger.inputs());
  Timings timings;
  std::vector<Contender> contenders;
  const std::string& variant = row.spool_variants[0];
  for (const std::string& setting : settings) {
    contenders.emplace_back(row, side, fmt::format("{} {}", variant, setting), timings,
                            Timing{variant});
  }
  contenders.emplace_back(larger, second, variant, timings, Timing{variant});
  take_turns(contenders, repeats, /*is_race=*/false);
  return timings;
}

}  // namespace

Result measure(const Row& row, spool::Device device, Sides& sides, int repeats) {
  Result result{.name = row.name,
                .target = row.target,
                .libtorch_target = row.libtorch_target,
                .bytes = row.bytes,
                .bandwidth_target = row.bandwidth_target,
                .flops = row.flops};
  spool::manual_seed(0);
  Tensors inputs = row.inputs();

  std::vector<Contender> contenders;
  std::set<std::string> entered;
  const auto enter = [&](const std::string& name, const std::string& variant,
                         const std::string& mode, Timings& timings) {
    Side* side = sides.find(name);
    const bool is_new = entered.insert(name).second;
    if (side == nullptr) {
      if (is_new) result.missing.push_back(name);
      return;
    }
    if (is_new) side->load(inputs);
    contenders.emplace_back(row, *side, variant + " " + mode, timings,
                            Timing{.variant = variant, .side = name});
  };
  const auto enter_spool = [&](const std::string& mode, Timings& timings) {
    for (const std::string& variant : row.spool_variants)
      enter(row.program, variant, mode, timings);
  };
  const auto enter_peer = [&](const std::string& peer, const std::string& mode, Timings& timings) {
    const std::string name = Setup(peer).workload();
    enter(name, peer.substr(std::min(name.size() + 1, peer.size())), mode, timings);
  };

  enter_spool("", result.spool);
  if (result.spool.empty()) return result;
  Timings yardstick;
  const bool is_compiled = Setup(row.setup).is("compiled", "on");
  if (is_compiled) enter_spool(row.yardstick.settings, yardstick);
  for (const std::string& peer : row.peers) {
    enter_peer(peer, device.is_cuda() ? "mode=strict" : "", result.peer);
  }

  if (row.program != "spool") {  // Every side has its own copy, and those may be large.
    inputs.clear();
    spool::release_cached_memory();
  }

  const std::vector<Array> reference = contenders[0].outputs();
  for (std::size_t i = 1; i < contenders.size(); ++i) {
    result.difference = std::max(result.difference, contenders[i].difference_from(reference));
  }
  // Other work and TF32 would not agree, so these are entered after the check.
  if (!is_compiled && !row.yardstick.settings.empty())
    enter_spool(row.yardstick.settings, yardstick);
  for (const std::string& peer : row.peers) {
    if (device.is_cuda() && !peer.starts_with("spool")) {
      enter_peer(peer, "mode=default", result.peer_default);
    }
  }

  take_turns(contenders, repeats, /*is_race=*/true);
  if (!yardstick.empty()) {
    result.cost = {fastest(result.spool).median() / fastest(yardstick).median(), row.yardstick.unit,
                   row.yardstick.limit};
  }
  return result;
}

Job job_of(const Row& row, spool::Device device, Sides& sides, int repeats) {
  return {row.name, [=, &sides] { return measure(row, device, sides, repeats); }, row.peers,
          row.bandwidth_target > 0};
}

Result measure_stress(const Row& row, Side& side, const Row& tenfold, Side& second, int repeats) {
  Row longer = row;
  longer.sample_seconds = 0.1;  // Many of the scheduler's time slices.
  const Timings timings =
      time_with_larger(longer, side, {"beside=nothing", "beside=thread", "beside=process"}, tenfold,
                       second, repeats);
  const Timing& plain = timings[0];
  return {.name = row.name,
          .spool = {plain},
          .multiples = {{"tenfold time", timings[3].median() / plain.median()},
                        {"tenfold memory", timings[3].step_bytes / plain.step_bytes},
                        {"beside a thread", timings[1].median() / plain.median()},
                        {"beside a process", timings[2].median() / plain.median()}}};
}

double measure_growth(const Row& row, Side& side, const Row& larger, Side& second, int repeats) {
  const Timings timings = time_with_larger(row, side, {""}, larger, second, repeats);
  return timings[1].median() / timings[0].median();
}

}  // namespace bench
