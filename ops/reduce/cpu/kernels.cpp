#include <algorithm>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/raw.h>
#include <spool/ops/reduce/cpu/log_sum_exp.h>
#include <spool/ops/reduce/cpu/scan.h>
#include <spool/ops/reduce/cpu/simd.h>
#include <spool/ops/reduce/detail/reducers.h>

namespace spool::detail::cpu {
namespace {

/// How a slab is cut into tiles. It depends on the slab alone, so the thread count changes no bits.
class Tiling {
 public:
  explicit Tiling(const Slab& slab) : slab_(slab), width_(slab.inner), length_(slab.size) {
    if (slab.size * slab.inner <= work_per_thread && slab.inner <= widest_tile) return;
    // Enough to keep many threads evenly busy.
    constexpr std::int64_t wanted_tiles = 64;
    const std::int64_t rows = std::max<std::int64_t>(work_per_thread / slab.size, 1);
    const bool has_rows = reduces_along_rows(slab.size_stride, slab.inner_stride);
    width_ = std::min({slab.inner, widest_tile, has_rows ? rows : widest_tile});
    across_ = ceil_div(slab.inner, width_);
    const std::int64_t shortest = std::max<std::int64_t>(work_per_thread / width_, 128);
    const std::int64_t cuts = ceil_div(wanted_tiles, slab.outer * across_);
    length_ = std::min(slab.size, std::max(shortest, ceil_div(slab.size, cuts)));
    along_ = ceil_div(slab.size, length_);
  }

  /// Into how many parts the reduced axis is cut.
  std::int64_t parts() const { return along_; }

  /// Calls `body(tile, part, first result)` for each tile, in parallel.
  void run(const Tensor& x, const double* centers,
           FunctionRef<void(const Tile&, std::int64_t, std::int64_t)> body) const {
    const auto* data = static_cast<const std::byte*>(x.raw_data());
    const std::int64_t element_bytes = size_of(x.dtype());
    // A read-only vector loop costs about half a simple operation for each element.
    const std::int64_t cost = ceil_div(width_ * length_, 2) + 16;
    parallel_for_each(slab_.outer * along_ * across_, cost, [&](std::int64_t index) {
      const std::int64_t column = index % across_ * width_;
      const std::int64_t part = index / across_ % along_;
      const std::int64_t outer = index / across_ / along_;
      const std::int64_t position = part * length_;
      const std::int64_t result = outer * slab_.inner + column;
      const std::int64_t offset =
          outer * slab_.outer_stride + position * slab_.size_stride + column * slab_.inner_stride;
      body({.data = data + offset * element_bytes,
            .size = std::min(length_, slab_.size - position),
            .size_stride = slab_.size_stride,
            .width = std::min(width_, slab_.inner - column),
            .width_stride = slab_.inner_stride,
            .first_position = position,
            .centers = centers != nullptr ? centers + result : nullptr},
           part, result);
    });
  }

 private:
  Slab slab_;
  std::int64_t width_;
  std::int64_t length_;
  std::int64_t across_ = 1;
  std::int64_t along_ = 1;
};

/// Any reducer and strides, with the shorter stride in the inner loop.
template <class Reducer>
void fold_scalars(const Reducer reducer, const Tile tile, typename Reducer::Total* totals) {
  const auto* x = static_cast<const typename Reducer::Input*>(tile.data);
  const auto lift = [&](std::int64_t row, std::int64_t column) {
    return reducer.lift(x[row * tile.size_stride + column * tile.width_stride],
                        tile.first_position + row,
                        tile.centers != nullptr ? tile.centers[column] : 0);
  };
  if (tile.width == 1 || tile.size_stride <= tile.width_stride) {
    for (std::int64_t column = 0; column < tile.width; ++column) {
      const auto pair = [&](std::int64_t row) {
        return reducer.merge(lift(row, column), lift(row + 1, column));
      };
      auto total = lift(0, column);
      std::int64_t row = 1;
      // Merging four as a tree lets the merges overlap.
      for (; row + 4 <= tile.size; row += 4) {
        total = reducer.merge(total, reducer.merge(pair(row), pair(row + 2)));
      }
      for (; row < tile.size; ++row) total = reducer.merge(total, lift(row, column));
      totals[column] = total;
    }
    return;
  }
  for (std::int64_t column = 0; column < tile.width; ++column) totals[column] = lift(0, column);
  for (std::int64_t row = 1; row < tile.size; ++row) {
    for (std::int64_t column = 0; column < tile.width; ++column) {
      totals[column] = reducer.merge(totals[column], lift(row, column));
    }
  }
}

template <class Reducer>
void store(const Reducer reducer, const typename Reducer::Total* totals, std::int64_t count,
           const Results results, std::int64_t first) {
  for (std::int64_t i = 0; i < count; ++i) results.set(first + i, reducer, totals[i]);
}

template <class Reducer>
void reduce_slab(const Reducer& reducer, const FoldTask& task, const Tensor& out, const Tensor& x,
                 const Slab& slab) {
  using Total = typename Reducer::Total;
  const Tiling tiling(slab);
  const Results results(task.fold, out, x);
  const std::int64_t count = out.numel();
  std::vector<Total> partial(tiling.parts() > 1 ? tiling.parts() * count : 0);
  const double* centers = data_or_null<double>(task.centers);
  tiling.run(x, centers, [&](const Tile& tile, std::int64_t part, std::int64_t first) {
    alignas(64) Total totals[widest_tile];
    if (!fold_with_simd(task.fold, x.dtype(), tile, totals)) {
      fold_scalars(reducer, tile, totals);
    }
    if (partial.empty()) {
      store(reducer, totals, tile.width, results, first);
    } else {
      std::copy_n(totals, tile.width, partial.data() + part * count + first);
    }
  });
  if (partial.empty()) return;
  for (std::int64_t part = 1; part < tiling.parts(); ++part) {
    for (std::int64_t i = 0; i < count; ++i) {
      partial[i] = reducer.merge(partial[i], partial[part * count + i]);
    }
  }
  store(reducer, partial.data(), count, results, 0);
}

struct CpuReduce final : ReduceKernels {
  void reduce(const FoldTask& task, const Tensor& out, const Tensor& x,
              const Slab& slab) const override {
    const auto run = [&](const auto& reducer) { reduce_slab(reducer, task, out, x, slab); };
    if (compute_dtype(x.dtype()) == x.dtype()) {
      dispatch_reducer<NativeFloats>(task, x.dtype(), run);
    } else if (task.fold == Fold::sum) {
      dispatch<Types<Float16, BFloat16>>(x.dtype(),
                                         [&]<class T>() { run(SumReducer<T>{0, task.divisor}); });
    } else {
      reduce_in_bands(task, out, x, slab);
    }
  }

  /// reduce_widened, a few rows at a time if they are many, so that their copy stays in the cache.
  void reduce_in_bands(const FoldTask& task, const Tensor& out, const Tensor& x,
                       const Slab& slab) const {
    constexpr std::int64_t band_size = 1 << 16;
    constexpr std::int64_t least_bands = 16;
    const std::int64_t rows = std::max<std::int64_t>(band_size / slab.size, 1);
    const std::int64_t bands = ceil_div(slab.inner, rows);
    if (slab.outer > 1 || slab.size_stride != 1 || slab.size > band_size || bands < least_bands) {
      return reduce_widened(task, out, x, slab);
    }
    parallel_for_each(bands, band_size, [&](std::int64_t band) {
      const std::int64_t first = band * rows;
      Slab part = slab;
      part.inner = std::min(rows, slab.inner - first);
      const auto of_band = [&](const Tensor& all) { return view(all, {part.inner}, {1}, first); };
      FoldTask own = task;
      if (task.centers.defined()) own.centers = of_band(task.centers);
      reduce_widened(own, of_band(out), view(x, {}, {}, first * slab.inner_stride), part);
    });
  }

  /// Through a float32 copy, since every pair of fold and dtype costs build time.
  void reduce_widened(const FoldTask& task, const Tensor& out, const Tensor& x, Slab slab) const {
    Shape shape{slab.outer, slab.size, slab.inner};
    Strides strides{slab.outer_stride, slab.size_stride, slab.inner_stride};
    const bool has_rows = slab.size_stride == 1;
    if (has_rows) {
      std::swap(shape[1], shape[2]);
      std::swap(strides[1], strides[2]);
    }
    const Tensor wide = copy_of(view(x, shape, strides), DType::float32, x.device());
    slab.outer_stride = slab.size * slab.inner;
    slab.size_stride = has_rows ? 1 : slab.inner;
    slab.inner_stride = has_rows ? slab.size : 1;
    if (out.dtype() != x.dtype()) return reduce(task, out, wide, slab);
    const Tensor results = allocate(out.shape(), wide);
    reduce(task, results, wide, slab);
    copy(out, results);
  }

  void cumsum(const Tensor& out, const Tensor& x, const AxisSplit& split, bool exclusive,
              bool reverse) const override {
    running_sums(out, x, split, exclusive, reverse);
  }

  void log_sum_exp(const LogSumExpResults& out, const Tensor& x,
                   const AxisSplit& split) const override {
    log_sum_exp_kernel()(out, x, split);
  }
};

}  // namespace

const ReduceKernels& reduce_kernels() { return immortal<CpuReduce>(); }

}  // namespace spool::detail::cpu
