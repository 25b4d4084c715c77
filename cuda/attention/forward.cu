// Where the tiles of queries are too few to fill the GPU, as in decoding with a cache, the keys are
// cut into parts. Each part gets a result of its own, and a second kernel merges those.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include <spool/core/dispatch.h>
#include <spool/core/raw.h>
#include <spool/cuda/attention/kernels.h>
#include <spool/cuda/attention/masks.h>
#include <spool/cuda/common/collective.h>

namespace spool::detail::cuda::flash {
namespace {

using attention::Normalizer;

/// Part `blockIdx.y` has the keys from that many `keys` on, and its results that many `rows` on.
struct Parts {
  int64_t count;
  int64_t keys;
  int64_t rows;
};

template <class Tiling>
struct ForwardTiles {
  typename Tiling::Owned queries;
  typename Tiling::Streamed keys;
  typename Tiling::Streamed values;
  typename Masks<Tiling>::Shared masks;
};

/// The softmax of a thread's two rows, over the scores so far.
template <class T>
struct RunningSoftmax {
  T maxima[2] = {-INFINITY, -INFINITY};
  T sums[2] = {};  ///< Over this thread's columns only.

  /// Turns scores into weights, and brings the totals of the earlier ones to the same scale.
  template <class Scores, class Totals>
  __device__ void add(Scores& x, Totals& totals) {
    T largest[2] = {maxima[0], maxima[1]};
    x.for_each([&](int i, int j) { largest[i] = fmax(largest[i], x(i, j)); });
    T shifts[2];
    T factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      largest[i] = warp_reduce(largest[i], Larger(), quad);
      shifts[i] = shift_for(largest[i]);
      factors[i] = weight_for(maxima[i] - shifts[i]);
      maxima[i] = largest[i];
      sums[i] *= factors[i];
    }
    x.for_each([&](int i, int j) { sums[i] += x(i, j) = weight_for(x(i, j) - shifts[i]); });
    totals.for_each([&](int i, int j) { totals(i, j) *= factors[i]; });
  }

  __device__ Normalizer<T> normalizer(int i) const {
    const T sum = warp_reduce(sums[i], Plus(), quad);
    return {maxima[i], sum == 0 ? 0 : 1 / sum};
  }
};

template <class Tiling, class T = typename Tiling::T>
__global__ void __launch_bounds__(threads, 3)
    attend(const __grid_constant__ attention::Inputs<typename Tiling::Stored> in,
           const __grid_constant__ attention::Outputs<T> out, const TileJobs jobs,
           const Parts parts) {
  auto& shared = dynamic_shared<ForwardTiles<Tiling>>();
  for (int64_t index = blockIdx.x; index < jobs.count; index += gridDim.x) {
    const TileJobs::Job job = jobs.from_last(index);
    Window queries(shared.queries, member_of(in.query, job.matrix), in.queries, in.features);
    Window keys(shared.keys, member_of(in.key, job.matrix), in.keys, in.features);
    Window values(shared.values, member_of(in.value, job.matrix), in.keys, in.value_features);
    Masks<Tiling> masks(shared.masks, in, job.matrix);
    const int64_t begin = blockIdx.y * parts.keys;
    const int64_t end = std::min(begin + parts.keys, in.keys_for(job.first_row + owned));

    Fragment<T, Tiling::width> totals;
    RunningSoftmax<T> softmax;
    repeat_unless_finite<typename Tiling::Stored>([&](bool is_careful) {
      totals = {};
      softmax = {};
      // The values arrive during the first product, and the next keys during the second.
      for (int64_t key = begin; key < end; key += streamed) {
        keys.fetch(key, 0);
        queries.show(job.first_row, 0);
        keys.show(key, 0);
        if (!masks.move_to(job.first_row, key)) continue;
        values.fetch(key, job.first_column);
        auto weights = dot_rows<Tiling>(queries, job.first_row, keys, key);
        if (queries.has_rows_for_warp()) {
          masks.score(weights);
          softmax.add(weights, totals);
          masks.drop(weights);
          if (is_careful) masks.hide(weights);
        }
        values.show(key, job.first_column);
        if (key + streamed < end) keys.fetch(key + streamed, 0);
        if (queries.has_rows_for_warp())
          WeightedRows<Tiling>{weights, values.tile(), values.width()}.add_to(totals, is_careful);
      }
      return totals.is_finite();
    });

    const int64_t earlier_rows = blockIdx.y * parts.rows;
    const Normalizer<T> normalizers[] = {softmax.normalizer(0), softmax.normalizer(1)};
    Normalizer<T>* const of_member = out.normalizers_of(job.matrix) + earlier_rows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t row = job.first_row + totals.row(i);
      if (job.first_column + totals.column(0) == 0 && row < in.queries)
        of_member[row] = normalizers[i];
    }
    totals.store(member_of(out.output, job.matrix).data + earlier_rows * in.value_features,
                 in.queries, in.value_features, job,
                 [&](int i) { return normalizers[i].inverse_sum; });
  }
}

/// A Solution's arrays, or those of its parts, one after another.
template <class T>
struct Rows {
  explicit Rows(const attention::Solution& solution)
      : output(solution.output.data<T>()),
        normalizers(data_or_null<Normalizer<T>>(solution.normalizers)) {}

  T* output;
  Normalizer<T>* normalizers;
};

template <class T>
__global__ void merge_parts(Rows<T> whole, Rows<T> each, Parts parts, int64_t columns) {
  for (auto at = grid_index(); at < parts.rows * columns; at += grid_size()) {
    const int64_t row = at / columns;
    T maximum = -INFINITY;
    for (int64_t part = 0; part < parts.count; ++part)
      maximum = fmax(maximum, each.normalizers[part * parts.rows + row].maximum);
    T sum = 0;
    T total = 0;
    for (int64_t part = 0; part < parts.count; ++part) {
      const Normalizer<T> own = each.normalizers[part * parts.rows + row];
      const T weight =
          own.inverse_sum == 0 ? 0 : weight_for(own.maximum - shift_for(maximum)) / own.inverse_sum;
      sum += weight;
      total += weight * each.output[part * parts.rows * columns + at];
    }
    const T inverse_sum = sum == 0 ? 0 : 1 / sum;
    whole.output[at] = total * inverse_sum;
    if (at == row * columns) whole.normalizers[row] = {maximum, inverse_sum};
  }
}

Parts parts_for(Device device, int64_t jobs, int64_t keys, int64_t rows) {
  constexpr int64_t fewest_keys = 256;
  const int64_t wanted = std::max<int64_t>(1, int64_t{4} * multiprocessor_count(device) / jobs);
  const int64_t keys_each = std::max(fewest_keys, ceil_div(keys, wanted * owned) * owned);
  return {ceil_div(keys, keys_each), keys_each, rows};
}

}  // namespace

void forward(const attention::Solution& out, const attention::Problem& problem) {
  const Device device = out.output.device();
  dispatch<Floats>(problem.query.dtype(), [&]<class Stored>() {
    using Tiling = flash::Tiling<Stored>;
    using T = typename Tiling::T;
    const attention::Inputs<Stored> in(problem);
    const TileJobs jobs(in.members, in.queries, in.value_features, Tiling::width);
    const Parts parts =
        parts_for(device, jobs.count, in.keys_for(in.queries), in.members * in.queries);
    const auto room_for_parts = [&](const Tensor& whole) {
      if (parts.count == 1) return whole;
      return view(allocate({parts.count, whole.numel()}, whole), whole.shape(), whole.strides());
    };
    const attention::Solution each{room_for_parts(out.output), room_for_parts(out.normalizers)};
    launch<ForwardTiles<Tiling>>(device, attend<Tiling>,
                                 dim3(jobs.grid(), static_cast<unsigned>(parts.count)), threads, in,
                                 attention::Outputs<T>(problem.batch, each), jobs, parts);
    if (parts.count == 1) return;
    launch(device, merge_parts<T>, blocks_for(out.output.numel()), block_size, Rows<T>(out),
           Rows<T>(each), parts, in.value_features);
  });
}

}  // namespace spool::detail::cuda::flash
