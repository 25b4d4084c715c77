#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/ops/softmax/cpu/tiles.h>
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

  template <class Group>
  static HWY_INLINE void subtract(const Group& group, T* y, const T* x, V peak, V logarithm) {
    group.for_each([&](int64_t at, int64_t count) HWY_ATTR {
      store(hn::Sub(hn::Sub(load(x + at, count), peak), logarithm), y + at, count);
    });
  }

  /// A logarithm takes longer than a short row, so up to a vector's worth of rows share one.
  static HWY_FLATTEN void log_softmax_of_rows(T* y, const T* x, int64_t rows, const Row<T> row) {
    T peaks[full_lanes<T>];
    T excesses[full_lanes<T>] = {};
    // In loops of their own, the rows' steps overlap.
    for (int64_t i = 0; i < rows; ++i) row.store_each(row.max(x + i * row.size), peaks + i);
    for (int64_t i = 0; i < rows; ++i) {
      row.store_each(excess_of(row, x + i * row.size, row.load_each(peaks + i)), excesses + i);
    }
    T logarithms[full_lanes<T>];
    hn::StoreU(simd::log1p(D(), hn::LoadU(D(), excesses)), D(), logarithms);
    for (int64_t i = 0; i < rows; ++i) {
      subtract(row, y + i * row.size, x + i * row.size, row.load_each(peaks + i),
               row.load_each(logarithms + i));
    }
  }

  static void log_softmax(T* y, const T* x, const AxisSplit& split) {
    constexpr int64_t lanes = full_lanes<T>;
    if (split.inner == 1 && split.size <= 16 * lanes) {
      return parallel_for(split.outer, 4 * (split.size + lanes), [=](int64_t row, int64_t end) {
        for (; row < end; row += lanes) {
          const int64_t start = row * split.size;
          log_softmax_of_rows(y + start, x + start, std::min(end - row, full_lanes<T>),
                              {split.size});
        }
      });
    }
    share_groups<T>(split, [=](auto group, int64_t start, int64_t /*slice*/) HWY_ATTR {
      const V peak = group.max(x + start);
      const V logarithm = simd::log1p(D(), excess_of(group, x + start, peak));
      subtract(group, y + start, x + start, peak, logarithm);
    });
  }

  static auto forward(Softmax kind) { return kind == Softmax::log ? log_softmax : softmax; }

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
        V probability = simd::exp(D(), output);
        V incoming = load(dy + start + at, count);
        if (!hn::AllFalse(D(), is_dominant)) {
          // A dominant entry is near 0, where the `fraction` of exp_parts is expm1.
          probability =
              hn::IfThenElse(is_dominant, simd::exp_parts(D(), output).fraction, probability);
          incoming = hn::IfThenElse(is_dominant, hn::Neg(minor_total), incoming);
        }
        store(hn::NegMulAdd(probability, total, incoming), dx + start + at, count);
      });
    });
  }

  static auto backward(Softmax kind) {
    return kind == Softmax::log ? log_softmax_backward : softmax_backward;
  }
};

struct CpuSoftmax final : SoftmaxKernels {
  void softmax(Softmax kind, const Tensor& y, const Tensor& x,
               const AxisSplit& split) const override {
    dispatch<Floats>(x.dtype(), [&]<class S>() {
      const auto loop = Loops<Compute<S>>::forward(kind);
      if (cpu::wants_tiles<S>(split)) {
        cpu::map_tiles(
            split, y.data<S>(), std::array<const S*, 1>{x.data<S>()},
            [=](auto copies, const AxisSplit& tile) { loop(copies[0], copies[0], tile); });
      } else if constexpr (HalfPrecision<S>) {
        const Tensor wide = copy_of(x, DType::float32, x.device());
        softmax(kind, wide, wide, split);
        copy(y, wide);
      } else {
        loop(y.data<S>(), x.data<S>(), split);
      }
    });
  }

  void softmax_backward(Softmax kind, const Tensor& dx, const Tensor& dy, const Tensor& saved,
                        const AxisSplit& split) const override {
    dispatch<Floats>(dy.dtype(), [&]<class S>() {
      using T = Compute<S>;
      const auto loop = Loops<T>::backward(kind);
      const auto in_place = [=](std::array<T*, 2> copies, const AxisSplit& tile) {
        const auto [gradient, values] = copies;
        if constexpr (HalfPrecision<S>) Loops<T>::forward(kind)(values, values, tile);
        loop(gradient, gradient, values, tile);
      };
      if (cpu::wants_tiles<S>(split)) {
        cpu::map_tiles(split, dx.data<S>(), std::array<const S*, 2>{dy.data<S>(), saved.data<S>()},
                       in_place);
      } else if constexpr (HalfPrecision<S>) {
        const Tensor gradient = copy_of(dy, DType::float32, dy.device());
        const Tensor values = copy_of(saved, DType::float32, dy.device());
        in_place({gradient.data<T>(), values.data<T>()}, split);
        copy(dx, gradient);
      } else {
        loop(dx.data<S>(), dy.data<S>(), saved.data<S>(), split);
      }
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
