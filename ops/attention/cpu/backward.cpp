// With P for the weights, the scores' gradient is P * (dP - mean), where dP = dO V^T and a query's
// mean is dO . O. Then dQ = dS K, dK = dS^T Q and dV = P^T dO.
#include <algorithm>
#include <functional>
#include <memory>
#include <numeric>
#include <ranges>

#include <spool/core/cpu/jobs.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/ops/attention/cpu/blocks.h>

namespace spool::detail::cpu {
namespace {

using attention::Inputs;
using attention::Outputs;
using attention::Slopes;

/// Where a job adds up the gradients of a range of keys. Each starts at the range's first key, and
/// is null if it is not wanted.
template <class T>
struct KeySums {
  KeyRange keys;
  T* key;
  T* value;
  T* bias;  ///< The member's, if all its queries share it.
};

/// See Normalizer::dominance. A query's is known once it has met all the keys.
template <class T>
struct Dominant {
  std::int64_t key = -1;
  T slope = 0;
};

template <class Stored>
class BlockDifferentiator {
 public:
  using T = Compute<Stored>;
  static constexpr std::int64_t pitch = block_queries<T>;

  BlockDifferentiator(const Inputs<Stored>& in, const Outputs<T>& solution, const Slopes<T>& slopes)
      : in_(in), solution_(solution), slopes_(slopes) {}

  /// Adds what a block of queries and a range of keys give. The ranges must come in order.
  void run(std::int64_t member, std::int64_t first, const KeySums<T>& sums,
           Dominant<T>* dominants) {
    if (sums.keys.begin >= in_.keys_for(first + pitch)) return;
    tiles_.start(member, first);
    start(member, first);
    const bool is_first = sums.keys.begin == 0;
    if (is_first) std::uninitialized_fill_n(dominants, tiles_.count, Dominant<T>{});
    const attention::Matrix<T> of_query = slopes_.query[member];
    const attention::Matrix<T> of_bias = slopes_.bias[member];
    T* const totals = of_query ? totals_.get() : nullptr;
    if (of_query) std::fill_n(totals, in_.features * pitch, 0);

    tiles_.for_each(sums.keys, [&](std::int64_t first_key, const ScoreTile<T>& tile) {
      add_tile(first_key - sums.keys.begin, tile, sums, totals);
      if (of_bias.row_stride != 0) {
        transpose(of_bias.row(first) + first_key, of_bias.row_stride, score_slopes_.get(), pitch,
                  tile.rows, tiles_.count);
      }
      for (std::int64_t i = 0; i < tiles_.count; ++i) {
        if (queries_.dominant[i] >= 0)
          dominants[i].key = first_key + static_cast<std::int64_t>(queries_.dominant[i]);
      }
    });
    for (std::int64_t i = 0; i < tiles_.count; ++i) dominants[i].slope -= queries_.total[i];

    if (!of_query) return;
    T* const rows = of_query.row(first);
    T* const found = tiles_.query_rows.get();
    transpose(found, in_.features, totals, pitch, in_.features, tiles_.count);
    const T scale = in_.scale;
    for (std::int64_t i = 0; i < tiles_.count * in_.features; ++i)
      rows[i] = found[i] * scale + (is_first ? 0 : rows[i]);
  }

 private:
  void start(std::int64_t member, std::int64_t first) {
    const std::int64_t count = tiles_.count;
    const std::int64_t features = in_.value_features;
    T* const rows = grad_rows_.get();
    pack_rows(rows, slopes_.output[member], first, count, features);
    tiles_.to_tile(grad_columns_.get(), rows, features, features);
    are_rows_finite_ = loops_.is_finite(rows, count * features) &&
                       loops_.is_finite(tiles_.query_rows.get(), count * in_.features);
    const attention::Normalizer<T>* const normalizers = solution_.normalizers_of(member) + first;
    const T* const outputs = solution_.output[member].row(first);
    queries_ = {};
    for (std::int64_t i = 0; i < count; ++i) {
      const attention::Normalizer<T> normalizer = normalizers[i];
      queries_.maximum[i] = normalizer.maximum;
      queries_.inverse_sum[i] = normalizer.inverse_sum;
      queries_.dominance[i] = normalizer.dominance();
      dot_({1,
            1,
            features,
            {rows + i * features, features},
            {outputs + i * features, features, Transform::transpose},
            &queries_.mean[i],
            1});
    }
  }

  /// The tile's keys start `offset` into those of the sums.
  void add_tile(std::int64_t offset, const ScoreTile<T>& tile, const KeySums<T>& sums, T* totals) {
    T* const slopes = score_slopes_.get();
    tiled_gemm(Gemm<T>{tile.rows,
                       tile.width,
                       in_.value_features,
                       tiles_.values.block(),
                       {grad_columns_.get(), pitch},
                       slopes,
                       pitch});
    loops_.differentiate(tile, slopes, queries_);
    for (std::int64_t j = 0; sums.bias != nullptr && j < tile.rows; ++j)
      sums.bias[offset + j] += std::reduce(slopes + j * pitch, slopes + j * pitch + tiles_.count);

    const auto add_rows = [&](T* sum, const T* weights, const T* rows, std::int64_t features) {
      if (sum == nullptr) return;
      sum += offset * features;
      multiply_weights<T>({tile.rows,
                           features,
                           tiles_.count,
                           {weights, pitch},
                           {rows, features},
                           sum,
                           features,
                           sum,
                           features},
                          /*weights_are_left=*/true, tile.mask == nullptr || are_rows_finite_);
    };
    add_rows(sums.value, tile.data, grad_rows_.get(), in_.value_features);
    add_rows(sums.key, slopes, tiles_.query_rows.get(), in_.features);
    if (totals == nullptr) return;
    multiply_weights<T>({in_.features,
                         tile.width,
                         tile.rows,
                         tiles_.keys.block(Transform::transpose),
                         {slopes, pitch},
                         totals,
                         pitch,
                         totals,
                         pitch},
                        /*weights_are_left=*/false,
                        tile.mask == nullptr || tiles_.keys.is_finite(tile.rows));
  }

  const Inputs<Stored>& in_;
  const Outputs<T>& solution_;
  const Slopes<T>& slopes_;
  const AttentionLoops<T>& loops_ = loops_for<T>();
  GemmMethod<T> dot_ = std::get<ThinGemms<T>>(thin_gemms()).by_dots;
  ScoreTiles<Stored> tiles_{in_};
  Scratch<T> grad_rows_{pitch * in_.value_features};
  Scratch<T> grad_columns_{in_.value_features * pitch};
  Scratch<T> score_slopes_{block_keys * pitch};
  Scratch<T> totals_{in_.features * pitch};
  QuerySlopes<T> queries_ = {};
  bool are_rows_finite_ = true;
};

/// The gradients that all the queries of a group add to. The group's first part adds to those
/// themselves. Each other part has sums of its own, for at most chunk_keys keys at a time.
template <class Stored>
class GroupSums {
 public:
  using T = Compute<Stored>;

  GroupSums(const Inputs<Stored>& in, const Slopes<T>& slopes, std::int64_t parts)
      : in_(in), slopes_(slopes), parts_(parts) {
    if (parts > 1) memory_ = allocate({groups_ * (parts - 1) * size_}, dtype_of<T>, Device::cpu());
  }

  KeySums<T> of(std::int64_t member, std::int64_t part, KeyRange keys) const {
    KeySums<T> sums{keys, nullptr, nullptr, nullptr};
    const auto place = [&](const attention::Matrices<T>& whole, std::int64_t width,
                           std::int64_t columns_before) {
      if (part == 0) return whole[member].data + keys.begin * width;
      const std::int64_t copy = member / in_.sharing * (parts_ - 1) + part - 1;
      return data_or_null<T>(memory_) + copy * size_ + columns_before * most_keys_;
    };
    if (slopes_.key.first) sums.key = place(slopes_.key, in_.features, 0);
    if (slopes_.value.first) sums.value = place(slopes_.value, in_.value_features, in_.features);
    if (sums_bias_) sums.bias = place(slopes_.bias, 1, features_ + member % in_.sharing);
    return sums;
  }

  void clear(std::int64_t group, std::int64_t part, KeyRange keys) const {
    for_each_array(group, [&](std::int64_t member, auto array, std::int64_t width) {
      std::fill_n(of(member, part, keys).*array, keys.size() * width, 0);
    });
  }

  /// Adds the other parts to the first, in order.
  void merge(KeyRange keys) const {
    if (parts_ == 1) return;
    constexpr std::int64_t keys_at_once = 8;
    const std::int64_t pieces = ceil_div(keys.size(), keys_at_once);
    parallel_for_each(groups_ * pieces, parts_ * keys_at_once * features_, [&](std::int64_t i) {
      const std::int64_t first = i % pieces * keys_at_once;
      const std::int64_t count = std::min(keys_at_once, keys.size() - first);
      for_each_array(i / pieces, [&](std::int64_t member, auto array, std::int64_t width) {
        T* const to = of(member, 0, keys).*array + first * width;
        for (std::int64_t part = 1; part < parts_; ++part) {
          const T* const from = of(member, part, keys).*array + first * width;
          std::transform(to, to + count * width, from, to, std::plus());
        }
      });
    });
  }

 private:
  /// Calls `visit(member, a member of KeySums, its numbers for each key)` on those of a group.
  template <class Visit>
  void for_each_array(std::int64_t group, const Visit& visit) const {
    const std::int64_t first = group * in_.sharing;
    if (slopes_.key.first) visit(first, &KeySums<T>::key, in_.features);
    if (slopes_.value.first) visit(first, &KeySums<T>::value, in_.value_features);
    for (std::int64_t i = 0; sums_bias_ && i < in_.sharing; ++i)
      visit(first + i, &KeySums<T>::bias, 1);
  }

  const Inputs<Stored>& in_;
  const Slopes<T>& slopes_;
  std::int64_t parts_;
  std::int64_t groups_ = in_.members / in_.sharing;
  bool sums_bias_ = slopes_.bias.first && slopes_.bias.first.row_stride == 0;
  std::int64_t features_ = in_.features + in_.value_features;
  std::int64_t most_keys_ = std::min(in_.keys, chunk_keys);
  std::int64_t size_ = most_keys_ * (features_ + (sums_bias_ ? in_.sharing : 0));
  Tensor memory_;
};

/// Adds the terms of the dominant weights. A part of a group takes those at every `parts`-th key.
template <class Stored, class T>
void add_dominants(const Inputs<Stored>& in, const Slopes<T>& slopes, const Dominant<T>* dominants,
                   std::int64_t parts) {
  const std::int64_t rows = in.sharing * in.queries;
  const auto add_part = [&](std::int64_t job, Scratch<T>& room) {
    const std::int64_t first = job / parts * rows;
    for (std::int64_t row = first; row < first + rows; ++row) {
      const Dominant<T> dominant = dominants[row];
      if (dominant.key < 0 || dominant.key % parts != job % parts) continue;
      const std::int64_t member = row / in.queries;
      const std::int64_t query = row % in.queries;
      const auto add_row = [&](T* to, attention::Matrix<const Stored> from, std::int64_t i) {
        T* const terms = room.get();
        pack_rows(terms, from, i, 1, in.features);
        for (std::int64_t e = 0; e < in.features; ++e)
          to[e] += dominant.slope * in.scale * terms[e];
      };
      if (slopes.bias.first) slopes.bias[member].row(query)[dominant.key] += dominant.slope;
      if (slopes.key.first) add_row(slopes.key[member].row(dominant.key), in.query[member], query);
      if (slopes.query.first)
        add_row(slopes.query[member].row(query), in.key[member], dominant.key);
    }
  };
  parallel_for(in.members / in.sharing * parts, rows * in.features / parts,
               [&](std::int64_t begin, std::int64_t end) {
                 Scratch<T> room(in.features);
                 for (std::int64_t job = begin; job < end; ++job) add_part(job, room);
               });
}

/// Into how many parts to cut each of `groups` groups of `tasks` blocks, for the earliest finish.
std::int64_t parts_for(std::int64_t groups, std::int64_t tasks, std::int64_t threads) {
  // Clearing and merging a part's sums takes less than half as long as one block.
  const auto time = [&](std::int64_t parts) {
    return ceil_div(groups * parts, threads) * (2 * ceil_div(tasks, parts) + (parts > 1 ? 1 : 0));
  };
  const std::int64_t most = groups >= 4 * threads ? 1 : ceil_div(4 * threads, groups);
  return std::ranges::min(std::views::iota(std::int64_t{1}, std::min(most, tasks) + 1), {}, time);
}

/// A job is one part of a group of members that share their keys. If groups are cut, the threads go
/// through the keys together, a chunk at a time, so that their sums do not grow with the keys.
template <class Stored, class T>
void share_out(const Inputs<Stored>& in, const Outputs<T>& solution, const Slopes<T>& slopes) {
  const std::int64_t threads = threads_for(2 * cost_of(in));
  const std::int64_t groups = in.members / in.sharing;
  const std::int64_t blocks = ceil_div(in.queries, block_queries<T>);
  const std::int64_t tasks = in.sharing * blocks;
  const std::int64_t parts = parts_for(groups, tasks, threads);
  const std::int64_t jobs = groups * parts;
  const GroupSums<Stored> sums(in, slopes, parts);
  const Tensor memory = allocate({in.members * in.queries * std::int64_t{sizeof(Dominant<T>)}},
                                 DType::uint8, Device::cpu());
  auto* const dominants = data_or_null<Dominant<T>>(memory);

  const std::int64_t step = parts == 1 ? in.keys : chunk_keys;
  for (KeyRange keys{0, 0}; keys.end < in.keys;) {
    keys = {keys.end, std::min(keys.end + step, in.keys)};
    share_jobs(jobs, threads, [&](JobQueue& queue, std::int64_t /*thread*/) {
      BlockDifferentiator<Stored> differentiator(in, solution, slopes);
      while (const auto job = queue.take()) {
        sums.clear(*job / parts, *job % parts, keys);
        for (std::int64_t task = *job % parts; task < tasks; task += parts) {
          const std::int64_t member = *job / parts * in.sharing + task / blocks;
          const std::int64_t first = task % blocks * block_queries<T>;
          differentiator.run(member, first, sums.of(member, *job % parts, keys),
                             dominants + member * in.queries + first);
        }
      }
    });
    sums.merge(keys);
  }
  add_dominants(in, slopes, dominants, parts);
}

}  // namespace

void attend_backward(const attention::Gradients& out, const Tensor& output_grad,
                     const attention::Solution& solution, const attention::Problem& problem) {
  dispatch<Floats>(problem.query.dtype(), [&]<class Stored>() {
    using T = Compute<Stored>;
    share_out(Inputs<Stored>(problem), Outputs<T>(problem.batch, solution),
              Slopes<T>(problem.batch, output_grad, out));
  });
}

}  // namespace spool::detail::cpu
