// Two ways to vectorise a loop over the slices of an [outer, size, inner] array, with one
// interface, so that a kernel is written once for any axis.
//
// A group is one or more slices that are walked together. `for_each(f)` calls `f(offset, count)`
// for each of its vectors; `max` and `sums` reduce over each slice, leaving the results in all
// of that slice's lanes; `load_each` and `store_each` move one value for each slice.
#if defined(SPOOL_SIMD_SLICES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_SIMD_SLICES_INL_H
#undef SPOOL_SIMD_SLICES_INL_H
#else
#define SPOOL_SIMD_SLICES_INL_H
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/simd_math-inl.h>
#include <spool/core/cpu/simd_portion-inl.h>
#include <spool/core/cpu/simd_widening-inl.h>
#include <spool/core/layout.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::simd {

/// Sums are taken this many vectors at a time, which keeps those of long slices accurate.
inline constexpr std::int64_t vectors_per_subtotal = 256;

/// N sums that are taken in one pass, or a term of each.
template <class T, std::size_t N>
struct Sums {
  using D = hn::ScalableTag<T>;
  hn::Vec<D> each[N];

  /// It names every element: an implicit constructor would not be compiled for the SIMD target.
  template <class... V>
  static HWY_INLINE Sums zeros(V... first) {
    if constexpr (sizeof...(V) == N) {
      return {first...};
    } else {
      return zeros(first..., hn::Zero(D()));
    }
  }
  /// Adds the first `count` lanes of the terms.
  HWY_INLINE void add(const Sums& terms, std::int64_t count = lanes_of<D>) {
    for (std::size_t i = 0; i < N; ++i) {
      each[i] = hn::Add(each[i], keep_first(D(), terms.each[i], count, hn::Zero(D())));
    }
  }
};

/// Adds up subtotals by Kahan's method, so that the error does not grow with their number.
template <class Totals>
struct CompensatedSums {
  Totals totals;
  Totals excess;

  static HWY_INLINE CompensatedSums zeros() { return {Totals::zeros(), Totals::zeros()}; }
  /// Most slices have only a first subtotal.
  HWY_INLINE void add(const Totals& subtotals, bool is_first) {
    if (is_first) return void(totals = subtotals);
    for (std::size_t i = 0; i < std::size(totals.each); ++i) {
      const auto term = hn::Sub(subtotals.each[i], excess.each[i]);
      const auto total = hn::Add(totals.each[i], term);
      const auto error = hn::Sub(hn::Sub(total, totals.each[i]), term);
      excess.each[i] = hn::IfThenElseZero(hn::IsFinite(error), error);
      totals.each[i] = total;
    }
  }
};

/// The one sum of `f(offset, count)`, a vector, over each slice of a group.
template <class T, class Group, class F>
HWY_INLINE auto sum(const Group& group, const F& f) {
  return group
      .sums([&](std::int64_t at, std::int64_t count) HWY_ATTR { return Sums<T, 1>{f(at, count)}; })
      .each[0];
}

/// What the kernels over slices of T share.
template <class T>
struct Vectors {
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;

  /// The array is of T, or of 16-bit floats.
  template <class S>
  static HWY_INLINE V load(const S* from, int64_t count) {
    if (count == lanes_of<D>) return simd::load(WholePortion<D>{0}, from);
    return simd::load(PartialPortion<D>{0, count}, from);
  }
  template <class S>
  static HWY_INLINE void store(V values, S* to, int64_t count) {
    if (count == lanes_of<D>) return simd::store(WholePortion<D>{0}, values, to);
    simd::store(PartialPortion<D>{0, count}, values, to);
  }
  static HWY_INLINE V all(double value) { return hn::Set(D(), static_cast<T>(value)); }

  /// sum(exp(x - peak)) - 1 for each slice of the group. The terms that are 1 are summed apart.
  template <class Group, class S>
  static HWY_INLINE V excess_of(const Group& group, const S* x, V peak) {
    const auto [small, ones] =
        group
            .sums([&](int64_t at, int64_t count) HWY_ATTR {
              const V shifted = hn::Sub(load(x + at, count), peak);
              const auto is_peak = hn::Eq(shifted, all(0));
              return Sums<T, 2>{hn::IfThenZeroElse(is_peak, simd::exp(D(), shifted)),
                                hn::IfThenElseZero(is_peak, all(1))};
            })
            .each;
    return hn::Add(small, hn::Sub(ones, all(1)));
  }
};

/// One contiguous slice, spread over the lanes.
template <class T>
struct Row {
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;
  static constexpr std::int64_t slices = 1;
  static constexpr std::int64_t stride = 1;
  std::int64_t size;

  template <class F>
  HWY_INLINE void for_each(const F& f, std::int64_t begin, std::int64_t end) const {
    for (; begin + lanes_of<D> <= end; begin += lanes_of<D>) f(begin, lanes_of<D>);
    if (begin < end) f(begin, end - begin);
  }
  template <class F>
  HWY_INLINE void for_each(const F& f) const {
    for_each(f, 0, size);
  }
  template <class S>
  HWY_INLINE V max(const S* x) const {
    const V lowest = hn::Set(D(), -std::numeric_limits<T>::infinity());
    V peak = lowest;
    for_each([&](std::int64_t at, std::int64_t count) HWY_ATTR {
      peak = hn::Max(peak, keep_first(D(), Vectors<T>::load(x + at, count), count, lowest));
    });
    return hn::MaxOfLanes(D(), peak);
  }
  template <class F>
  HWY_INLINE auto sums(const F& f) const {
    using Totals = decltype(f(0, 0));
    constexpr std::int64_t stretch = vectors_per_subtotal * lanes_of<D>;
    auto sum = CompensatedSums<Totals>::zeros();
    for (std::int64_t start = 0; start < size; start += stretch) {
      Totals subtotals = Totals::zeros();
      const auto add = [&](std::int64_t at, std::int64_t count)
                           HWY_ATTR { subtotals.add(f(at, count), count); };
      for_each(add, start, std::min(start + stretch, size));
      sum.add(subtotals, start == 0);
    }
    for (V& total : sum.totals.each) total = hn::SumOfLanes(D(), total);
    return sum.totals;
  }
  HWY_INLINE V load_each(const T* from) const { return hn::Set(D(), *from); }
  HWY_INLINE void store_each(V values, T* to) const { *to = hn::GetLane(values); }
};

/// Neighbouring strided slices, one in each lane.
template <class T>
struct Columns {
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;
  std::int64_t slices;
  std::int64_t stride;
  std::int64_t size;

  template <class F>
  HWY_INLINE void for_each(const F& f) const {
    for (std::int64_t row = 0; row < size; ++row) f(row * stride, slices);
  }
  template <class S>
  HWY_INLINE V max(const S* x) const {
    V peak = hn::Set(D(), -std::numeric_limits<T>::infinity());
    for_each([&](std::int64_t at, std::int64_t count)
                 HWY_ATTR { peak = hn::Max(peak, Vectors<T>::load(x + at, count)); });
    return peak;
  }
  template <class F>
  HWY_INLINE auto sums(const F& f) const {
    using Totals = decltype(f(0, 0));
    auto sum = CompensatedSums<Totals>::zeros();
    for (std::int64_t start = 0; start < size; start += vectors_per_subtotal) {
      Totals subtotals = Totals::zeros();
      for (std::int64_t row = start; row < std::min(start + vectors_per_subtotal, size); ++row) {
        subtotals.add(f(row * stride, slices));
      }
      sum.add(subtotals, start == 0);
    }
    return sum.totals;
  }
  HWY_INLINE V load_each(const T* from) const { return load_first(D(), from, slices); }
  HWY_INLINE void store_each(V values, T* to) const { store_first(values, D(), to, slices); }
};

template <class T, class Body>
HWY_FLATTEN void for_rows(std::int64_t size, std::int64_t begin, std::int64_t end,
                          const Body body) {
  for (std::int64_t row = begin; row < end; ++row) body(Row<T>{size}, row * size, row);
}

template <class T, class Body>
HWY_FLATTEN void for_columns(const AxisSplit split, std::int64_t begin, std::int64_t end,
                             const Body body) {
  constexpr std::int64_t width = full_lanes<T>;
  const std::int64_t across = ceil_div(split.inner, width);
  for (std::int64_t group = begin; group < end; ++group) {
    const std::int64_t outer = group / across;
    const std::int64_t column = group % across * width;
    body(Columns<T>{std::min(width, split.inner - column), split.inner, split.size},
         outer * split.size * split.inner + column, outer * split.inner + column);
  }
}

/// Calls `body(group, offset of its first element, number of its first slice)`, in parallel.
template <class T, class Body>
void for_each_group(const AxisSplit& split, const Body& body) {
  constexpr std::int64_t width = full_lanes<T>;
  constexpr std::int64_t element_cost = 4;
  if (split.inner == 1) {
    parallel_for(
        split.outer, element_cost * (split.size + width),
        [&](std::int64_t begin, std::int64_t end) { for_rows<T>(split.size, begin, end, body); });
  } else {
    parallel_for(
        split.outer * ceil_div(split.inner, width), element_cost * split.size * width,
        [&](std::int64_t begin, std::int64_t end) { for_columns<T>(split, begin, end, body); });
  }
}

}  // namespace spool::detail::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();

#endif
