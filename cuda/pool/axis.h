// Windows along one axis, as a thread computes them. The two classes have one interface.
#pragma once

#include <algorithm>
#include <cstdint>

#include <spool/cuda/common/access.h>
#include <spool/ops/pool/detail/kernels.h>

namespace spool::detail::cuda {

/// Tap j lies at start + j * dilation, and those in [first_tap, stop_tap) are real cells.
template <class Index>
struct Window {
  Index start;
  Index first_tap;
  Index stop_tap;
  Index divisor;

  __device__ bool is_real(Index tap) const { return tap >= first_tap && tap < stop_tap; }
  /// The closest tap that is real.
  __device__ Index nearest(Index tap) const {
    return std::max(first_tap, std::min(tap, stop_tap - 1));
  }
};

template <class Index>
struct Interval {
  Index begin;
  Index end;
};

/// Sliding windows with no dilation, in 32-bit arithmetic.
class PlainAxis {
 public:
  using Index = int;
  static constexpr int dilation = 1;
  int input;
  int output;
  int kernel;
  int before;

  static bool can_describe(const PoolGeometry& pool) {
    constexpr std::int64_t limit = 1 << 30;
    const std::int64_t plane = std::max(pool.input_cells(), pool.output_cells()) * pool.inner();
    std::int64_t taps = 1;
    for (const WindowAxis& axis : pool.axes) {
      taps *= axis.kernel;
      if (axis.dilation != 1 || taps > limit) return false;
      if (axis.before + axis.input + axis.after + axis.stride > limit) return false;
    }
    return !pool.adaptive && plane <= limit && plane * pool.outer() <= 2 * limit;
  }

  PlainAxis(const PoolGeometry& pool, const WindowAxis& axis)
      : input(axis.input),
        output(axis.output),
        kernel(axis.kernel),
        before(axis.before),
        counted_{pool.counts_padding ? -before : 0,
                 input + static_cast<int>(pool.counts_padding ? axis.after : 0)},
        stride_(axis.stride) {}

  __device__ Window<int> window(int index) const {
    const int start = index * static_cast<int>(stride_.value()) - before;
    return {start, std::max(-start, 0), std::min(kernel, input - start),
            std::min(start + kernel, counted_.end) - std::max(start, counted_.begin)};
  }

  /// The windows that may hold a cell in [first, last].
  __device__ Interval<int> windows_over(int first, int last) const {
    const int reach = first + before - kernel;
    return {reach < 0 ? 0 : stride_.quotient(reach) + 1,
            std::min(stride_.quotient(last + before) + 1, output)};
  }

  /// The tap of `window` at a real cell, or a negative number if it has none there.
  __device__ int tap_at(const Window<int>& window, int cell) const {
    return cell - window.start < kernel ? cell - window.start : -1;
  }

 private:
  Interval<int> counted_;
  Divisor stride_;
};

/// Any windows, dilated and adaptive ones included, in 64-bit arithmetic.
class AnyAxis {
 public:
  using Index = std::int64_t;
  Index input;
  Index output;
  Index kernel;
  Index dilation;

  AnyAxis(const PoolGeometry& pool, const WindowAxis& axis)
      : input(axis.input),
        output(axis.output),
        kernel(axis.kernel),
        dilation(axis.dilation),
        before_(axis.before),
        after_(axis.after),
        adaptive_(pool.adaptive),
        counts_padding_(pool.counts_padding),
        by_input_(input),
        by_output_(output),
        by_stride_(axis.stride),
        by_dilation_(dilation) {}

  __device__ Window<Index> window(Index index) const {
    if (adaptive_) {
      const Index start = by_output_.quotient(index * input);
      const Index length = round_up(by_output_, (index + 1) * input) - start;
      return {start, 0, length, length};
    }
    const Index start = index * by_stride_.value() - before_;
    const Index first = taps_within(-start);
    const Index stop = taps_within(input - start);
    return {start, first, stop,
            counts_padding_ ? taps_within(input + after_ - start) : stop - first};
  }

  __device__ Interval<Index> windows_over(Index first, Index last) const {
    const Index reach = first + before_ - (kernel - 1) * dilation;
    const Index begin =
        adaptive_ ? by_input_.quotient(first * output) : round_up(by_stride_, reach);
    const Index end = adaptive_ ? round_up(by_input_, (last + 1) * output)
                                : by_stride_.quotient(last + before_) + 1;
    return {begin, std::min(end, output)};
  }

  __device__ Index tap_at(const Window<Index>& window, Index cell) const {
    Index tap = cell - window.start;
    return tap >= 0 && by_dilation_.take(tap) == 0 && tap < window.stop_tap ? tap : -1;
  }

 private:
  /// The quotient rounded up, and 0 for a negative dividend.
  static __device__ Index round_up(const Divisor& divisor, Index dividend) {
    return dividend > 0 ? divisor.quotient(dividend - 1) + 1 : 0;
  }
  /// How many taps lie less than `distance` past a window's start.
  __device__ Index taps_within(Index distance) const {
    return std::min(round_up(by_dilation_, distance), kernel);
  }

  Index before_;
  Index after_;
  bool adaptive_;
  bool counts_padding_;
  Divisor by_input_;
  Divisor by_output_;
  Divisor by_stride_;
  Divisor by_dilation_;
};

}  // namespace spool::detail::cuda
