#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include <spool/ops/norm/cpu/loops.h>

#define HWY_TARGET_INCLUDE "spool/ops/norm/cpu/loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/core/cpu/simd_widening-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using cpu::Maps;
using cpu::ParameterSums;
using cpu::Rows;

constexpr hn::ScalableTag<double> wide;
using Wide = hn::Vec<hn::ScalableTag<double>>;

HWY_INLINE Wide load_wide(const auto& at, const auto* array) { return to_doubles(load(at, array)); }

/// Sums in the lanes of vectors, in two sets that take turns, so that additions overlap.
class LaneSums {
 public:
  HWY_INLINE LaneSums()
      : first_(hn::Zero(wide)), second_(first_), next_first_(first_), next_second_(first_) {}

  HWY_INLINE void add(Wide factor, Wide deviation) {
    const Wide first = hn::Add(first_, factor);
    const Wide second = hn::MulAdd(factor, deviation, second_);
    first_ = next_first_;
    second_ = next_second_;
    next_first_ = first;
    next_second_ = second;
  }

  HWY_INLINE void merge(const LaneSums& other) {
    first_ = hn::Add(first_, hn::Add(other.first_, other.next_first_));
    second_ = hn::Add(second_, hn::Add(other.second_, other.next_second_));
  }

  HWY_INLINE Sums total() const {
    return {hn::GetLane(hn::SumOfLanes(wide, hn::Add(first_, next_first_))),
            hn::GetLane(hn::SumOfLanes(wide, hn::Add(second_, next_second_)))};
  }

 private:
  Wide first_;
  Wide second_;
  Wide next_first_;
  Wide next_second_;
};

/// From this length, a row has time for more additions in flight.
constexpr std::int64_t long_row = 16 * full_lanes<double>;

/// Meanwhile calls `alongside(begin, end)` on short ranges that cover the row. Mapping another row
/// there keeps the arithmetic units, the reads and the writes busy at once. That row lies
/// `position` elements into its tensor, and the ranges fall on its whole vectors, since a store
/// that straddles two cache lines is slow. Its address would not do, as the sums' rounding would
/// depend on it.
template <class S, class Alongside>
HWY_INLINE Sums sum_row(const S* x, const S* grad, std::int64_t width, double pivot,
                        std::int64_t position, const Alongside& alongside) {
  const auto add = [&](LaneSums& sums, auto at) HWY_ATTR {
    const Wide deviation = at.zero_unused(hn::Sub(load_wide(at, x), hn::Set(wide, pivot)));
    sums.add(grad != nullptr ? load_wide(at, grad) : deviation, deviation);
  };
  constexpr std::int64_t lanes = full_lanes<double>;
  LaneSums sums;
  std::int64_t done = 0;
  if (width >= long_row) {
    done = -position & (full_lanes<Compute<S>> - 1);
    for_each_portion(wide, done, [&](auto at) HWY_ATTR { add(sums, at); });
    alongside(0, done);
    LaneSums others;
    for (; done + 4 * lanes <= width; done += 4 * lanes) {
      for (std::int64_t i = 0; i < 4; ++i) {
        add(i % 2 == 0 ? sums : others, WholePortion<Full<double>>{done + i * lanes});
      }
      alongside(done, done + 4 * lanes);
    }
    sums.merge(others);
  }
  for_each_portion(wide, done, width, [&](auto at) HWY_ATTR { add(sums, at); });
  alongside(done, width);
  return sums.total();
}

template <class S>
HWY_INLINE Sums sum_row(const S* x, const S* grad, std::int64_t width, double pivot) {
  return sum_row(x, grad, width, pivot, 0, [](std::int64_t /*begin*/, std::int64_t /*end*/) {});
}

template <class D, class V>
HWY_INLINE V apply(D d, const Affine<hn::TFromD<D>>& map, V x) {
  return hn::MulAdd(hn::Sub(x, hn::Set(d, map.center)), hn::Set(d, map.scale),
                    hn::Set(d, map.shift));
}

template <class S>
void sum_rows(Rows<S> in, std::int64_t first, std::int64_t channels, const double* pivots,
              double* sums) {
  for (std::int64_t i = 0; i < in.rows; ++i) {
    const std::int64_t channel = (first + i) % channels;
    const Rows<S> row = in.part(i, i + 1);
    const Sums of_row = sum_row(row.x, row.grad, in.width, pivots[channel]);
    sums[channel] += of_row.first;
    sums[channels + channel] += of_row.second;
  }
}

template <class S, class T = Compute<S>>
HWY_INLINE void map_row(const S* x, const S* grad, std::int64_t width, const Affine<T> map,
                        S* out) {
  const hn::ScalableTag<T> d;
  for_each_portion(d, width, [&](auto at) HWY_ATTR {
    auto y = apply(d, map, load(at, x));
    if (grad != nullptr) {
      y = hn::MulAdd(load(at, grad), hn::Set(d, map.grad_weight), y);
      y = hn::Mul(y, hn::Set(d, map.grad_scale));
    }
    store(at, y, out);
  });
}

template <class S, class T = Compute<S>>
void map_rows(Rows<S> in, std::int64_t first, Maps<T> maps, S* out) {
  for (std::int64_t i = 0; i < in.rows; ++i, out += in.width) {
    const Rows<S> row = in.part(i, i + 1);
    map_row(row.x, row.grad, in.width, maps.get((first + i) % maps.count), out);
  }
}

/// Adds up N neighbouring portions of the columns, and fetches what lies `ahead` places on.
template <int N, class S, class Portion>
HWY_INLINE void sum_strip(Rows<S> block, Portion start, std::int64_t ahead, const double* pivots,
                          double* sums) {
  const auto portion = [&](int i) HWY_ATTR {
    Portion at = start;
    at.offset += i * full_lanes<double>;
    return at;
  };
  Wide pivot[N];
  Wide first[N];
  Wide second[N];
  for (int i = 0; i < N; ++i) {
    pivot[i] = portion(i).load(pivots);
    first[i] = second[i] = hn::Zero(wide);
  }
  for (std::int64_t r = 0; r < block.rows; ++r) {
    const Rows<S> row = block.part(r, r + 1);
    for (int i = 0; i < N; ++i) {
      const auto at = portion(i);
      if (i * full_lanes<double> * sizeof(S) % 64 == 0) {
        __builtin_prefetch(row.x + at.offset + ahead);
        if (block.grad != nullptr) __builtin_prefetch(row.grad + at.offset + ahead);
      }
      const Wide deviation = hn::Sub(load_wide(at, row.x), pivot[i]);
      const Wide factor = block.grad != nullptr ? load_wide(at, row.grad) : deviation;
      first[i] = hn::Add(first[i], factor);
      second[i] = hn::MulAdd(factor, deviation, second[i]);
    }
  }
  for (int i = 0; i < N; ++i) {
    const auto at = portion(i);
    at.store(hn::Add(first[i], at.load(sums)), sums);
    at.store(hn::Add(second[i], at.load(sums + block.width)), sums + block.width);
  }
}

template <class S>
void sum_columns(Rows<S> in, const double* pivots, double* sums) {
  // Taking a few rows at a time keeps the sums in registers, and still reads memory nearly in
  // order. The processor's own prefetcher does not follow that order.
  const std::int64_t streams = in.grad != nullptr ? 2 : 1;
  const std::int64_t rows_at_once = 8 / streams;
  constexpr int portions_at_once = 4;
  constexpr std::int64_t strip = portions_at_once * full_lanes<double>;
  const std::int64_t lead = std::max(rows_at_once, 2048 / streams / in.width);
  for (std::int64_t begin = 0; begin < in.rows; begin += rows_at_once) {
    const Rows<S> block = in.part(begin, std::min(begin + rows_at_once, in.rows));
    const std::int64_t ahead = begin + block.rows + lead <= in.rows ? lead * in.width : 0;
    std::int64_t done = 0;
    for (; done + strip <= in.width; done += strip) {
      sum_strip<portions_at_once>(block, WholePortion<Full<double>>{done}, ahead, pivots, sums);
    }
    for_each_portion(wide, done, in.width,
                     [&](auto at) HWY_ATTR { sum_strip<1>(block, at, ahead, pivots, sums); });
  }
}

template <class S, class T = Compute<S>>
void map_columns(Rows<S> in, Maps<T> maps, S* out) {
  const T* const center = maps.member(0);
  const T* const scale = maps.member(1);
  const T* const shift = maps.member(2);
  const T* const grad_weight = maps.member(3);
  const T* const grad_scale = maps.member(4);
  for (std::int64_t i = 0; i < in.rows; ++i, out += in.width) {
    const Rows<S> row = in.part(i, i + 1);
    for_each_portion(hn::ScalableTag<T>(), in.width, [&](auto at) HWY_ATTR {
      auto y =
          hn::MulAdd(hn::Sub(load(at, row.x), at.load(center)), at.load(scale), at.load(shift));
      if (row.grad != nullptr) {
        y = hn::Mul(hn::MulAdd(load(at, row.grad), at.load(grad_weight), y), at.load(grad_scale));
      }
      store(at, y, out);
    });
  }
}

/// Maps a row that has a weight and a bias for each element. Those may be null.
template <class S, class T = Compute<S>>
HWY_INLINE void normalize_layer(const S* x, std::int64_t width, const Statistics& statistics,
                                const T* weight, const T* bias, S* y) {
  const hn::ScalableTag<T> d;
  const Affine<T> map = statistics.forward_map<T>();
  for_each_portion(d, width, [&](auto at) HWY_ATTR {
    auto values = apply(d, map, load(at, x));
    if (weight != nullptr) values = hn::Mul(values, at.load(weight));
    store(at, bias != nullptr ? hn::Add(values, at.load(bias)) : values, y);
  });
}

/// Both backward passes of such a row.
template <class S, class T = Compute<S>>
HWY_INLINE void differentiate_layer(Rows<S> row, bool centers, const T* weight,
                                    const Statistics statistics, ParameterSums sums, S* x_grad) {
  const hn::ScalableTag<T> d;
  const double pivot = static_cast<T>(statistics.mean);
  const Wide scale = hn::Set(wide, statistics.inverse_deviation);
  const Wide shift = hn::Set(wide, (pivot - statistics.mean) * statistics.inverse_deviation);
  LaneSums of_row;
  for_each_portion(wide, row.width, [&](auto at) HWY_ATTR {
    const Wide deviation = at.zero_unused(hn::Sub(load_wide(at, row.x), hn::Set(wide, pivot)));
    const Wide grad = load_wide(at, row.grad);
    of_row.add(weight != nullptr ? hn::Mul(grad, load_wide(at, weight)) : grad, deviation);
    if (sums.for_bias == nullptr) return;
    const Wide normalized = hn::MulAdd(deviation, scale, shift);
    at.store(hn::Add(grad, at.load(sums.for_bias)), sums.for_bias);
    at.store(hn::MulAdd(grad, normalized, at.load(sums.for_weight)), sums.for_weight);
  });
  if (x_grad == nullptr) return;
  const Affine<T> map = statistics.backward_map<T>(of_row.total().with_mean_if(centers), row.width);
  for_each_portion(d, row.width, [&](auto at) HWY_ATTR {
    const auto grad = load(at, row.grad);
    const auto rest = apply(d, map, load(at, row.x));
    const auto unscaled =
        weight != nullptr ? hn::MulAdd(grad, at.load(weight), rest) : hn::Add(grad, rest);
    store(at, hn::Mul(unscaled, hn::Set(d, map.grad_scale)), x_grad);
  });
}

/// The first channel of the group after the one that starts at `channel`.
HWY_INLINE std::int64_t next_group(const GroupSplit& split, std::int64_t channel) {
  return channel + split.run < split.sample.size ? channel + split.run : 0;
}

template <class S, class T = Compute<S>>
HWY_FLATTEN void group_norm(Rows<S> in, std::int64_t first, GroupSplit split,
                            GroupForward<T> forward, S* y) {
  const std::int64_t cells = split.sample.inner;
  const auto measure = [&](std::int64_t i) HWY_ATTR {
    const S* const x = in.x + i * in.width;
    const double pivot = forward.pivot(static_cast<T>(x[0]));
    forward.finalize(first + i, sum_row<S>(x, nullptr, in.width, pivot), pivot);
  };
  measure(0);
  std::int64_t channel = first * split.run % split.sample.size;
  for (std::int64_t i = 0; i < in.rows; ++i, y += in.width, channel = next_group(split, channel)) {
    const S* const x = in.x + i * in.width;
    const bool has_next = i + 1 < in.rows;
    if (has_next && cells >= long_row) {
      const double pivot = forward.pivot(static_cast<T>(x[in.width]));
      Sums of_next{0, 0};
      for (std::int64_t k = 0, start = 0; k < split.run; ++k, start += cells) {
        const Affine<T> map = forward.map(first + i, channel + k);
        const auto map_part = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
          map_row<S>(x + start + begin, nullptr, end - begin, map, y + start + begin);
        };
        of_next = of_next + sum_row<S>(x + in.width + start, nullptr, cells, pivot,
                                       (first + i) * in.width + start, map_part);
      }
      forward.finalize(first + i + 1, of_next, pivot);
      continue;
    }
    // Measuring one row ahead hides the wait for its square root.
    if (has_next) measure(i + 1);
    if (cells == 1) {
      normalize_layer(x, in.width, forward.statistics[first + i],
                      cpu::skip(forward.weight, channel), cpu::skip(forward.bias, channel), y);
      continue;
    }
    for (std::int64_t k = 0, start = 0; k < split.run; ++k, start += cells) {
      map_row<S>(x + start, nullptr, cells, forward.map(first + i, channel + k), y + start);
    }
  }
}

template <class S, class T = Compute<S>>
HWY_FLATTEN void group_norm_backward(Rows<S> in, std::int64_t first, GroupSplit split,
                                     GroupBackward<T> backward, ParameterSums sums, S* x_grad) {
  const std::int64_t cells = split.sample.inner;
  std::int64_t channel = first * split.run % split.sample.size;
  if (cells == 1) {
    for (std::int64_t i = 0; i < in.rows; ++i, channel = next_group(split, channel)) {
      differentiate_layer(in.part(i, i + 1), backward.centers, cpu::skip(backward.weight, channel),
                          backward.statistics[first + i], sums.from(channel),
                          cpu::skip(x_grad, i * in.width));
    }
    return;
  }

  // Each turn sums one group, and maps the one before it.
  Affine<T> earlier_map{};
  std::int64_t earlier_channel = 0;
  for (std::int64_t i = 0; i <= in.rows; ++i) {
    const bool maps = i > 0 && x_grad != nullptr;
    Sums of_group{0, 0};
    for (std::int64_t k = 0, start = i * in.width; k < split.run; ++k, start += cells) {
      const Affine<T> map = backward.channel_map(earlier_map, earlier_channel + k);
      const auto map_part = [&](std::int64_t begin, std::int64_t end) HWY_ATTR {
        const std::int64_t at = start - in.width + begin;
        if (maps) map_row(in.x + at, in.grad + at, end - begin, map, x_grad + at);
      };
      if (i == in.rows) {
        map_part(0, cells);
        continue;
      }
      const Sums own = sum_row(in.x + start, in.grad + start, cells, backward.pivot(first + i),
                               (first - 1) * in.width + start, map_part);
      sums.add(channel + k, backward.for_parameters(first + i, own));
      of_group = of_group + backward.for_group(channel + k, own);
    }
    if (i < in.rows) earlier_map = backward.group_map(first + i, of_group);
    earlier_channel = std::exchange(channel, next_group(split, channel));
  }
}

template <class S>
constexpr cpu::NormLoops<S> loops{sum_rows<S>,    map_rows<S>,   sum_columns<S>,
                                  map_columns<S>, group_norm<S>, group_norm_backward<S>};
cpu::AllNormLoops norm_loops() {
  return {loops<float>, loops<double>, loops<Float16>, loops<BFloat16>};
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(norm_loops)
#endif
