#include <cmath>
#include <cstdint>

#include <spool/core/raw.h>
#include <spool/cuda/common/collective.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/ctc/sweep.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

/// Up to here each position has a thread, and stays in its registers.
constexpr int most_in_registers = 512;
constexpr int long_sweep_threads = 512;
/// Exponents stay exact if their common part is taken out this often.
constexpr int steps_between_shifts = 64;

/// The state of one block's sweep. All its threads must call each function that is not const.
template <class T>
class Sweep {
 public:
  __device__ explicit Sweep(const Lattices<T>& lattices)
      : lattices_(lattices),
        sample_(blockIdx.x / lattices.directions()),
        direction_(static_cast<int>(blockIdx.x % lattices.directions())),
        target_(lattices.targets[sample_]) {}

  __device__ const CtcTarget& target() const { return target_; }

  /// False, with the loss written, if there is nothing to sweep.
  __device__ bool begin() {
    if (!target_.fits) {
      write_loss(HUGE_VAL);
      return false;
    }
    for (int64_t t = threadIdx.x; t < target_.frames; t += blockDim.x) {
      log_scale_ -= log(double{lattices_.normalizers[sample_ * lattices_.frames + t].total});
    }
    log_scale_ = block_reduce(log_scale_);
    if (!isnan(log_scale_)) return true;
    write_loss(log_scale_);
    return false;
  }

  /// Positions with no label read the blank. What they compute from it never counts.
  __device__ int slot(int64_t i) const {
    if (i < 0 || i >= target_.length) return 0;
    return target_.slots[direction_ == 0 ? i : target_.length - 1 - i];
  }
  __device__ const Scaled<T>* emissions(int64_t step) const {
    return lattices_.emissions_at(sample_, direction_ == 0 ? step : target_.frames - 1 - step);
  }

  /// Position i a step later, given the label before it and the frame's two emissions.
  __device__ StatePair<T> advance(int64_t step, int64_t i, StatePair<T> own, Scaled<T> previous,
                                  bool repeats, StatePair<T> emitted) const {
    const Scaled<T> into_blank = own.blank + previous;
    const Scaled<T> into_label = own.label + (repeats ? own.blank : into_blank);
    if (lattices_.entries != nullptr && i >= target_.band_first(step) &&
        i <= target_.band_last(step)) {
      lattices_.entries_at(sample_, direction_, step)[i] = {into_blank, into_label};
    }
    return {(into_blank * emitted.blank).normalized(), (into_label * emitted.label).normalized()};
  }

  /// Returns what to subtract from every exponent of the block, given this thread's largest.
  __device__ T shift(T largest) {
    largest = block_reduce(largest, Larger());
    if (!isfinite(largest)) return 0;
    log_scale_ += largest * ln2;
    return largest;
  }

  /// `total` is the sum of the last two states, in the first thread.
  __device__ void end(Scaled<T> total) const {
    const double loss = 0 - (log_scale_ + total.exponent * ln2 + log(double{total.mantissa}));
    write_loss(lattices_.from_logits && loss < 0 ? 0 : loss);
  }

 private:
  static constexpr double ln2 = 0.6931471805599453;

  __device__ void write_loss(double loss) const {
    if (direction_ == 0 && threadIdx.x == 0) lattices_.losses[sample_] = static_cast<T>(loss);
  }

  Lattices<T> lattices_;
  int64_t sample_;
  int direction_;
  CtcTarget target_;
  double log_scale_ = 0;  ///< The logarithm of what the states have been divided by.
};

template <class T>
__global__ void __launch_bounds__(most_in_registers) sweep_in_registers(Lattices<T> lattices) {
  // Emissions are loaded a run of steps ahead, so that no step waits for memory.
  constexpr int run = 32 / sizeof(T);
  // Steps alternate between two rows, so that one barrier serves each.
  __shared__ Scaled<T> labels[2][most_in_registers + 1];
  __shared__ Scaled<T> last_states[2];
  Sweep<T> sweep(lattices);
  if (!sweep.begin()) return;
  const int64_t steps = sweep.target().frames;
  const int i = static_cast<int>(threadIdx.x);
  const int slot = sweep.slot(i);
  const bool repeats = slot == sweep.slot(i - 1);
  const auto load_run = [&](StatePair<T>(&emitted)[run], int64_t first) {
#pragma unroll
    for (int k = 0; k < run; ++k) {
      if (first + k >= steps) break;
      const Scaled<T>* row = sweep.emissions(first + k);
      emitted[k] = {row[0], row[slot]};
    }
  };

  if (i < 2) labels[i][0] = Scaled<T>::zero();
  StatePair<T> own{i == 0 ? Scaled<T>::one() : Scaled<T>::zero(), Scaled<T>::zero()};
  StatePair<T> ahead[run] = {};
  load_run(ahead, 0);
  for (int64_t first = 0; first < steps; first += run) {
    StatePair<T> emitted[run];
#pragma unroll
    for (int k = 0; k < run; ++k) emitted[k] = ahead[k];
    load_run(ahead, first + run);
#pragma unroll
    for (int k = 0; k < run; ++k) {
      if (first + k >= steps) break;
      labels[k % 2][i + 1] = own.label;
      __syncthreads();
      own = sweep.advance(first + k, i, own, labels[k % 2][i], repeats, emitted[k]);
    }
    if ((first + run) % steps_between_shifts == 0) {
      const T common = sweep.shift(fmax(own.blank.exponent, own.label.exponent));
      own.blank.exponent -= common;
      own.label.exponent -= common;
    }
  }

  const int length = sweep.target().length;
  if (i == length) last_states[0] = own.blank;
  if (i == length - 1) last_states[1] = own.label;
  __syncthreads();
  sweep.end(last_states[0] + (length > 0 ? last_states[1] : Scaled<T>::zero()));
}

/// For any length. `rows` is [blocks, 2, longest + 1], for the states before and after a step.
template <class T>
__global__ void __launch_bounds__(long_sweep_threads)
    sweep_in_memory(Lattices<T> lattices, StatePair<T>* rows) {
  Sweep<T> sweep(lattices);
  if (!sweep.begin()) return;
  const CtcTarget& target = sweep.target();
  const Scaled<T> zero = Scaled<T>::zero();
  const int64_t pitch = lattices.targets.longest + 1;
  const auto before = [&](int64_t step) {
    return rows + (blockIdx.x * int64_t{2} + step % 2) * pitch;
  };
  for (int64_t i = threadIdx.x; i <= target.length; i += blockDim.x) {
    before(0)[i] = {i == 0 ? Scaled<T>::one() : zero, zero};
    before(1)[i] = {zero, zero};
  }
  __syncthreads();

  for (int64_t step = 0; step < target.frames; ++step) {
    const StatePair<T>* from = before(step);
    StatePair<T>* to = before(step + 1);
    const Scaled<T>* emissions = sweep.emissions(step);
    const int64_t first = target.band_first(step) + threadIdx.x;
    const int64_t last = target.band_last(step);
    T largest = zero.exponent;
    for (int64_t i = first; i <= last; i += blockDim.x) {
      const int slot = sweep.slot(i);
      const StatePair<T> own =
          sweep.advance(step, i, from[i], i > 0 ? from[i - 1].label : zero,
                        slot == sweep.slot(i - 1), {emissions[0], emissions[slot]});
      to[i] = own;
      largest = fmax(largest, fmax(own.blank.exponent, own.label.exponent));
    }
    if ((step + 1) % steps_between_shifts == 0) {
      const T common = sweep.shift(largest);
      for (int64_t i = first; i <= last; i += blockDim.x) {
        to[i].blank.exponent -= common;
        to[i].label.exponent -= common;
      }
    }
    __syncthreads();
  }

  const StatePair<T>* last = before(target.frames) + target.length;
  sweep.end(last[0].blank + (target.length > 0 ? last[-1].label : zero));
}

}  // namespace

template <class T>
void sweep(Device device, const Lattices<T>& lattices) {
  const int64_t blocks = lattices.batch * lattices.directions();
  const int64_t positions = lattices.targets.longest + 1;
  if (positions <= most_in_registers) {
    const auto threads = static_cast<unsigned>(ceil_div(positions, warp_size) * warp_size);
    return launch(device, sweep_in_registers<T>, static_cast<unsigned>(blocks), threads, lattices);
  }
  const Tensor rows = allocate({blocks, 2, positions, 4}, dtype_of<T>, device);
  launch(device, sweep_in_memory<T>, static_cast<unsigned>(blocks), long_sweep_threads, lattices,
         static_cast<StatePair<T>*>(rows.raw_data()));
}

template void sweep(Device, const Lattices<float>&);
template void sweep(Device, const Lattices<double>&);

}  // namespace spool::detail::cuda
