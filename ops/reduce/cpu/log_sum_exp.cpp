#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/ops/reduce/cpu/log_sum_exp.h>
#include <spool/ops/reduce/detail/shifted_sum.h>

#define HWY_TARGET_INCLUDE "spool/ops/reduce/cpu/log_sum_exp.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_math-inl.h>
#include <spool/core/cpu/simd_slices-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using std::int64_t;

/// A body for for_each_group, which finds the shift and the excess of each slice.
template <class T>
struct SumShifted {
  const T* x;
  T* shifts;
  T* excesses;

  template <class Group>
  HWY_INLINE void operator()(const Group& group, int64_t start, int64_t slice) const {
    const auto largest = hn::Set(Full<T>(), std::numeric_limits<T>::max());
    const auto peak = group.max(x + start);
    // A NaN fails the comparison, and its own term passes it on.
    const auto shift =
        hn::IfThenElse(hn::Le(hn::Abs(peak), largest), peak, hn::CopySignToAbs(largest, peak));
    group.store_each(shift, shifts + slice);
    group.store_each(Vectors<T>::excess_of(group, x + start, shift), excesses + slice);
  }
};

/// Long slices are cut into parts, which threads share and which stay in the cache for their second
/// pass. The parts depend on the shape alone, and are added in double precision.
template <class T>
void sum_in_parts(const SumShifted<T>& whole, const AxisSplit& split, int64_t length) {
  const int64_t inner = split.inner;
  const int64_t parts = ceil_div(split.size, length);
  const int64_t across = ceil_div(inner, full_lanes<T>);
  std::vector<T> shifts(split.outer * parts * inner);
  std::vector<T> excesses(shifts.size());
  parallel_for_each(split.outer * parts * across, work_per_thread, [&](int64_t i) {
    const int64_t part = i / across;
    const int64_t top = part % parts * length;
    const int64_t size = std::min(length, split.size - top);
    const SumShifted<T> body{whole.x + (part / parts * split.size + top) * inner,
                             &shifts[part * inner], &excesses[part * inner]};
    if (inner == 1) return for_rows<T>(size, 0, 1, body);
    for_columns<T>({1, size, inner}, i % across, i % across + 1, body);
  });
  parallel_for_each(split.outer * inner, 32 * parts, [&](int64_t slice) {
    auto total = ShiftedSum::none<T>();
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t at = (slice / inner * parts + part) * inner + slice % inner;
      total = total + ShiftedSum{shifts[at], excesses[at]};
    }
    whole.shifts[slice] = static_cast<T>(total.shift);
    whole.excesses[slice] = static_cast<T>(total.excess);
  });
}

/// Reducing across lanes takes longer than a row this short, in bytes.
constexpr int64_t longest_transposed_row = 96;

/// Transposes a tile of short rows at a time, which gives each row one lane.
template <class T>
void sum_transposed(const SumShifted<T>& whole, int64_t rows, int64_t size) {
  constexpr int64_t height = 128;
  const cpu::GatherKernel gather = cpu::strided_copies(sizeof(T)).gather;
  parallel_for_each(ceil_div(rows, height), 4 * height * size, [&](int64_t band) {
    const int64_t top = band * height;
    const int64_t count = std::min(height, rows - top);
    alignas(64) T tile[height * longest_transposed_row / sizeof(T)];
    gather(tile, whole.x + top * size, size, 1, count, size);
    for_columns<T>({1, size, count}, 0, ceil_div(count, full_lanes<T>),
                   SumShifted<T>{tile, whole.shifts + top, whole.excesses + top});
  });
}

template <class T>
void log_sum_exp_as(T* y, const SumShifted<T> sums, const AxisSplit& split) {
  const int64_t longest = 4 * vectors_per_subtotal * (split.inner == 1 ? full_lanes<T> : 1);
  if (split.size > longest) {
    sum_in_parts(sums, split, longest);
  } else if (split.inner == 1 && split.size * sizeof(T) <= longest_transposed_row) {
    sum_transposed(sums, split.outer, split.size);
  } else {
    for_each_group<T>(split, sums);
  }
  // The logarithms get a loop of their own, so that several rows share a vector.
  parallel_for(split.outer * split.inner, 8, [=](int64_t begin, int64_t end) HWY_ATTR {
    for_each_portion(Full<T>(), begin, end, [=](auto at) HWY_ATTR {
      at.store(hn::Add(simd::log1p(Full<T>(), at.load(sums.excesses)), at.load(sums.shifts)), y);
    });
  });
}

void log_sum_exp(const LogSumExpResults& out, const Tensor& x, const AxisSplit& split) {
  dispatch<NativeFloats>(x.dtype(), [&]<class T>() {
    log_sum_exp_as<T>(out.y.data<T>(), {x.data<T>(), out.shift.data<T>(), out.excess.data<T>()},
                      split);
  });
}

cpu::LogSumExpKernel log_sum_exp_kernel() { return log_sum_exp; }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(log_sum_exp_kernel)
#endif
