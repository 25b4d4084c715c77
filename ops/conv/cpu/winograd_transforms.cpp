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

constexpr hn::CappedTag<float, channel_unit> d;
constexpr int64_t lanes = hn::MaxLanes(d);
using V = hn::Vec<decltype(d)>;

template <int Size>
struct Line {
  V at[Size];
};

HWY_INLINE V half(V x) { return x * hn::Set(d, 0.5F); }

HWY_INLINE Line<4> times_b_transposed(const V (&x)[4]) {
  return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
}
HWY_INLINE Line<4> times_g(const V (&w)[3]) {
  return {w[0], half(w[0] + w[2] + w[1]), half(w[0] + w[2] - w[1]), w[2]};
}
HWY_INLINE Line<3> times_g_transposed(const V (&m)[4]) {
  return {m[0] + half(m[1] + m[2]), half(m[1] - m[2]), half(m[1] + m[2]) + m[3]};
}
HWY_INLINE Line<4> times_a(const V (&y)[2]) {
  return {y[0], y[0] + y[1], y[0] - y[1], hn::Neg(y[1])};
}
HWY_INLINE Line<2> times_a_transposed(const V (&m)[4]) {
  return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
}

/// Multiplies the rows and then the columns of a tile, whose cells come from `read(cell)` and go
/// to `write(cell, values)`.
template <int From, int To, Line<To> (*Times)(const V (&)[From]), class Read, class Write>
HWY_INLINE void transform(const Read& read, const Write& write) {
  V columns[To][From];
#pragma GCC unroll 4
  for (int i = 0; i < From; ++i) {
    V row[From];
#pragma GCC unroll 4
    for (int j = 0; j < From; ++j) row[j] = read(i * From + j);
    const Line<To> mapped = Times(row);
#pragma GCC unroll 4
    for (int j = 0; j < To; ++j) columns[j][i] = mapped.at[j];
  }
#pragma GCC unroll 4
  for (int j = 0; j < To; ++j) {
    const Line<To> mapped = Times(columns[j]);
#pragma GCC unroll 4
    for (int i = 0; i < To; ++i) write(i * To + j, mapped.at[i]);
  }
}

template <int Side, Line<4> (*Times)(const V (&)[Side])>
void to_planes(Planes to, const Cells<Side>& from, int64_t channels) {
  for (int64_t c = 0; c < channels; c += lanes) {
    transform<Side, 4, Times>(
        [&](int cell) HWY_ATTR { return hn::LoadU(d, from[cell] + c); },
        [&](int cell, V values) HWY_ATTR { hn::StoreU(values, d, to.data + cell * to.pitch + c); });
  }
}

template <int Side, Line<Side> (*Times)(const V (&)[4])>
bool from_planes(const Cells<Side>& to, Planes from, const float* bias, int64_t channels) {
  V zero_if_finite = hn::Zero(d);
  for (int64_t c = 0; c < channels; c += lanes) {
    const V offset = bias != nullptr ? hn::LoadU(d, bias + c) : hn::Zero(d);
    transform<4, Side, Times>(
        [&](int cell) HWY_ATTR { return hn::LoadU(d, from.data + cell * from.pitch + c); },
        [&](int cell, V values) HWY_ATTR {
          zero_if_finite = zero_if_finite | (values * hn::Zero(d));
          hn::StoreU(values + offset, d, to[cell] + c);
        });
  }
  return hn::AllTrue(d, zero_if_finite == hn::Zero(d));
}

bool to_taps(const Cells<3>& w, Planes m, int64_t channels) {
  return from_planes<3, times_g_transposed>(w, m, nullptr, channels);
}

Transforms winograd_transforms() {
  return {to_planes<4, times_b_transposed>, to_planes<3, times_g>, to_planes<2, times_a>,
          from_planes<2, times_a_transposed>, to_taps};
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(winograd_transforms)
#endif
