#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/ops/loss/detail/kernels.h>

#define HWY_TARGET_INCLUDE "spool/ops/loss/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_math-inl.h>
#include <spool/core/cpu/simd_slices-inl.h>
#include <spool/core/cpu/simd_vector-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using std::int64_t;

#include <spool/ops/loss/detail/pointwise-inl.h>

constexpr int64_t logarithm_cost = 8;

template <class T>
struct Loops : Vectors<T> {
  using typename Vectors<T>::D;
  using typename Vectors<T>::V;
  using Vectors<T>::all, Vectors<T>::excess_of, Vectors<T>::load, Vectors<T>::store;
  using Problem = ClassificationArrays<T>;
  using Number = simd::Vector<D>;

  static void cross_entropy(T* losses, const Problem& p, const AxisSplit& split) {
    for_each_group<T>(split, [=](auto group, int64_t start, int64_t slice) HWY_ATTR {
      const T* x = p.logits + start;
      const V peak = group.max(x);
      group.store_each(peak, p.peaks + slice);
      group.store_each(excess_of(group, x, peak), p.excesses + slice);
      V loss = all(0);
      if (p.class_share != 0) {
        const V gaps = sum<T>(group, [&](int64_t at, int64_t count)
                                         HWY_ATTR { return hn::Sub(peak, load(x + at, count)); });
        loss = hn::Mul(gaps, all(p.class_share));
      }
      group.store_each(loss, losses + slice);
      for (int64_t i = 0; i < group.slices; ++i) {
        const int64_t target = p.targets[slice + i];
        if (target == p.ignore_index) {
          losses[slice + i] = p.excesses[slice + i] = 0;
        } else if (p.target_share != 0) {
          losses[slice + i] += p.target_share * (p.peaks[slice + i] - x[target * group.stride + i]);
        }
      }
    });
    // The logarithms get a loop of their own, so that several short slices share a vector.
    const int64_t slices = split.outer * split.inner;
    for_each_vector(slices, logarithm_cost, [=](int64_t at, int64_t count) HWY_ATTR {
      const V logarithm = simd::log1p(D(), load(p.excesses + at, count));
      store(hn::Add(load(losses + at, count), logarithm), losses + at, count);
    });
  }

  static void cross_entropy_backward(T* dx, const LossGradient& gradient, const Problem& p,
                                     const AxisSplit& split) {
    const T* incoming = gradient.values.data<T>();
    const bool is_shared = gradient.values.numel() == 1;
    const auto scale = static_cast<T>(gradient.scale);
    for_each_group<T>(split, [=](auto group, int64_t start, int64_t slice) HWY_ATTR {
      const V peak = group.load_each(p.peaks + slice);
      const V normalizer = hn::Div(all(1), hn::Add(all(1), group.load_each(p.excesses + slice)));
      const V factor =
          hn::Mul(is_shared ? all(*incoming) : group.load_each(incoming + slice), all(scale));
      group.for_each([&](int64_t at, int64_t count) HWY_ATTR {
        const V shifted = hn::Sub(load(p.logits + start + at, count), peak);
        const V error = hn::MulSub(simd::exp(D(), shifted), normalizer, all(p.class_share));
        store(hn::Mul(error, factor), dx + start + at, count);
      });
      for (int64_t i = 0; i < group.slices; ++i) {
        T* out = dx + start + i;
        const int64_t target = p.targets[slice + i];
        const T own_factor = incoming[is_shared ? 0 : slice + i] * scale;
        if (target == p.ignore_index) {
          for (int64_t row = 0; row < group.size; ++row) out[row * group.stride] = 0;
        } else if (p.logits[start + i + target * group.stride] == p.peaks[slice + i]) {
          out[target * group.stride] = p.slope_at_peak(p.excesses[slice + i]) * own_factor;
        } else {
          out[target * group.stride] -= p.target_share * own_factor;
        }
      }
    });
  }

  static int64_t cost_of(PointwiseLoss kind) {
    const bool is_binary =
        kind.formula == PointwiseLoss::binary || kind.formula == PointwiseLoss::binary_with_logits;
    return is_binary ? logarithm_cost : 1;
  }

  /// Calls `body(offset, count)` for each vector of `size` elements, in parallel.
  template <class Body>
  static void for_each_vector(int64_t size, int64_t cost, const Body& body) {
    constexpr int64_t width = lanes_of<D>;
    parallel_for(ceil_div(size, width), width * cost,
                 [&](int64_t begin, int64_t end) HWY_ATTR HWY_FLATTEN {
                   Row<T>{size}.for_each(Body(body), begin * width, std::min(end * width, size));
                 });
  }

  static void pointwise(PointwiseLoss kind, T* losses, const T* x, const T* targets, int64_t size) {
    for_each_vector(size, cost_of(kind), [=](int64_t at, int64_t count) HWY_ATTR HWY_FLATTEN {
      const auto loss =
          pointwise_loss<T, Number>(kind, load(x + at, count), load(targets + at, count));
      store(loss.raw, losses + at, count);
    });
  }

  static void pointwise_backward(PointwiseLoss kind, T* dx, const LossGradient& gradient,
                                 const T* x, const T* targets, int64_t size,
                                 EndpointVariance endpoints) {
    const T* incoming = gradient.values.data<T>();
    const bool is_shared = gradient.values.numel() == 1;
    const auto scale = static_cast<T>(gradient.scale);
    for_each_vector(size, cost_of(kind), [=](int64_t at, int64_t count) HWY_ATTR HWY_FLATTEN {
      const V factor = hn::Mul(is_shared ? all(*incoming) : load(incoming + at, count), all(scale));
      const V slope = pointwise_slope<T, Number>(kind, load(x + at, count),
                                                 load(targets + at, count), endpoints)
                          .raw;
      store(hn::Mul(slope, factor), dx + at, count);
    });
  }
};

struct CpuLoss final : LossKernels {
  bool reads_half_precision() const override { return false; }

  void cross_entropy(const Tensor& losses, const Classification& problem) const override {
    dispatch<NativeFloats>(losses.dtype(), [&]<class T>() {
      Loops<T>::cross_entropy(losses.data<T>(), ClassificationArrays<T>(problem), problem.split);
    });
  }

  void cross_entropy_backward(const Tensor& dx, const LossGradient& gradient,
                              const Classification& problem) const override {
    dispatch<NativeFloats>(dx.dtype(), [&]<class T>() {
      Loops<T>::cross_entropy_backward(dx.data<T>(), gradient, ClassificationArrays<T>(problem),
                                       problem.split);
    });
  }

  void pointwise(PointwiseLoss kind, const Tensor& losses, const Tensor& x,
                 const Tensor& targets) const override {
    dispatch<NativeFloats>(x.dtype(), [&]<class T>() {
      Loops<T>::pointwise(kind, losses.data<T>(), x.data<T>(), targets.data<T>(), x.numel());
    });
  }

  void pointwise_backward(PointwiseLoss kind, const Tensor& dx, const LossGradient& gradient,
                          const Tensor& x, const Tensor& targets,
                          const EndpointVariance& endpoints) const override {
    dispatch<NativeFloats>(x.dtype(), [&]<class T>() {
      Loops<T>::pointwise_backward(kind, dx.data<T>(), gradient, x.data<T>(), targets.data<T>(),
                                   x.numel(), endpoints);
    });
  }
};

const LossKernels& loss_kernels() { return immortal<CpuLoss>(); }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(loss_kernels)
#endif
