// How pooling is shared among threads. A thread takes one place in space and several lanes, which
// are channels or planes, so that one piece of index arithmetic serves them all.
#pragma once

#include <cstdint>
#include <type_traits>

#include <spool/cuda/common/access.h>
#include <spool/cuda/common/launch.h>
#include <spool/cuda/pool/axis.h>

namespace spool::detail::cuda {

// A Pointer's offsets are unsigned, and are summed before they are added to the address. Otherwise
// nvcc widens each of them first, and an address costs five instructions in place of two.

/// Lanes that are neighbouring channels, moved in one access.
template <int N>
struct ChannelLanes {
  static constexpr int count = N;
  static constexpr int channels = N;
  static constexpr int planes = 1;

  template <class T, class Offset>
  class Pointer {
   public:
    using Values = Pack<std::remove_const_t<T>, N>;

    __device__ Pointer(T* tensor, Offset start, Offset /*plane_size*/, Offset /*planes_left*/)
        : tensor_(tensor), start_(start) {}
    __device__ Values load(Offset offset) const {
      return cuda::load<N>(tensor_ + (start_ + offset));
    }
    __device__ void store(Offset offset, const Values& values) const {
      cuda::store(tensor_ + (start_ + offset), values);
    }

   private:
    T* tensor_;
    Offset start_;
  };
};

/// Lanes that are consecutive planes, each coalesced with the neighbouring threads. Past the last
/// plane they repeat it.
struct PlaneLanes {
  static constexpr int count = 4;
  static constexpr int channels = 1;
  static constexpr int planes = count;

  template <class T, class Offset>
  class Pointer {
   public:
    using Values = Pack<std::remove_const_t<T>, count>;

    __device__ Pointer(T* tensor, Offset start, Offset plane_size, Offset planes_left)
        : tensor_(tensor) {
#pragma unroll
      for (Offset i = 0; i < count; ++i) {
        starts_[i] = start + (i < planes_left ? i : planes_left - 1) * plane_size;
      }
    }
    __device__ Values load(Offset offset) const {
      return make_pack<std::remove_const_t<T>, count>(
          [&](int i) { return tensor_[starts_[i] + offset]; });
    }
    __device__ void store(Offset offset, const Values& values) const {
#pragma unroll
      for (int i = 0; i < count; ++i) tensor_[starts_[i] + offset] = values.lane[i];
    }
    /// Writes two neighbours, from an even offset, in one access.
    __device__ void store_pair(Offset offset, const Values& left, const Values& right) const {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        cuda::store(tensor_ + (starts_[i] + offset), Pack<T, 2>{{left.lane[i], right.lane[i]}});
      }
    }

   private:
    T* tensor_;
    Offset starts_[count];
  };
};

/// One lane, for the kernels that are not worth tuning.
using OneLane = ChannelLanes<1>;

/// A launch's items: for each group of lanes, the places of a [depth, rows, columns] grid.
template <class AxisType, class LanesType>
struct Work {
  using Axis = AxisType;
  using Lanes = LanesType;
  using Index = typename Axis::Index;

  struct Place {
    Index plane;
    Index z;
    Index y;
    Index x;
    Index channel;
  };

  Axis depth;
  Axis height;
  Axis width;
  Index outer;
  Index inner;
  Index input_plane;
  Index output_plane;
  std::int64_t items;
  Divisor grid[4];

  Work(const PoolGeometry& pool, std::int64_t depths, std::int64_t rows, std::int64_t columns)
      : depth(pool, pool.axes[0]),
        height(pool, pool.axes[1]),
        width(pool, pool.axes[2]),
        outer(pool.outer()),
        inner(pool.inner()),
        input_plane(pool.input_cells() * inner),
        output_plane(pool.output_cells() * inner),
        items(ceil_div(outer, Lanes::planes) * depths * rows * columns * inner / Lanes::channels),
        grid{Divisor(depths), Divisor(rows), Divisor(columns), Divisor(inner / Lanes::channels)} {}

  /// One place for each window.
  explicit Work(const PoolGeometry& pool)
      : Work(pool, pool.axes[0].output, pool.axes[1].output, pool.axes[2].output) {}

  __device__ Place place_of(std::int64_t item) const {
    auto rest = static_cast<Index>(item);
    const Index channel = grid[3].take(rest) * Lanes::channels;
    const Index x = grid[2].take(rest);
    const Index y = grid[1].take(rest);
    const Index z = grid[0].take(rest);
    return {rest * Lanes::planes, z, y, x, channel};
  }

  // A place's lanes in a tensor shaped like the input or the output, and offsets from them.

  template <class T>
  __device__ auto cells(T* tensor, const Place& place) const {
    return lanes(tensor, place, input_plane);
  }
  template <class T>
  __device__ auto windows(T* tensor, const Place& place) const {
    return lanes(tensor, place, output_plane);
  }
  __device__ Index cell_offset(Index z, Index y, Index x) const {
    return ((z * height.input + y) * width.input + x) * inner;
  }
  __device__ Index window_offset(Index z, Index y, Index x) const {
    return ((z * height.output + y) * width.output + x) * inner;
  }

  __device__ Index tap_number(Index z, Index y, Index x) const {
    return (z * height.kernel + y) * width.kernel + x;
  }

 private:
  template <class T>
  __device__ auto lanes(T* tensor, const Place& place, Index plane_size) const {
    return typename Lanes::template Pointer<T, std::make_unsigned_t<Index>>(
        tensor, place.plane * plane_size + place.channel, plane_size, outer - place.plane);
  }
};

using AnyWork = Work<AnyAxis, PlaneLanes>;

/// Overlapping windows cost more in loop control than in memory traffic, so the commonest, 3 x 3 at
/// any depth, have unrolled kernels. float64 has twice the traffic, and does without.
template <class T, class W>
inline constexpr bool has_unrolled_kernels = sizeof(T) <= 4 && !std::is_same_v<W, AnyWork>;

/// Calls `body.operator()<W>()` with the fastest kind of Work that suits tensors of T. `input` is
/// the one that may be a view, and so may not be aligned.
template <class T, class Body>
void dispatch_work(const PoolGeometry& pool, const Tensor& input, const Body& body) {
  if (!PlainAxis::can_describe(pool)) return body.template operator()<AnyWork>();
  if (pool.inner() % widest_pack<T> == 0 && is_aligned(input.raw_data())) {
    return body.template operator()<Work<PlainAxis, ChannelLanes<widest_pack<T>>>>();
  }
  body.template operator()<Work<PlainAxis, PlaneLanes>>();
}

}  // namespace spool::detail::cuda
