// Pooling's backward kernels. A thread gathers from the windows over a 2 x 2 patch of cells, so it
// needs no atomics, and reads each window once where four threads would have read it four times.
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include <spool/core/dispatch.h>
#include <spool/cuda/pool/kernels.h>
#include <spool/cuda/pool/work.h>

namespace spool::detail::cuda {
namespace {

using std::int64_t;

constexpr int side = 2;

/// The Tap type of average pooling, which has no taps: each window is spread evenly over its cells.
struct EveryTap {};

/// Accurate to two ulps for float. An exact division branches, which would delay the later loads.
__device__ float reciprocal(float x) { return __fdividef(1, x); }
__device__ double reciprocal(double x) { return 1 / x; }

/// One thread's cells, as they collect their sums.
template <class T, class Tap, class W>
struct Patch {
  using Index = typename W::Index;
  static constexpr int lanes = W::Lanes::count;
  static constexpr bool averages = std::is_same_v<Tap, EveryTap>;

  const W& work;
  typename W::Place place;
  const T* windows;
  const Tap* taps;
  Compute<T> sums[side][side][lanes] = {};

  __device__ Index top() const { return place.y * side; }
  __device__ Index left() const { return place.x * side; }

  /// One window's gradient, and the tap that it chose.
  struct Term {
    Pack<T, lanes> values;
    Pack<Tap, lanes> chosen;
  };

  __device__ Term load(Index z, Index y, Index x) const {
    const Index offset = work.window_offset(z, y, x);
    Term term{work.windows(windows, place).load(offset), {}};
    if constexpr (!averages) term.chosen = work.windows(taps, place).load(offset);
    return term;
  }

  /// `tap_at(row, column)` is the window's tap at a cell of the patch, or -1 if it has none there.
  template <class TapAt>
  __device__ void add(const Term& term, Index divisor, const TapAt& tap_at) {
    [[maybe_unused]] const Compute<T> share = reciprocal(static_cast<Compute<T>>(divisor));
#pragma unroll
    for (int cell = 0; cell < side * side; ++cell) {
      const Index tap = tap_at(cell / side, cell % side);
#pragma unroll
      for (int i = 0; i < lanes; ++i) {
        Compute<T>& sum = sums[cell / side][cell % side][i];
        if constexpr (averages) {
          if (tap >= 0) sum += term.values.lane[i] * share;
        } else {
          if (term.chosen.lane[i] == tap) sum += term.values.lane[i];
        }
      }
    }
  }

  __device__ void store(T* tensor) const {
    const auto cells = work.cells(tensor, place);
#pragma unroll
    for (int row = 0; row < side; ++row) {
      if (top() + row == work.height.input) return;
      const Index offset = work.cell_offset(place.z, top() + row, left());
      const auto first = convert_lanes<T>(sums[row][0]);
      const auto second = convert_lanes<T>(sums[row][1]);
      if constexpr (std::is_same_v<typename W::Lanes, PlaneLanes>) {
        if (work.inner == 1 && work.width.input % 2 == 0) {
          cells.store_pair(offset, first, second);
          continue;
        }
      }
      cells.store(offset, first);
      if (left() + 1 < work.width.input) cells.store(offset + work.inner, second);
    }
  }
};

/// Adds the windows of depth z, which all have their tap `tz` at the patch's depth.
struct AnySlice {
  [[maybe_unused]] static constexpr int least_blocks = 0;

  template <class Patch, class Index>
  static __device__ void add(Patch& patch, Index z, Index tz, Index depth_divisor) {
    const auto& height = patch.work.height;
    const auto& width = patch.work.width;
    const auto rows = height.windows_over(patch.top(), patch.top() + 1);
    const auto columns = width.windows_over(patch.left(), patch.left() + 1);
#pragma unroll 1
    for (Index y = rows.begin; y < rows.end; ++y) {
      const auto along_y = height.window(y);
      const Index ty[] = {height.tap_at(along_y, patch.top()),
                          height.tap_at(along_y, patch.top() + 1)};
#pragma unroll 1
      for (Index x = columns.begin; x < columns.end; ++x) {
        const auto along_x = width.window(x);
        const Index tx[] = {width.tap_at(along_x, patch.left()),
                            width.tap_at(along_x, patch.left() + 1)};
        patch.add(patch.load(z, y, x), depth_divisor * along_y.divisor * along_x.divisor,
                  [&](int row, int column) -> Index {
                    if (ty[row] < 0 || tx[column] < 0) return -1;
                    return patch.work.tap_number(tz, ty[row], tx[column]);
                  });
      }
    }
  }
};

/// The same for 3 x 3 windows, where `phase` is the leading padding modulo `stride`. Every patch
/// then has the same position relative to its windows, so each tap is a compile-time constant.
template <int stride, int phase>
struct ThreeByThree {
  /// Blocks for each multiprocessor. Without this bound, nvcc serialises the loads to save
  /// registers.
  [[maybe_unused]] static constexpr int least_blocks = 3;
  /// Windows over a patch, along each axis.
  static constexpr int count = 4 / stride;

  /// One of those windows. If it does not exist, the nearest that does is loaded and dropped.
  struct Neighbour {
    int index;
    bool exists;

    __device__ Neighbour(const PlainAxis& axis, int first_cell, int which) {
      const int wanted = (first_cell + axis.before + phase - 2) / stride + which;
      index = std::max(0, std::min(wanted, axis.output - 1));
      exists = index == wanted;
    }
  };

  template <class Patch>
  static __device__ void add(Patch& patch, int z, int tz, int depth_divisor) {
    const auto row_of = [&](int window) {
      return Neighbour(patch.work.height, patch.top(), window / count);
    };
    const auto column_of = [&](int window) {
      return Neighbour(patch.work.width, patch.left(), window % count);
    };
    constexpr int in_flight = 4;
#pragma unroll
    for (int first = 0; first < count * count; first += in_flight) {
      typename Patch::Term terms[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        terms[i] = patch.load(z, row_of(first + i).index, column_of(first + i).index);
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const int window = first + i;
        const Neighbour y = row_of(window);
        const Neighbour x = column_of(window);
        const int divisor = depth_divisor * patch.work.height.window(y.index).divisor *
                            patch.work.width.window(x.index).divisor;
        patch.add(terms[i], divisor, [&](int row, int column) {
          const int ty = row + 2 - phase - window / count * stride;
          const int tx = column + 2 - phase - window % count * stride;
          const bool is_inside = ty >= 0 && ty < 3 && tx >= 0 && tx < 3;
          return is_inside && y.exists && x.exists ? (tz * 3 + ty) * 3 + tx : -1;
        });
      }
    }
  }
};

template <class Slice, class T, class Tap, class W>
__global__ void __launch_bounds__(block_size, Slice::least_blocks)
    gather_windows(T* cells, const T* windows, const Tap* taps, const __grid_constant__ W work) {
  for (int64_t item = grid_index(); item < work.items; item += grid_size()) {
    Patch<T, Tap, W> patch{work, work.place_of(item), windows, taps};
    const auto depths = work.depth.windows_over(patch.place.z, patch.place.z);
#pragma unroll 1
    for (auto z = depths.begin; z < depths.end; ++z) {
      const auto along_z = work.depth.window(z);
      const auto tz = work.depth.tap_at(along_z, patch.place.z);
      if (tz >= 0) Slice::add(patch, z, tz, along_z.divisor);
    }
    patch.store(cells);
  }
}

template <class T, class Tap, class W>
auto* choose_kernel([[maybe_unused]] const PoolGeometry& pool) {
  if constexpr (has_unrolled_kernels<T, W>) {
    const auto both_axes_have = [&](int stride, int phase) {
      return std::all_of(pool.axes + 1, pool.axes + 3, [&](const WindowAxis& axis) {
        return axis.kernel == 3 && axis.stride == stride && axis.before % stride == phase;
      });
    };
    if (both_axes_have(1, 0)) return &gather_windows<ThreeByThree<1, 0>, T, Tap, W>;
    if (both_axes_have(2, 0)) return &gather_windows<ThreeByThree<2, 0>, T, Tap, W>;
    if (both_axes_have(2, 1)) return &gather_windows<ThreeByThree<2, 1>, T, Tap, W>;
  }
  return &gather_windows<AnySlice, T, Tap, W>;
}

template <class T, class W, class Tap>
void launch_gather(const Tensor& cells, const Tensor& windows, const Tap* taps,
                   const PoolGeometry& pool) {
  const auto& [depth, height, width] = pool.axes;
  const W work(pool, depth.input, ceil_div(height.input, side), ceil_div(width.input, side));
  launch(cells.device(), choose_kernel<T, Tap, W>(pool), blocks_for(work.items), block_size,
         cells.data<T>(), windows.data<T>(), taps, work);
}

}  // namespace

void WindowKernels::add_at_taps(const Tensor& cells, const Tensor& windows, const Tensor& taps,
                                const PoolGeometry& pool) const {
  dispatch<Floats>(cells.dtype(), [&]<class T>() {
    if (taps.dtype() == DType::uint32) {
      return launch_gather<T, AnyWork>(cells, windows, taps.data<std::uint32_t>(), pool);
    }
    dispatch_work<T>(pool, windows, [&]<class W>() {
      launch_gather<T, W>(cells, windows, taps.data<std::uint8_t>(), pool);
    });
  });
}

void WindowKernels::spread(const Tensor& cells, const Tensor& windows,
                           const PoolGeometry& pool) const {
  dispatch<Floats>(cells.dtype(), [&]<class T>() {
    dispatch_work<T>(pool, windows, [&]<class W>() {
      launch_gather<T, W, EveryTap>(cells, windows, nullptr, pool);
    });
  });
}

}  // namespace spool::detail::cuda
