// The best path through one sample's lattice, in steps that the CPU and a GPU block both take.
//
// Sums are kept in double, so that close paths are still told apart after many frames.
#pragma once

#include <cmath>
#include <cstdint>

#include <spool/core/portable.h>
#include <spool/ops/ctc/detail/kernels.h>

namespace spool::detail {

/// CtcAlignment as pointers.
template <class T>
struct CtcPathRows {
  explicit CtcPathRows(const CtcAlignment& paths)
      : path(paths.path.data<std::int64_t>()),
        starts(paths.starts.data<std::int64_t>()),
        stops(paths.stops.data<std::int64_t>()),
        scores(paths.scores.data<T>()),
        log_probs(paths.log_probs.data<T>()),
        longest(paths.scores.size(1)) {}

  std::int64_t* path;
  std::int64_t* starts;
  std::int64_t* stops;
  T* scores;
  T* log_probs;
  std::int64_t longest;
};

/// Start every state, advance each frame's band in turn, and finish. The target must fit.
template <class T>
struct Viterbi {
  CtcFrames<T> log_probs;
  std::int64_t sample;
  CtcTarget target;
  double* best;         ///< [2, states]: the best score in each state, before and after a frame.
  std::uint8_t* moves;  ///< [frames, states]: how many states the best path advanced to get there.

  SPOOL_HOST_DEVICE std::int64_t band_begin(std::int64_t t) const {
    const std::int64_t first = target.states() - 2 * (target.frames - t);
    return first > 0 ? first : 0;
  }
  SPOOL_HOST_DEVICE std::int64_t band_end(std::int64_t t) const {
    return 2 * t + 2 < target.states() ? 2 * t + 2 : target.states();
  }

  SPOOL_HOST_DEVICE void start(std::int64_t state) const {
    before(0)[state] = state == 0 ? 0 : -HUGE_VAL;
    before(1)[state] = -HUGE_VAL;
  }

  SPOOL_HOST_DEVICE void advance(std::int64_t t, std::int64_t state) const {
    const bool can_skip = target.can_skip_to(state);
    const int move = best_move(before(t) + state, state == 0 ? 0 : can_skip ? 2 : 1);
    moves[t * target.states() + state] = static_cast<std::uint8_t>(move);
    before(t + 1)[state] =
        before(t)[state - move] + log_probs.row(t, sample)[target.class_of_state(state)];
  }

  SPOOL_HOST_DEVICE void finish(const CtcPathRows<T>& out) const {
    const double* last = before(target.frames);
    std::int64_t state = target.states() - 1;
    state -= best_move(last + state, state == 0 ? 0 : 1);
    out.log_probs[sample] = static_cast<T>(last[state]);
    if (std::isnan(last[state]) || last[state] == -HUGE_VAL) return;

    std::int64_t stop = target.frames;
    double total = 0;
    for (std::int64_t t = stop - 1; t >= 0; --t) {
      out.path[sample * log_probs.frames + t] = target.class_of_state(state);
      total += log_probs.row(t, sample)[target.class_of_state(state)];
      const int move = moves[t * target.states() + state];
      if (move == 0) continue;
      if (state % 2 == 1) {
        const std::int64_t at = sample * out.longest + state / 2;
        out.starts[at] = t;
        out.stops[at] = stop;
        out.scores[at] = static_cast<T>(total / static_cast<double>(stop - t));
      }
      state -= move;
      stop = t;
      total = 0;
    }
  }

  SPOOL_HOST_DEVICE double* before(std::int64_t t) const { return best + t % 2 * target.states(); }
  /// How far back from `score` the greatest is, up to `reach`. NaN wins, and so reaches the end.
  SPOOL_HOST_DEVICE static int best_move(const double* score, int reach) {
    int move = 0;
    for (int back = 1; back <= reach; ++back) {
      if (score[-back] > score[-move] || std::isnan(score[-back])) move = back;
    }
    return move;
  }
};

}  // namespace spool::detail
