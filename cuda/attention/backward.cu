// One kernel owns queries and the other keys, and each makes the weights again.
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

/// What the gradients of a query's scores need.
template <class T>
struct alignas(16) QuerySlope {
  static constexpr int fields = 4;

  Normalizer<T> normalizer;  ///< With the shift in place of the maximum.
  T mean;                    ///< Of the weights' gradients under the weights, which is dO . O.
  T dominant;                ///< The gradient of the dominant score; see Normalizer::dominance.

  __device__ T weight(T score) const {
    return weight_for(score - normalizer.maximum) * normalizer.inverse_sum;
  }
  __device__ bool is_dominant(T weight) const { return weight > normalizer.dominance(); }
};

template <class Stored, class T = Compute<Stored>>
struct Pass {
  attention::Inputs<Stored> in;
  attention::Outputs<T> solution;
  attention::Slopes<T> slopes;
  attention::Matrices<const Stored> output_grad;
  QuerySlope<T>* of_queries;  ///< [members, queries]
};

template <class Tiling, bool is_mirrored>
struct BackwardTiles {
  typename Tiling::Owned own[2];
  typename Tiling::Streamed passing[2];
  Tile<typename Tiling::T, streamed, QuerySlope<float>::fields> of_queries;
  typename Masks<Tiling, is_mirrored>::Shared masks;
};

/// All but `dominant`. The whole warp must call it.
template <class Stored, class T>
__device__ QuerySlope<T> slope_of(const Pass<Stored, T>& pass, int64_t member, int64_t row) {
  QuerySlope<T> slope{};
  if (row < pass.in.queries) {
    slope.normalizer = pass.solution.normalizers_of(member)[row];
    slope.normalizer.maximum = shift_for(slope.normalizer.maximum);
    const Stored* const grad = member_of(pass.output_grad, member).row(row);
    const T* const output = member_of(pass.solution.output, member).row(row);
#pragma unroll 8
    for (int64_t e = lane() % quad; e < pass.in.value_features; e += quad)
      slope.mean += static_cast<T>(grad[e]) * output[e];
  }
  slope.mean = warp_reduce(slope.mean, Plus(), quad);
  return slope;
}

/// Also fills `of_queries`, so it runs even if the queries need no gradient.
template <class Tiling, class T = typename Tiling::T>
__global__ void __launch_bounds__(threads, 2)
    differentiate_queries(const __grid_constant__ Pass<typename Tiling::Stored> pass,
                          const TileJobs jobs) {
  auto& shared = dynamic_shared<BackwardTiles<Tiling, false>>();
  const auto& in = pass.in;
  const bool is_wanted = static_cast<bool>(pass.slopes.query.first);
  for (int64_t index = blockIdx.x; index < jobs.count; index += gridDim.x) {
    const TileJobs::Job job = jobs.from_last(index);
    Window queries(shared.own[0], member_of(in.query, job.matrix), in.queries, in.features);
    Window grads(shared.own[1], member_of(pass.output_grad, job.matrix), in.queries,
                 in.value_features);
    Window keys(shared.passing[0], member_of(in.key, job.matrix), in.keys, in.features);
    Window values(shared.passing[1], member_of(in.value, job.matrix), in.keys, in.value_features);
    Masks<Tiling> masks(shared.masks, in, job.matrix);

    Fragment<T, Tiling::width> totals;
    QuerySlope<T> own[] = {slope_of(pass, job.matrix, job.first_row + totals.row(0)),
                           slope_of(pass, job.matrix, job.first_row + totals.row(1))};
    const bool has_dominant = own[0].is_dominant(1) || own[1].is_dominant(1);
    const bool needs_keys = is_wanted || __syncthreads_or(has_dominant) != 0;
    const int64_t end = needs_keys ? in.keys_for(job.first_row + owned) : 0;
    int64_t dominant_keys[] = {-1, -1};
    repeat_unless_finite<typename Tiling::Stored>([&](bool is_careful) {
      totals = {};
      own[0].dominant = own[1].dominant = 0;
      for (int64_t key = 0; key < end; key += streamed) {
        values.fetch(key, 0);
        queries.fetch(job.first_row, 0);
        grads.show(job.first_row, 0);
        queries.show(job.first_row, 0);
        values.show(key, 0);
        if (!masks.move_to(job.first_row, key)) continue;
        keys.fetch(key, 0);
        auto slopes = dot_rows<Tiling>(grads, job.first_row, values, key);
        keys.show(key, 0);
        if (key + streamed < end) values.fetch(key + streamed, 0);
        auto weights = dot_rows<Tiling>(queries, job.first_row, keys, key);
        keys.show(key, job.first_column);
        if (!queries.has_rows_for_warp()) continue;

        masks.score(weights);
        masks.drop(slopes);
        slopes.for_each([&](int i, int j) {
          weights(i, j) = own[i].weight(weights(i, j));
          slopes(i, j) = weights(i, j) * (slopes(i, j) - own[i].mean);
        });
        masks.hide(slopes);
        // A dominant key is left out until the others' sum is known.
        if (has_dominant) {
          slopes.for_each([&](int i, int j) {
            if (own[i].is_dominant(weights(i, j))) {
              dominant_keys[i] = key + slopes.column(j);
              slopes(i, j) = 0;
            }
            own[i].dominant -= slopes(i, j);
          });
        }
        if (is_wanted)
          WeightedRows<Tiling>{slopes, keys.tile(), keys.width()}.add_to(totals, is_careful);
      }
      return totals.is_finite();
    });

#pragma unroll
    for (int i = 0; i < 2; ++i) {
      own[i].dominant = warp_reduce(own[i].dominant, Plus(), quad);
      dominant_keys[i] =
          warp_reduce(dominant_keys[i], [](int64_t a, int64_t b) { return a > b ? a : b; }, quad);
      const int64_t row = job.first_row + totals.row(i);
      if (job.first_column + totals.column(0) == 0 && row < in.queries)
        pass.of_queries[job.matrix * in.queries + row] = own[i];
    }
    if (!is_wanted) continue;
    if (has_dominant) {
      const auto all_keys = member_of(in.key, job.matrix);
      totals.for_each([&](int i, int j) {
        const int64_t column = job.first_column + totals.column(j);
        if (dominant_keys[i] >= 0 && column < in.features)
          totals(i, j) += own[i].dominant * static_cast<T>(all_keys.row(dominant_keys[i])[column]);
      });
    }
    totals.store(member_of(pass.slopes.query, job.matrix).data, in.queries, in.features, job,
                 [&](int /*i*/) { return in.scale; });
  }
}

/// One member's gradient of the bias, at a block's keys.
template <class T>
class BiasSlopes {
 public:
  __device__ BiasSlopes(Matrix<T> to, int64_t queries, int64_t first_key, int64_t keys)
      : to_(to), queries_(queries), first_key_(first_key), keys_(keys) {}

  template <class Scores>
  __device__ void add(const Scores& slopes, int64_t first_query) {
    if (!to_) return;
    slopes.for_each([&](int i, int j) {
      sums_[i] += slopes(i, j);
      const int64_t query = first_query + slopes.column(j);
      if (to_.row_stride != 0 && query < queries_) write(query, i, slopes(i, j));
    });
  }

  /// The whole warp must call it.
  __device__ void finish() const {
    if (!to_ || to_.row_stride != 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const T sum = warp_reduce(sums_[i], Plus(), quad);
      if (lane() % quad == 0) write(0, i, sum);
    }
  }

 private:
  __device__ void write(int64_t query, int i, T slope) const {
    const int64_t key = first_key_ + Fragment<T, 8>::row(i);
    if (key < keys_) to_.row(query)[key] = slope;
  }

  Matrix<T> to_;
  int64_t queries_;
  int64_t first_key_;
  int64_t keys_;
  T sums_[2] = {};
};

/// Its matrices are the groups of members that share their keys.
template <class Tiling, class T = typename Tiling::T>
__global__ void __launch_bounds__(threads, 2)
    differentiate_keys(const __grid_constant__ Pass<typename Tiling::Stored> pass,
                       const TileJobs jobs) {
  auto& shared = dynamic_shared<BackwardTiles<Tiling, true>>();
  const auto& in = pass.in;
  constexpr int fields = QuerySlope<T>::fields;
  for (int64_t index = blockIdx.x; index < jobs.count; index += gridDim.x) {
    const TileJobs::Job job = jobs[index];
    const int64_t first_member = job.matrix * in.sharing;
    const int64_t begin = job.first_row > in.lead ? job.first_row - in.lead : 0;
    Window keys(shared.own[0], member_of(in.key, first_member), in.keys, in.features);
    Window values(shared.own[1], member_of(in.value, first_member), in.keys, in.value_features);
    Fragment<T, Tiling::width> of_keys;
    Fragment<T, Tiling::width> of_values;

    const auto add_member = [&](int64_t member, bool is_careful) {
      Window queries(shared.passing[0], member_of(in.query, member), in.queries, in.features);
      Window grads(shared.passing[1], member_of(pass.output_grad, member), in.queries,
                   in.value_features);
      const auto* const first_slope =
          reinterpret_cast<const T*>(pass.of_queries + member * in.queries);
      Window of_queries(shared.of_queries, Matrix<const T>{first_slope, fields, 1}, in.queries,
                        fields);
      Masks<Tiling, true> masks(shared.masks, in, member);
      BiasSlopes<T> of_bias(
          job.first_column == 0 ? member_of(pass.slopes.bias, member) : Matrix<T>{}, in.queries,
          job.first_row, in.keys);
      for (int64_t query = begin; query < in.queries; query += streamed) {
        queries.fetch(query, 0);
        values.fetch(job.first_row, 0);
        keys.show(job.first_row, 0);
        values.show(job.first_row, 0);
        queries.show(query, 0);
        if (!masks.move_to(query, job.first_row)) continue;
        grads.fetch(query, 0);
        of_queries.fetch(query, 0);
        auto weights = dot_rows<Tiling, true>(keys, job.first_row, queries, query);
        auto slopes = dot_rows<Tiling, true>(values, job.first_row, grads, query);
        of_queries.show(query, 0);
        queries.show(query, job.first_column);
        grads.show(query, job.first_column);

        if (keys.has_rows_for_warp()) {
          masks.score(weights);
          masks.drop(slopes);
          slopes.for_each([&](int i, int j) {
            const auto own =
                *reinterpret_cast<const QuerySlope<T>*>(of_queries.tile().at[slopes.column(j)]);
            const T weight = weights(i, j) = own.weight(weights(i, j));
            slopes(i, j) =
                own.is_dominant(weight) ? own.dominant : weight * (slopes(i, j) - own.mean);
          });
          masks.drop(weights);
          masks.hide(weights);
          masks.hide(slopes);
          of_bias.add(slopes, query);
          WeightedRows<Tiling>{slopes, queries.tile(), queries.width()}.add_to(of_keys, is_careful);
        }
        if (query + streamed < in.queries) queries.fetch(query + streamed, 0);
        if (keys.has_rows_for_warp())
          WeightedRows<Tiling>{weights, grads.tile(), grads.width()}.add_to(of_values, is_careful);
      }
      of_bias.finish();
    };
    repeat_unless_finite<typename Tiling::Stored>([&](bool is_careful) {
      of_keys = {};
      of_values = {};
      for (int64_t i = 0; i < in.sharing; ++i) add_member(first_member + i, is_careful);
      return of_keys.is_finite() && of_values.is_finite();
    });

    if (pass.slopes.key.first) {
      of_keys.store(member_of(pass.slopes.key, first_member).data, in.keys, in.features, job,
                    [&](int /*i*/) { return in.scale; });
    }
    if (pass.slopes.value.first) {
      of_values.store(member_of(pass.slopes.value, first_member).data, in.keys, in.value_features,
                      job, [](int /*i*/) { return T(1); });
    }
  }
}

}  // namespace

void backward(const attention::Gradients& out, const Tensor& output_grad,
              const attention::Solution& solution, const attention::Problem& problem) {
  const Device device = output_grad.device();
  // It was widened from this dtype, so nothing is lost.
  const DType dtype = problem.query.dtype();
  const Tensor grad = output_grad.dtype() == dtype ? output_grad : packed(output_grad, dtype);
  dispatch<Floats>(problem.query.dtype(), [&]<class Stored>() {
    using Tiling = flash::Tiling<Stored>;
    using T = typename Tiling::T;
    const attention::Inputs<Stored> in(problem);
    const Tensor of_queries =
        allocate({in.members, in.queries, QuerySlope<T>::fields}, output_grad);
    const Pass<Stored> pass{in, attention::Outputs<T>(problem.batch, solution),
                            attention::Slopes<T>(problem.batch, output_grad, out),
                            problem.batch.of<const Stored>(grad),
                            data_or_null<QuerySlope<T>>(of_queries)};

    const TileJobs by_queries(in.members, in.queries, out.query.defined() ? in.features : 1,
                              Tiling::width);
    launch<BackwardTiles<Tiling, false>>(device, differentiate_queries<Tiling>, by_queries.grid(),
                                         threads, pass, by_queries);
    if (!out.key.defined() && !out.value.defined() && !out.bias.defined()) return;
    const TileJobs by_keys(in.members / in.sharing, in.keys,
                           std::max(in.features, in.value_features), Tiling::width);
    launch<BackwardTiles<Tiling, true>>(device, differentiate_keys<Tiling>, by_keys.grid(), threads,
                                        pass, by_keys);
  });
}

}  // namespace spool::detail::cuda::flash
