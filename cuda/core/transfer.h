// Kernels that take each element of one strided tensor to its place in another.
//
// What happens on the way is a Step: a struct with the types `In` and `Out`, and
//   void operator()(Out* to, In value) const
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <spool/core/function_ref.h>
#include <spool/core/tensor.h>
#include <spool/cuda/common/access.h>
#include <spool/cuda/common/launch.h>

namespace spool::detail::cuda {

/// Two arrays of one shape, with the axes merged and in the order of `out` in memory.
struct Transfer {
  Transfer(const Tensor& to, const Tensor& from);

  /// Sees each element, which has one size on both sides, as `parts` neighbours.
  void split_elements(std::int64_t parts);
  /// Sees each `count` neighbours as one element, if all are aligned for that on both sides.
  bool join_elements(std::int64_t count);
  /// Joins as many as it can into at most 16 bytes. Elements have one size on both sides.
  void join_widest();
  /// An axis along which `in` is dense, if that is not the last and a tiled transpose would be
  /// faster.
  std::optional<std::int64_t> transposed_axis() const;

  Device device;
  std::byte* out;
  const std::byte* in;
  std::int64_t out_size;  ///< Bytes in an element.
  std::int64_t in_size;
  Shape shape;
  Strides out_strides;  ///< In bytes.
  Strides in_strides;
};

/// Calls `body` on the transfer or, if it is one long run, on a multiple of 16 elements and then on
/// the rest, so that an odd length does not keep the bulk from being joined.
void for_bulk_and_rest(const Transfer& transfer, FunctionRef<void(Transfer)> body);

/// Calls `body` on parts that cover the transfer, each small enough for a Walk.
void for_each_part(const Transfer& transfer, FunctionRef<void(const Transfer&)> body);

/// Where the elements of a part lie, by their number in row-major order.
class Walk {
 public:
  static constexpr int max_rank = 8;
  static constexpr std::int64_t max_count = std::int64_t{1} << 30;

  struct Place {
    std::byte* out;
    const std::byte* in;
  };

  explicit Walk(const Transfer& part);

  __host__ __device__ int count() const { return count_; }

  __device__ Place operator[](int index) const {
    Place place = first_;
    const auto advance = [&](const Axis& axis, int steps) {
      place.out += steps * axis.out_stride;
      place.in += steps * axis.in_stride;
    };
#pragma unroll 1
    for (int axis = rank_ - 1; axis > 0; --axis) advance(axes_[axis], axes_[axis].size.take(index));
    advance(axes_[0], index);
    return place;
  }

 private:
  struct Axis {
    Divisor size;
    std::int64_t out_stride = 0;
    std::int64_t in_stride = 0;
  };

  Place first_;
  int count_;
  int rank_;
  Axis axes_[max_rank];
};

/// A thread starts this many loads before it needs the first, which hides their latency.
inline constexpr int loads_per_thread = 4;
inline constexpr int loads_per_block = block_size * loads_per_thread;

template <class Step>
__global__ void walk_kernel(const __grid_constant__ Walk walk, Step step) {
  const int first = static_cast<int>(blockIdx.x * loads_per_block + threadIdx.x);
  typename Step::Out* to[loads_per_thread] = {};
  typename Step::In values[loads_per_thread] = {};
#pragma unroll
  for (int i = 0; i < loads_per_thread; ++i) {
    if (first + i * block_size >= walk.count()) break;
    const Walk::Place place = walk[first + i * block_size];
    to[i] = reinterpret_cast<typename Step::Out*>(place.out);
    values[i] = *reinterpret_cast<const typename Step::In*>(place.in);
  }
#pragma unroll
  for (int i = 0; i < loads_per_thread; ++i) {
    if (first + i * block_size < walk.count()) step(to[i], values[i]);
  }
}

/// Queues `kernel(walk, args...)` for each part of the transfer.
template <class... Params, class... Args>
void launch_walks(const Transfer& transfer, void (*kernel)(Walk, Params...), int per_block,
                  const Args&... args) {
  for_each_part(transfer, [&](const Transfer& part) {
    const Walk walk(part);
    launch(part.device, kernel, blocks_for(walk.count(), per_block), block_size, walk, args...);
  });
}

/// A part as a batch of matrices whose rows are dense in `out`, and columns in `in`.
struct Tiling {
  static constexpr int side = warp_size;

  /// The columns are the part's last axis.
  Tiling(const Transfer& part, std::int64_t row_axis);
  unsigned tiles() const { return matrices.count() * across.value() * down.value(); }

  Walk matrices;
  int rows;
  int columns;
  Divisor down;  ///< Tiles in a matrix, each way.
  Divisor across;
  std::int64_t out_row_stride;
  std::int64_t in_column_stride;
};

/// A block transposes one tile in shared memory, so that both its reads and its writes are
/// coalesced.
template <class Step>
__global__ void tile_kernel(const __grid_constant__ Tiling tiling, Step step) {
  using In = typename Step::In;
  using Out = typename Step::Out;
  constexpr int side = Tiling::side;
  constexpr int warps = block_size / warp_size;
  __shared__ In tile[side][side + 1];  // The padding spreads a column over all the banks.

  int index = static_cast<int>(blockIdx.x);
  const int left = tiling.across.take(index) * side;
  const int top = tiling.down.take(index) * side;
  const Walk::Place matrix = tiling.matrices[index];
  const int lane = static_cast<int>(threadIdx.x % warp_size);
  const int warp = static_cast<int>(threadIdx.x / warp_size);

#pragma unroll
  for (int i = 0; i < side / warps; ++i) {
    const int column = warp + i * warps;
    if (top + lane < tiling.rows && left + column < tiling.columns) {
      const std::byte* line = matrix.in + (left + column) * tiling.in_column_stride;
      tile[column][lane] = reinterpret_cast<const In*>(line)[top + lane];
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < side / warps; ++i) {
    const int row = warp + i * warps;
    if (top + row < tiling.rows && left + lane < tiling.columns) {
      std::byte* line = matrix.out + (top + row) * tiling.out_row_stride;
      step(reinterpret_cast<Out*>(line) + left + lane, tile[lane][row]);
    }
  }
}

/// Tiles where the transfer is a transposition, and walks otherwise.
template <class Step>
void run(const Transfer& transfer, Step step) {
  for_each_part(transfer, [&](const Transfer& part) {
    if (const auto axis = part.transposed_axis()) {
      const Tiling tiling(part, *axis);
      launch(part.device, tile_kernel<Step>, tiling.tiles(), block_size, tiling, step);
    } else {
      launch_walks(part, walk_kernel<Step>, loads_per_block, step);
    }
  });
}

/// A Step on N neighbours at once. It may read `*to` only if `updates`.
template <class Step, int N, bool updates = false>
struct Packed {
  using In = Pack<typename Step::In, N>;
  using Out = Pack<typename Step::Out, N>;

  __device__ void operator()(Out* to, const In& values) const {
    Out result = updates ? *to : Out{};
#pragma unroll
    for (int i = 0; i < N; ++i) Step{}(&result.lane[i], values.lane[i]);
    *to = result;
  }
};

/// Like `run`, but with 16-byte accesses on the wider side where the layout allows.
template <class Step, bool updates = false>
void run_packed(const Transfer& whole) {
  constexpr int count = std::min(widest_pack<typename Step::In>, widest_pack<typename Step::Out>);
  for_bulk_and_rest(whole, [](Transfer transfer) {
    if (transfer.join_elements(count)) {
      using Joined = Packed<Step, count, updates>;
      launch_walks(transfer, walk_kernel<Joined>, loads_per_block, Joined{});
    } else {
      run(transfer, Step{});
    }
  });
}

/// Calls `body.operator()<Word>()` for a type of `bytes` bytes that moves in one access.
template <class Body>
void dispatch_word(std::int64_t bytes, Body&& body) {
  switch (bytes) {
    case 1: return body.template operator()<std::uint8_t>();
    case 2: return body.template operator()<std::uint16_t>();
    case 4: return body.template operator()<std::uint32_t>();
    case 8: return body.template operator()<std::uint64_t>();
    default: return body.template operator()<uint4>();
  }
}

}  // namespace spool::detail::cuda
