// An explicit list of the windows along one axis. With it, one kernel serves padding, ceil mode,
// adaptive sizes and the adjoint.
#pragma once

#include <cstdint>
#include <span>

#include <spool/core/small_vector.h>
#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cpu {

struct Interval {
  std::int64_t begin;
  std::int64_t end;

  std::int64_t size() const { return end - begin; }
};

/// The positions first, first + step, ... that one result is made from.
struct Span {
  std::int64_t first;
  std::int64_t count;
  /// Of a window: how many taps lie in the padding before `first`, and its share of the divisor.
  std::int64_t skipped_taps;
  std::int64_t divisor;
};

class AxisSpans {
 public:
  /// For each window, its real cells.
  AxisSpans(const PoolGeometry& pool, int axis);
  struct Inverse {};
  /// For each cell, the windows that hold it. A span of none starts where the next one does.
  AxisSpans(Inverse, const AxisSpans& windows, const WindowAxis& axis);

  std::int64_t size() const { return std::ssize(spans_); }
  const Span& operator[](std::int64_t index) const { return spans_[index]; }
  std::span<const Span> sub(std::int64_t begin, std::int64_t end) const {
    return {spans_.begin() + begin, spans_.begin() + end};
  }

  std::int64_t step() const { return step_; }
  /// The length of the axis that the spans index.
  std::int64_t sources() const { return sources_; }
  /// The most positions in a span.
  std::int64_t longest() const;
  /// The greatest distance from the start of a span to that of the next.
  std::int64_t longest_advance() const;
  /// Where tap 0 of a window lies, which may be in the padding.
  std::int64_t origin(std::int64_t index) const {
    return spans_[index].first - spans_[index].skipped_taps * step_;
  }
  /// One past the last position of a span that is not empty.
  std::int64_t stop(std::int64_t index) const {
    return spans_[index].first + (spans_[index].count - 1) * step_ + 1;
  }

 private:
  SmallVector<Span, 32> spans_;
  std::int64_t step_;
  std::int64_t sources_;
};

struct Spans {
  AxisSpans depth;
  AxisSpans height;
  AxisSpans width;
};

inline Spans windows_of(const PoolGeometry& pool) { return {{pool, 0}, {pool, 1}, {pool, 2}}; }

/// For each cell, the windows that hold it.
inline Spans inverse_of(const Spans& windows, const PoolGeometry& pool) {
  const AxisSpans::Inverse inverse;
  return {{inverse, windows.depth, pool.axes[0]},
          {inverse, windows.height, pool.axes[1]},
          {inverse, windows.width, pool.axes[2]}};
}

}  // namespace spool::detail::cpu
