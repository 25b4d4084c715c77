// Kernels that read nothing: constants, sequences and random numbers.
#include <cstring>

#include <spool/core/dispatch.h>
#include <spool/cuda/backend.h>
#include <spool/cuda/core/core.h>
#include <spool/cuda/core/transfer.h>

namespace spool::detail::cuda {
namespace {

template <class Word>
__global__ void fill_kernel(const __grid_constant__ Walk walk, Word word) {
  const int first = static_cast<int>(blockIdx.x * loads_per_block + threadIdx.x);
  for (int i = 0; i < loads_per_thread && first + i * block_size < walk.count(); ++i) {
    *reinterpret_cast<Word*>(walk[first + i * block_size].out) = word;
  }
}

template <class T>
__global__ void sequence_kernel(T* out, std::int64_t count, T start, T step) {
  for (auto i = grid_index(); i < count; i += grid_size()) {
    if constexpr (std::integral<T>) {
      // Unsigned, since the product alone may overflow where the sum does not.
      out[i] = static_cast<T>(start + static_cast<std::uint64_t>(i) * step);
    } else {
      // A fused multiply-add would round otherwise than the CPU does.
      out[i] = start + __dmul_rn(static_cast<double>(i), step);
    }
  }
}

/// The first `packed` elements are stored a block of bits at a time, and the rest one by one.
template <class T>
__global__ void random_kernel(T* out, std::int64_t count, std::int64_t packed, RandomDraw draw) {
  constexpr int width = values_per_block<T>;
  for (auto block = grid_index(); block * width < count; block += grid_size()) {
    Pack<T, width> values;
    random_block(draw, block, values.lane);
    const std::int64_t first = block * width;
    if (first < packed) {
      store(out + first, values);
      continue;
    }
#pragma unroll
    for (int i = 0; i < width; ++i) {
      if (first + i < count) out[first + i] = values.lane[i];
    }
  }
}

}  // namespace

void CudaCore::fill(const Tensor& out, const Scalar& value) const {
  std::byte pattern[16];
  dispatch<AllTypes>(out.dtype(), [&]<class T>() {
    const T element = scalar_as<T>(value);
    for (std::size_t at = 0; at < sizeof pattern; at += sizeof(T)) {
      std::memcpy(pattern + at, &element, sizeof(T));
    }
  });

  for_bulk_and_rest(Transfer(out, out), [&](Transfer transfer) {
    transfer.join_widest();
    dispatch_word(transfer.out_size, [&]<class Word>() {
      Word word;
      std::memcpy(&word, pattern, sizeof word);
      launch_walks(transfer, fill_kernel<Word>, loads_per_block, word);
    });
  });
}

void CudaCore::sequence(const Tensor& out, const Scalar& start, const Scalar& step) const {
  dispatch<Types<std::int64_t, double>>(out.dtype(), [&]<class T>() {
    launch(out.device(), sequence_kernel<T>, blocks_for(out.numel()), block_size, out.data<T>(),
           out.numel(), scalar_as<T>(start), scalar_as<T>(step));
  });
}

void CudaCore::random(const Tensor& out, const RandomDraw& draw) const {
  dispatch<Join<Floats, Types<std::int64_t>>>(out.dtype(), [&]<class T>() {
    constexpr int width = values_per_block<T>;
    const std::int64_t count = out.numel();
    const bool can_pack = is_aligned(out.raw_data(), sizeof(Pack<T, width>));
    launch(out.device(), random_kernel<T>, blocks_for(ceil_div(count, width)), block_size,
           out.data<T>(), count, can_pack ? count - count % width : 0, draw);
  });
}

const CoreKernels& core_kernels() { return immortal<CudaCore>(); }

}  // namespace spool::detail::cuda
