// Softmax over the rows of a sparse matrix. The entries of a block's rows are neighbours, so the
// block reads and writes them in whole lines, and its teams work on them in shared memory.
#include <limits>

#include <spool/core/dispatch.h>
#include <spool/cuda/sparse/kernels.h>
#include <spool/cuda/sparse/teams.h>

namespace spool::detail::cuda::sparse {
namespace {

constexpr int staged_per_thread = 16;
constexpr int most_staged = block_size * staged_per_thread;

/// work[i] = rule.read(i); rule.row(team, a row of work, its first i); out[i] = rule.finish(i,
/// work[i]). A tile too large for shared memory uses `out` as its workspace.
template <class T, class Rule>
__global__ void __launch_bounds__(block_size)
    rows_kernel(T* out, SegmentSchedule schedule, Rule rule) {
  __shared__ T staged[most_staged];
  const int thread = static_cast<int>(threadIdx.x);
  const std::int64_t entries = schedule.segments.entries;
  for_each_tile(schedule, [&](std::int64_t first, std::int64_t last) {
    const Segment head = schedule.segment(first);
    const Segment tail = schedule.segment(last - 1);
    const std::int64_t base = head.copy * entries + head.begin;
    const std::int64_t count = tail.copy * entries + tail.end - base;
    const auto process_rows = [&](T* work) {
      __syncthreads();
      for_each_segment(schedule, first, last, [&](auto team, const Segment& row) {
        const std::int64_t start = row.is_real ? row.copy * entries + row.begin - base : 0;
        rule.row(team, work + start, base + start, static_cast<unsigned>(row.end - row.begin));
      });
    };
    if (count > most_staged) {
      for (std::int64_t i = base + thread; i < base + count; i += block_size) out[i] = rule.read(i);
      process_rows(out + base);
      for (std::int64_t i = base + thread; i < base + count; i += block_size) {
        out[i] = rule.finish(i, out[i]);
      }
      return;
    }
    // Registers in between let all of a thread's loads be in flight at once.
    T held[staged_per_thread];
    const auto for_each_held = [&, used = static_cast<int>(count)](const auto& body) {
#pragma unroll
      for (int k = 0; k < staged_per_thread; ++k) {
        if (const int i = k * block_size + thread; i < used) body(held[k], i);
      }
    };
    for_each_held([&](T& value, int i) { value = rule.read(base + i); });
    for_each_held([&](T& value, int i) { staged[i] = value; });
    process_rows(staged);
    for_each_held([&](T& value, int i) { value = rule.finish(base + i, staged[i]); });
    for_each_held([&](T& value, int i) { out[base + i] = value; });
  });
}

/// A NaN, an infinity or a row of -inf makes one term of the total NaN, and so the whole row.
template <class T>
struct Forward {
  __device__ T read(std::int64_t i) const { return x[i]; }
  __device__ T finish(std::int64_t /*i*/, T result) const { return result; }

  template <class Team>
  __device__ void row(Team team, T* work, std::int64_t /*first*/, unsigned count) const {
    T top = -std::numeric_limits<T>::infinity();
    for (unsigned i = team.rank; i < count; i += team.size) top = fmax(top, work[i]);
    top = team.reduce(top, GreaterOrNan());
    SumOf<Team, T> sum = 0;
    if (is_log) {
      // The greatest entry's term is 1, beside which small terms would round away.
      unsigned peaks = 0;
      for (unsigned i = team.rank; i < count; i += team.size) {
        const T shifted = work[i] - top;
        peaks += shifted == 0 ? 1 : 0;
        sum += shifted == 0 ? 0 : exp(shifted);
      }
      const T other_peaks = static_cast<T>(team.reduce(peaks)) - 1;
      const T shift = log1p(team.reduce(static_cast<T>(sum)) + other_peaks);
      for (unsigned i = team.rank; i < count; i += team.size) work[i] = work[i] - top - shift;
      return;
    }
    for (unsigned i = team.rank; i < count; i += team.size) sum += work[i] = exp(work[i] - top);
    const T scale = 1 / team.reduce(static_cast<T>(sum));
    for (unsigned i = team.rank; i < count; i += team.size) work[i] *= scale;
  }

  bool is_log;
  const T* x;
};

template <class T>
struct Gradient {
  __device__ T read(std::int64_t i) const { return is_log ? dy[i] : dy[i] * y[i]; }
  /// `row` has stored the result for a dominant entry, and the row's total for any other.
  __device__ T finish(std::int64_t i, T left) const {
    return is_dominant(i) ? left : from_total(i, left);
  }

  template <class Team>
  __device__ void row(Team team, T* work, std::int64_t first, unsigned count) const {
    SumOf<Team, T> sum = 0;
    for (unsigned i = team.rank; i < count; i += team.size) sum += work[i];
    const T total = team.reduce(static_cast<T>(sum));
    sum = 0;
    unsigned dominant = count;
    for (unsigned i = team.rank; i < count; i += team.size) {
      work[i] = total;
      if (is_dominant(first + i)) {
        dominant = i;
      } else {
        sum += from_total(first + i, total);
      }
    }
    const T others = team.reduce(static_cast<T>(sum));
    if (dominant < count) work[dominant] = count == 1 ? from_total(first, total) : 0 - others;
  }

  __device__ bool is_dominant(std::int64_t i) const { return y[i] > dominant_output<T>(is_log); }
  __device__ T from_total(std::int64_t i, T total) const {
    return is_log ? dy[i] - exp(y[i]) * total : y[i] * (dy[i] - total);
  }

  bool is_log;
  const T* dy;
  const T* y;
};

template <class T, class Rule>
void run(const Tensor& out, const Segments& segments, const Rule& rule) {
  // The smallest teams for which a tile of average rows fits in shared memory.
  const int lanes = lanes_for(ceil_div(segments.entries, segments.count * (staged_per_thread - 2)));
  const SegmentSchedule schedule(segments, lanes, std::int64_t{64} * lanes);
  launch(out.device(), rows_kernel<T, Rule>, schedule.blocks(), block_size, out.data<T>(), schedule,
         rule);
}

}  // namespace

void LargeKernels::softmax(bool is_log, const Tensor& y, const Tensor& x,
                           const Segments& segments) const {
  dispatch<NativeFloats>(x.dtype(),
                         [&]<class T>() { run<T>(y, segments, Forward<T>{is_log, x.data<T>()}); });
}

void LargeKernels::softmax_backward(bool is_log, const Tensor& dx, const Tensor& dy,
                                    const Tensor& y, const Segments& segments) const {
  dispatch<NativeFloats>(y.dtype(), [&]<class T>() {
    run<T>(dx, segments, Gradient<T>{is_log, dy.data<T>(), y.data<T>()});
  });
}

}  // namespace spool::detail::cuda::sparse
