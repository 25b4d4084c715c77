// Pooling's forward kernels. One thread reduces a small window, and a group of threads a large one.
#include <cmath>
#include <cstdint>

#include <spool/core/dispatch.h>
#include <spool/cuda/pool/kernels.h>
#include <spool/cuda/pool/work.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

template <class T>
struct Operands {
  const T* cells;
  T* windows;
  /// At most one is set.
  std::uint8_t* narrow_taps;
  std::uint32_t* wide_taps;
};

template <class T, int N>
struct Largest {
  Compute<T> best[N];
  int taps[N];

  /// Whether a later value displaces an earlier one: it is larger, or the first NaN. With `&&`
  /// nvcc would branch on each cell.
  static __device__ bool displaces(Compute<T> later, Compute<T> earlier) {
    return !(later <= earlier) & !isnan(earlier);
  }

  __device__ void reset(int first_tap) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      best[i] = -INFINITY;
      taps[i] = first_tap;
    }
  }
  /// Seeing a cell twice changes nothing.
  __device__ void add(const Pack<T, N>& values, int tap, bool /*is_extra*/ = false) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Compute<T> value = values.lane[i];
      const bool wins = displaces(value, best[i]);
      best[i] = wins ? value : best[i];
      taps[i] = wins ? tap : taps[i];
    }
  }
  __device__ void merge(const Largest& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (other.taps[i] < taps[i] ? !displaces(best[i], other.best[i])
                                  : displaces(other.best[i], best[i])) {
        best[i] = other.best[i];
        taps[i] = other.taps[i];
      }
    }
  }
  template <class W>
  __device__ void write(const Operands<T>& to, const W& work, const typename W::Place& place,
                        Compute<T> /*divisor*/) const {
    const auto offset = work.window_offset(place.z, place.y, place.x);
    work.windows(to.windows, place).store(offset, convert_lanes<T>(best));
    if (to.narrow_taps != nullptr) {
      work.windows(to.narrow_taps, place).store(offset, convert_lanes<std::uint8_t>(taps));
    } else if (to.wide_taps != nullptr) {
      work.windows(to.wide_taps, place).store(offset, convert_lanes<std::uint32_t>(taps));
    }
  }
};

template <class T, int N>
struct Mean {
  Compute<T> sums[N];

  __device__ void reset(int /*first_tap*/) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = 0;
  }
  __device__ void add(const Pack<T, N>& values, int /*tap*/, bool is_extra = false) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!is_extra) sums[i] += values.lane[i];
    }
  }
  __device__ void merge(const Mean& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += other.sums[i];
  }
  template <class W>
  __device__ void write(const Operands<T>& to, const W& work, const typename W::Place& place,
                        Compute<T> divisor) const {
    const auto means = make_pack<T, N>([&](int i) { return sums[i] / divisor; });
    work.windows(to.windows, place).store(work.window_offset(place.z, place.y, place.x), means);
  }
};

/// The window at one place.
template <class W>
struct Box {
  using Index = typename W::Index;
  const W& work;
  Window<Index> z;
  Window<Index> y;
  Window<Index> x;

  __device__ Box(const W& all, const typename W::Place& place)
      : work(all),
        z(all.depth.window(place.z)),
        y(all.height.window(place.y)),
        x(all.width.window(place.x)) {}

  __device__ int first_tap() const {
    return work.tap_number(z.first_tap, y.first_tap, x.first_tap);
  }
  __device__ bool is_real(Index tz, Index ty, Index tx) const {
    return z.is_real(tz) && y.is_real(ty) && x.is_real(tx);
  }
  __device__ Index offset(Index tz, Index ty, Index tx) const {
    return work.cell_offset(z.start + tz * work.depth.dilation, y.start + ty * work.height.dilation,
                            x.start + tx * work.width.dilation);
  }
  __device__ Index divisor() const { return z.divisor * y.divisor * x.divisor; }
};

/// Adds one depth of any window, a row at a time.
struct AnySlice {
  [[maybe_unused]] static constexpr int least_blocks = 0;

  template <class Reducer, class Cells, class W, class Index>
  static __device__ void add(Reducer& reducer, const Cells& cells, const Box<W>& box, Index tz) {
    const Index step = box.work.width.dilation * box.work.inner;
#pragma unroll 1
    for (Index ty = box.y.first_tap; ty < box.y.stop_tap; ++ty) {
      Index offset = box.offset(tz, ty, box.x.first_tap);
      int tap = box.work.tap_number(tz, ty, box.x.first_tap);
      Index left = box.x.stop_tap - box.x.first_tap;
#pragma unroll 1
      for (; left >= 2; left -= 2, offset += 2 * step, tap += 2) {
        const auto first = cells.load(offset);
        const auto second = cells.load(offset + step);
        reducer.add(first, tap);
        reducer.add(second, tap + 1);
      }
      if (left == 1) reducer.add(cells.load(offset), tap);
    }
  }
};

/// Adds one depth of a 3 x 3 window, with all nine loads in flight at once. A tap in the padding
/// reads the nearest real cell instead, and is marked as extra.
struct ThreeByThree {
  /// Blocks for each multiprocessor. Without this bound, nvcc serialises the loads to save
  /// registers.
  [[maybe_unused]] static constexpr int least_blocks = 3;

  template <class Reducer, class Cells, class W>
  static __device__ void add(Reducer& reducer, const Cells& cells, const Box<W>& box, int tz) {
    typename Cells::Values values[9];
#pragma unroll
    for (int i = 0; i < 9; ++i) {
      values[i] = cells.load(box.offset(tz, box.y.nearest(i / 3), box.x.nearest(i % 3)));
    }
#pragma unroll
    for (int i = 0; i < 9; ++i) {
      const int ty = box.y.nearest(i / 3);
      const int tx = box.x.nearest(i % 3);
      reducer.add(values[i], tz * 9 + ty * 3 + tx, ty * 3 + tx != i);
    }
  }
};

template <class Reducer, class Slice, class T, class W>
__global__ void __launch_bounds__(block_size, Slice::least_blocks)
    reduce_alone(Operands<T> operands, const __grid_constant__ W work) {
  for (int64_t item = grid_index(); item < work.items; item += grid_size()) {
    const auto place = work.place_of(item);
    const Box<W> box(work, place);
    const auto cells = work.cells(operands.cells, place);
    Reducer reducer;
    reducer.reset(box.first_tap());
#pragma unroll 1
    for (auto tz = box.z.first_tap; tz < box.z.stop_tap; ++tz) Slice::add(reducer, cells, box, tz);
    reducer.write(operands, work, place, box.divisor());
  }
}

/// How the threads of a block share windows.
struct Groups {
  /// Threads for each item: a power of two.
  int size;
  /// The distance in threadIdx between a group's threads. For coalesced reads, neighbouring threads
  /// share a window if channels come first, and otherwise take neighbouring items.
  int pitch;
  Divisor kernel_height;
  Divisor kernel_width;
};

template <class Reducer, class T, class W>
__global__ void __launch_bounds__(block_size)
    reduce_in_groups(Operands<T> operands, const __grid_constant__ W work, Groups groups) {
  using Index = typename W::Index;
  __shared__ Reducer shares[block_size];
  const int thread = threadIdx.x;
  const int per_block = block_size / groups.size;
  const int member = thread / groups.pitch & (groups.size - 1);
  const int group = groups.pitch == 1 ? thread / groups.size : thread & (per_block - 1);
  const Index tap_count = work.tap_number(work.depth.kernel, 0, 0);
  for (int64_t first = int64_t{blockIdx.x} * per_block; first < work.items;
       first += int64_t{gridDim.x} * per_block) {
    const bool has_item = first + group < work.items;
    const auto place = work.place_of(has_item ? first + group : first);
    const Box<W> box(work, place);
    const auto cells = work.cells(operands.cells, place);
    Reducer reducer;
    reducer.reset(box.first_tap());
    // Runs are reduced apart and then merged, so that a sum's rounding error stays small.
    constexpr int run_length = 64;
#pragma unroll 1
    for (Index tap = member; tap < tap_count;) {
      Reducer run;
      run.reset(box.first_tap());
#pragma unroll 2
      for (int i = 0; i < run_length && tap < tap_count; ++i, tap += groups.size) {
        Index tz = tap;
        const Index tx = groups.kernel_width.take(tz);
        const Index ty = groups.kernel_height.take(tz);
        if (box.is_real(tz, ty, tx)) run.add(cells.load(box.offset(tz, ty, tx)), tap);
      }
      reducer.merge(run);
    }
    for (int half = groups.size / 2; half > 0; half /= 2) {
      if (member >= half && member < 2 * half) shares[thread] = reducer;
      __syncthreads();
      if (member < half) reducer.merge(shares[thread + half * groups.pitch]);
    }
    if (member == 0 && has_item) reducer.write(operands, work, place, box.divisor());
    __syncthreads();
  }
}

/// A group shares each window if single threads would leave the GPU idle, would not coalesce their
/// reads, or would add so many terms that rounding errors grow.
int group_size(const PoolGeometry& pool, int64_t items, Device device) {
  const auto& [depth, height, width] = pool.axes;
  const double taps = static_cast<double>(depth.kernel) * height.kernel * width.kernel;
  const bool mostly_padding = taps > 8.0 * pool.input_cells();
  if (taps < 32 || mostly_padding) return 1;
  const int64_t threads_to_fill = int64_t{1024} * multiprocessor_count(device);
  const bool reads_far_apart = pool.inner() == 1 && (width.stride >= 4 || width.output == 1);
  int size = 1;
  while (size < block_size && taps >= 8 * size &&
         (items * size < threads_to_fill || (reads_far_apart && size < warp_size) ||
          taps > 4096 * size)) {
    size *= 2;
  }
  return size;
}

template <template <class, int> class Reducer>
void launch_reduction(const Tensor& windows, const Tensor& taps, const Tensor& cells,
                      const PoolGeometry& pool) {
  const Device device = cells.device();
  dispatch<Floats>(cells.dtype(), [&]<class T>() {
    Operands<T> operands{cells.data<T>(), windows.data<T>(), nullptr, nullptr};
    if (taps.defined() && taps.dtype() == DType::uint8) {
      operands.narrow_taps = taps.data<std::uint8_t>();
    } else if (taps.defined()) {
      operands.wide_taps = taps.data<std::uint32_t>();
    }
    dispatch_work<T>(pool, cells, [&]<class W>() {
      using Lanewise = Reducer<T, W::Lanes::count>;
      const W work(pool);
      const int size = group_size(pool, work.items, device);
      if (size > 1) {
        const Groups groups{size, pool.inner() == 1 ? 1 : block_size / size,
                            Divisor(pool.axes[1].kernel), Divisor(pool.axes[2].kernel)};
        return launch(device, reduce_in_groups<Lanewise, T, W>,
                      blocks_for(work.items, block_size / size), block_size, operands, work,
                      groups);
      }
      auto* kernel = reduce_alone<Lanewise, AnySlice, T, W>;
      if constexpr (has_unrolled_kernels<T, W>) {
        if (pool.axes[1].kernel == 3 && pool.axes[2].kernel == 3) {
          kernel = reduce_alone<Lanewise, ThreeByThree, T, W>;
        }
      }
      launch(device, kernel, blocks_for(work.items), block_size, operands, work);
    });
  });
}

}  // namespace

void WindowKernels::max(const Tensor& windows, const Tensor& taps, const Tensor& cells,
                        const PoolGeometry& pool) const {
  launch_reduction<Largest>(windows, taps, cells, pool);
}

void WindowKernels::average(const Tensor& windows, const Tensor& cells,
                            const PoolGeometry& pool) const {
  launch_reduction<Mean>(windows, {}, cells, pool);
}

}  // namespace spool::detail::cuda
