#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include <spool/core/cpu/processor.h>
#include <spool/ops/attention/cpu/loops.h>

#define HWY_TARGET_INCLUDE "spool/ops/attention/cpu/loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <spool/core/cpu/simd_math-inl.h>
#include <spool/core/cpu/simd_portion-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using cpu::block_queries;
using cpu::Gemm;
using cpu::hidden_score;
using cpu::ScoreTile;

/// exp(x) for x <= 0. Subnormal results, which would slow the products, become 0.
template <class D, class V>
HWY_INLINE V weight_of(D d, V x) {
  const auto [fraction, low, high] = bounded_exp_parts(d, x);
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(d, is_single<D> ? -87 : -708)),
                            hn::Mul(hn::MulAdd(fraction, low, low), high));
}

/// What to subtract from the scores. A query that has seen nothing so far must not get NaN.
template <class D, class V>
HWY_INLINE V shift_for(D d, V maximum) {
  return hn::IfThenZeroElse(hn::Eq(maximum, hn::Set(d, hidden_score<hn::TFromD<D>>)), maximum);
}

template <bool IsMasked, class T>
HWY_INLINE void exponentiate_column(const ScoreTile<T>& tile, std::int64_t column, T* maxima,
                                    T* sums, T* totals, std::int64_t features) {
  const Full<T> d;
  const auto minus_infinity = hn::Set(d, hidden_score<T>);
  const auto is_hidden = [&](std::int64_t at) HWY_ATTR {
    return hn::Eq(hn::LoadU(d, tile.mask + at), minus_infinity);
  };
  const std::int64_t end = tile.rows * block_queries<T>;
  const auto before = hn::LoadU(d, maxima + column);
  auto maximum = before;
  for (std::int64_t at = column; at < end; at += block_queries<T>) {
    auto score = hn::LoadU(d, tile.data + at);
    if constexpr (IsMasked) {
      score = hn::IfThenElse(is_hidden(at), minus_infinity,
                             hn::Add(score, hn::LoadU(d, tile.mask + at)));
      hn::StoreU(score, d, tile.data + at);
    }
    maximum = hn::Max(maximum, score);
  }

  const auto shift = shift_for(d, maximum);
  auto sum = hn::Zero(d);
#pragma GCC unroll 4
  for (std::int64_t at = column; at < end; at += block_queries<T>) {
    auto weight = weight_of(d, hn::Sub(hn::LoadU(d, tile.data + at), shift));
    sum = hn::Add(sum, weight);
    if (tile.factors != nullptr) weight = hn::Mul(weight, hn::LoadU(d, tile.factors + at));
    if constexpr (IsMasked)
      weight = hn::IfThenElse(is_hidden(at), hn::Set(d, attention::hidden_weight<T>), weight);
    hn::StoreU(weight, d, tile.data + at);
  }

  const auto rescale = weight_of(d, hn::Sub(before, shift));
  hn::StoreU(maximum, d, maxima + column);
  hn::StoreU(hn::MulAdd(hn::LoadU(d, sums + column), rescale, sum), d, sums + column);
  for (std::int64_t at = column; at < features * block_queries<T>; at += block_queries<T>)
    hn::StoreU(hn::Mul(hn::LoadU(d, totals + at), rescale), d, totals + at);
}

template <class T>
void exponentiate(const ScoreTile<T> tile, T* maxima, T* sums, T* totals, std::int64_t features) {
  for (std::int64_t column = 0; column < tile.width; column += full_lanes<T>) {
    if (tile.mask != nullptr) {
      exponentiate_column<true>(tile, column, maxima, sums, totals, features);
    } else {
      exponentiate_column<false>(tile, column, maxima, sums, totals, features);
    }
  }
}

template <bool IsMasked, class T>
HWY_INLINE void differentiate_column(const ScoreTile<T>& tile, std::int64_t column, T* slopes,
                                     cpu::QuerySlopes<T>& queries) {
  const Full<T> d;
  const auto shift = shift_for(d, hn::LoadU(d, queries.maximum + column));
  const auto inverse_sum = hn::LoadU(d, queries.inverse_sum + column);
  const auto dominance = hn::LoadU(d, queries.dominance + column);
  const auto mean = hn::LoadU(d, queries.mean + column);
  auto total = hn::Zero(d);
  auto dominant = hn::Set(d, -1);
  auto row = hn::Zero(d);
#pragma GCC unroll 2
  for (std::int64_t at = column; at < tile.rows * block_queries<T>; at += block_queries<T>) {
    auto score = hn::LoadU(d, tile.data + at);
    if constexpr (IsMasked) score = hn::Add(score, hn::LoadU(d, tile.mask + at));
    const auto weight = hn::Mul(weight_of(d, hn::Sub(score, shift)), inverse_sum);
    auto dropped = weight;
    auto slope = hn::LoadU(d, slopes + at);
    if (tile.factors != nullptr) {
      dropped = hn::Mul(weight, hn::LoadU(d, tile.factors + at));
      slope = hn::Mul(slope, hn::LoadU(d, tile.factors + at));
    }
    const auto is_dominant = hn::Gt(weight, dominance);
    slope = hn::IfThenZeroElse(is_dominant, hn::Mul(weight, hn::Sub(slope, mean)));
    if constexpr (IsMasked) {
      const auto is_hidden = hn::Eq(hn::LoadU(d, tile.mask + at), hn::Set(d, hidden_score<T>));
      dropped = hn::IfThenElse(is_hidden, hn::Set(d, attention::hidden_weight<T>), dropped);
      slope = hn::IfThenElse(is_hidden, hn::Set(d, attention::hidden_weight<T>), slope);
    }
    total = hn::Add(total, slope);
    dominant = hn::IfThenElse(is_dominant, row, dominant);
    row = hn::Add(row, hn::Set(d, 1));
    hn::StoreU(dropped, d, tile.data + at);
    hn::StoreU(slope, d, slopes + at);
  }
  hn::StoreU(hn::Add(total, hn::LoadU(d, queries.total + column)), d, queries.total + column);
  hn::StoreU(dominant, d, queries.dominant + column);
}

template <class T>
void differentiate(const ScoreTile<T> tile, T* slopes, cpu::QuerySlopes<T>& queries) {
  for (std::int64_t column = 0; column < tile.width; column += full_lanes<T>) {
    if (tile.mask != nullptr) {
      differentiate_column<true>(tile, column, slopes, queries);
    } else {
      differentiate_column<false>(tile, column, slopes, queries);
    }
  }
}

/// The queries and the keys whose dot products are summed at once, in half of the registers.
constexpr int dot_rows = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int dot_columns = 4;

#if HWY_TARGET == HWY_SCALAR
template <class D>
HWY_INLINE auto totals_of(D /*d*/, const hn::Vec<D>* sums) {
  return sums[0];
}
#else
/// The sum of a vector's 128-bit blocks.
template <class D>
HWY_INLINE auto sum_of_blocks(D /*d*/, hn::Vec<D> values) {
  if constexpr (lanes_of<D> * sizeof(hn::TFromD<D>) <= 16) {
    return values;
  } else {
    const hn::Half<D> half;
    return sum_of_blocks(half, hn::Add(hn::LowerHalf(half, values), hn::UpperHalf(half, values)));
  }
}

/// Lane i is the total of sums[i], for as many as a block has lanes. Interleaving them first takes
/// less than half the work of summing each by itself.
template <class D>
HWY_INLINE auto totals_of(D d, const hn::Vec<D>* sums) {
  const auto fold = [&](hn::Vec<D> a, hn::Vec<D> b) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(d, a, b), hn::InterleaveUpper(d, a, b));
  };
  if constexpr (is_single<D>) {
    return sum_of_blocks(d, fold(fold(sums[0], sums[2]), fold(sums[1], sums[3])));
  } else {
    return sum_of_blocks(d, fold(sums[0], sums[1]));
  }
}
#endif

/// The arithmetic of a dot product.
struct PlainProducts {
  template <class V>
  HWY_INLINE static V add(V a, V b, V sum) {
    return hn::MulAdd(a, b, sum);
  }
  template <class V>
  HWY_INLINE V finish(V total) const {
    return total;
  }
};

#if HWY_TARGET == HWY_AVX3
/// The same for lanes that each hold two bfloat16. Highway's targets do not have the instruction.
struct PairProducts {
  float scale;

  template <class V>
  HWY_INLINE static V add(V a, V b, V sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
  template <class V>
  HWY_INLINE V finish(V total) const {
    return hn::Mul(total, hn::Set(hn::DFromV<V>(), scale));
  }
};
#endif

/// `Rows` rows of g from `row` on, at the keys that start at `keys`.
template <int Rows, class T>
HWY_INLINE void score_tile(const Gemm<T>& g, auto products, std::int64_t row, std::int64_t column,
                           const T* const (&keys)[dot_columns]) {
  const Full<T> d;
  hn::Vec<Full<T>> sums[Rows * dot_columns];
#pragma GCC unroll 16
  for (auto& sum : sums) sum = hn::Zero(d);
  const T* const queries = g.a.data + row * g.a.pitch;
  for_each_portion(d, g.k, [&](auto at) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int i = 0; i < Rows * dot_columns; ++i) {
      sums[i] = products.add(at.load(queries + i / dot_columns * g.a.pitch),
                             at.load(keys[i % dot_columns]), sums[i]);
    }
  });
  using Block = hn::CappedTag<T, 16 / sizeof(T)>;
#pragma GCC unroll 16
  for (int i = 0; i < Rows * dot_columns; i += lanes_of<Block>) {
    hn::StoreU(products.finish(totals_of(d, sums + i)), Block(),
               g.out + (row + i / dot_columns) * g.out_pitch + column + i % dot_columns);
  }
}

template <int Rows, class T>
HWY_INLINE void score_columns(const Gemm<T>& g, auto products, std::int64_t row,
                              std::int64_t column, const T* const (&keys)[dot_columns]) {
  for (; row + Rows <= g.m; row += Rows) score_tile<Rows>(g, products, row, column, keys);
  if constexpr (Rows > 1) score_columns<Rows / 2>(g, products, row, column, keys);
}

/// `g` is a copy so that the compiler knows that no store changes it.
template <class T>
HWY_INLINE void score_with(const Gemm<T> g, auto products, const cpu::Upcoming upcoming) {
  for (std::int64_t column = 0; column < g.n; column += dot_columns) {
    for (const cpu::ByteRows& rows : upcoming) rows.prefetch<dot_columns>(column);
    const T* keys[dot_columns];
    for (int j = 0; j < dot_columns; ++j)
      keys[j] = g.b.data + std::min(column + j, g.n - 1) * g.b.pitch;
    score_columns<dot_rows>(g, products, 0, column, keys);
  }
  const Full<T> d;
  for (std::int64_t row = 0; g.addend != nullptr && row < g.m; ++row) {
    T* const scores = g.out + row * g.out_pitch;
    for_each_portion(d, g.n, [&](auto at) HWY_ATTR {
      const auto mask = at.load(g.addend + row * g.addend_pitch);
      at.store(hn::IfThenElse(hn::Eq(mask, hn::Set(d, hidden_score<T>)), mask,
                              hn::Add(mask, at.load(scores))),
               scores);
    });
  }
}

template <class T>
void score_rows(const Gemm<T>& g, const cpu::Upcoming& upcoming) {
  score_with(g, PlainProducts(), upcoming);
}

#if HWY_TARGET == HWY_AVX3
void score_pairs(const Gemm<float>& g, float scale, const cpu::Upcoming& upcoming) {
  score_with(g, PairProducts{scale}, upcoming);
}
#endif

cpu::PairScorer pair_scorer() {
#if HWY_TARGET == HWY_AVX3
  if (cpu::processor() == cpu::Processor::zen5 && __builtin_cpu_supports("avx512bf16"))
    return score_pairs;
#endif
  return nullptr;
}

template <class T>
attention::Normalizer<T> exponentiate_row(T* scores, std::int64_t count) {
  const Full<T> d;
  const auto minus_infinity = hn::Set(d, hidden_score<T>);
  auto maximum = minus_infinity;
  for (std::int64_t at = 0; at < count; at += full_lanes<T>) {
    const std::int64_t rest = std::min(count - at, full_lanes<T>);
    maximum =
        hn::Max(maximum, keep_first(d, load_first(d, scores + at, rest), rest, minus_infinity));
  }
  maximum = hn::MaxOfLanes(d, maximum);
  const auto shift = shift_for(d, maximum);
  auto sums = hn::Zero(d);
  for_each_portion(d, count, [&](auto at) HWY_ATTR {
    const auto score = at.load(scores);
    const auto weight = at.zero_unused(weight_of(d, hn::Sub(score, shift)));
    sums = hn::Add(sums, weight);
    at.store(hn::IfThenElse(hn::Eq(score, minus_infinity), hn::Set(d, attention::hidden_weight<T>),
                            weight),
             scores);
  });
  const T sum = hn::GetLane(hn::SumOfLanes(d, sums));
  return {hn::GetLane(maximum), sum == 0 ? 0 : 1 / sum};
}

template <class T>
void join_masks(T* out, const T* bias, std::int64_t bias_stride, const bool* allowed,
                std::int64_t allowed_stride, std::int64_t count, cpu::Coverage& coverage) {
  if (bias != nullptr && bias_stride != 1) {
    for (std::int64_t i = 0; i < count; ++i) out[i] = bias[i * bias_stride];
    bias = out;
  }
  if (allowed != nullptr) {
    const auto* const flags = reinterpret_cast<const std::uint8_t*>(allowed);
    const auto hide = [&](auto step) HWY_ATTR {  // The compiler vectorises this for the target.
      for (std::int64_t i = 0; i < count; ++i) {
        const T added = bias != nullptr ? bias[i] : 0;
        out[i] = flags[i * step] != 0 ? added : hidden_score<T>;
      }
    };
    allowed_stride == 1 ? hide(std::integral_constant<std::int64_t, 1>()) : hide(allowed_stride);
    bias = out;
  }
  const Full<T> d;
  const auto one = hn::Set(d, 1);
  auto visible = hn::Zero(d);
  auto nonzero = hn::Zero(d);
  for_each_portion(d, count, [&](auto at) HWY_ATTR {
    const auto added = bias != nullptr ? at.load(bias) : hn::Zero(d);
    at.store(added, out);
    const auto is_hidden = hn::Eq(added, hn::Set(d, hidden_score<T>));
    visible = hn::IfThenElse(is_hidden, visible, hn::Or(visible, at.zero_unused(one)));
    nonzero = hn::IfThenElse(hn::Eq(added, hn::Zero(d)), nonzero, one);
  });
  coverage.has_visible |= !hn::AllFalse(d, hn::Eq(visible, one));
  coverage.has_nonzero |= !hn::AllFalse(d, hn::Eq(nonzero, one));
}

/// The compiler vectorises this for the target.
template <class T>
bool is_finite(const T* values, std::int64_t count) {
  int others = 0;
  for (std::int64_t i = 0; i < count; ++i) others |= static_cast<int>(values[i] * 0 != 0);
  return others == 0;
}

template <class T>
constexpr cpu::AttentionLoops<T> loops{full_lanes<T>, exponentiate<T>,     differentiate<T>,
                                       score_rows<T>, exponentiate_row<T>, join_masks<T>,
                                       is_finite<T>};

const cpu::AllAttentionLoops& attention_loops() {
  static constexpr cpu::AllAttentionLoops all{loops<float>, loops<double>};
  return all;
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(attention_loops)
SPOOL_DISPATCH(pair_scorer)
#endif
