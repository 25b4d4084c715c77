// The sums by which gradients accumulate. Complex numbers are added as pairs of reals.
#include <cmath>

#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/cuda/common/sort.h>
#include <spool/cuda/core/core.h>
#include <spool/cuda/core/transfer.h>

namespace spool::detail::cuda {
namespace {

template <class To, class From>
struct Add {
  using In = From;
  using Out = To;
  __device__ void operator()(To* to, From value) const {
    *to = To(Compute<To>(*to) + Compute<From>(value));
  }
};

template <class Half>
struct Refresh {
  using In = Half;
  using Out = float;
  __device__ void operator()(float* master, Half rounded) const {
    *master = refreshed(*master, rounded);
  }
};

/// The values of add_rows, sorted by destination. Those with one destination form a run, which one
/// thread sums for each N columns. So that a very long run takes no very long loop, the sorted
/// positions are cut into chunks, and the chunks that lie within a run are summed beforehand.
template <class T, int N>
struct SortedRows {
  using Sum = Pack<Compute<T>, N>;

  __device__ std::int64_t row_at(std::int64_t position) const { return rows[order[position]]; }

  /// An exponential search, since most runs are short.
  __device__ std::int64_t end_of_run(std::int64_t last, std::int64_t row) const {
    std::int64_t leap = 1;
    for (; last + leap < count && row_at(last + leap) == row; leap *= 2) last += leap;
    while ((leap /= 2) > 0) {
      if (last + leap < count && row_at(last + leap) == row) last += leap;
    }
    return last + 1;
  }

  template <class Term>
  __device__ static void add_to(Sum& sum, Pack<Term, N> term) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum.lane[i] += Compute<T>(term.lane[i]);
  }

  __device__ void add_values(Sum& sum, std::int64_t begin, std::int64_t end,
                             std::int64_t column) const {
#pragma unroll 4
    for (auto i = begin; i < end; ++i) add_to(sum, values[order[i] * columns.value() + column]);
  }

  const std::int64_t* rows;
  const std::int64_t* order;
  const Pack<T, N>* values;
  std::int64_t count;
  Divisor columns;  ///< Packs in a row.
  int chunk_bits;
  Sum* chunk_sums;
};

template <class T, int N>
__global__ void sum_chunks_kernel(SortedRows<T, N> sorted, std::int64_t items) {
  for (auto item = grid_index(); item < items; item += grid_size()) {
    std::int64_t chunk = item;
    const std::int64_t column = sorted.columns.take(chunk);
    const std::int64_t begin = chunk << sorted.chunk_bits;
    const std::int64_t end = (chunk + 1) << sorted.chunk_bits;
    if (sorted.row_at(begin) != sorted.row_at(end - 1)) continue;
    typename SortedRows<T, N>::Sum sum{};
    sorted.add_values(sum, begin, end, column);
    sorted.chunk_sums[item] = sum;
  }
}

template <class T, int N>
__global__ void sum_runs_kernel(SortedRows<T, N> sorted, std::int64_t items, Pack<T, N>* out) {
  const std::int64_t columns = sorted.columns.value();
  const int bits = sorted.chunk_bits;
  for (auto item = grid_index(); item < items; item += grid_size()) {
    std::int64_t begin = item;
    const std::int64_t column = sorted.columns.take(begin);
    const std::int64_t row = sorted.row_at(begin);
    if (begin > 0 && sorted.row_at(begin - 1) == row) continue;
    const std::int64_t end = sorted.end_of_run(begin, row);

    const Pack<T, N> before = out[row * columns + column];
    auto sum = convert_lanes<Compute<T>>(before.lane);

    const std::int64_t first_chunk = ((begin - 1) >> bits) + 1;
    const std::int64_t end_chunk = end >> bits;
    if (first_chunk < end_chunk) {
      sorted.add_values(sum, begin, first_chunk << bits, column);
#pragma unroll 4
      for (auto chunk = first_chunk; chunk < end_chunk; ++chunk) {
        sorted.add_to(sum, sorted.chunk_sums[chunk * columns + column]);
      }
      begin = end_chunk << bits;
    }
    sorted.add_values(sum, begin, end, column);

    out[row * columns + column] = convert_lanes<T>(sum.lane);
  }
}

template <class T, int N>
void add_sorted_rows(const Tensor& out, const Tensor& rows, const Tensor& values,
                     std::int64_t width) {
  using Sorted = SortedRows<T, N>;
  const Device device = out.device();
  const std::int64_t count = rows.numel();
  const std::int64_t columns = width / N;
  // Chunks of about half the square root of the count make the longest loop shortest.
  const int chunk_bits = std::max(6, std::ilogb(static_cast<double>(count)) / 2 - 1);
  const std::int64_t chunks = count >> chunk_bits;

  const Tensor order = sorted_order(rows, out.shape()[0]);
  const Tensor chunk_sums = allocate({chunks, width}, dtype_of<Compute<T>>, device);
  const Sorted sorted{.rows = rows.data<std::int64_t>(),
                      .order = order.data<std::int64_t>(),
                      .values = static_cast<const Pack<T, N>*>(values.raw_data()),
                      .count = count,
                      .columns = Divisor(columns),
                      .chunk_bits = chunk_bits,
                      .chunk_sums = static_cast<typename Sorted::Sum*>(chunk_sums.raw_data())};
  launch(device, sum_chunks_kernel<T, N>, blocks_for(chunks * columns), block_size, sorted,
         chunks * columns);
  launch(device, sum_runs_kernel<T, N>, blocks_for(count * columns), block_size, sorted,
         count * columns, static_cast<Pack<T, N>*>(out.raw_data()));
}

}  // namespace

void CudaCore::add(const Tensor& out, const Tensor& in) const {
  Transfer transfer(out, in);
  if (is_complex(out.dtype())) transfer.split_elements(2);
  dispatch<Floats>(real_dtype(in.dtype()), [&]<class T>() {
    if (out.dtype() == in.dtype()) {
      run_packed<Add<T, T>, /*updates=*/true>(transfer);
    } else {
      run_packed<Add<Compute<T>, T>, /*updates=*/true>(transfer);
    }
  });
}

void CudaCore::refresh(const Tensor& master, const Tensor& rounded) const {
  const Transfer transfer(master, rounded);
  dispatch<Types<Float16, BFloat16>>(
      rounded.dtype(), [&]<class T>() { run_packed<Refresh<T>, /*updates=*/true>(transfer); });
}

void CudaCore::add_rows(const Tensor& out, const Tensor& rows, const Tensor& values) const {
  const std::int64_t width = values.numel() / rows.numel() * (is_complex(out.dtype()) ? 2 : 1);
  const DType dtype = real_dtype(out.dtype());
  const bool is_wide = width * size_of(dtype) % 16 == 0 && is_aligned(out.raw_data()) &&
                       is_aligned(values.raw_data());
  dispatch_pack<Floats>(dtype, is_wide,
                        [&]<class T, int N>() { add_sorted_rows<T, N>(out, rows, values, width); });
}

}  // namespace spool::detail::cuda
