// SpMM and SDDMM. Neighbouring lanes read neighbouring packs of a dense row.
#include <spool/core/summation.h>
#include <spool/cuda/sparse/kernels.h>
#include <spool/cuda/sparse/teams.h>

namespace spool::detail::cuda::sparse {
namespace {

template <class T>
struct DenseBatch {
  explicit DenseBatch(const Tensor& x)
      : data(x.data<T>()), member_stride(x.strides()[0]), row_stride(x.strides()[1]) {}

  const T* data;
  std::int64_t member_stride;
  std::int64_t row_stride;
};

/// Whether every row of x is made of whole, aligned packs of 16 bytes.
bool has_wide_rows(const Tensor& x) {
  const std::int64_t pack = 16 / size_of(x.dtype());
  const auto is_whole = [&](int axis) {
    return x.size(axis) == 1 || x.strides()[axis] % pack == 0;
  };
  return is_aligned(x.raw_data()) && x.size(2) % pack == 0 && is_whole(0) && is_whole(1);
}

/// A team takes a row of the result. 2^across_bits of its lanes lie across the columns, and any
/// more than that share the row's entries. The blocks along y take further columns.
template <class T, int N>
__global__ void __launch_bounds__(block_size)
    spmm_kernel(T* __restrict__ out, SegmentSchedule schedule, CsrView pattern, Divisor rows,
                const T* __restrict__ values, DenseBatch<T> dense, std::int64_t width,
                int across_bits) {
  constexpr int in_flight = 4;
  const int across = 1 << across_bits;
  for_each_segment(schedule, [&](auto team, const Segment& row) {
    const T* own_values = values + row.copy * pattern.entries;
    const std::int64_t member = row.copy * pattern.members + rows.quotient(row.index);
    const int step = team.size >> across_bits;
    for (std::int64_t left = std::int64_t{blockIdx.y} * across * N; left < width;
         left += std::int64_t{gridDim.y} * across * N) {
      const std::int64_t column = left + std::int64_t{team.rank & (across - 1)} * N;
      const T* x = dense.data + member * dense.member_stride + column;
      const std::int64_t end = column < width ? row.end : 0;
      SumOf<decltype(team), T> sums[N] = {};
      for (auto e = row.begin + (team.rank >> across_bits); e < end; e += in_flight * step) {
        T scales[in_flight] = {};
        Pack<T, N> packs[in_flight] = {};
#pragma unroll
        for (int k = 0; k < in_flight; ++k) {
          if (const std::int64_t at = e + k * step; at < end) {
            scales[k] = own_values[pattern.value_index(at)];
            packs[k] = load<N>(x + pattern.indices[at] * dense.row_stride);
          }
        }
#pragma unroll
        for (int i = 0; i < N; ++i) {
          T part = scales[0] * packs[0].lane[i];
          for (int k = 1; k < in_flight; ++k) part += scales[k] * packs[k].lane[i];
          sums[i] += part;
        }
      }
      Pack<T, N> result;
#pragma unroll
      for (int i = 0; i < N; ++i) result.lane[i] = team.sum_every(across, static_cast<T>(sums[i]));
      if (row.is_real && team.rank < across && column < width) {
        store(out + (row.copy * pattern.count + row.index) * width + column, result);
      }
    }
  });
}

/// 2^team_bits lanes take an entry, so that the lengths of the rows do not matter.
template <class T, int N, class Sum>
__global__ void __launch_bounds__(block_size)
    sddmm_kernel(T* __restrict__ out, CsrView pattern, Divisor entries, Divisor rows,
                 const std::int64_t* __restrict__ segment_of, DenseBatch<T> a, DenseBatch<T> b,
                 std::int64_t width, int team_bits) {
  const std::int64_t total = pattern.copies * pattern.entries;
  sum_in_teams(out, total, team_bits, [&](std::int64_t number, LaneTeam team) {
    std::int64_t copy = number;
    const std::int64_t entry = entries.take(copy);
    std::int64_t member = segment_of[entry];
    const std::int64_t row = rows.take(member);
    member += copy * pattern.members;
    const T* x = a.data + member * a.member_stride + row * a.row_stride;
    const T* y = b.data + member * b.member_stride + pattern.indices[entry] * b.row_stride;
    Sum dot = 0;
#pragma unroll 4
    for (auto k = std::int64_t{team.rank} * N; k < width; k += std::int64_t{team.size} * N) {
      const Pack<T, N> left = load<N>(x + k);
      const Pack<T, N> right = load<N>(y + k);
      for (int i = 0; i < N; ++i) dot += left.lane[i] * right.lane[i];
    }
    return dot;
  });
}

}  // namespace

void LargeKernels::spmm(const Tensor& out, const CsrView& pattern, const Tensor& values,
                        const Tensor& dense) const {
  if (library::spmm(out, pattern, values, dense)) return;
  const std::int64_t width = dense.size(2);
  dispatch_pack<NativeFloats>(out.dtype(), has_wide_rows(dense), [&]<class T, int N>() {
    const int across = lanes_for(width / N);
    const int along = std::min(lanes_for(pattern.entries / pattern.count / 8), warp_size / across);
    const SegmentSchedule schedule(pattern, across * along, std::int64_t{128} * along);
    const auto panels =
        static_cast<unsigned>(std::min<std::int64_t>(ceil_div(width / N, across), 65535));
    launch(out.device(), spmm_kernel<T, N>, dim3(schedule.blocks(), panels), block_size,
           out.data<T>(), schedule, pattern, Divisor(pattern.rows), values.data<T>(),
           DenseBatch<T>(dense), width, log2_of(across));
  });
}

void LargeKernels::sddmm(const Tensor& out, const CsrView& pattern, const Tensor& segment_of,
                         const Tensor& a, const Tensor& b) const {
  if (library::sddmm(out, pattern, a, b)) return;
  const std::int64_t width = a.size(2);
  const bool is_wide = has_wide_rows(a) && has_wide_rows(b);
  dispatch_pack<NativeFloats>(out.dtype(), is_wide, [&]<class T, int N>() {
    const int lanes = lanes_for(width / N / 4);
    const bool is_long = width > longest_serial_sum * lanes;
    launch(out.device(), is_long ? sddmm_kernel<T, N, Wide<T>> : sddmm_kernel<T, N, T>,
           blocks_for(out.numel(), block_size / lanes), block_size, out.data<T>(), pattern,
           Divisor(pattern.entries), Divisor(pattern.rows), segment_of.data<std::int64_t>(),
           DenseBatch<T>(a), DenseBatch<T>(b), width, log2_of(lanes));
  });
}

}  // namespace spool::detail::cuda::sparse
