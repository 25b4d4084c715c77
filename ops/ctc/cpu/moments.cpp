// detail/moments-inl.h, with a vector across the lattice and a thread for each sample.
#include <spool/core/cpu/simd.h>

#include <cmath>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/jobs.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/ops/ctc/cpu/kernels.h>

#define HWY_TARGET_INCLUDE "spool/ops/ctc/cpu/moments.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <spool/core/cpu/simd_vector-inl.h>
#include <spool/ops/ctc/cpu/scaled-inl.h>

HWY_BEFORE_NAMESPACE();
namespace spool::detail::HWY_NAMESPACE {
namespace {

using std::int64_t;

#include <spool/ops/ctc/detail/moments-inl.h>

template <class T>
struct Lanes {
  using D = hn::ScalableTag<T>;
  using Number = simd::Vector<D>;
  using Probability = Scaled<T>;
  static constexpr int64_t count = hn::MaxLanes(D());

  static Number load(const T* from) { return hn::LoadU(D(), from); }
  static void store(Number x, T* to) { hn::StoreU(x.raw, D(), to); }
  static Number gather(const T* row, const std::int32_t* slots) {
    const auto indices = hn::LoadU(hn::Rebind<std::int32_t, D>(), slots);
    if constexpr (sizeof(T) == 4) {
      return hn::GatherIndex(D(), row, indices);
    } else {
      return hn::GatherIndex(D(), row, hn::PromoteTo(hn::RebindToSigned<D>(), indices));
    }
  }
  static Number choose(typename Number::Mask holds, Number a, Number b) {
    return hn::IfThenElse(holds.raw, a.raw, b.raw);
  }

  static Probability read(T* mantissas, T* exponents) {
    return ScaledArray<T>{mantissas, exponents}.load(0);
  }
  static void write(Probability p, T* mantissas, T* exponents) {
    ScaledArray<T>{mantissas, exponents}.store(p.normalized(), 0);
  }
  static Probability from_log(Number x) { return Probability::exp(x.raw); }
  static Probability sum(Probability a, Probability b) { return a.plus(b); }
  static Probability product(Probability a, Probability b) { return a.times(b); }
  static Probability select(Number flag, Probability yes, Probability no) {
    return Probability::select((flag > 0).raw, yes, no);
  }
  static Number share(Probability part, Probability total) {
    return Number(part.relative_to(total.exponent)) * (1 / Number(total.mantissa));
  }
};

template <class T>
HWY_FLATTEN void differentiate(const MomentSweep<Lanes<T>, T> sweep) {
  constexpr int64_t lanes = Lanes<T>::count;
  const CtcTarget& target = sweep.target;
  const int64_t end = (target.length / lanes + 1) * lanes;
  for (int64_t i = -1; i <= end; ++i) sweep.start(i);
  for (int64_t t = 0; t < target.frames; ++t) {
    sweep.pad(t, end);
    for (int64_t i = 0; i < end; i += lanes) sweep.advance(t, i);
  }
  sweep.finish();
  for (int64_t t = target.frames - 1; t >= 0; --t) {
    typename Lanes<T>::Number blanks(0);
    for (int64_t i = 0; i < end; i += lanes) {
      sweep.retreat(t, i);
      blanks = blanks + Lanes<T>::load(sweep.of_blanks(t) + i);
    }
    T* const result = sweep.arrays.row(sweep.arrays.result, t, sweep.sample);
    result[0] = hn::GetLane(hn::SumOfLanes(blanks.d, blanks.raw));
    const T* const labels = sweep.of_labels(t);
    for (int64_t i = 0; i < target.length; ++i) result[target.slots[i]] += labels[i];
  }
}

template <class T>
void differentiate_samples(const CtcMomentArrays<T>& arrays, JobQueue& samples) {
  constexpr int64_t lanes = Lanes<T>::count;
  const Tensor memory = allocate({arrays.layout.size() + lanes}, dtype_of<T>, Device::cpu());
  std::vector<std::int32_t> slots(arrays.layout.pitch);
  // Element 0 of each row is then aligned.
  T* const first = memory.data<T>() + lanes - 1;
  while (const auto b = samples.take()) {
    if (!arrays.is_left_out(*b))
      differentiate<T>({arrays, *b, arrays.targets[*b], first, slots.data()});
  }
}

void differentiate_all(const Tensor& result, const CtcMomentProblem& problem) {
  dispatch<NativeFloats>(result.dtype(), [&]<class T>() {
    const CtcMomentArrays<T> arrays(result, problem, Lanes<T>::count);
    share_jobs(
        arrays.batch, threads_for(arrays.batch * arrays.layout.size()),
        [&](JobQueue& samples, int64_t /*thread*/) { differentiate_samples(arrays, samples); });
  });
}

}  // namespace
}  // namespace spool::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spool::detail {

HWY_EXPORT(differentiate_all);

void cpu::CtcLossKernels::posterior_derivative(const Tensor& result,
                                               const CtcMomentProblem& problem) const {
  HWY_DYNAMIC_DISPATCH(differentiate_all)(result, problem);
}

}  // namespace spool::detail
#endif
