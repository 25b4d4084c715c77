#include <spool/core/cpu/simd.h>

#include <cstdint>

#include <spool/ops/conv/cpu/winograd_transforms.h>

#define HWY_TARGET_INCLUDE "spool/ops/conv/cpu/winograd_transforms.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using namespace cpu::winograd;
using std::int64_t;

template <class V, int Size>
struct Line {
  V at[Size];
};

template <class V>
HWY_INLINE V half(V x) {
  return x * hn::Set(hn::DFromV<V>(), 0.5F);
}

/// A matrix that multiplies `from` vectors to give `to`.
template <int From, int To>
struct Matrix {
  static constexpr int from = From;
  static constexpr int to = To;
};

struct BTransposed : Matrix<4, 4> {
  template <class V>
  static HWY_INLINE Line<V, 4> times(const V (&x)[4]) {
    return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
  }
};
struct G : Matrix<3, 4> {
  template <class V>
  static HWY_INLINE Line<V, 4> times(const V (&w)[3]) {
    return {w[0], half(w[0] + w[2] + w[1]), half(w[0] + w[2] - w[1]), w[2]};
  }
};
struct GTransposed : Matrix<4, 3> {
  template <class V>
  static HWY_INLINE Line<V, 3> times(const V (&m)[4]) {
    return {m[0] + half(m[1] + m[2]), half(m[1] - m[2]), half(m[1] + m[2]) + m[3]};
  }
};
struct A : Matrix<2, 4> {
  template <class V>
  static HWY_INLINE Line<V, 4> times(const V (&y)[2]) {
    return {y[0], y[0] + y[1], y[0] - y[1], hn::Neg(y[1])};
  }
};
struct ATransposed : Matrix<4, 2> {
  template <class V>
  static HWY_INLINE Line<V, 2> times(const V (&m)[4]) {
    return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
  }
};

/// Multiplies the rows and then the columns of a tile by M. Its cells come from `read(cell)` and go
/// to `write(cell, values)`.
template <class M, class Read, class Write>
HWY_INLINE void transform(const Read& read, const Write& write) {
  using V = decltype(read(0));
  V columns[M::to][M::from];
#pragma GCC unroll 4
  for (int i = 0; i < M::from; ++i) {
    V row[M::from];
#pragma GCC unroll 4
    for (int j = 0; j < M::from; ++j) row[j] = read(i * M::from + j);
    const auto mapped = M::times(row);
#pragma GCC unroll 4
    for (int j = 0; j < M::to; ++j) columns[j][i] = mapped.at[j];
  }
#pragma GCC unroll 4
  for (int j = 0; j < M::to; ++j) {
    const auto mapped = M::times(columns[j]);
#pragma GCC unroll 4
    for (int i = 0; i < M::to; ++i) write(i * M::to + j, mapped.at[i]);
  }
}

/// Calls `body(d, first channel)` on the widest vectors that cover the channels.
template <class Body>
HWY_INLINE void for_each_vector(int64_t channels, const Body& body) {
  constexpr hn::CappedTag<float, 2 * channel_unit> wide;
  constexpr int64_t lanes = hn::MaxLanes(wide);
  int64_t c = 0;
  for (; c + lanes <= channels; c += lanes) body(wide, c);
  if constexpr (lanes > channel_unit) {
    if (c < channels) body(hn::CappedTag<float, channel_unit>(), c);
  }
}

template <class M>
void to_planes(Planes to, const Cells<M::from>& from, int64_t channels) {
  for_each_vector(channels, [&](auto d, int64_t c) HWY_ATTR {
    transform<M>([&](int cell) HWY_ATTR { return hn::LoadU(d, from[cell] + c); },
                 [&](int cell, auto values)
                     HWY_ATTR { hn::StoreU(values, d, to.data + cell * to.pitch + c); });
  });
}

template <class M>
bool from_planes(const Cells<M::to>& to, Planes from, const float* bias, int64_t channels) {
  bool is_finite = true;
  for_each_vector(channels, [&](auto d, int64_t c) HWY_ATTR {
    const auto offset = bias != nullptr ? hn::LoadU(d, bias + c) : hn::Zero(d);
    auto zero_if_finite = hn::Zero(d);
    transform<M>([&](int cell) HWY_ATTR { return hn::LoadU(d, from.data + cell * from.pitch + c); },
                 [&](int cell, auto values) HWY_ATTR {
                   zero_if_finite = hn::MulAdd(values, hn::Zero(d), zero_if_finite);
                   hn::StoreU(values + offset, d, to[cell] + c);
                 });
    is_finite &= hn::AllTrue(d, zero_if_finite == hn::Zero(d));
  });
  return is_finite;
}

bool to_taps(const Cells<3>& w, Planes m, int64_t channels) {
  return from_planes<GTransposed>(w, m, nullptr, channels);
}

Transforms winograd_transforms() {
  return {to_planes<BTransposed>, to_planes<G>, to_planes<A>, from_planes<ATransposed>, to_taps};
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(winograd_transforms)
#endif
