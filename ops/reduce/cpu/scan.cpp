#include <spool/ops/reduce/cpu/scan.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/ops/reduce/cpu/simd.h>
#include <spool/ops/reduce/detail/reducers.h>

namespace spool::detail::cpu {
namespace {

/// Running sums along an axis, in strips of neighbouring columns. A strip is cut into blocks of
/// rows, and a result is the sum within its block plus the carry from the blocks before. The blocks
/// depend on the shape alone, so the thread count changes no bits.
template <class T, std::int64_t MostColumns>
class Scan {
 public:
  Scan(T* out, const T* x, const AxisSplit& split, bool exclusive, bool reverse)
      : out_(out), x_(x), split_(split), exclusive_(exclusive), reverse_(reverse) {}

  void run() const {
    const std::int64_t strips = split_.outer * across_;
    // Sharing a strip takes two passes over it.
    if (blocks_ > 2 && threads_for(strips * split_.size * width_) > 2 * strips) {
      return run_in_two_passes(strips);
    }
    parallel_for(strips, split_.size * width_, [&](std::int64_t strip, std::int64_t end) {
      const Scan own = *this;  // A copy, which no store can change.
      for (; strip < end; ++strip) {
        Wide<T> carries[MostColumns];
        std::fill_n(carries, MostColumns == 1 ? 1 : own.width_, 0);
        // Apart from the loop, so that a short slice pays nothing for its carries.
        own.template add_block<true>(strip, 0, carries);
        for (std::int64_t block = 1; block < own.blocks_; ++block) {
          own.template add_block<true>(strip, block, carries);
        }
      }
    });
  }

 private:
  void run_in_two_passes(std::int64_t strips) const {
    // Each block's totals, and then its carries.
    std::vector<Wide<T>> sums(strips * blocks_ * width_);
    const auto pass = [&]<bool Writes>() {
      parallel_for_each(strips * blocks_, height_ * width_, [&](std::int64_t i) {
        add_block<Writes>(i / blocks_, i % blocks_, sums.data() + i * width_);
      });
    };
    pass.template operator()<false>();
    parallel_for_each(strips * width_, blocks_, [&](std::int64_t i) {
      Wide<T>* sum = sums.data() + i / width_ * blocks_ * width_ + i % width_;
      Wide<T> carry = 0;
      for (std::int64_t block = 0; block < blocks_; ++block) {
        carry += std::exchange(sum[block * width_], carry);
      }
    });
    pass.template operator()<true>();
  }

  /// Adds a block's totals to the carries, and if it `Writes`, stores its results.
  template <bool Writes>
  [[gnu::always_inline]] void add_block(std::int64_t strip, std::int64_t block,
                                        Wide<T>* __restrict carries) const {
    const std::int64_t outer = MostColumns == 1 ? strip : strip / across_;
    const std::int64_t column = MostColumns == 1 ? 0 : strip % across_ * width_;
    const std::int64_t width = MostColumns == 1 ? 1 : std::min(width_, split_.inner - column);
    const std::int64_t top = block * height_;
    const std::int64_t rows = std::min(height_, split_.size - top);
    const std::int64_t step = reverse_ ? -split_.inner : split_.inner;
    const std::int64_t start =
        (outer * split_.size + (reverse_ ? split_.size - 1 - top : top)) * split_.inner + column;
    const T* const x = x_ + start;
    T* const out = out_ + start;
    const bool exclusive = exclusive_;
    Wide<T> totals[MostColumns];
    std::fill_n(totals, width, 0);
    std::int64_t row = 0;
    if constexpr (Writes && MostColumns == 1) {
      // The running sum is the bottleneck, and runs faster apart from the rest of the arithmetic.
      constexpr std::int64_t stretch = 32;
      for (; row + stretch <= rows; row += stretch) {
        Wide<T> sums[stretch + 1];
        sums[0] = totals[0];
        for (std::int64_t i = 0; i < stretch; ++i) {
          sums[i + 1] = totals[0] += convert<Wide<T>>(x[(row + i) * step]);
        }
        for (std::int64_t i = 0; i < stretch; ++i) {
          out[(row + i) * step] = convert<T>(carries[0] + sums[exclusive ? i : i + 1]);
        }
      }
    }
    for (; row < rows; ++row) {
      for (std::int64_t i = 0; i < width; ++i) {
        const Wide<T> before = totals[i];
        totals[i] += convert<Wide<T>>(x[row * step + i]);
        if (Writes) out[row * step + i] = convert<T>(carries[i] + (exclusive ? before : totals[i]));
      }
    }
    for (std::int64_t i = 0; i < width; ++i) carries[i] += totals[i];
  }

  T* out_;
  const T* x_;
  AxisSplit split_;
  bool exclusive_;
  bool reverse_;
  std::int64_t width_ = std::min(split_.inner, MostColumns);
  std::int64_t across_ = ceil_div(split_.inner, width_);
  std::int64_t height_ = std::max<std::int64_t>(4096 / width_, 128);
  std::int64_t blocks_ = ceil_div(split_.size, height_);
};

/// Rows too short to repay setting up a block. The sums have the same bits as Scan's.
template <class T>
void scan_short_rows(T* out, const T* x, std::int64_t rows, std::int64_t size, bool exclusive,
                     bool reverse) {
  parallel_for(rows, size + 2, [=](std::int64_t begin, std::int64_t end) {
    // Copies, which no store can change.
    const std::int64_t length = size;
    const std::int64_t step = reverse ? -1 : 1;
    // An exclusive sum starts with 0, and stores each total one place later.
    const std::int64_t lag = exclusive ? 1 : 0;
    for (std::int64_t row = begin; row < end; ++row) {
      const std::int64_t start = row * length + (step < 0 ? length - 1 : 0);
      if (lag != 0) out[start] = 0;
      Wide<T> total = 0;
      for (std::int64_t i = 0; i < length - lag; ++i) {
        total += convert<Wide<T>>(x[start + i * step]);
        out[start + (i + lag) * step] = convert<T>(total);
      }
    }
  });
}

}  // namespace

void running_sums(const Tensor& out, const Tensor& x, const AxisSplit& split, bool exclusive,
                  bool reverse) {
  dispatch<Types<float, double, std::int64_t>>(x.dtype(), [&]<class T>() {
    if (split.inner == 1 && split.size < 32) {
      return scan_short_rows(out.data<T>(), x.data<T>(), split.outer, split.size, exclusive,
                             reverse);
    }
    // The total of a single column stays in a register.
    split.inner == 1
        ? Scan<T, 1>(out.data<T>(), x.data<T>(), split, exclusive, reverse).run()
        : Scan<T, widest_tile>(out.data<T>(), x.data<T>(), split, exclusive, reverse).run();
  });
}

}  // namespace spool::detail::cpu
