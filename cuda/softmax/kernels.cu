// A team of threads reads each slice once for its statistics, and again, mostly from the cache, to
// write the results.
#include <spool/core/dispatch.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/common/summation.h>
#include <spool/cuda/softmax/normalizer.h>
#include <spool/ops/softmax/detail/kernels.h>

namespace spool::detail::cuda {
namespace {

/// Maps an element of a slice to its softmax.
template <class Real>
struct SliceSoftmax {
  bool is_log;
  Real peak;
  Real correction;

  __device__ Real operator()(Real x) const {
    return is_log ? x - peak - correction : exp(x - peak) * correction;
  }
};

template <class T>
__device__ SliceSoftmax<Compute<T>> softmax_of(const SliceMember& member, Softmax kind,
                                               const T* x) {
  const Normalizer<Compute<T>> found = normalizer_of(member, x);
  const bool is_log = kind == Softmax::log;
  return {is_log, found.peak, is_log ? log1p(found.excess) : 1 / (1 + found.excess)};
}

template <class T>
__global__ void __launch_bounds__(largest_team)
    softmax_kernel(const __grid_constant__ SliceTeams teams, Softmax kind, T* y, const T* x) {
  teams.for_each_slice([&](const SliceMember& member) {
    const auto softmax = softmax_of(member, kind, x);
    member.for_each(x, [&]<int N>(std::int64_t position, const Pack<T, N>& pack) {
      store_each<N>(y + member.offset_of(position),
                    [&](int i) { return softmax(Compute<T>(pack.lane[i])); });
    });
  });
}

/// Maps an element of a slice of softmax_backward's `saved` to that of y.
template <class S>
__device__ auto output_map(const SliceMember& member, Softmax kind, const S* saved) {
  if constexpr (sizeof(S) < sizeof(Compute<S>)) {
    return softmax_of(member, kind, saved);
  } else {
    return [](S y) { return y; };
  }
}

template <class S>
__global__ void __launch_bounds__(largest_team)
    softmax_backward_kernel(const __grid_constant__ SliceTeams teams, Softmax kind, S* dx,
                            const S* dy, const S* saved) {
  using T = Compute<S>;
  const bool is_log = kind == Softmax::log;
  const auto limit = static_cast<T>(dominance(kind));
  teams.for_each_slice([&](const SliceMember& member) {
    const auto output_of = output_map(member, kind, saved);
    // Of dy, or for the plain kind of dy y: the dominant entry's, and the sum of the others'.
    T own_major = 0;
    RunningSum<T> own_minor(0);
    RunningSum<T> own_mass(0);
    member.for_each(
        dy, saved,
        [&]<int N>(std::int64_t /*position*/, const Pack<S, N>& dys, const Pack<S, N>& pack) {
          T minor = 0;
          T mass = 0;
#pragma unroll
          for (int i = 0; i < N; ++i) {
            const T output = output_of(T(pack.lane[i]));
            const T term = is_log ? T(dys.lane[i]) : T(dys.lane[i]) * output;
            if (output > limit) {
              own_major = term;
            } else {
              minor += term;
              mass += output;
            }
          }
          own_minor += minor;
          own_mass += mass;
        });
    const T minor_total = member.reduce(own_minor.value());
    const T total = minor_total + member.reduce(own_major);
    const T minor_mass = is_log ? 0 : member.reduce(own_mass.value());
    member.for_each(
        dy, saved,
        [&]<int N>(std::int64_t position, const Pack<S, N>& dys, const Pack<S, N>& pack) {
          store_each<N>(dx + member.offset_of(position), [&](int i) -> T {
            const T incoming = T(dys.lane[i]);
            const T output = output_of(T(pack.lane[i]));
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

  void softmax_backward(Softmax kind, const Tensor& dx, const Tensor& dy, const Tensor& saved,
                        const AxisSplit& split) const override {
    const SliceTeams teams(slab_of(split), size_of(saved.dtype()),
                           {dx.raw_data(), dy.raw_data(), saved.raw_data()});
    dispatch<Floats>(saved.dtype(), [&]<class T>() {
      launch(saved.device(), softmax_backward_kernel<T>, teams.grid(), teams.block(), teams, kind,
             dx.data<T>(), dy.data<T>(), saved.data<T>());
    });
  }
};

}  // namespace

const SoftmaxKernels& softmax_kernels() { return immortal<CudaSoftmax>(); }

}  // namespace spool::detail::cuda
