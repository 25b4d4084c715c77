#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <spool/core/options.h>
#include <spool/core/tensor.h>
#include <spool/train/optim/schedule.h>
#include <spool/train/state.h>

namespace spool::detail {

/// What L-BFGS remembers. The vectors have an element for each real in the parameters.
struct LbfgsMemory {
  std::int64_t iterations = 0;
  Tensor last_move;      ///< The last iteration's change in the parameters,
  Tensor last_gradient;  ///< and the gradient before it.

  /// How many pairs of a move s and a change of gradient y have been stored. Pair k is row
  /// k % history of the next two, whose unused rows are never read.
  std::int64_t pairs = 0;
  Tensor moves;
  Tensor changes;
  /// [history, history], float64, on the CPU: s_i . y_j wherever row i is no newer than row j.
  Tensor products;
  /// s . y / y . y for the newest pair.
  double scale = 1;
};

}  // namespace spool::detail

namespace spool::optim {

enum class LineSearch : std::uint8_t { none, strong_wolfe };

struct LbfgsOptions {
  ByName by_name = ByName();
  /// The share of each quasi-Newton step that is taken, or that the line search tries first.
  Schedule learning_rate = 1;
  /// These two limit one call of step(). The second is 5/4 of the first unless it is set, and a
  /// line search may exceed it by one.
  std::int64_t max_iterations = 20;
  std::optional<std::int64_t> max_evaluations = std::nullopt;
  /// A call ends once no element of the gradient is larger than this,
  double gradient_tolerance = 1e-7;
  /// or an iteration changes the loss, or every parameter, by less than this.
  double change_tolerance = 1e-9;
  /// How many iterations' curvature is kept. Each takes twice the memory of the parameters.
  std::int64_t history = 100;
  LineSearch line_search = LineSearch::none;
};

/// Why a call of Lbfgs::step ended. The first two mean that it has converged.
enum class LbfgsStop : std::uint8_t {
  gradient_tolerance,
  change_tolerance,
  max_iterations,
  max_evaluations,
  line_search_failed,  ///< No step that it tried lowered the loss.
  not_finite,          ///< The loss or its gradient is not finite here, or just beyond.
  not_started,
};

/// A phrase such as "the gradient is within its tolerance".
std::string_view to_string(LbfgsStop stop);

/// Limited-memory BFGS, with PyTorch's steps and defaults. It treats the parameters as one vector
/// of reals on the device of the first, in float64 if any has double precision and otherwise in
/// float32. One that is listed twice counts once, and a missing gradient counts as zero. If any has
/// 16 bits, that vector is kept as their master weights, as in Optimizer.
class Lbfgs {
 public:
  explicit Lbfgs(TensorList parameters, LbfgsOptions options = {});
  Lbfgs(Lbfgs&&) = default;
  Lbfgs& operator=(Lbfgs&&) = default;

  /// Runs some iterations, and returns the loss before the first. `evaluate` computes the loss,
  /// calls backward and returns the loss; recording is on and the gradients are dropped before each
  /// call. If it throws, the parameters are where the last whole iteration left them.
  ///
  /// A step is shortened if the loss there is not finite, or if `evaluate` throws
  /// NotPositiveDefinite or NotConverged there. With no line search the last step of a call is not
  /// evaluated, so it is the next call that shortens it.
  Tensor step(const std::function<Tensor()>& evaluate);

  /// Why the last call of step() ended. It is not part of the state.
  LbfgsStop stop_reason() const { return stop_; }
  bool converged() const {
    return stop_ == LbfgsStop::gradient_tolerance || stop_ == LbfgsStop::change_tolerance;
  }

  /// How many calls of step() have finished.
  std::int64_t step_count() const { return step_count_; }

  /// Copies of the counts, the history and any master weights. The options are not part of the
  /// state.
  TensorMap state() const;
  /// If it throws, nothing has changed.
  SkippedState load_state(const TensorMap& state, const LoadStateOptions& options = {});

 private:
  /// The loss and the gradient from which a call starts.
  std::pair<Tensor, Tensor> measure_start(const std::function<Tensor()>& evaluate);
  LbfgsStop iterate(const std::function<Tensor()>& evaluate, double rate, double loss,
                    Tensor gradient);
  void move_to(const Tensor& values);

  std::vector<Tensor> parameters_;
  LbfgsOptions options_;
  detail::LbfgsMemory memory_;
  Tensor master_;  ///< The values last given to the parameters, if any has 16 bits.
  std::int64_t step_count_ = 0;
  LbfgsStop stop_ = LbfgsStop::not_started;
};

}  // namespace spool::optim
