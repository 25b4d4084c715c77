// The parts of the loss that are parallel over frames, with a warp for each: the emissions before
// the sweeps, the posteriors after them, and the gradient.
#include <cmath>
#include <cstdint>
#include <limits>

#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/common/collective.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/ctc/kernels.h>
#include <spool/cuda/ctc/sweep.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

__device__ int lane() { return static_cast<int>(threadIdx.x % warp_size); }

/// Calls `body(b, t)` with a whole warp for each frame of each sample.
template <class Body>
__device__ void for_each_frame(int64_t batch, const Divisor& frames, const Body& body) {
  const int64_t count = batch * frames.value();
  for (int64_t i = grid_index() / warp_size; i < count; i += grid_size() / warp_size) {
    int64_t b = i;
    const int64_t t = frames.take(b);
    body(b, t);
  }
}

template <class... Params, class... Args>
void launch_per_frame(const Tensor& scores, void (*kernel)(Divisor, Params...),
                      const Args&... args) {
  const int64_t count = scores.size(0) * scores.size(1);
  if (count == 0) return;
  launch(scores.device(), kernel, blocks_for(count, block_size / warp_size), block_size,
         Divisor(scores.size(0)), args...);
}

template <class T>
bool has_whole_packs(const CtcFrames<T>& x) {
  constexpr int width = widest_pack<T>;
  return is_aligned(x.data) && x.classes % width == 0 && x.frame_stride % width == 0 &&
         x.sample_stride % width == 0;
}

/// Reads the row once: each lane rescales its total as its peak rises.
template <int N, class T>
__device__ CtcNormalizer<T> normalize_logits(const T* logits, int64_t classes) {
  T peak = std::numeric_limits<T>::lowest();
  T total = 0;
#pragma unroll 4
  for (int64_t c = int64_t{lane()} * N; c < classes; c += int64_t{warp_size} * N) {
    const Pack<T, N> pack = load<N>(logits + c);
    const T before = peak;
    for (const T logit : pack.lane) peak = fmax(peak, logit);
    total *= exp(before - peak);
    for (const T logit : pack.lane) total += exp(logit - peak);
  }
  const T highest = warp_reduce(peak, Larger());
  total = warp_reduce(total * exp(peak - highest));
  return {highest, total > 0 ? total : T(NAN)};
}

template <class T, int N>
__global__ void write_emissions(Divisor frames, CtcFrames<T> scores, Lattices<T> lattices) {
  for_each_frame(scores.batch, frames, [&](int64_t b, int64_t t) {
    const CtcTarget target = lattices.targets[b];
    if (t >= target.frames || !target.fits) return;
    const T* row = scores.row(t, b);
    CtcNormalizer<T> normalizer{0, 1};
    if (lattices.from_logits) normalizer = normalize_logits<N>(row, scores.classes);
    bool is_valid = true;
    for (int64_t slot = lane(); slot < target.slot_count; slot += warp_size) {
      const T score = row[target.classes[slot]];
      is_valid = is_valid && score < std::numeric_limits<T>::infinity();
      lattices.emissions_at(b, t)[slot] = Scaled<T>::from_log(score - normalizer.peak);
    }
    if (!__all_sync(whole_warp, is_valid)) normalizer.total = NAN;
    if (lane() == 0) lattices.normalizers[b * scores.frames + t] = normalizer;
  });
}

/// Each frame is divided by its own total, so that no error builds up from frame to frame.
template <class T>
__global__ void write_posteriors(Divisor frames, Lattices<T> lattices, T* posteriors) {
  for_each_frame(lattices.batch, frames, [&](int64_t b, int64_t t) {
    const CtcTarget target = lattices.targets[b];
    if (t >= target.frames || !isfinite(lattices.losses[b])) return;
    const int64_t step_back = target.frames - 1 - t;
    const StatePair<T>* before = lattices.entries_at(b, 0, t);
    // Reversed: blank i is at -i, and label i at -i - 1.
    const StatePair<T>* after = lattices.entries_at(b, 1, step_back) + target.length;
    const int64_t last = target.band_last(t);

    Scaled<T> blanks = Scaled<T>::zero();
    for (int64_t i = target.band_first(t + 1) + lane(); i <= last; i += warp_size) {
      blanks = blanks + before[i].blank * after[-i].blank;
    }
    blanks = warp_reduce(blanks);

    // A lane sums the labels of a slot in a fixed order, and keeps that in the slot's emission.
    Scaled<T>* masses = lattices.emissions_at(b, t);
    const int64_t first = target.band_first(t);
    Scaled<T> total = Scaled<T>::zero();
    for (int64_t slot = lane(); slot < target.slot_count; slot += warp_size) {
      Scaled<T> sum = slot == 0 ? blanks : Scaled<T>::zero();
      for (int64_t k = slot == 0 ? 0 : target.ends[slot - 1]; k < target.ends[slot]; ++k) {
        const int64_t i = target.positions[k];
        if (i >= first && i <= last) sum = sum + before[i].label * after[-i - 1].label;
      }
      sum = sum * masses[slot];
      masses[slot] = sum;
      total = total + sum;
    }
    total = warp_reduce(total);

    T* out = posteriors + (b * lattices.frames + t) * lattices.targets.most_slots;
    for (int64_t slot = lane(); slot < target.slot_count; slot += warp_size) {
      out[slot] = masses[slot].share_of(total);
    }
  });
}

/// Replaces the gradient of a frame's likeliest class: see confident_total.
template <class T>
__device__ void balance_frame(T* gradient, const T* logits, T peak, int64_t classes) {
  T others = 0;
  int64_t likeliest = -1;
  for (int64_t c = lane(); c < classes; c += warp_size) {
    if (logits[c] == peak) {
      likeliest = c;
    } else {
      others += gradient[c];
    }
  }
  others = warp_reduce(others);
  if (likeliest >= 0) gradient[likeliest] = 0 - others;
}

template <class T, int N>
__global__ void write_gradient(Divisor frames, CtcFrames<T> dx, CtcGradientInputs<T> in) {
  for_each_frame(dx.batch, frames, [&](int64_t b, int64_t t) {
    const CtcTarget target = in.targets[b];
    const bool is_used = t < target.frames;
    const bool counts = is_used && isfinite(in.losses[b]);
    const bool has_softmax = counts && in.from_logits;
    const int64_t frame = b * dx.frames + t;
    const T* logits = in.scores.row(t, b);
    const T incoming = in.dlosses[b];
    const CtcNormalizer<T> normalizer = counts ? in.normalizers[frame] : CtcNormalizer<T>{0, 1};
    const T scale = incoming / normalizer.total;
    const T background = is_used && isnan(in.losses[b]) ? in.losses[b] : 0;

    T* out = dx.row(t, b);
#pragma unroll 4
    for (int64_t c = int64_t{lane()} * N; c < dx.classes; c += int64_t{warp_size} * N) {
      Pack<T, N> pack;
      if (has_softmax) {
        pack = load<N>(logits + c);
        for (T& value : pack.lane) value = exp(value - normalizer.peak) * scale;
      } else {
        for (T& value : pack.lane) value = background;
      }
      store(out + c, pack);
    }
    if (!counts) return;
    __syncwarp();  // Other lanes have just written these classes.
    const T* shares = in.posteriors + frame * in.targets.most_slots;
    for (int64_t slot = lane(); slot < target.slot_count; slot += warp_size) {
      const int64_t c = target.classes[slot];
      const T softmax = has_softmax ? exp(logits[c] - normalizer.peak) * scale : 0;
      out[c] = softmax - incoming * shares[slot];
    }
    if (has_softmax && normalizer.total < confident_total) {
      __syncwarp();
      balance_frame(out, logits, normalizer.peak, dx.classes);
    }
  });
}

template <class T>
void solve(const CtcSolution& solution, const CtcProblem& problem) {
  const CtcFrames<T> scores(problem.scores);
  const CtcTargetRows targets = problem.targets.rows();
  const bool has_gradient = solution.posteriors.defined();
  const auto per_frame = [&](int64_t count) {
    return allocate({scores.batch, scores.frames, count}, problem.scores);
  };
  const Tensor normalizers = has_gradient ? solution.normalizers : per_frame(2);
  const Tensor emissions = per_frame(2 * targets.most_slots);
  const Tensor entries = has_gradient ? per_frame(8 * (targets.longest + 1)) : Tensor();
  const Lattices<T> lattices{targets,
                             scores.batch,
                             scores.frames,
                             problem.from_logits,
                             solution.losses.data<T>(),
                             static_cast<CtcNormalizer<T>*>(normalizers.raw_data()),
                             static_cast<Scaled<T>*>(emissions.raw_data()),
                             data_or_null<StatePair<T>>(entries)};

  launch_per_frame(
      problem.scores,
      has_whole_packs(scores) ? write_emissions<T, widest_pack<T>> : write_emissions<T, 1>, scores,
      lattices);
  sweep(problem.scores.device(), lattices);
  if (has_gradient) {
    launch_per_frame(problem.scores, write_posteriors<T>, lattices, solution.posteriors.data<T>());
  }
}

}  // namespace

void CtcLossKernels::loss(const CtcSolution& solution, const CtcProblem& problem) const {
  dispatch<NativeFloats>(problem.scores.dtype(), [&]<class T>() { solve<T>(solution, problem); });
}

void CtcLossKernels::loss_backward(const Tensor& dx, const Tensor& dlosses,
                                   const CtcSolution& solution, const CtcProblem& problem) const {
  dispatch<NativeFloats>(dx.dtype(), [&]<class T>() {
    const CtcFrames<T> out(dx);
    const CtcGradientInputs<T> in(dlosses, solution, problem);
    const bool is_wide = has_whole_packs(out) && has_whole_packs(in.scores);
    launch_per_frame(dx, is_wide ? write_gradient<T, widest_pack<T>> : write_gradient<T, 1>, out,
                     in);
  });
}

}  // namespace spool::detail::cuda
