// Recomputes a loss near 0 accurately, in steps that the CPU and a GPU block share.
//
// The forward algorithm finds the probability of the labels, whose rounding error near 1 can be all
// of a small loss. This finds the complement instead: the probability of the paths that leave the
// lattice at some frame, or stop short of its end. That is a sum of small positive terms, which has
// no cancellation.
#pragma once

#include <cmath>
#include <cstdint>

#include <spool/core/portable.h>
#include <spool/ops/ctc/detail/kernels.h>

namespace spool::detail {

/// A frame's softmax, in a form that gives the probability of all but a few classes without
/// subtracting from 1. Weights are exp(score - peak).
struct FrameSummary {
  /// As many as can follow a state.
  static constexpr int leaders = 3;

  std::int32_t classes[leaders];  ///< The likeliest, in order; -1 if there are too few.
  double weights[leaders];
  double rest;  ///< The weight of all the other classes.
  double peak;

  SPOOL_HOST_DEVICE double beside_peak() const { return weights[1] + weights[2] + rest; }
};

/// Start every state, advance every state through each frame in turn, and stop every state. The
/// steps add to `missed`, whose total over all threads then goes to `finish`.
template <class T>
struct SmallLoss {
  CtcFrames<T> scores;
  std::int64_t sample;
  CtcTarget target;
  bool from_logits;
  double* reached;  ///< [2, states]: the probability of each state, before and after a frame.

  /// Whether the lattice's loss is small beside its rounding error, which grows with the frames.
  SPOOL_HOST_DEVICE bool improves(T loss) const {
    return std::abs(loss) < std::fmin(0.0625 + target.frames / 4096.0, 1.0);
  }

  SPOOL_HOST_DEVICE FrameSummary summarize(std::int64_t t) const {
    constexpr int last = FrameSummary::leaders - 1;
    const T* row = scores.row(t, sample);
    FrameSummary frame{{-1, -1, -1}, {}, 0, 0};
    for (std::int32_t c = 0; c < scores.classes; ++c) {
      for (int place = last; place >= 0; --place) {
        const std::int32_t holder = frame.classes[place];
        if (holder >= 0 && row[c] <= row[holder]) break;
        if (place < last) frame.classes[place + 1] = holder;
        frame.classes[place] = c;
      }
    }
    frame.peak = row[frame.classes[0]];
    for (std::int32_t c = 0; c < scores.classes; ++c) {
      const int place = place_of(frame, c);
      (place < 0 ? frame.rest : frame.weights[place]) += weight(frame, t, c);
    }
    return frame;
  }

  SPOOL_HOST_DEVICE void start(std::int64_t state) const { before(0)[state] = state == 0 ? 1 : 0; }

  SPOOL_HOST_DEVICE void advance(std::int64_t t, const FrameSummary& frame, std::int64_t state,
                                 double& missed) const {
    const double* from = before(t);
    double entering = from[state];
    if (state > 0) entering += from[state - 1];
    if (target.can_skip_to(state)) entering += from[state - 2];
    before(t + 1)[state] = 0;
    // Nearly all states are too unlikely to change a digit of the result.
    if (entering <= missed * 0x1p-80) return;
    const double total = 1 + frame.beside_peak();
    before(t + 1)[state] = entering * weight(frame, t, target.class_of_state(state)) / total;
    missed += from[state] * weight_of_exits(frame, t, state) / total;
  }

  SPOOL_HOST_DEVICE void stop(std::int64_t state, double& missed) const {
    if (state < target.states() - 2) missed += before(target.frames)[state];
  }

  /// The log of a frame's total probability, which log-probabilities need not have made 0.
  SPOOL_HOST_DEVICE double log_total(const FrameSummary& frame) const {
    return from_logits ? 0 : frame.peak + std::log1p(frame.beside_peak());
  }

  /// Log-probabilities that are far from normalised, or hold NaN in unused classes, keep their
  /// loss.
  SPOOL_HOST_DEVICE void finish(double missed, double log_totals, T& loss) const {
    if (missed < 0.75) loss = static_cast<T>(0 - std::log1p(-missed) - log_totals);
  }

  SPOOL_HOST_DEVICE double* before(std::int64_t t) const {
    return reached + t % 2 * target.states();
  }

  SPOOL_HOST_DEVICE double weight(const FrameSummary& frame, std::int64_t t, std::int32_t c) const {
    return std::exp(scores.row(t, sample)[c] - frame.peak);
  }

  SPOOL_HOST_DEVICE static int place_of(const FrameSummary& frame, std::int32_t c) {
    for (int place = 0; place < FrameSummary::leaders; ++place) {
      if (frame.classes[place] == c) return place;
    }
    return -1;
  }

  /// The weight of the classes that cannot follow `state`. For each that is subtracted from the
  /// rest, a heavier leader is left to be added, so nothing cancels.
  SPOOL_HOST_DEVICE double weight_of_exits(const FrameSummary& frame, std::int64_t t,
                                           std::int64_t state) const {
    FrameSummary exits = frame;
    for (std::int64_t next = state; next <= state + 2 && next < target.states(); ++next) {
      if (next == state + 2 && !target.can_skip_to(next)) break;
      const int place = place_of(frame, target.class_of_state(next));
      if (place >= 0) {
        exits.weights[place] = 0;
      } else {
        exits.rest -= weight(frame, t, target.class_of_state(next));
      }
    }
    return exits.weights[0] + exits.beside_peak();
  }
};

}  // namespace spool::detail
