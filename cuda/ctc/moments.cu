// ops/ctc/detail/moments-inl.h, with a block for each sample and a thread for each position.
#include <cmath>
#include <cstdint>

#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/ctc/kernels.h>
#include <spool/cuda/ctc/scaled.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

#include <spool/ops/ctc/detail/moments-inl.h>

template <class T>
struct OneLane {
  using Number = T;
  using Probability = Scaled<T>;

  __device__ static T load(const T* from) { return *from; }
  __device__ static void store(T x, T* to) { *to = x; }
  __device__ static T gather(const T* row, const std::int32_t* slot) { return row[*slot]; }
  __device__ static T choose(bool holds, T a, T b) { return holds ? a : b; }

  __device__ static Probability read(const T* mantissa, const T* exponent) {
    return {*mantissa, *exponent};
  }
  __device__ static void write(Probability p, T* mantissa, T* exponent) {
    p = p.normalized();
    *mantissa = p.mantissa;
    *exponent = p.exponent;
  }
  __device__ static Probability from_log(T x) { return Probability::from_log(x); }
  __device__ static Probability sum(Probability a, Probability b) { return a + b; }
  __device__ static Probability product(Probability a, Probability b) { return a * b; }
  __device__ static Probability select(T flag, Probability yes, Probability no) {
    return flag > 0 ? yes : no;
  }
  __device__ static T share(Probability part, Probability total) { return part.share_of(total); }
};

/// The sum over a slot's states, in a fixed order.
template <class T>
__device__ T collect(const MomentSweep<OneLane<T>, T>& sweep, int64_t t, int64_t slot) {
  const CtcTarget& target = sweep.target;
  T sum = 0;
  if (slot == 0) {
    for (int64_t i = 0; i <= target.length; ++i) sum += sweep.of_blanks(t)[i];
  } else {
    for (int64_t at = target.ends[slot - 1]; at < target.ends[slot]; ++at) {
      sum += sweep.of_labels(t)[target.positions[at]];
    }
  }
  return sum;
}

/// `memory` and `slots` have room for each sample.
template <class T>
__global__ void __launch_bounds__(block_size)
    differentiate_posteriors(CtcMomentArrays<T> arrays, T* memory, std::int32_t* slots) {
  for (int64_t b = blockIdx.x; b < arrays.batch; b += gridDim.x) {
    if (arrays.is_left_out(b)) continue;
    const MomentSweep<OneLane<T>, T> sweep{arrays, b, arrays.targets[b],
                                           memory + b * arrays.layout.size(),
                                           slots + b * arrays.layout.pitch};
    const auto for_each = [](int64_t count, const auto& step) {
      for (int64_t i = threadIdx.x; i < count; i += blockDim.x) step(i);
      __syncthreads();
    };
    const int64_t frames = sweep.target.frames;
    const int64_t end = sweep.target.length + int64_t{1};
    for_each(end + 2, [&](int64_t i) { sweep.start(i - 1); });
    for_each(frames, [&](int64_t t) { sweep.pad(t, end); });
    for (int64_t t = 0; t < frames; ++t) for_each(end, [&](int64_t i) { sweep.advance(t, i); });
    for_each(1, [&](int64_t /*i*/) { sweep.finish(); });
    for (int64_t t = frames - 1; t >= 0; --t)
      for_each(end, [&](int64_t i) { sweep.retreat(t, i); });
    for_each(frames * sweep.target.slot_count, [&](int64_t at) {
      arrays.row(arrays.result, at % frames, b)[at / frames] =
          collect(sweep, at % frames, at / frames);
    });
  }
}

}  // namespace

void CtcLossKernels::posterior_derivative(const Tensor& result,
                                          const CtcMomentProblem& problem) const {
  const Device device = result.device();
  dispatch<NativeFloats>(result.dtype(), [&]<class T>() {
    const CtcMomentArrays<T> arrays(result, problem, 1);
    const Tensor memory = allocate({arrays.batch, arrays.layout.size()}, result);
    const Tensor slots = allocate({arrays.batch, arrays.layout.pitch}, DType::int32, device);
    launch(device, differentiate_posteriors<T>, blocks_for(arrays.batch, 1),
           block_size_for(arrays.layout.pitch), arrays, memory.data<T>(),
           slots.data<std::int32_t>());
  });
}

}  // namespace spool::detail::cuda
