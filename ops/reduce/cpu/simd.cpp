#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>

#include <spool/core/cpu/copy_loops.h>
#include <spool/ops/reduce/cpu/simd.h>
#include <spool/ops/reduce/detail/reducers.h>

#define HWY_TARGET_INCLUDE "spool/ops/reduce/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_halves-inl.h>
#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using cpu::Tile;
using Doubles = Full<double>;

constexpr std::int64_t prefetch_distance = 1024;

// Reducers for vectors. `In` and `Out` describe a vector of inputs and one of totals, which have
// equally many lanes; `across` merges the lanes.

template <class T>
struct SumLanes {
  using In = hn::Rebind<T, Doubles>;
  using Out = Doubles;
  using Input = hn::Vec<In>;
  using Total = hn::Vec<Out>;
  static constexpr double identity = 0;

  static HWY_INLINE Total lift(Input x, Total /*center*/) { return to_doubles(x); }
  /// a + b as an FMA, because on AMD the conversions to double already keep the adders busy.
  static HWY_INLINE Total merge(Total a, Total b) { return hn::MulAdd(a, hn::Set(Out(), 1), b); }
  static HWY_INLINE double across(Total total) { return hn::GetLane(hn::SumOfLanes(Out(), total)); }
};

template <class T>
struct SquaresLanes : SumLanes<T> {
  using Input = typename SumLanes<T>::Input;
  using Total = hn::Vec<Doubles>;

  static HWY_INLINE Total lift(Input x, Total center) {
    const Total deviation = hn::Sub(to_doubles(x), center);
    return hn::Mul(deviation, deviation);
  }
};

template <class T, bool Largest>
struct ExtremeLanes {
  using In = hn::ScalableTag<T>;
  using Out = In;
  using Total = hn::Vec<In>;
  static constexpr T identity = (Largest ? -1 : 1) * std::numeric_limits<T>::infinity();

  static HWY_INLINE Total lift(Total x, Total /*center*/) { return x; }
  static HWY_INLINE Total merge(Total a, Total b) {
    return hn::IfThenElse(hn::Or(Largest ? hn::Gt(b, a) : hn::Lt(b, a), hn::IsNaN(b)), b, a);
  }
  /// Cheaper than `merge`, but it may drop a NaN.
  static HWY_INLINE Total merge_numbers(Total a, Total b) {
    return Largest ? hn::Max(a, b) : hn::Min(a, b);
  }
  static HWY_INLINE T across(Total total) {
    if (!hn::AllFalse(Out(), hn::IsNaN(total))) return std::numeric_limits<T>::quiet_NaN();
    return hn::GetLane(Largest ? hn::MaxOfLanes(Out(), total) : hn::MinOfLanes(Out(), total));
  }
};

/// Lifts and merges `Count` vectors, `step` apart, as a tree, so that the merges overlap.
template <class Reducer, int Count, class T>
HWY_INLINE typename Reducer::Total lift_many(const T* x, std::int64_t step, std::int64_t count,
                                             typename Reducer::Total center) {
  if constexpr (Count == 1) {
    return Reducer::lift(load_first(typename Reducer::In(), x, count), center);
  } else {
    return Reducer::merge(lift_many<Reducer, Count / 2>(x, step, count, center),
                          lift_many<Reducer, Count / 2>(x + Count / 2 * step, step, count, center));
  }
}

/// Lifts and merges eight neighbouring vectors. Extremes take the cheap merge unless the vectors'
/// sum shows that there may be a NaN.
template <class Reducer, class T>
HWY_INLINE typename Reducer::Total lift_run(const T* x, typename Reducer::Total center) {
  const typename Reducer::In in;
  constexpr std::int64_t step = lanes_of<typename Reducer::In>;
  if constexpr (requires { &Reducer::merge_numbers; }) {
    auto extreme = hn::LoadU(in, x);
    auto sum = extreme;
    for (int i = 1; i < 8; ++i) {
      const auto next = hn::LoadU(in, x + i * step);
      extreme = Reducer::merge_numbers(extreme, next);
      sum = hn::Add(sum, next);
    }
    if (hn::AllFalse(in, hn::IsNaN(sum))) return extreme;
  }
  return lift_many<Reducer, 8>(x, step, step, center);
}

template <class Reducer, class T>
HWY_INLINE auto fold_lanes(const T* x, std::int64_t size, double row_center) {
  const typename Reducer::In in;
  const typename Reducer::Out out;
  constexpr std::int64_t step = lanes_of<typename Reducer::In>;
  const auto identity = hn::Set(out, Reducer::identity);
  const auto center = hn::Set(out, static_cast<hn::TFromD<typename Reducer::Out>>(row_center));
  auto total = identity;
  std::int64_t i = 0;
  for (; i + 8 * step <= size; i += 8 * step) {
    // Converting to double takes so many instructions that the processor cannot look far ahead.
    for (std::size_t line = 0; line < 8 * step * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(x + i) + line + prefetch_distance);
    }
    total = Reducer::merge(total, lift_run<Reducer>(x + i, center));
  }
  for (; i < size; i += step) {
    const std::int64_t count = std::min(step, size - i);
    const auto lifted = Reducer::lift(load_first(in, x + i, count), center);
    total = Reducer::merge(total, keep_first(out, lifted, count, identity));
  }
  return total;
}

template <class Reducer, class T>
HWY_INLINE auto fold_row(const T* x, std::int64_t size, double center) {
  return Reducer::across(fold_lanes<Reducer>(x, size, center));
}

/// Merges `Rows` rows, eight or one, into the totals of `count` columns.
template <class Reducer, int Rows, class T, class Total>
HWY_INLINE void merge_rows(const Tile& tile, const T* rows, Total* totals, std::int64_t column,
                           std::int64_t count) {
  const typename Reducer::Out out;
  auto center = hn::Zero(out);
  if constexpr (std::same_as<Reducer, SquaresLanes<T>>) {
    if (tile.centers != nullptr) center = load_first(out, tile.centers + column, count);
  }
  const auto lifted = lift_many<Reducer, Rows>(rows + column, tile.size_stride, count, center);
  hn::StoreU(Reducer::merge(hn::LoadU(out, totals + column), lifted), out, totals + column);
}

template <class Reducer, int Rows, class T, class Total>
HWY_INLINE void merge_rows(const Tile& tile, const T* rows, Total* totals) {
  constexpr std::int64_t step = lanes_of<typename Reducer::In>;
  std::int64_t column = 0;
  for (; column + step <= tile.width; column += step) {
    merge_rows<Reducer, Rows>(tile, rows, totals, column, step);
  }
  if (column < tile.width) {
    merge_rows<Reducer, Rows>(tile, rows, totals, column, tile.width - column);
  }
}

/// Folds a row whose elements lie apart, through a buffer.
template <class Reducer, class T>
auto fold_strided_row(const T* x, std::int64_t size, std::int64_t stride, double center) {
  constexpr std::int64_t stretch = 1024;
  const typename Reducer::Out out;
  const cpu::GatherKernel gather = cpu::strided_copies(sizeof(T)).gather;
  auto total = hn::Set(out, Reducer::identity);
  for (std::int64_t start = 0; start < size; start += stretch) {
    T buffer[stretch];
    const std::int64_t count = std::min(stretch, size - start);
    gather(buffer, x + start * stride, 1, 0, count, stride);
    total = Reducer::merge(total, fold_lanes<Reducer>(buffer, count, center));
  }
  return Reducer::across(total);
}

/// The tile is a copy so that the compiler knows that stores cannot change it.
template <class Reducer>
bool fold_tile(const Tile tile, void* untyped_totals) {
  using Out = typename Reducer::Out;
  const auto* x = static_cast<const hn::TFromD<typename Reducer::In>*>(tile.data);
  auto* totals = static_cast<hn::TFromD<Out>*>(untyped_totals);
  const bool has_long_rows =
      tile.size >= 64 &&
      (tile.width == 1 || cpu::reduces_along_rows(tile.size_stride, tile.width_stride));
  if (tile.size_stride == 1 || has_long_rows) {
    for (std::int64_t i = 0; i < tile.width; ++i, x += tile.width_stride) {
      const double center = tile.centers != nullptr ? tile.centers[i] : 0;
      totals[i] = tile.size_stride == 1
                      ? fold_row<Reducer>(x, tile.size, center)
                      : fold_strided_row<Reducer>(x, tile.size, tile.size_stride, center);
    }
    return true;
  }
  if (tile.width_stride != 1) return false;
  for (std::int64_t column = 0; column < tile.width; column += lanes_of<Out>) {
    hn::StoreU(hn::Set(Out(), Reducer::identity), Out(), totals + column);
  }
  std::int64_t row = 0;
  for (; row + 8 <= tile.size; row += 8) {
    merge_rows<Reducer, 8>(tile, x + row * tile.size_stride, totals);
  }
  for (; row < tile.size; ++row) merge_rows<Reducer, 1>(tile, x + row * tile.size_stride, totals);
  return true;
}

/// The first position of `value`, which may be NaN and must be present.
template <class T>
HWY_INLINE std::int64_t find(const T* x, std::int64_t size, T value) {
  const hn::ScalableTag<T> d;
  constexpr std::int64_t step = lanes_of<decltype(d)>;
  for (std::int64_t i = 0;; i += step) {
    const auto values = load_first(d, x + i, std::min(step, size - i));
    const auto lane =
        hn::FindFirstTrue(d, hn::Or(hn::Eq(values, hn::Set(d, value)), hn::IsNaN(values)));
    if (lane >= 0) return i + lane;
  }
}

/// Finds the stretch that holds the extreme, and then searches only that.
template <class T, bool Largest>
bool locate_in_rows(const Tile& tile, void* totals) {
  if (tile.size_stride != 1) return false;
  constexpr std::int64_t stretch = 1024;
  const PositionReducer<T> reducer(Largest);
  for (std::int64_t i = 0; i < tile.width; ++i) {
    const T* row = static_cast<const T*>(tile.data) + i * tile.width_stride;
    Candidate<T> best = reducer.identity;
    for (std::int64_t start = 0; start < tile.size; start += stretch) {
      const std::int64_t size = std::min(stretch, tile.size - start);
      best = reducer.merge(best, {fold_row<ExtremeLanes<T, Largest>>(row + start, size, 0), start});
    }
    best.position +=
        find(row + best.position, tile.size - best.position, best.value) + tile.first_position;
    static_cast<Candidate<T>*>(totals)[i] = best;
  }
  return true;
}

template <class T>
bool fold_elements(Fold fold, const Tile& tile, void* totals) {
  switch (fold) {
    case Fold::sum: return fold_tile<SumLanes<T>>(tile, totals);
    case Fold::squares: return fold_tile<SquaresLanes<T>>(tile, totals);
    case Fold::max: return fold_tile<ExtremeLanes<T, true>>(tile, totals);
    case Fold::min: return fold_tile<ExtremeLanes<T, false>>(tile, totals);
    case Fold::argmax: return locate_in_rows<T, true>(tile, totals);
    case Fold::argmin: return locate_in_rows<T, false>(tile, totals);
    default: return false;
  }
}

/// Plain loops, which the compiler vectorises.
template <class T>
bool sum_integers(const Tile tile, void* untyped_totals) {
  const auto* x = static_cast<const T*>(tile.data);
  auto* __restrict totals = static_cast<std::uint64_t*>(untyped_totals);
  if (tile.size_stride == 1) {
    for (std::int64_t i = 0; i < tile.width; ++i, x += tile.width_stride) {
      totals[i] = std::accumulate(x, x + tile.size, std::uint64_t{0});
    }
    return true;
  }
  if (tile.width_stride != 1) return false;
  std::fill_n(totals, tile.width, 0);
  const std::int64_t pitch = tile.size_stride;
  std::int64_t row = 0;
  for (; row + 4 <= tile.size; row += 4, x += 4 * pitch) {
    for (std::int64_t i = 0; i < tile.width; ++i) {
      totals[i] += x[i] + x[pitch + i] + x[2 * pitch + i] + x[3 * pitch + i];
    }
  }
  for (; row < tile.size; ++row, x += pitch) {
    for (std::int64_t i = 0; i < tile.width; ++i) totals[i] += x[i];
  }
  return true;
}

#if SPOOL_HAS_VECTORS

/// totals[i] += x[i] + x[pitch + i] + ... + x[7 * pitch + i], for one vector of i. float32 has over
/// a dozen more bits than the terms, and summing x / 8 keeps it from overflowing.
template <class Half>
HWY_INLINE void add_eight(const Half* x, std::int64_t pitch, double* totals) {
  auto mean = hn::Zero(Halves::d);
  for (int i = 0; i < 8; ++i) {
    mean = hn::MulAdd(Halves::load(x + i * pitch), hn::Set(Halves::d, 0.125F), mean);
  }
  const Doubles d;
  const hn::Half<decltype(Halves::d)> half;
  for (const auto part : {hn::LowerHalf(half, mean), hn::UpperHalf(half, mean)}) {
    hn::StoreU(hn::MulAdd(hn::PromoteTo(d, part), hn::Set(d, 8), hn::LoadU(d, totals)), d, totals);
    totals += lanes_of<Doubles>;
  }
}

template <class Half>
bool sum_halves(const Tile tile, void* untyped_totals) {
  constexpr std::int64_t step = simd::Halves::lanes;
  const auto* x = static_cast<const Half*>(tile.data);
  auto* totals = static_cast<double*>(untyped_totals);
  if (tile.size_stride == 1) {
    for (std::int64_t row = 0; row < tile.width; ++row, x += tile.width_stride) {
      double sums[step] = {};
      std::int64_t i = 0;
      for (; i + 8 * step <= tile.size; i += 8 * step) add_eight(x + i, step, sums);
      float rest[8 * step];
      cpu::convert_run(rest, x + i, tile.size - i);
      totals[row] =
          std::reduce(sums, sums + step) + fold_row<SumLanes<float>>(rest, tile.size - i, 0);
    }
    return true;
  }
  if (tile.width_stride != 1) return false;
  std::fill_n(totals, tile.width, 0);
  for (std::int64_t row = 0; row < tile.size; row += 8, x += 8 * tile.size_stride) {
    const std::int64_t rows = std::min<std::int64_t>(tile.size - row, 8);
    std::int64_t done = 0;
    for (; rows == 8 && done + step <= tile.width; done += step) {
      add_eight(x + done, tile.size_stride, totals + done);
    }
    for (std::int64_t i = 0; i < rows && done < tile.width; ++i) {
      float rest[cpu::widest_tile];
      cpu::convert_run(rest + done, x + i * tile.size_stride + done, tile.width - done);
      for (std::int64_t column = done; column < tile.width; ++column)
        totals[column] += rest[column];
    }
  }
  return true;
}

#endif

bool fold_vectors(Fold fold, DType dtype, const Tile& tile, void* totals) {
  if (dtype == DType::float32) return fold_elements<float>(fold, tile, totals);
  if (dtype == DType::float64) return fold_elements<double>(fold, tile, totals);
  if (fold != Fold::sum) return false;
  switch (dtype) {
    case DType::int64: return sum_integers<std::uint64_t>(tile, totals);
    case DType::boolean:
    case DType::uint8: return sum_integers<std::uint8_t>(tile, totals);
#if SPOOL_HAS_VECTORS
    case DType::float16: return sum_halves<Float16>(tile, totals);
    case DType::bfloat16: return sum_halves<BFloat16>(tile, totals);
#endif
    default: return false;
  }
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(fold_vectors);

bool cpu::fold_with_simd(Fold fold, DType dtype, const Tile& tile, void* totals) {
  return HWY_DYNAMIC_DISPATCH(fold_vectors)(fold, dtype, tile, totals);
}

}  // namespace spool::detail
#endif
