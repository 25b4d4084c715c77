// Forced alignment, small losses and the kernels on labels, each with a block for a sample. The
// rest of the loss is in loss.cu.
#include <algorithm>
#include <cstdint>

#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/common/collective.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/ctc/kernels.h>
#include <spool/ops/ctc/detail/small_loss.h>
#include <spool/ops/ctc/detail/viterbi.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

/// `best` and `moves` have room for each sample to be the longest.
template <class T>
__global__ void find_best_paths(CtcPathRows<T> out, CtcFrames<T> log_probs, CtcTargetRows targets,
                                double* best, std::uint8_t* moves) {
  const int64_t most_states = 2 * targets.longest + 1;
  for (int64_t b = blockIdx.x; b < log_probs.batch; b += gridDim.x) {
    const Viterbi<T> viterbi{log_probs, b, targets[b], best + b * 2 * most_states,
                             moves + b * log_probs.frames * most_states};
    if (!viterbi.target.fits) continue;
    for (int64_t s = threadIdx.x; s < viterbi.target.states(); s += blockDim.x) viterbi.start(s);
    __syncthreads();
    for (int64_t t = 0; t < viterbi.target.frames; ++t) {
      const int64_t end = viterbi.band_end(t);
      for (int64_t s = viterbi.band_begin(t) + threadIdx.x; s < end; s += blockDim.x) {
        viterbi.advance(t, s);
      }
      __syncthreads();
    }
    if (threadIdx.x == 0) viterbi.finish(out);
  }
}

/// `reached` has room for each sample to be the longest.
template <class T>
__global__ void refine_small_losses(T* losses, CtcFrames<T> scores, CtcTargetRows targets,
                                    bool from_logits, double* reached) {
  __shared__ FrameSummary summaries[block_size];
  for (int64_t b = blockIdx.x; b < scores.batch; b += gridDim.x) {
    const SmallLoss<T> steps{scores, b, targets[b], from_logits,
                             reached + b * 2 * (2 * targets.longest + 1)};
    if (!steps.improves(losses[b])) continue;
    const auto for_each_state = [&](const auto& step) {
      for (int64_t s = threadIdx.x; s < steps.target.states(); s += blockDim.x) step(s);
      __syncthreads();
    };
    double missed = 0;
    double log_totals = 0;
    for_each_state([&](int64_t s) { steps.start(s); });
    for (int64_t t = 0; t < steps.target.frames; ++t) {
      // Each thread summarises one of the frames ahead.
      if (t % blockDim.x == 0) {
        if (t + threadIdx.x < steps.target.frames) {
          summaries[threadIdx.x] = steps.summarize(t + threadIdx.x);
          log_totals += steps.log_total(summaries[threadIdx.x]);
        }
        __syncthreads();
      }
      for_each_state([&](int64_t s) { steps.advance(t, summaries[t % blockDim.x], s, missed); });
    }
    for_each_state([&](int64_t s) { steps.stop(s, missed); });
    missed = block_reduce(missed);
    log_totals = block_reduce(log_totals);
    if (threadIdx.x == 0) steps.finish(missed, log_totals, losses[b]);
  }
}

/// The distances between prefixes of i and j labels with one i + j depend only on those with the
/// two sums before it. `diagonals` is [B, 3, first.pitch + 1], indexed by i.
__global__ void find_edit_distances(int64_t* distances, int64_t batch, LabelRows first,
                                    LabelRows second, int64_t* diagonals) {
  for (int64_t b = blockIdx.x; b < batch; b += gridDim.x) {
    const int64_t rows = first.lengths[b];
    const int64_t columns = second.lengths[b];
    const auto diagonal = [&](int64_t sum) {
      return diagonals + (b * 3 + sum % 3) * (first.pitch + 1);
    };
    for (int64_t sum = 0; sum <= rows + columns; ++sum) {
      const int64_t lowest = sum > columns ? sum - columns : 0;
      for (int64_t i = lowest + threadIdx.x; i <= rows && i <= sum; i += blockDim.x) {
        int64_t distance = sum;
        if (i > 0 && i < sum) {
          const bool differs = first.labels[b * first.pitch + i - 1] !=
                               second.labels[b * second.pitch + sum - i - 1];
          const int64_t replaced = diagonal(sum - 2)[i - 1] + (differs ? 1 : 0);
          const int64_t* previous = diagonal(sum - 1);
          distance = std::min(replaced, std::min(previous[i - 1], previous[i]) + 1);
        }
        diagonal(sum)[i] = distance;
      }
      __syncthreads();
    }
    if (threadIdx.x == 0) distances[b] = diagonal(rows + columns)[rows];
  }
}

__global__ void find_first_positions(int64_t* firsts, const int64_t* labels, int64_t count,
                                     int64_t length) {
  for (int64_t i = grid_index(); i < count; i += grid_size()) {
    const int64_t* row = labels + i / length * length;
    int64_t first = 0;
    while (row[first] != labels[i]) ++first;
    firsts[i] = first;
  }
}

struct CudaCtc final : CtcLossKernels {
  void loss(const CtcSolution& solution, const CtcProblem& problem) const override {
    CtcLossKernels::loss(solution, problem);
    const Device device = problem.scores.device();
    const int64_t batch = problem.scores.size(1);
    const int64_t states = 2 * problem.targets.longest + 1;
    const Tensor reached = allocate({batch, 2, states}, DType::float64, device);
    dispatch<NativeFloats>(problem.scores.dtype(), [&]<class T>() {
      launch(device, refine_small_losses<T>, blocks_for(batch, 1), block_size_for(states),
             solution.losses.data<T>(), CtcFrames<T>(problem.scores), problem.targets.rows(),
             problem.from_logits, reached.data<double>());
    });
  }

  void align(const CtcAlignment& paths, const CtcProblem& problem) const override {
    const Device device = problem.scores.device();
    const int64_t batch = problem.scores.size(1);
    const int64_t states = 2 * problem.targets.longest + 1;
    const Tensor best = allocate({batch, 2, states}, DType::float64, device);
    const Tensor moves = allocate({batch, problem.scores.size(0), states}, DType::uint8, device);
    dispatch<NativeFloats>(problem.scores.dtype(), [&]<class T>() {
      launch(device, find_best_paths<T>, blocks_for(batch, 1), block_size_for(states),
             CtcPathRows<T>(paths), CtcFrames<T>(problem.scores), problem.targets.rows(),
             best.data<double>(), moves.data<std::uint8_t>());
    });
  }

  void edit_distance(const Tensor& distances, const LabelRows& first,
                     const LabelRows& second) const override {
    const int64_t batch = distances.numel();
    const int64_t prefixes = first.pitch + 1;
    const Tensor diagonals = allocate({batch, 3, prefixes}, distances);
    launch(distances.device(), find_edit_distances, blocks_for(batch, 1), block_size_for(prefixes),
           distances.data<int64_t>(), batch, first, second, diagonals.data<int64_t>());
  }

  void find_first(const Tensor& firsts, const Tensor& labels) const override {
    launch(labels.device(), find_first_positions, blocks_for(labels.numel()), block_size,
           firsts.data<int64_t>(), labels.data<int64_t>(), labels.numel(), labels.size(1));
  }
};

}  // namespace

const CtcKernels& ctc_kernels() { return immortal<CudaCtc>(); }

}  // namespace spool::detail::cuda
