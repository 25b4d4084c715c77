#include <spool/core/cpu/simd.h>

#include <algorithm>

#include <spool/ops/pool/cpu/loops.h>

#define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/core/cpu/simd_transpose-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;
using namespace simd;
using std::int64_t;

/// Prefetches into the L2 cache, which allows more outstanding misses than L1.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

struct Sum {
  template <class D, class T>
  static HWY_INLINE auto in_order(D d, const T* from, int64_t pitch, int64_t count) {
    auto sum = hn::LoadU(d, from);
    for (int64_t i = 1; i < count; ++i) sum = hn::Add(sum, hn::LoadU(d, from + i * pitch));
    return sum;
  }

  /// Keeps the rounding error of a long window from growing with its length.
  static constexpr int64_t longest_in_order = 64;
  template <class D, class T>
  static HWY_NOINLINE void pairwise(D d, T* to, const T* from, int64_t pitch, int64_t count) {
    if (count <= longest_in_order) return hn::StoreU(in_order(d, from, pitch, count), d, to);
    T rest[lanes_of<D>];
    pairwise(d, to, from, pitch, count / 2);
    pairwise(d, rest, from + count / 2 * pitch, pitch, count - count / 2);
    hn::StoreU(hn::Add(hn::LoadU(d, to), hn::LoadU(d, rest)), d, to);
  }

  template <class D, class T>
  static HWY_INLINE void apply(D d, const AxisPass<T>& pass, int64_t count, int64_t /*skipped*/,
                               int64_t pitch, int64_t in, int64_t out, int64_t /*out_tap*/) {
    T* to = pass.out.data + out;
    if (count > longest_in_order) return pairwise(d, to, pass.in.data + in, pitch, count);
    hn::StoreU(count == 0 ? hn::Zero(d) : in_order(d, pass.in.data + in, pitch, count), d, to);
  }
};

/// Whether a later value displaces the best so far: it is larger, or the first NaN.
template <class V>
HWY_INLINE auto displaces(V value, V best) {
  return hn::AndNot(hn::Le(value, best), hn::Eq(best, best));
}

enum class Taps { none, start, extend };

template <Taps taps>
struct Max {
  template <class D, class T>
  static HWY_INLINE void apply(D d, const AxisPass<T>& pass, int64_t count, int64_t skipped,
                               int64_t pitch, int64_t in, int64_t out, int64_t out_tap) {
    const hn::RebindToUnsigned<D> du;
    const auto weight = hn::Set(du, pass.tap_weight);
    auto tap = hn::Set(du, static_cast<Tap<T>>(skipped) * pass.tap_weight);
    auto best_tap = tap;
    if constexpr (taps == Taps::extend) best_tap = hn::Add(tap, hn::LoadU(du, pass.in_taps + in));
    auto best = hn::LoadU(d, pass.in.data + in);
    for (int64_t i = 1; i < count; ++i) {
      const auto value = hn::LoadU(d, pass.in.data + in + i * pitch);
      const auto wins = displaces(value, best);
      best = hn::IfThenElse(wins, value, best);
      auto whole_tap = tap = hn::Add(tap, weight);
      if constexpr (taps == Taps::extend) {
        whole_tap = hn::Add(tap, hn::LoadU(du, pass.in_taps + in + i * pitch));
      }
      best_tap = hn::IfThenElse(hn::RebindMask(du, wins), whole_tap, best_tap);
    }
    hn::StoreU(best, d, pass.out.data + out);
    if constexpr (taps != Taps::none) hn::StoreU(best_tap, du, pass.out_taps.data + out_tap);
  }
};

/// One output item, of at least one vector. Its last vector may overlap the one before.
template <class Op, class D, class T>
HWY_INLINE void combine(D d, const AxisPass<T>& pass, int64_t count, int64_t skipped, int64_t in,
                        int64_t out, int64_t out_tap) {
  const int64_t pitch = pass.step * pass.in.item_pitch;
  const int64_t last = pass.length - lanes_of<D>;
  for (int64_t i = 0; i < last; i += lanes_of<D>) {
    if (pass.ahead.out != 0) prefetch(pass.out.data + out + i + pass.ahead.out);
    Op::apply(d, pass, count, skipped, pitch, in + i, out + i, out_tap + i);
  }
  if (pass.ahead.out != 0) prefetch(pass.out.data + out + last + pass.ahead.out);
  Op::apply(d, pass, count, skipped, pitch, in + last, out + last, out_tap + last);
}

/// `pass` is a copy, so that the compiler knows that no store changes it.
template <class Op, class D, class T>
HWY_NOINLINE void run_with(D d, const AxisPass<T> pass) {
  for (int64_t group = 0; group < pass.groups; ++group) {
    const int64_t first_in = group * pass.in.group_pitch - pass.origin * pass.in.item_pitch;
    int64_t out = group * pass.out.group_pitch;
    int64_t out_tap = group * pass.out_taps.group_pitch;
    int64_t fetched = 0;
    for (const Span& span : pass.spans) {
      const int64_t in = first_in + span.first * pass.in.item_pitch;
      if (pass.ahead.in != 0) {
        const int64_t stop = in + span.count * pass.in.item_pitch;
        for (fetched = std::max(fetched, in); fetched < stop; fetched += planes_per_line<T>) {
          prefetch(pass.in.data + fetched + pass.ahead.in);
        }
      }
      // A constant count unrolls the commonest windows.
      switch (span.count) {
        case 2: combine<Op>(d, pass, 2, span.skipped_taps, in, out, out_tap); break;
        case 3: combine<Op>(d, pass, 3, span.skipped_taps, in, out, out_tap); break;
        default: combine<Op>(d, pass, span.count, span.skipped_taps, in, out, out_tap);
      }
      out += pass.out.item_pitch;
      out_tap += pass.out_taps.item_pitch;
    }
  }
}

template <class Op, class T>
void run(const AxisPass<T>& pass) {
  using Widest = hn::ScalableTag<T>;
  using Narrow = hn::CappedTag<T, 16 / sizeof(T)>;
  if (pass.length >= lanes_of<Widest>) return run_with<Op>(Widest(), pass);
  if (pass.length >= lanes_of<Narrow>) return run_with<Op>(Narrow(), pass);
  run_with<Op>(hn::CappedTag<T, 1>(), pass);
}

template <class T>
void max(const AxisPass<T>& pass) {
  if (pass.out_taps.data == nullptr) return run<Max<Taps::none>>(pass);
  if (pass.in_taps == nullptr) return run<Max<Taps::start>>(pass);
  run<Max<Taps::extend>>(pass);
}

template <class T>
void divide(const Division<T>& division) {
  using D = hn::ScalableTag<T>;
  const D d;
  const auto [factor, rows, columns, length, in, out] = division;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const T row_divisor = factor * static_cast<T>(rows[row].divisor);
    const T* from = in.data + row * in.group_pitch;
    T* to = out.data + row * out.group_pitch;
    for (const Span& column : columns) {
      const T divisor = row_divisor * static_cast<T>(column.divisor);
      int64_t i = 0;
      for (; i + lanes_of<D> <= length; i += lanes_of<D>) {
        hn::StoreU(hn::Div(hn::LoadU(d, from + i), hn::Set(d, divisor)), d, to + i);
      }
      for (; i < length; ++i) to[i] = from[i] / divisor;
      from += in.item_pitch;
      to += out.item_pitch;
    }
  }
}

template <class T>
void interleave(T* to, const T* from, Planes planes) {
  using D = hn::ScalableTag<T>;
  const D d;
  constexpr int64_t line = planes_per_line<T>;
  int64_t starts[line];
  for (int64_t i = 0; i < line; ++i) starts[i] = std::min(i, planes.count - 1) * planes.pitch;
  if (planes.length < lanes_of<D>) {
    for (int64_t at = 0; at < planes.length; ++at) {
      for (int64_t i = 0; i < line; ++i) to[at * line + i] = from[starts[i] + at];
    }
    return;
  }
  // Planes often map to one cache set, so only as many are read at once as a vector has lanes.
  for (int64_t plane = 0; plane < line; plane += lanes_of<D>) {
    for (int64_t next = 0; next < planes.length; next += lanes_of<D>) {
      const int64_t at = std::min(next, planes.length - lanes_of<D>);
      hn::Vec<D> square[lanes_of<D>];
      const auto run = [&](int64_t i) { return from + starts[plane + i] + at; };
      load_transposed(d, run, square);
      if (next % line == 0) {
#pragma GCC unroll 16
        for (int64_t i = 0; i < lanes_of<D>; ++i) prefetch(run(i) + planes.next);
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < lanes_of<D>; ++i)
        hn::StoreU(square[i], d, to + (at + i) * line + plane);
    }
  }
}

template <class D, class To>
HWY_INLINE void store_as(D d, hn::Vec<D> values, To* to) {
  if constexpr (std::is_same_v<hn::TFromD<D>, To>) {
    hn::StoreU(values, d, to);
  } else {
    const hn::Rebind<To, D> narrow;
    hn::StoreU(hn::TruncateTo(narrow, values), narrow, to);
  }
}

template <class To, class From>
void store_run(To* to, const From* from, int64_t length) {
  using D = hn::ScalableTag<From>;
  const D d;
  int64_t i = 0;
  for (; i + lanes_of<D> <= length; i += lanes_of<D>) store_as(d, hn::LoadU(d, from + i), to + i);
  for (; i < length; ++i) to[i] = static_cast<To>(from[i]);
}

template <class To, class From>
void store(To* to, const From* from, Planes planes) {
  if (planes.count == 0) return store_run(to, from, planes.length);
  using D = hn::ScalableTag<From>;
  const D d;
  constexpr int64_t line = planes_per_line<From>;
  if (planes.length < lanes_of<D>) {
    for (int64_t i = 0; i < planes.count; ++i) {
      for (int64_t at = 0; at < planes.length; ++at) {
        to[i * planes.pitch + at] = static_cast<To>(from[at * line + i]);
      }
    }
    return;
  }
  for (int64_t plane = 0; plane < planes.count; plane += lanes_of<D>) {
    for (int64_t next = 0; next < planes.length; next += lanes_of<D>) {
      const int64_t at = std::min(next, planes.length - lanes_of<D>);
      hn::Vec<D> square[lanes_of<D>];
      load_transposed(d, [&](int64_t i) { return from + (at + i) * line + plane; }, square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < lanes_of<D>; ++i) {
        if (plane + i >= planes.count) break;
        To* run = to + (plane + i) * planes.pitch;
        store_as(d, square[i], run + at);
        if (next % line == 0) prefetch(run + at + planes.next);
      }
    }
  }
}

template <class T>
constexpr PoolLoops<T> loops = {.sum = run<Sum>,
                                .max = max,
                                .divide = divide,
                                .interleave = interleave,
                                .store_values = store,
                                .store_narrow_taps = store,
                                .store_wide_taps = store};

AllPoolLoops pool_loops() { return {loops<float>, loops<double>}; }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(pool_loops)
#endif
