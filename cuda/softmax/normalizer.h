// The statistics of a slice that softmax, logsumexp and cross entropy start from.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include <spool/cuda/common/summation.h>
#include <spool/cuda/common/teams.h>

namespace spool::detail::cuda {

/// Softmax never cuts a slice, so a long one needs a large team.
inline constexpr int largest_team = 1024;
using SliceTeams = Teams<largest_team>;
using SliceMember = Member<largest_team>;

template <class Real>
struct Normalizer {
  Real peak;
  Real excess;  ///< sum(exp(x - peak)) - 1
};

/// Online softmax (Milakov and Gimelshein, 2018): one pass, which rescales the total whenever the
/// maximum rises. The maximum starts finite, so that -inf adds 0 and not NaN. The terms that are 1
/// are counted separately. With `HasFinitePeak`, +inf likewise adds inf and not NaN.
template <bool HasFinitePeak = false, class T>
__device__ Normalizer<Compute<T>> normalizer_of(const SliceMember& member, const T* x) {
  using Real = Compute<T>;
  Real own_peak = std::numeric_limits<Real>::lowest();
  RunningSum<Real> small(0);
  std::int64_t ones = 0;
  const auto rise_to = [&](Real peak) {
    if (peak <= own_peak) return;
    const Real total = small.value() + static_cast<Real>(ones);
    small = RunningSum<Real>(rounded_product(total, exp(own_peak - peak)));
    ones = 0;
    own_peak = peak;
  };
  member.for_each(x, [&]<int N>(std::int64_t /*position*/, const Pack<T, N>& pack) {
    Real peak = own_peak;
#pragma unroll
    for (int i = 0; i < N; ++i) peak = fmax(peak, Real(pack.lane[i]));
    if constexpr (HasFinitePeak) peak = fmin(peak, std::numeric_limits<Real>::max());
    rise_to(peak);
    Real subtotal = 0;
    int ties = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real shifted = Real(pack.lane[i]) - peak;
      subtotal += shifted == 0 ? 0 : exp(shifted);
      ties += shifted == 0;
    }
    small += subtotal;
    ones += ties;
  });
  rise_to(member.reduce(own_peak, Larger()));
  const Real extra_ones = member.reduce(static_cast<Real>(ones)) - 1;
  return {own_peak, member.reduce(small.value()) + extra_ones};
}

}  // namespace spool::detail::cuda
