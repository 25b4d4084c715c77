// Sharing softmax and the products with dense matrices among threads.
#include <map>
#include <mutex>
#include <vector>

#include <spool/core/dispatch.h>
#include <spool/ops/sparse/cpu/kernels.h>
#include <spool/ops/sparse/cpu/loops.h>
#include <spool/ops/sparse/cpu/split.h>

namespace spool::detail::cpu::sparse {
namespace {

template <class T>
DenseRows<T> member_of(const Tensor& dense, std::int64_t member) {
  return {dense.data<T>() + member * dense.strides()[0], dense.strides()[1], dense.shape()[2]};
}

std::int64_t cost_of_entry(const Tensor& dense) { return 4 + dense.shape()[2] / 4; }

/// Threads take equal numbers of steps, wherever rows end. A thread that starts inside a row sums
/// its share of it apart, and those shares are added in order afterwards.
template <class T>
class SparseTimesDense {
 public:
  SparseTimesDense(const Tensor& out, const CsrView& pattern, const Tensor& values,
                   const Tensor& dense)
      : out_(out.data<T>()),
        pattern_(pattern),
        values_(values.data<T>()),
        dense_(dense),
        width_(dense.shape()[2]) {}

  void run() {
    const std::int64_t steps = steps_per_copy(pattern_);
    parallel_for(pattern_.copies * steps, cost_of_entry(dense_),
                 [&](std::int64_t begin, std::int64_t end) {
                   for_each_copy(steps, begin, end, [&](auto... part) { run_steps(part...); });
                 });
    for (const auto& [start, share] : shares_) {
      T* row = out_ + start.first * width_;
      for (std::int64_t k = 0; k < width_; ++k) row[k] += share[k];
    }
  }

 private:
  /// A panel of rows should still be in the cache when the next panel of the same rows is made.
  static constexpr std::int64_t most_rows_at_once = 256;

  void run_steps(std::int64_t copy, std::int64_t from, std::int64_t to) {
    const std::int64_t first = segments_before(pattern_, from);
    const std::int64_t last = segments_before(pattern_, to);
    const std::int64_t end = to - last;
    if (const std::int64_t begin = from - first; begin < pattern_.offsets[first]) {
      const std::int64_t offsets[] = {begin, pattern_.offsets[first]};
      std::vector<T> share(width_);
      multiply(share.data(), copy, first - 1, 1, offsets, end);
      const std::lock_guard lock(mutex_);
      shares_[{copy * pattern_.count + first - 1, begin}] = std::move(share);
    }
    for (std::int64_t row = first; row < last;) {
      const std::int64_t count =
          std::min({last - row, pattern_.rows - row % pattern_.rows, most_rows_at_once});
      multiply(out_ + (copy * pattern_.count + row) * width_, copy, row, count,
               pattern_.offsets + row, end);
      row += count;
    }
  }

  /// `count` rows of one member, from `row`.
  void multiply(T* out, std::int64_t copy, std::int64_t row, std::int64_t count,
                const std::int64_t* offsets, std::int64_t end) const {
    loops_.spmm(
        out,
        {count, offsets, end, pattern_.indices, pattern_.order, values_ + copy * pattern_.entries},
        member_of<T>(dense_, copy * pattern_.members + row / pattern_.rows));
  }

  T* out_;
  const CsrView& pattern_;
  const T* values_;
  const Tensor& dense_;
  std::int64_t width_;
  Loops<T> loops_ = loops<T>();
  std::mutex mutex_;
  /// By the row of the result and the first entry of the share.
  std::map<std::pair<std::int64_t, std::int64_t>, std::vector<T>> shares_;
};

}  // namespace

void LargeKernels::softmax(bool is_log, const Tensor& y, const Tensor& x,
                           const Segments& segments) const {
  dispatch<NativeFloats>(x.dtype(), [&]<class T>() {
    for_each_range(segments, 6, [&](std::int64_t copy, std::int64_t first, std::int64_t last) {
      const std::int64_t base = copy * segments.entries;
      loops<T>().softmax(is_log, y.data<T>() + base, x.data<T>() + base, segments.offsets + first,
                         last - first);
    });
  });
}

void LargeKernels::softmax_backward(bool is_log, const Tensor& dx, const Tensor& dy,
                                    const Tensor& y, const Segments& segments) const {
  dispatch<NativeFloats>(y.dtype(), [&]<class T>() {
    for_each_range(segments, 3, [&](std::int64_t copy, std::int64_t first, std::int64_t last) {
      const std::int64_t base = copy * segments.entries;
      loops<T>().softmax_backward(is_log, dx.data<T>() + base, dy.data<T>() + base,
                                  y.data<T>() + base, segments.offsets + first, last - first);
    });
  });
}

void LargeKernels::spmm(const Tensor& out, const CsrView& pattern, const Tensor& values,
                        const Tensor& dense) const {
  dispatch<NativeFloats>(
      out.dtype(), [&]<class T>() { SparseTimesDense<T>(out, pattern, values, dense).run(); });
}

void LargeKernels::sddmm(const Tensor& out, const CsrView& pattern, const Tensor& segment_of,
                         const Tensor& a, const Tensor& b) const {
  const auto* rows = segment_of.data<std::int64_t>();
  dispatch<NativeFloats>(out.dtype(), [&]<class T>() {
    const auto run = [&](std::int64_t copy, std::int64_t from, std::int64_t to) {
      while (from < to) {
        const std::int64_t stored = rows[from] / pattern.rows;
        const std::int64_t member = copy * pattern.members + stored;
        const std::int64_t stop = std::min(to, pattern.offsets[(stored + 1) * pattern.rows]);
        loops<T>().sddmm(out.data<T>() + copy * pattern.entries + from,
                         {stop - from, rows + from, stored * pattern.rows, pattern.indices + from},
                         member_of<T>(a, member), member_of<T>(b, member));
        from = stop;
      }
    };
    parallel_for(out.numel(), cost_of_entry(a), [&](std::int64_t begin, std::int64_t end) {
      for_each_copy(pattern.entries, begin, end, run);
    });
  });
}

}  // namespace spool::detail::cpu::sparse
