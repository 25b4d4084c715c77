// A team of threads reads each slice once for its statistics, and again, mostly from the cache, to
// write the results.
#include <spool/core/dispatch.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/common/summation.h>
#include <spool/cuda/softmax/normalizer.h>
#include <spool/ops/softmax/detail/kernels.h>

namespace spool::detail::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(largest_team)
    softmax_kernel(const __grid_constant__ SliceTeams teams, Softmax kind, T* y, const T* x) {
  using Real = Compute<T>;
  teams.for_each_slice([&](const SliceMember& member) {
    const Normalizer<Real> found = normalizer_of(member, x);
    const Real correction = kind == Softmax::log ? log1p(found.excess) : 1 / (1 + found.excess);
    member.for_each(x, [&]<int N>(std::int64_t position, const Pack<T, N>& pack) {
      store_each<N>(y + member.offset_of(position), [&](int i) {
        const Real shifted = Real(pack.lane[i]) - found.peak;
        return kind == Softmax::log ? shifted - correction : exp(shifted) * correction;
      });
    });
  });
}

template <class T>
__global__ void __launch_bounds__(largest_team)
    softmax_backward_kernel(const __grid_constant__ SliceTeams teams, Softmax kind, T* dx,
                            const T* dy, const T* y) {
  const bool is_log = kind == Softmax::log;
  const auto limit = static_cast<T>(dominance(kind));
  teams.for_each_slice([&](const SliceMember& member) {
    // Of dy, or for the plain kind of dy y: the dominant entry's, and the sum of the others'.
    T own_major = 0;
    RunningSum<T> own_minor(0);
    RunningSum<T> own_mass(0);
    member.for_each(
        dy, y, [&]<int N>(std::int64_t /*position*/, const Pack<T, N>& dys, const Pack<T, N>& ys) {
          T minor = 0;
          T mass = 0;
#pragma unroll
          for (int i = 0; i < N; ++i) {
            const T term = is_log ? dys.lane[i] : dys.lane[i] * ys.lane[i];
            if (ys.lane[i] > limit) {
              own_major = term;
            } else {
              minor += term;
              mass += ys.lane[i];
            }
          }
          own_minor += minor;
          own_mass += mass;
        });
    const T minor_total = member.reduce(own_minor.value());
    const T total = minor_total + member.reduce(own_major);
    const T minor_mass = is_log ? 0 : member.reduce(own_mass.value());
    member.for_each(
        dy, y, [&]<int N>(std::int64_t position, const Pack<T, N>& dys, const Pack<T, N>& ys) {
          store_each<N>(dx + member.offset_of(position), [&](int i) -> T {
            const T incoming = dys.lane[i];
            const T output = ys.lane[i];
            if (output > limit) {
              return is_log ? -minor_total - expm1(output) * total
                            : output * (incoming * minor_mass - minor_total);
            }
            return is_log ? incoming - exp(output) * total : output * (incoming - total);
          });
        });
  });
}

struct CudaSoftmax final : SoftmaxKernels {
  void softmax(Softmax kind, const Tensor& y, const Tensor& x,
               const AxisSplit& split) const override {
    const SliceTeams teams(slab_of(split), size_of(x.dtype()), {y.raw_data(), x.raw_data()});
    dispatch<Floats>(x.dtype(), [&]<class T>() {
      launch(x.device(), softmax_kernel<T>, teams.grid(), teams.block(), teams, kind, y.data<T>(),
             x.data<T>());
    });
  }

  void softmax_backward(Softmax kind, const Tensor& dx, const Tensor& dy, const Tensor& y,
                        const AxisSplit& split) const override {
    const SliceTeams teams(slab_of(split), size_of(y.dtype()),
                           {dx.raw_data(), dy.raw_data(), y.raw_data()});
    dispatch<NativeFloats>(y.dtype(), [&]<class T>() {
      launch(y.device(), softmax_backward_kernel<T>, teams.grid(), teams.block(), teams, kind,
             dx.data<T>(), dy.data<T>(), y.data<T>());
    });
  }
};

}  // namespace

const SoftmaxKernels& softmax_kernels() { return immortal<CudaSoftmax>(); }

}  // namespace spool::detail::cuda
