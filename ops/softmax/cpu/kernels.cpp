#include <spool/core/cpu/simd.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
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

  /// Calls `use(result)`, where `result(offset, count)` computes part of the group's result from x.
  /// That suits 16-bit floats, whose result has no room for the terms and too few digits to reuse.
  template <Softmax kind, class Group, class Half, class Use>
  static HWY_INLINE void with_result(const Group& group, const Half* x, const Use& use) {
    const V peak = group.max(x);
    const auto shifted = [=](int64_t at, int64_t count)
                             HWY_ATTR { return hn::Sub(load(x + at, count), peak); };
    if constexpr (kind == Softmax::log) {
      const V logarithm = simd::log1p(D(), excess_of(group, x, peak));
      use([=](int64_t at, int64_t count)
              HWY_ATTR { return hn::Sub(shifted(at, count), logarithm); });
    } else {
      const auto term = [=](int64_t at, int64_t count)
                            HWY_ATTR { return simd::exp(D(), shifted(at, count)); };
      const V scale = hn::Div(all(1), sum<T>(group, term));
      use([=](int64_t at, int64_t count) HWY_ATTR { return hn::Mul(term(at, count), scale); });
    }
  }

  template <Softmax kind, class Half>
  static void of_halves(Half* y, const Half* x, const AxisSplit& split) {
    share_groups<T>(split, [=](auto group, int64_t start, int64_t /*slice*/) HWY_ATTR {
      with_result<kind>(group, x + start, [&](const auto result) HWY_ATTR {
        group.for_each([=](int64_t at, int64_t count)
                           HWY_ATTR { store(result(at, count), y + start + at, count); });
      });
    });
  }

  template <class S>
  static auto forward(Softmax kind) {
    if constexpr (HalfPrecision<S>) {
      return kind == Softmax::log ? of_halves<Softmax::log, S> : of_halves<Softmax::plain, S>;
    } else {
      return kind == Softmax::log ? log_softmax : softmax;
    }
  }

  template <class Group, class S, class Result>
  static HWY_INLINE void softmax_gradient(const Group& group, S* dx, const S* dy,
                                          const Result result) {
    const V limit = all(dominance(Softmax::plain));
    const auto sums = group.sums([=](int64_t at, int64_t count) HWY_ATTR {
      const V incoming = load(dy + at, count);
      const V output = result(at, count);
      const V minor = hn::IfThenZeroElse(hn::Gt(output, limit), output);
      return Sums<T, 3>{hn::Mul(incoming, output), hn::Mul(incoming, minor), minor};
    });
    group.for_each([=](int64_t at, int64_t count) HWY_ATTR {
      const auto& [total, minor_total, minor_mass] = sums.each;
      const V incoming = load(dy + at, count);
      const V output = result(at, count);
      const V centered =
          hn::IfThenElse(hn::Gt(output, limit), hn::MulSub(incoming, minor_mass, minor_total),
                         hn::Sub(incoming, total));
      store(hn::Mul(output, centered), dx + at, count);
    });
  }

  template <class Group, class S, class Result>
  static HWY_INLINE void log_softmax_gradient(const Group& group, S* dx, const S* dy,
                                              const Result result) {
    const V limit = all(dominance(Softmax::log));
    const auto sums = group.sums([=](int64_t at, int64_t count) HWY_ATTR {
      const V incoming = load(dy + at, count);
      return Sums<T, 2>{incoming, hn::IfThenZeroElse(hn::Gt(result(at, count), limit), incoming)};
    });
    group.for_each([=](int64_t at, int64_t count) HWY_ATTR {
      const auto& [total, minor_total] = sums.each;
      const V output = result(at, count);
      const auto is_dominant = hn::Gt(output, limit);
      V probability = simd::exp(D(), output);
      V incoming = load(dy + at, count);
      if (!hn::AllFalse(D(), is_dominant)) {
        // A dominant entry is near 0, where the `fraction` of exp_parts is expm1.
        probability =
            hn::IfThenElse(is_dominant, simd::exp_parts(D(), output).fraction, probability);
        incoming = hn::IfThenElse(is_dominant, hn::Neg(minor_total), incoming);
      }
      store(hn::NegMulAdd(probability, total, incoming), dx + at, count);
    });
  }

  /// `saved` is as in SoftmaxKernels.
  template <Softmax kind, class S>
  static void differentiate(S* dx, const S* dy, const S* saved, const AxisSplit& split) {
    share_groups<T>(split, [=](auto group, int64_t start, int64_t /*slice*/) HWY_ATTR {
      const auto use = [&](const auto result) HWY_ATTR {
        if constexpr (kind == Softmax::log) {
          log_softmax_gradient(group, dx + start, dy + start, result);
        } else {
          softmax_gradient(group, dx + start, dy + start, result);
        }
      };
      if constexpr (HalfPrecision<S>) {
        with_result<kind>(group, saved + start, use);
      } else {
        use([=](int64_t at, int64_t count) HWY_ATTR { return load(saved + start + at, count); });
      }
    });
  }

  template <class S>
  static auto backward(Softmax kind) {
    return kind == Softmax::log ? differentiate<Softmax::log, S> : differentiate<Softmax::plain, S>;
  }
};

struct CpuSoftmax final : SoftmaxKernels {
  void softmax(Softmax kind, const Tensor& y, const Tensor& x,
               const AxisSplit& split) const override {
    dispatch<Floats>(x.dtype(), [&]<class S>() {
      using T = Compute<S>;
      if (!cpu::wants_tiles<S>(split)) {
        return Loops<T>::template forward<S>(kind)(y.data<S>(), x.data<S>(), split);
      }
      const auto loop = Loops<T>::template forward<T>(kind);
      cpu::map_tiles(split, y.data<S>(), std::array<const S*, 1>{x.data<S>()},
                     [=](auto copies, const AxisSplit& tile) { loop(copies[0], copies[0], tile); });
    });
  }

  void softmax_backward(Softmax kind, const Tensor& dx, const Tensor& dy, const Tensor& saved,
                        const AxisSplit& split) const override {
    dispatch<Floats>(dy.dtype(), [&]<class S>() {
      using T = Compute<S>;
      if (!cpu::wants_tiles<S>(split)) {
        return Loops<T>::template backward<S>(kind)(dx.data<S>(), dy.data<S>(), saved.data<S>(),
                                                    split);
      }
      const auto in_place = [=](std::array<T*, 2> copies, const AxisSplit& tile) {
        const auto [gradient, values] = copies;
        if constexpr (HalfPrecision<S>) Loops<T>::template forward<T>(kind)(values, values, tile);
        Loops<T>::template backward<T>(kind)(gradient, gradient, values, tile);
      };
      cpu::map_tiles(split, dx.data<S>(), std::array<const S*, 2>{dy.data<S>(), saved.data<S>()},
                     in_place);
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
