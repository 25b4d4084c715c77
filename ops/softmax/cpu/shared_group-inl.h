// A third kind of group for core/cpu/simd_slices-inl.h: one that is so long that threads share it.
#if defined(SPOOL_SOFTMAX_SHARED_GROUP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPOOL_SOFTMAX_SHARED_GROUP_INL_H
#undef SPOOL_SOFTMAX_SHARED_GROUP_INL_H
#else
#define SPOOL_SOFTMAX_SHARED_GROUP_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <limits>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/simd_slices-inl.h>
#include <spool/core/layout.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE::simd {

/// A Row if `stride` is 1, and otherwise Columns. Threads take whole subtotals, which are then
/// added in order, so the results have the same bits as theirs.
template <class T>
struct SharedGroup {
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;
  static constexpr std::int64_t lanes = lanes_of<D>;
  std::int64_t slices;
  std::int64_t stride;
  std::int64_t size;

  template <class F>
  HWY_INLINE void for_each(const F& f) const {
    for_each_stretch([&](std::int64_t stretch) HWY_ATTR { walk(stretch, f); });
  }
  template <class S>
  HWY_INLINE V max(const S* x) const {
    const V lowest = hn::Set(D(), -std::numeric_limits<T>::infinity());
    std::vector<T> peaks(stretches() * lanes);
    for_each_stretch([&](std::int64_t stretch) HWY_ATTR {
      V peak = lowest;
      walk(stretch, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
        peak = hn::Max(peak, keep_first(D(), Vectors<T>::load(x + at, count), count, lowest));
      });
      hn::StoreU(peak, D(), &peaks[stretch * lanes]);
    });
    if (stride == 1) return Row<T>{std::ssize(peaks)}.max(peaks.data());
    return Columns<T>{slices, lanes, stretches()}.max(peaks.data());
  }
  template <class F>
  HWY_INLINE auto sums(const F& f) const {
    using Totals = decltype(f(0, 0));
    constexpr std::int64_t kinds = sizeof(Totals) / sizeof(V);
    std::vector<T> stored(stretches() * kinds * lanes);
    for_each_stretch([&](std::int64_t stretch) HWY_ATTR {
      const Totals subtotals = subtotals_of(stretch, f);
      for (std::int64_t i = 0; i < kinds; ++i) {
        hn::StoreU(subtotals.each[i], D(), &stored[(stretch * kinds + i) * lanes]);
      }
    });
    auto sum = CompensatedSums<Totals>::zeros();
    for (std::int64_t stretch = 0; stretch < stretches(); ++stretch) {
      Totals subtotals = Totals::zeros();
      for (std::int64_t i = 0; i < kinds; ++i) {
        subtotals.each[i] = hn::LoadU(D(), &stored[(stretch * kinds + i) * lanes]);
      }
      sum.add(subtotals, stretch == 0);
    }
    if (stride == 1) {
      for (V& total : sum.totals.each) total = hn::SumOfLanes(D(), total);
    }
    return sum.totals;
  }

 private:
  /// How many elements of a slice one subtotal covers.
  std::int64_t stretch_size() const { return vectors_per_subtotal * (stride == 1 ? lanes : 1); }
  std::int64_t stretches() const { return ceil_div(size, stretch_size()); }

  template <class Body>
  HWY_INLINE void for_each_stretch(const Body& body) const {
    parallel_for_each(stretches(), vectors_per_subtotal * lanes, body);
  }
  template <class F>
  HWY_INLINE HWY_FLATTEN void walk(std::int64_t stretch, const F f) const {
    const std::int64_t begin = stretch * stretch_size();
    const std::int64_t end = std::min(begin + stretch_size(), size);
    if (stride == 1) return Row<T>{size}.for_each(f, begin, end);
    for (std::int64_t row = begin; row < end; ++row) f(row * stride, slices);
  }
  /// By the loops of Row and Columns, so that the same products are fused with their additions.
  template <class F>
  HWY_INLINE HWY_FLATTEN auto subtotals_of(std::int64_t stretch, const F f) const {
    const std::int64_t begin = stretch * stretch_size();
    const std::int64_t end = std::min(begin + stretch_size(), size);
    if (stride != 1) {
      return Columns<T>{slices, stride, end - begin}.sums(
          [&](std::int64_t at, std::int64_t count)
              HWY_ATTR { return f(begin * stride + at, count); });
    }
    auto subtotals = decltype(f(0, 0))::zeros();
    Row<T>{size}.for_each([&](std::int64_t at, std::int64_t count)
                              HWY_ATTR { subtotals.add(f(at, count), count); },
                          begin, end);
    return subtotals;
  }
};

/// for_each_group, except that groups too few for the threads are taken in turn, each by them all.
template <class T, class Body>
void share_groups(const AxisSplit& split, const Body& body) {
  constexpr std::int64_t width = full_lanes<T>;
  const std::int64_t groups = split.outer * ceil_div(split.inner, width);
  if (2 * groups > threads_for(split.size * (split.inner == 1 ? 1 : width))) {
    return for_each_group<T>(split, body);
  }
  for (std::int64_t outer = 0; outer < split.outer; ++outer) {
    for (std::int64_t column = 0; column < split.inner; column += width) {
      body(SharedGroup<T>{std::min(width, split.inner - column), split.inner, split.size},
           outer * split.size * split.inner + column, outer * split.inner + column);
    }
  }
}

}  // namespace spool::detail::HWY_NAMESPACE::simd
HWY_AFTER_NAMESPACE();

#endif
