#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <type_traits>

#include <spool/ops/pool/cpu/loops.h>

#define HWY_TARGET_INCLUDE "spool/ops/pool/cpu/loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/core/cpu/simd_transpose-inl.h>
#include <spool/ops/pool/cpu/vectors-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;
using namespace simd;
using std::int64_t;

/// Calls `body(d)` with the widest vectors that are no longer than `length`, or with single lanes.
template <class T, class Body>
HWY_INLINE void with_vectors_for(int64_t length, const Body& body) {
  using Medium = hn::CappedTag<T, 32 / sizeof(T)>;
  using Narrow = hn::CappedTag<T, 16 / sizeof(T)>;
  if (length >= full_lanes<T>) return body(Full<T>());
  if (length >= lanes_of<Medium>) return body(Medium());
  if (length >= lanes_of<Narrow>) return body(Narrow());
  body(hn::CappedTag<T, 1>());
}

/// Lane i is from[offsets[i]], for offsets within `Vectors` vectors, all of which are read. That is
/// several times faster than a gather instruction.
template <int Vectors, class D, class Offsets>
HWY_INLINE hn::Vec<D> load_at(D d, const hn::TFromD<D>* from, Offsets offsets) {
  const hn::RebindToSigned<D> di;
  if constexpr (Vectors == 1) {
    const auto lanes = hn::And(offsets, hn::Set(di, lanes_of<D> - 1));
    return hn::TableLookupLanes(hn::LoadU(d, from), hn::IndicesFromVec(d, lanes));
#if HWY_TARGET == HWY_AVX3
    // Older releases of Highway have no lookup in two vectors.
  } else if constexpr (Vectors == 2 && std::is_same_v<D, Full<float>>) {
    return {_mm512_permutex2var_ps(hn::LoadU(d, from).raw, offsets.raw,
                                   hn::LoadU(d, from + lanes_of<D>).raw)};
#endif
  } else {
    constexpr int64_t half = Vectors / 2 * lanes_of<D>;
    return hn::IfThenElse(hn::RebindMask(d, hn::TestBit(offsets, hn::Set(di, half))),
                          load_at<Vectors / 2>(d, from + half, offsets),
                          load_at<Vectors / 2>(d, from, offsets));
  }
}

/// The spans of a RowPass from `index` on, one in each lane.
template <int Vectors, class D>
class SpanLanes {
 public:
  using T = hn::TFromD<D>;

  HWY_INLINE SpanLanes(const RowPass<T>& pass, int64_t index)
      : start_(static_cast<int64_t>(pass.firsts[index]) - pass.origin),
        offsets_(hn::BitCast(
            di, hn::Sub(hn::LoadU(du, pass.firsts + index), hn::Set(du, pass.firsts[index])))),
        counts_(hn::BitCast(di, hn::LoadU(du, pass.counts + index))),
        skipped_taps_(hn::LoadU(du, pass.skipped_taps + index)) {}

  /// Where the first lane's span starts in a row.
  HWY_INLINE int64_t start() const { return start_; }
  HWY_INLINE auto skipped_taps() const { return skipped_taps_; }
  /// Which spans have an element i, and those elements.
  HWY_INLINE auto have(int64_t i) const {
    return hn::RebindMask(D(), hn::Gt(counts_, hn::Set(di, static_cast<hwy::MakeSigned<T>>(i))));
  }
  HWY_INLINE auto load(const T* row, int64_t i) const {
    return load_at<Vectors>(D(), row + start_ + i, offsets_);
  }

 private:
  static constexpr hn::RebindToSigned<D> di{};
  static constexpr hn::RebindToUnsigned<D> du{};

  int64_t start_;
  hn::Vec<hn::RebindToSigned<D>> offsets_;
  hn::Vec<hn::RebindToSigned<D>> counts_;
  hn::Vec<hn::RebindToUnsigned<D>> skipped_taps_;
};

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
    const auto sum = count == 0 ? hn::Zero(d) : in_order(d, pass.in.data + in, pitch, count);
    if constexpr (std::is_same_v<D, Full<T>>) {
      if (pass.streams) return hn::Stream(sum, d, to);
    }
    hn::StoreU(sum, d, to);
  }

  template <int Vectors, class D, class T>
  static HWY_INLINE void apply(const SpanLanes<Vectors, D>& spans, const RowPass<T>& pass,
                               int64_t longest, int64_t in, int64_t out, int64_t /*out_tap*/) {
    const T* row = pass.in.data + in;
    auto sum = hn::IfThenElseZero(spans.have(0), spans.load(row, 0));
    for (int64_t i = 1; i < longest; ++i) {
      sum = hn::IfThenElse(spans.have(i), hn::Add(sum, spans.load(row, i)), sum);
    }
    hn::StoreU(sum, D(), pass.out.data + out);
  }
};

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

  template <int Vectors, class D, class T>
  static HWY_INLINE void apply(const SpanLanes<Vectors, D>& spans, const RowPass<T>& pass,
                               int64_t longest, int64_t in, int64_t out, int64_t out_tap) {
    const T* row = pass.in.data + in;
    const hn::RebindToUnsigned<D> du;
    auto tap = spans.skipped_taps();
    auto best_tap = tap;
    auto best = spans.load(row, 0);
    for (int64_t i = 1; i < longest; ++i) {
      const auto value = spans.load(row, i);
      const auto wins = hn::And(displaces(value, best), spans.have(i));
      best = hn::IfThenElse(wins, value, best);
      tap = hn::Add(tap, hn::Set(du, 1));
      best_tap = hn::IfThenElse(hn::RebindMask(du, wins), tap, best_tap);
    }
    hn::StoreU(best, D(), pass.out.data + out);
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
    if (pass.ahead.out != nullptr) prefetch(pass.ahead.out + out + i);
    Op::apply(d, pass, count, skipped, pitch, in + i, out + i, out_tap + i);
  }
  if (pass.ahead.out != nullptr) prefetch(pass.ahead.out + out + last);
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
      if (pass.ahead.in != nullptr) {
        const int64_t stop = in + span.count * pass.in.item_pitch;
        for (fetched = std::max(fetched, in); fetched < stop; fetched += planes_per_line<T>) {
          prefetch(pass.ahead.in + fetched);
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
  with_vectors_for<T>(pass.length, [&](auto d) HWY_ATTR { run_with<Op>(d, pass); });
}

template <class T>
void max(const AxisPass<T>& pass) {
  if (pass.out_taps.data == nullptr) return run<Max<Taps::none>>(pass);
  if (pass.in_taps == nullptr) return run<Max<Taps::start>>(pass);
  run<Max<Taps::extend>>(pass);
}

/// A column of vectors at a time, so that its spans stay in registers. The last column may overlap
/// the one before.
template <class Op, int Vectors, class D, class T>
HWY_INLINE void run_columns(const RowPass<T>& pass, int64_t longest) {
  for (int64_t next = 0; next < pass.length; next += lanes_of<D>) {
    const int64_t x = std::min(next, pass.length - lanes_of<D>);
    const SpanLanes<Vectors, D> spans(pass, x);
    for (int64_t row = 0; row < pass.rows; ++row) {
      const int64_t in = row * pass.in.group_pitch;
      const int64_t out = row * pass.out.group_pitch + x;
      if (pass.ahead.in != nullptr) {
        for (int64_t i = 0; i < Vectors * lanes_of<D>; i += planes_per_line<T>) {
          prefetch(pass.ahead.in + in + spans.start() + i);
        }
      }
      if (pass.ahead.out != nullptr) prefetch(pass.ahead.out + out);
      Op::apply(spans, pass, longest, in, out, row * pass.out_taps.group_pitch + x);
    }
  }
}

template <class Op, int Vectors, class D, class T>
HWY_NOINLINE void run_rows_with(const RowPass<T> pass) {
  switch (pass.longest) {
    case 2: return run_columns<Op, Vectors, D>(pass, 2);
    case 3: return run_columns<Op, Vectors, D>(pass, 3);
    default: return run_columns<Op, Vectors, D>(pass, pass.longest);
  }
}

template <class Op, class T>
void run_rows(const RowPass<T>& pass) {
  const auto run = [&]<class D>(D /*d*/) HWY_ATTR {
    if (pass.advance <= 1) return run_rows_with<Op, 1, D>(pass);
    if (pass.advance == 2) return run_rows_with<Op, 2, D>(pass);
    run_rows_with<Op, RowPass<T>::longest_advance, D>(pass);
  };
  if (pass.length >= full_lanes<T>) return run(Full<T>());
  run(hn::CappedTag<T, RowPass<T>::shortest_row>());
}

template <class T>
void max_rows(const RowPass<T>& pass) {
  if (pass.out_taps.data == nullptr) return run_rows<Max<Taps::none>>(pass);
  run_rows<Max<Taps::start>>(pass);
}

/// For items of one element, and at least a vector of them.
template <class D, class T>
void divide_rows(D d, const Division<T> division) {
  const int64_t last = std::ssize(division.columns) - lanes_of<D>;
  for (int64_t row = 0; row < std::ssize(division.rows); ++row) {
    const auto factor = hn::Set(d, division.factor * static_cast<T>(division.rows[row].divisor));
    const T* from = division.in.data + row * division.in.group_pitch;
    T* to = division.out.data + row * division.out.group_pitch;
    const auto quotient = [&](int64_t x) HWY_ATTR {
      prefetch(from + x + division.lead);
      return hn::Div(hn::LoadU(d, from + x),
                     hn::Mul(factor, hn::LoadU(d, division.column_divisors + x)));
    };
    // The last vector may overlap the one before, so it is read before any is written.
    const auto rest = quotient(last);
    for (int64_t x = 0; x < last; x += lanes_of<D>) hn::StoreU(quotient(x), d, to + x);
    hn::StoreU(rest, d, to + last);
  }
}

template <class T>
void divide(const Division<T>& division) {
  const auto [factor, rows, columns, length, in, out, column_divisors, lead] = division;
  if (columns.empty()) return;
  if (column_divisors != nullptr) {
    return with_vectors_for<T>(std::ssize(columns),
                               [&](auto d) HWY_ATTR { divide_rows(d, division); });
  }
  using D = hn::ScalableTag<T>;
  const D d;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const T row_divisor = factor * static_cast<T>(rows[row].divisor);
    const T* from = in.data + row * in.group_pitch;
    T* to = out.data + row * out.group_pitch;
    for (const Span& column : columns) {
      const T divisor = row_divisor * static_cast<T>(column.divisor);
      int64_t i = 0;
      for (; i + lanes_of<D> <= length; i += lanes_of<D>) {
        prefetch(from + i + lead);
        hn::StoreU(hn::Div(hn::LoadU(d, from + i), hn::Set(d, divisor)), d, to + i);
      }
      for (; i < length; ++i) to[i] = from[i] / divisor;
      from += in.item_pitch;
      to += out.item_pitch;
    }
  }
}

template <class T>
void average_runs(T* to, const T* from, int64_t count, int64_t length) {
  const Full<T> d;
  for (int64_t i = 0; i < count; ++i, from += length) {
    // Two sums take turns, so that additions overlap.
    auto sum = hn::Zero(d);
    auto other = hn::Zero(d);
    for_each_portion(d, length, [&](auto at) HWY_ATTR {
      const auto next = hn::Add(other, at.load(from));
      other = sum;
      sum = next;
    });
    to[i] = hn::GetLane(hn::SumOfLanes(d, hn::Add(sum, other))) / static_cast<T>(length);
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

void end_streams() { hwy::FlushStream(); }

template <class T>
constexpr PoolLoops<T> loops = {.sum = run<Sum>,
                                .max = max,
                                .sum_rows = run_rows<Sum>,
                                .max_rows = max_rows,
                                .divide = divide,
                                .average_runs = average_runs,
                                .interleave = interleave,
                                .store_values = store,
                                .store_narrow_taps = store,
                                .store_wide_taps = store,
                                .stream = stream_out,
                                .end_streams = end_streams};

AllPoolLoops pool_loops() { return {loops<float>, loops<double>}; }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(pool_loops)
#endif
