#include <algorithm>
#include <numeric>
#include <span>
#include <unordered_map>
#include <vector>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/ops/ctc/cpu/kernels.h>
#include <spool/ops/ctc/detail/small_loss.h>
#include <spool/ops/ctc/detail/viterbi.h>

namespace spool::detail {
namespace {

using std::int64_t;

template <class T>
void align_sample(const CtcPathRows<T>& out, const CtcProblem& problem, int64_t sample) {
  const CtcTarget target = problem.targets.rows()[sample];
  if (!target.fits) return;
  const int64_t states = target.states();
  const Tensor best = allocate({2, states}, DType::float64, Device::cpu());
  const Tensor moves = allocate({target.frames, states}, DType::uint8, Device::cpu());
  const Viterbi<T> viterbi{CtcFrames<T>(problem.scores), sample, target, best.data<double>(),
                           moves.data<std::uint8_t>()};
  for (int64_t state = 0; state < states; ++state) viterbi.start(state);
  for (int64_t t = 0; t < target.frames; ++t) {
    const int64_t end = viterbi.band_end(t);
    for (int64_t state = viterbi.band_begin(t); state < end; ++state) viterbi.advance(t, state);
  }
  viterbi.finish(out);
}

template <class T>
void refine_loss(SmallLoss<T> steps, T& loss) {
  std::vector<double> reached(2 * steps.target.states());
  steps.reached = reached.data();
  double missed = 0;
  double log_totals = 0;
  for (int64_t state = 0; state < steps.target.states(); ++state) steps.start(state);
  for (int64_t t = 0; t < steps.target.frames; ++t) {
    const FrameSummary frame = steps.summarize(t);
    log_totals += steps.log_total(frame);
    for (int64_t state = 0; state < steps.target.states(); ++state)
      steps.advance(t, frame, state, missed);
  }
  for (int64_t state = 0; state < steps.target.states(); ++state) steps.stop(state, missed);
  steps.finish(missed, log_totals, loss);
}

template <class T>
void refine_small_losses(T* losses, const CtcProblem& problem) {
  const CtcFrames<T> scores(problem.scores);
  std::vector<SmallLoss<T>> small;
  for (int64_t b = 0; b < scores.batch; ++b) {
    const SmallLoss<T> steps{scores, b, problem.targets.rows()[b], problem.from_logits, nullptr};
    if (steps.improves(losses[b])) small.push_back(steps);
  }
  const int64_t cost = 16 * scores.frames * (scores.classes + problem.targets.longest);
  parallel_for_each(std::ssize(small), cost,
                    [&](int64_t i) { refine_loss(small[i], losses[small[i].sample]); });
}

std::span<const int64_t> row_of(const LabelRows& rows, int64_t b) {
  return {rows.labels + b * rows.pitch, static_cast<std::size_t>(rows.lengths[b])};
}

int64_t levenshtein(std::span<const int64_t> first, std::span<const int64_t> second) {
  // distances[j] is between the part of `first` seen so far and j labels of `second`.
  std::vector<int64_t> distances(second.size() + 1);
  std::iota(distances.begin(), distances.end(), 0);
  for (const int64_t label : first) {
    int64_t diagonal = distances[0]++;
    for (std::size_t j = 0; j < second.size(); ++j) {
      const int64_t replaced = diagonal + (label == second[j] ? 0 : 1);
      diagonal = distances[j + 1];
      distances[j + 1] = std::min(replaced, std::min(diagonal, distances[j]) + 1);
    }
  }
  return distances.back();
}

struct CpuCtc final : cpu::CtcLossKernels {
  void loss(const CtcSolution& solution, const CtcProblem& problem) const override {
    CtcLossKernels::loss(solution, problem);
    dispatch<NativeFloats>(problem.scores.dtype(), [&]<class T>() {
      refine_small_losses(solution.losses.data<T>(), problem);
    });
  }

  Tensor try_cudnn_loss(const Tensor& /*losses*/, const CtcProblem& /*problem*/) const override {
    return {};
  }

  void align(const CtcAlignment& paths, const CtcProblem& problem) const override {
    const int64_t cost = problem.scores.size(0) * (problem.targets.longest + 1) * 32;
    dispatch<NativeFloats>(problem.scores.dtype(), [&]<class T>() {
      parallel_for_each(problem.scores.size(1), cost,
                        [&](int64_t b) { align_sample(CtcPathRows<T>(paths), problem, b); });
    });
  }

  void edit_distance(const Tensor& distances, const LabelRows& first,
                     const LabelRows& second) const override {
    const int64_t cost = 4 * first.pitch * second.pitch;
    parallel_for_each(distances.numel(), cost, [&](int64_t b) {
      distances.data<int64_t>()[b] = levenshtein(row_of(first, b), row_of(second, b));
    });
  }

  void find_first(const Tensor& firsts, const Tensor& labels) const override {
    const int64_t length = labels.size(1);
    parallel_for_each(labels.size(0), 32 * length, [&](int64_t b) {
      const int64_t* row = labels.data<int64_t>() + b * length;
      int64_t* out = firsts.data<int64_t>() + b * length;
      std::unordered_map<int64_t, int64_t> seen;
      for (int64_t i = 0; i < length; ++i) out[i] = seen.try_emplace(row[i], i).first->second;
    });
  }
};

}  // namespace

const CtcKernels& cpu::ctc_kernels() { return immortal<CpuCtc>(); }

}  // namespace spool::detail
