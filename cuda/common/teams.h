// Shares the slices of an [outer, size, inner] array among teams of threads, so that a kernel which
// reads or reduces slices is written once for any axis, length and strides.
//
// A team is a power of two of the threads of one block. Where a slice's own elements are nearest in
// memory, the members are neighbours and take 16 bytes at a time. Where the next slice is nearer,
// neighbouring threads belong to neighbouring teams. Either way the accesses are coalesced.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>

#include <spool/cuda/common/access.h>
#include <spool/cuda/common/collective.h>
#include <spool/cuda/common/launch.h>
#include <spool/ops/reduce/detail/kernels.h>

namespace spool::detail::cuda {

/// The most elements that a member takes at once. More would only make the kernels longer.
constexpr int team_pack(std::int64_t element_bytes) {
  return static_cast<int>(std::min<std::int64_t>(16 / element_bytes, 8));
}

/// One thread's view of its team's slice, or of the block's part of that slice.
template <int LargestBlock>
struct Member {
  /// Calls `visit(position, pack of x)` on this member's share of the slice. The packs are of
  /// different widths.
  template <class T, class Visit>
  __device__ void for_each(const T* x, const Visit& visit) const {
    const T* const arrays[] = {x};
    walk(arrays, [&](std::int64_t position, const auto& packs) { visit(position, packs[0]); });
  }
  /// The same with `visit(position, pack of x, pack of y)`.
  template <class T, class Visit>
  __device__ void for_each(const T* x, const T* y, const Visit& visit) const {
    const T* const arrays[] = {x, y};
    walk(arrays,
         [&](std::int64_t position, const auto& packs) { visit(position, packs[0], packs[1]); });
  }

  /// Where an element of the slice lies in the arrays.
  __device__ std::int64_t offset_of(std::int64_t position) const {
    return offset + position * stride;
  }

  /// Combines the members' values in a fixed order, and gives all the result. The whole block must
  /// call it, and `combine` must be commutative.
  template <class T, class Combine = Plus>
  __device__ T reduce(T value, Combine combine = {}) const {
    const int bits = (team_size - 1) * spacing;  // Those of threadIdx in which members differ.
#pragma unroll 1
    for (int distance = spacing; distance < warp_size && distance <= bits; distance *= 2) {
      value = combine(value, exchange(value, distance));
    }
    if (bits < warp_size) return value;

    __shared__ T values[LargestBlock];
    __syncthreads();  // An earlier call's values may still be being read.
    values[threadIdx.x] = value;
    __syncthreads();
    const T* own = values + (threadIdx.x & ~bits);
    const int step = spacing > warp_size ? spacing : warp_size;
    value = own[0];
#pragma unroll 1
    for (int other = step; other <= bits; other += step) value = combine(value, own[other]);
    return value;
  }

  std::int64_t slice;  ///< Its number in [outer, inner].
  bool is_leader;      ///< True for one member of each team that has work.
  std::int64_t begin;  ///< The positions that the team covers.
  std::int64_t end;
  std::int64_t offset;
  std::int64_t stride;
  int rank;
  int team_size;
  int spacing;  ///< From one member's thread to the next.
  bool can_pack;

 private:
  template <class T, int Count, class Visit>
  __device__ void walk(const T* const (&arrays)[Count], const Visit& visit) const {
    constexpr int width = team_pack(sizeof(T));
    std::int64_t head_end = end;
    if (can_pack) {
      const auto element = reinterpret_cast<std::uintptr_t>(arrays[0] + offset + begin) / sizeof(T);
      head_end = std::min(end, begin + static_cast<std::int64_t>((0 - element) % width));
      const std::int64_t tail = end - (end - head_end) % width;
      walk_range<width, 4 / Count>(arrays, head_end, tail, 1, visit);
      if (tail < end) walk_range<1, 1>(arrays, tail, end, 1, visit);
    }
    walk_range<1, 8 / Count>(arrays, begin, head_end, stride, visit);
  }

  /// Starts a batch of loads before it needs the first, which hides their latency.
  template <int Width, int Batch, class T, int Count, class Visit>
  __device__ void walk_range(const T* const (&arrays)[Count], std::int64_t from, std::int64_t to,
                             std::int64_t distance, const Visit& visit) const {
    const int step = team_size * Width;
    const int own_start = rank * Width;
    const int batch_span = Batch * step;
#pragma unroll 1
    for (std::int64_t first = from + own_start; first < to; first += batch_span) {
      const auto left = static_cast<int>(std::min<std::int64_t>(to - first, INT32_MAX));
      Pack<T, Width> packs[Batch][Count];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        // Past the end, the first is read again. A branch would make narrow types wait for each
        // load.
        const std::int64_t at = offset + (first + (i * step < left ? i * step : 0)) * distance;
#pragma unroll
        for (int k = 0; k < Count; ++k) packs[i][k] = load<Width>(arrays[k] + at);
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (const int ahead = i * step; ahead < left) visit(first + ahead, packs[i]);
      }
    }
  }
};

/// The plan of one launch, which the kernel takes as an argument.
template <int LargestBlock = block_size>
class Teams {
 public:
  /// `arrays` are all that the kernel reads or writes by packs. Each is laid out as `slab` says.
  Teams(const Slab& slab, std::int64_t element_bytes, std::initializer_list<const void*> arrays)
      : slab_(slab), inner_(slab.inner), slices_(slab.outer * slab.inner), length_(slab.size) {
    const auto offset_of = [](const void* array) {
      return std::bit_cast<std::uintptr_t>(array) % 16;
    };
    const auto has_same_alignment = [&](const void* array) {
      return offset_of(array) == offset_of(*arrays.begin());
    };
    const int widest = team_pack(element_bytes);
    if (slab.size_stride == 1 && slab.size / widest >= 8 &&
        std::all_of(arrays.begin(), arrays.end(), has_same_alignment)) {
      pack_ = widest;
    }
    const std::int64_t loads = ceil_div(slab.size, pack_);
    // Large blocks fill the GPU unevenly, so they must have much to do.
    const int most_threads = loads / LargestBlock >= 8 ? LargestBlock : block_size;
    if (slab.inner == 1 || slab.size_stride <= slab.inner_stride) {
      // Eight members fill a memory transaction. More join once each has a batch of loads.
      team_size_ = std::max(lanes_for(loads, 8), lanes_for(ceil_div(loads, 4), most_threads));
      threads_ = std::max(team_size_, block_size);
    } else {
      const int abreast = lanes_for(slab.inner);
      team_size_ = lanes_for(ceil_div(loads, 8), most_threads / abreast);
      threads_ = std::max(team_size_ * abreast, block_size);
      spacing_ = threads_ / team_size_;
    }
    per_block_ = threads_ / team_size_;
  }

  /// Cuts each slice into parts, numbered by blockIdx.y, until there are about `blocks` blocks or
  /// each member has only `least_loads` to make. Returns the number of parts.
  std::int64_t cut(std::int64_t blocks, int least_loads) {
    const std::int64_t parts = std::clamp<std::int64_t>(blocks / grid().x, 1, 65535);
    const std::int64_t shortest = std::int64_t{team_size_} * pack_ * least_loads;
    length_ = ceil_div(ceil_div(slab_.size, parts), shortest) * shortest;
    return grid().y;
  }

  dim3 grid() const {
    return {blocks_for(slices_, per_block_), static_cast<unsigned>(ceil_div(slab_.size, length_))};
  }
  dim3 block() const { return {static_cast<unsigned>(threads_)}; }

  /// Calls `body(member)` equally often on all threads of the block. A team for which no slice is
  /// left is given none of the positions of the last one.
  template <class Body>
  __device__ void for_each_slice(const Body& body) const {
    const int thread = static_cast<int>(threadIdx.x);
    const bool is_spaced = spacing_ > 1;
    const int rank = is_spaced ? thread >> (__ffs(spacing_) - 1) : thread & (team_size_ - 1);
    const int team = is_spaced ? thread & (spacing_ - 1) : thread >> (__ffs(team_size_) - 1);
    const std::int64_t begin = blockIdx.y * length_;
    const std::int64_t end = std::min(begin + length_, slab_.size);
#pragma unroll 1
    for (std::int64_t first = std::int64_t{blockIdx.x} * per_block_; first < slices_;
         first += std::int64_t{gridDim.x} * per_block_) {
      const bool has_work = first + team < slices_;
      const std::int64_t slice = has_work ? first + team : slices_ - 1;
      std::int64_t outer = slice;
      const std::int64_t column = inner_.take(outer);
      body(Member<LargestBlock>{.slice = slice,
                                .is_leader = has_work && rank == 0,
                                .begin = begin,
                                .end = has_work ? end : begin,
                                .offset = outer * slab_.outer_stride + column * slab_.inner_stride,
                                .stride = slab_.size_stride,
                                .rank = rank,
                                .team_size = team_size_,
                                .spacing = spacing_,
                                .can_pack = pack_ > 1});
    }
  }

 private:
  Slab slab_;
  Divisor inner_;
  std::int64_t slices_;
  std::int64_t length_;  ///< Of a part.
  int pack_ = 1;
  int team_size_ = 1;
  int spacing_ = 1;
  int threads_ = block_size;
  int per_block_ = 1;
};

/// The slices of a contiguous array.
inline Slab slab_of(const AxisSplit& split) {
  return {split.outer, split.size, split.inner, split.size * split.inner, split.inner, 1};
}

}  // namespace spool::detail::cuda
