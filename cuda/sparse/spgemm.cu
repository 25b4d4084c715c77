// SpGEMM, a row at a time: row i of the product combines the rows of b that are indexed by the
// columns in row i of a. No step needs memory beyond a multiple of its result.
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/core/summation.h>
#include <spool/cuda/common/scan.h>
#include <spool/cuda/sparse/kernels.h>
#include <spool/cuda/sparse/teams.h>

namespace spool::detail::cuda::sparse {
namespace {

constexpr int warps = block_size / warp_size;

/// A warp's set of columns in a window: a bit for each, and a summary bit for each word of those.
/// A lane reads the words under one summary, and so a stretch of the window.
struct ColumnWindow {
  static constexpr int width = warp_size * 32 * 32;

  __device__ void clear(int lane) {
    for (int word = lane; word < warp_size * 32; word += warp_size) words[word] = 0;
    summaries[lane] = 0;
  }

  __device__ void insert(int column) {
    const int word = column / 32;
    if (atomicOr(&words[word], 1U << column % 32) == 0) {
      atomicOr(&summaries[word / 32], 1U << word % 32);
    }
  }

  __device__ int count(int lane) const {
    int total = 0;
    for (unsigned rest = summaries[lane]; rest != 0; rest &= rest - 1) {
      total += __popc(words[lane * 32 + lowest(rest)]);
    }
    return total;
  }

  /// Empties the lane's stretch, listing its columns unless `out` is null.
  __device__ void drain(int lane, int left, std::int32_t* out) {
    for (unsigned rest = summaries[lane]; rest != 0; rest &= rest - 1) {
      const int word = lane * 32 + lowest(rest);
      for (unsigned bits = out != nullptr ? words[word] : 0; bits != 0; bits &= bits - 1) {
        *out++ = left + word * 32 + lowest(bits);
      }
      words[word] = 0;
    }
    summaries[lane] = 0;
  }

  __device__ static int lowest(unsigned bits) { return __ffs(static_cast<int>(bits)) - 1; }

  unsigned words[warp_size * 32];
  unsigned summaries[warp_size];
};

/// A warp merges a row's columns, a window at a time; each starts at the least column that is left.
/// 2^team_bits lanes walk each row of b. With no `indices`, only the row's length is written, to
/// offsets[row + 1].
__global__ void __launch_bounds__(block_size)
    spgemm_symbolic_kernel(CsrView a, CsrView b, int team_bits, std::int64_t* offsets,
                           std::int32_t* indices) {
  __shared__ ColumnWindow windows[warps];
  ColumnWindow& window = windows[threadIdx.x / warp_size];
  const int lane = static_cast<int>(threadIdx.x % warp_size);
  const int lanes = 1 << team_bits;
  constexpr int none = INT32_MAX;
  window.clear(lane);
  for (auto row = grid_index() / warp_size; row < a.count; row += grid_size() / warp_size) {
    const std::int64_t* b_offsets = b.offsets_for(a, row);
    std::int64_t length = 0;
    for (int left = 0; left != none;) {
      __syncwarp();
      int next = none;
      for (auto e = a.offsets[row] + (lane >> team_bits); e < a.offsets[row + 1];
           e += warp_size >> team_bits) {
        const std::int64_t* b_row = b_offsets + a.indices[e];
        const std::int64_t end = b_row[1];
        const std::int64_t begin =
            left == 0 ? b_row[0] : lower_bound(b.indices, b_row[0], end, left);
        for (auto f = begin + (lane & (lanes - 1)); f < end; f += lanes) {
          const int column = b.indices[f];
          if (column - left >= ColumnWindow::width) {
            next = std::min(next, column);
            break;
          }
          window.insert(column - left);
        }
      }
      __syncwarp();
      const int own = window.count(lane);
      const int through = warp_scan(own);
      window.drain(lane, left,
                   indices != nullptr ? indices + offsets[row] + length + through - own : nullptr);
      length += __shfl_sync(whole_warp, through, warp_size - 1);
      left = warp_reduce(next, [](int x, int y) { return std::min(x, y); });
    }
    if (indices == nullptr && lane == 0) offsets[row + 1] = length;
  }
}

/// Calls `visit(b's value, the position of c's)` for a lane's share of the terms of entry `e` of a.
template <class T, class Visit>
__device__ void for_each_term(const TypedCsr<T>& a, const TypedCsr<T>& b, const TypedCsr<T>& c,
                              std::int64_t copy, std::int64_t row, std::int64_t e, LaneTeam team,
                              const Visit& visit) {
  const std::int64_t* b_row = b.offsets_for(a, row) + a.indices[e];
  const std::int32_t* columns = c.indices + c.offsets[row];
  const std::int64_t first = copy * c.entries + c.offsets[row];
  const auto length = static_cast<int>(c.offsets[row + 1] - c.offsets[row]);
  int at = 0;
  for (auto f = b_row[0] + team.rank, end = b_row[1]; f < end; f += team.size) {
    at = lower_bound(columns, at, length, b.indices[f]);
    if (at < length && columns[at] == b.indices[f]) {
      visit(b.values[copy * b.entries + f], first + at);
    }
  }
}

/// Adds one row of b after another into `sums`, which is laid out like c's values. Within a row of
/// b the columns differ, so no two lanes add to the same entry at once.
template <class T, class Sum>
__device__ void add_terms(Sum* sums, const TypedCsr<T>& a, const TypedCsr<T>& b,
                          const TypedCsr<T>& c, std::int64_t copy, std::int64_t row, LaneTeam team,
                          unsigned teammates) {
  for (auto e = a.offsets[row]; e < a.offsets[row + 1]; ++e) {
    __syncwarp(teammates);
    const T scale = a.values[copy * a.entries + e];
    for_each_term(a, b, c, copy, row, e, team,
                  [&](T of_b, std::int64_t at) { sums[at] += convert<Sum>(scale * of_b); });
  }
}

/// A team takes a row of c. Long rows of a are summed in `wide`, unless it is null.
template <class T>
__global__ void __launch_bounds__(block_size)
    spgemm_kernel(TypedCsr<T> a, TypedCsr<T> b, TypedCsr<T> c, int team_bits, Wide<T>* wide) {
  const int lane = static_cast<int>(threadIdx.x % warp_size);
  const LaneTeam team{1 << team_bits, lane & ((1 << team_bits) - 1)};
  const unsigned teammates = whole_warp >> (warp_size - team.size) << (lane - team.rank);
  for (auto number = grid_index() >> team_bits; number < a.copies * a.count;
       number += grid_size() >> team_bits) {
    const std::int64_t copy = number / a.count;
    const std::int64_t row = number - copy * a.count;
    const std::int64_t begin = copy * c.entries + c.offsets[row] + team.rank;
    const std::int64_t end = copy * c.entries + c.offsets[row + 1];
    if (wide == nullptr || a.offsets[row + 1] - a.offsets[row] <= longest_serial_sum) {
      for (auto e = begin; e < end; e += team.size) c.values[e] = T(0);
      add_terms(c.values, a, b, c, copy, row, team, teammates);
      continue;
    }
    for (auto e = begin; e < end; e += team.size) wide[e] = Wide<T>(0);
    add_terms(wide, a, b, c, copy, row, team, teammates);
    __syncwarp(teammates);
    for (auto e = begin; e < end; e += team.size) c.values[e] = convert<T>(wide[e]);
  }
}

/// A team takes an entry of a.
template <class T>
__global__ void __launch_bounds__(block_size)
    spgemm_gradient_kernel(TypedCsr<T> a, TypedCsr<T> b, TypedCsr<T> c, int team_bits) {
  sum_in_teams(a.values, a.copies * a.entries, team_bits, [&](std::int64_t number, LaneTeam team) {
    const std::int64_t copy = number / a.entries;
    const std::int64_t e = number - copy * a.entries;
    Wide<T> dot = Wide<T>(0);
    for_each_term(a, b, c, copy, a.segment_of(e), e, team,
                  [&](T of_b, std::int64_t at) { dot += convert<Wide<T>>(c.values[at] * of_b); });
    return convert<T>(dot);
  });
}

std::int64_t mean_length(const CsrView& pattern) {
  return ceil_div(pattern.entries, pattern.count);
}

}  // namespace

CompressedRows LargeKernels::spgemm_symbolic(Device device, const CsrView& a,
                                             const CsrView& b) const {
  if (const auto rows = library::spgemm_symbolic(device, a, b)) return *rows;
  const auto merge = [&](const Tensor& offsets, std::int32_t* indices) {
    // Few enough blocks that each clears its windows for several rows.
    const unsigned blocks =
        std::min(blocks_for(a.count, warps), 32U * multiprocessor_count(device));
    launch(device, spgemm_symbolic_kernel, blocks, block_size, a, b,
           log2_of(lanes_for(mean_length(b) / 4)), offsets.data<std::int64_t>(), indices);
  };
  const Tensor lengths = allocate({a.count + 1}, DType::int64, device);
  const Tensor offsets = allocate(lengths.shape(), lengths);
  fill(narrow_view(lengths, 0, 0, 1), 0);
  merge(lengths, nullptr);
  running_sums(offsets, lengths, {1, a.count + 1, 1}, false, false);
  const auto nnz = view(offsets, {}, {}, a.count).item<std::int64_t>();
  const Tensor indices = allocate({nnz}, DType::int32, device);
  if (nnz > 0) merge(offsets, indices.data<std::int32_t>());
  return {offsets, indices};
}

void LargeKernels::spgemm_numeric(Unknown unknown, const CsrOperand& a, const CsrOperand& b,
                                  const CsrOperand& c) const {
  const bool by_rows = unknown == Unknown::c;
  const int lanes = lanes_for(mean_length(b.pattern) / (by_rows ? 1 : 4));
  const std::int64_t teams = a.pattern.copies * (by_rows ? a.pattern.count : a.pattern.entries);
  dispatch<Join<NativeFloats, Complexes>>(a.values.dtype(), [&]<class T>() {
    const auto run = [&](auto kernel, auto... more) {
      launch(a.values.device(), kernel, blocks_for(teams, block_size / lanes), block_size,
             TypedCsr<T>(a), TypedCsr<T>(b), TypedCsr<T>(c), log2_of(lanes), more...);
    };
    if (!by_rows) return run(spgemm_gradient_kernel<T>);
    const bool may_be_long =
        is_single_precision(dtype_of<T>) && a.pattern.columns > longest_serial_sum;
    const Tensor wide =
        allocate({may_be_long ? c.values.numel() : 0}, dtype_of<Wide<T>>, c.values.device());
    run(spgemm_kernel<T>, may_be_long ? wide.data<Wide<T>>() : nullptr);
  });
}

}  // namespace spool::detail::cuda::sparse
