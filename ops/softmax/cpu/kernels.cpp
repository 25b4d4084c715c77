#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/ops/softmax/detail/kernels.h>

#define HWY_TARGET_INCLUDE "spool/ops/softmax/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_math-inl.h>
#include <spool/core/cpu/simd_slices-inl.h>
#include <spool/ops/softmax/cpu/shared_group-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using namespace simd;
using std::int64_t;

template <class T>
struct Loops : Vectors<T> {
  using typename Vectors<T>::D;
  using typename Vectors<T>::V;
  using Vectors<T>::all, Vectors<T>::excess_of, Vectors<T>::load, Vectors<T>::store;

  static void softmax(T* y, const T* x, const AxisSplit& split) {
    share_groups<T>(split, [=](auto group, int64_t start, int64_t /*slice*/) HWY_ATTR {
      const V peak = group.max(x + start);
      const V total = sum<T>(group, [&](int64_t at, int64_t count) HWY_ATTR {
        const V term = simd::exp(D(), hn::Sub(load(x + start + at, count), peak));
        store(term, y + start + at, count);
        return term;
      });
      const V scale = hn::Div(all(1), total);
      group.for_each([&](int64_t at, int64_t count) HWY_ATTR {
        store(hn::Mul(load(y + start + at, count), scale), y + start + at, count);
      });
    });
  }

  static void log_softmax(T* y, const T* x, const AxisSplit& split) {
    share_groups<T>(split, [=](auto group, int64_t start, int64_t /*slice*/) HWY_ATTR {
      const V peak = group.max(x + start);
      const V logarithm = simd::log1p(D(), excess_of(group, x + start, peak));
      group.for_each([&](int64_t at, int64_t count) HWY_ATTR {
        store(hn::Sub(hn::Sub(load(x + start + at, count), peak), logarithm), y + start + at,
              count);
      });
    });
  }

  static void softmax_backward(T* dx, const T* dy, const T* y, const AxisSplit& split) {
    share_groups<T>(split, [=](auto group, int64_t start, int64_t /*slice*/) HWY_ATTR {
      const V limit = all(dominance(Softmax::plain));
      const auto sums = group.sums([&](int64_t at, int64_t count) HWY_ATTR {
        const V incoming = load(dy + start + at, count);
        const V output = load(y + start + at, count);
        const V minor = hn::IfThenZeroElse(hn::Gt(output, limit), output);
        return Sums<T, 3>{hn::Mul(incoming, output), hn::Mul(incoming, minor), minor};
      });
      group.for_each([&](int64_t at, int64_t count) HWY_ATTR {
        const auto& [total, minor_total, minor_mass] = sums.each;
        const V incoming = load(dy + start + at, count);
        const V output = load(y + start + at, count);
        const V centered =
            hn::IfThenElse(hn::Gt(output, limit), hn::MulSub(incoming, minor_mass, minor_total),
                           hn::Sub(incoming, total));
        store(hn::Mul(output, centered), dx + start + at, count);
      });
    });
  }

  static void log_softmax_backward(T* dx, const T* dy, const T* y, const AxisSplit& split) {
    share_groups<T>(split, [=](auto group, int64_t start, int64_t /*slice*/) HWY_ATTR {
      const V limit = all(dominance(Softmax::log));
      const auto sums = group.sums([&](int64_t at, int64_t count) HWY_ATTR {
        const V incoming = load(dy + start + at, count);
        return Sums<T, 2>{incoming,
                          hn::IfThenZeroElse(hn::Gt(load(y + start + at, count), limit), incoming)};
      });
      group.for_each([&](int64_t at, int64_t count) HWY_ATTR {
        const auto& [total, minor_total] = sums.each;
        const V output = load(y + start + at, count);
        const auto is_dominant = hn::Gt(output, limit);
        // A dominant entry is near 0, where the `fraction` of exp_parts is expm1.
        const V probability = hn::IfThenElse(is_dominant, simd::exp_parts(D(), output).fraction,
                                             simd::exp(D(), output));
        const V incoming =
            hn::IfThenElse(is_dominant, hn::Neg(minor_total), load(dy + start + at, count));
        store(hn::NegMulAdd(probability, total, incoming), dx + start + at, count);
      });
    });
  }
};

struct CpuSoftmax final : SoftmaxKernels {
  bool reads_half_precision() const override { return false; }

  void softmax(Softmax kind, const Tensor& y, const Tensor& x,
               const AxisSplit& split) const override {
    dispatch<NativeFloats>(x.dtype(), [&]<class T>() {
      const auto loop = kind == Softmax::log ? Loops<T>::log_softmax : Loops<T>::softmax;
      loop(y.data<T>(), x.data<T>(), split);
    });
  }

  void softmax_backward(Softmax kind, const Tensor& dx, const Tensor& dy, const Tensor& y,
                        const AxisSplit& split) const override {
    dispatch<NativeFloats>(y.dtype(), [&]<class T>() {
      const auto loop =
          kind == Softmax::log ? Loops<T>::log_softmax_backward : Loops<T>::softmax_backward;
      loop(dx.data<T>(), dy.data<T>(), y.data<T>(), split);
    });
  }
};

const SoftmaxKernels& softmax_kernels() { return immortal<CpuSoftmax>(); }

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
SPOOL_DISPATCH(softmax_kernels)
#endif
