// Attention for a few queries, as in decoding with a cache. The scores have a row for each query,
// so the vectors are full however few those are, and the cache is read where it lies. Queries of
// different heads that share their keys go through them together. If that leaves threads idle, the
// keys are split among them, as in Flash-Decoding (Dao et al., 2023).
#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <numeric>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/ops/attention/cpu/blocks.h>

namespace spool::detail::cpu {
namespace {

using attention::Inputs;
using attention::Normalizer;
using attention::Outputs;
using std::int64_t;

/// The most queries that go through the keys together.
constexpr int64_t most_rows = 32;

/// Some queries of one group. They are numbered through all the members.
struct Queries {
  int64_t first;
  int64_t count;
};

/// Attention over some of the keys, with a row for each query.
template <class T>
struct Partial {
  T* output;
  Normalizer<T>* normalizers;
};

/// Turns a row of attention over some keys into that over those and some others.
template <class T>
void merge_row(T* row, Normalizer<T>& normalizer, const T* other_row, Normalizer<T> other,
               int64_t features) {
  if (other.inverse_sum == 0) return;
  const T maximum = std::max(normalizer.maximum, other.maximum);
  const auto sum_of = [&](Normalizer<T> n) {
    return n.inverse_sum == 0 ? 0 : std::exp(n.maximum - maximum) / n.inverse_sum;
  };
  const T own_sum = sum_of(normalizer);
  const T other_sum = sum_of(other);
  normalizer = {maximum, 1 / (own_sum + other_sum)};
  const T own_share = own_sum * normalizer.inverse_sum;
  const T other_share = other_sum * normalizer.inverse_sum;
  for (int64_t i = 0; i < features; ++i) row[i] = row[i] * own_share + other_row[i] * other_share;
}

template <class Stored>
class RowAttender {
 public:
  using T = Compute<Stored>;

  RowAttender(const Inputs<Stored>& in, int64_t rows, PairScorer score_pairs)
      : in_(in), most_rows_(rows), score_pairs_(score_pairs) {}

  /// The result lasts until the next call.
  Partial<T> run(Queries queries, KeyRange keys) {
    start(queries);
    keys.end = std::min(keys.end, in_.keys_for(last_query_ + 1));
    const Partial<T> whole = partial(0);
    const Partial<T> next = partial(1);
    const auto chunk_at = [&](int64_t first) {
      return KeyRange{first, std::clamp(keys.end, first, first + chunk_keys)};
    };
    attend(whole, chunk_at(keys.begin));
    const int64_t features = in_.value_features;
    for (int64_t first = keys.begin + chunk_keys; first < keys.end; first += chunk_keys) {
      attend(next, chunk_at(first));
      for (int64_t i = 0; i < count(); ++i) {
        merge_row(whole.output + i * features, whole.normalizers[i], next.output + i * features,
                  next.normalizers[i], features);
      }
    }
    return whole;
  }

 private:
  struct Row {
    int64_t member;
    int64_t query;
    Masks<Stored> masks;
  };

  int64_t count() const { return std::ssize(rows_); }
  Partial<T> partial(int64_t i) {
    return {outputs_.get() + i * most_rows_ * in_.value_features, normalizers_[i]};
  }

  void start(Queries queries) {
    rows_.clear();
    rows_.reserve(most_rows_);
    first_query_ = in_.queries;
    last_query_ = 0;
    key_ = in_.key[queries.first / in_.queries];
    value_ = in_.value[queries.first / in_.queries];
    while (count() < queries.count) {
      const int64_t member = (queries.first + count()) / in_.queries;
      const int64_t first = (queries.first + count()) % in_.queries;
      const int64_t end = std::min(in_.queries, first + queries.count - count());
      const int64_t offset = count() * in_.features;
      if (score_pairs_ != nullptr) {
        pack_rows(reinterpret_cast<Stored*>(queries_.get()) + offset, in_.query[member], first,
                  end - first, in_.features);
      } else {
        pack_queries(queries_.get() + offset, in_, member, first, end - first);
      }
      const Masks<Stored> masks(in_, member);
      for (int64_t query = first; query < end; ++query) rows_.push_back({member, query, masks});
      first_query_ = std::min(first_query_, first);
      last_query_ = std::max(last_query_, end - 1);
    }
  }

  /// For at most chunk_keys keys.
  void attend(const Partial<T>& out, KeyRange keys) {
    const auto for_each_block = [&](const auto& visit) {
      for (int64_t first = keys.begin; first < keys.end; first += block_keys) {
        const int64_t offset = first - keys.begin;
        visit(KeyRange{first, std::min(first + block_keys, keys.end)}, scores_.get() + offset,
              coverages_[offset / block_keys]);
      }
    };
    const int64_t features = in_.value_features;
    for_each_block([&](KeyRange block, T* scores, Coverage& coverage) {
      coverage = read_masks(block);
      if (!coverage.has_visible) {
        for (int64_t i = 0; i < count(); ++i)
          std::fill_n(scores + i * pitch_, block.size(), hidden_score<T>);
        return;
      }
      score(block, scores, coverage.has_nonzero ? mask_.get() : nullptr);
    });

    for (int64_t i = 0; i < count(); ++i) {
      T* const weights = scores_.get() + i * pitch_;
      out.normalizers[i] = loops_.exponentiate_row(weights, keys.size());
      if (!in_.drops) continue;
      const T* const factors =
          draw_factors(in_, rows_[i].member, rows_[i].query, 1, keys, factors_.get()).data;
      for (int64_t j = 0; j < keys.size(); ++j) weights[j] *= factors[j];
    }

    std::fill_n(out.output, count() * features, 0);
    for_each_block([&](KeyRange block, const T* weights, Coverage coverage) {
      if (!coverage.has_visible) return;
      const GemmInput<T> values = widened(value_, block, features, Transform::none);
      multiply_weights<T>({count(),
                           features,
                           block.size(),
                           {weights, pitch_},
                           values,
                           out.output,
                           features,
                           out.output,
                           features},
                          /*weights_are_left=*/true,
                          !coverage.has_nonzero || is_finite(values, block.size()));
    });
    for (int64_t i = 0; i < count(); ++i) {
      std::for_each_n(out.output + i * features, features,
                      [factor = out.normalizers[i].inverse_sum](T& x) { x *= factor; });
    }
  }

  void score(KeyRange block, T* scores, const T* mask) {
    // One or two queries read without a pause, which the processor's prefetcher can follow.
    Upcoming upcoming;
    if (count() > 2) {
      upcoming = {ByteRows(key_.row(block.end), in_.features, key_.row_stride),
                  ByteRows(value_.row(block.begin), in_.value_features, value_.row_stride)};
    }
    const auto product = [&](int64_t width, GemmInput<T> keys) {
      return Gemm<T>{count(), block.size(), width,     {queries_.get(), width}, keys, scores,
                     pitch_,  mask,         block_keys};
    };
    if constexpr (std::same_as<Stored, BFloat16>) {
      if (score_pairs_ != nullptr) {
        const GemmInput<T> pairs{reinterpret_cast<const T*>(key_.row(block.begin)),
                                 key_.row_stride / 2, Transform::transpose};
        return score_pairs_(product(in_.features / 2, pairs), in_.scale, upcoming);
      }
    }
    loops_.score_rows(
        product(in_.features, widened(key_, block, in_.features, Transform::transpose)), upcoming);
  }

  /// Writes the mask of a block, causality included, unless it hides nothing and adds nothing.
  Coverage read_masks(KeyRange block) {
    const bool has_future = block.end > in_.keys_for(first_query_ + 1);
    if (!has_future && !rows_[0].masks.exist()) return {.has_visible = true};
    Coverage coverage{.has_nonzero = has_future};
    T* mask = mask_.get();
    for (const Row& row : rows_) {
      const int64_t seen =
          std::clamp(in_.keys_for(row.query + 1), block.begin, block.end) - block.begin;
      row.masks.join(mask, row.query, block.begin, seen, coverage);
      std::fill(mask + seen, mask + block.size(), hidden_score<T>);
      mask += block_keys;
    }
    return coverage;
  }

  /// A block of the keys or the values, in the compute dtype.
  GemmInput<T> widened(attention::Matrix<const Stored> from, KeyRange block, int64_t width,
                       Transform transform) {
    if constexpr (std::same_as<T, Stored>) {
      return {from.row(block.begin), from.row_stride, transform};
    } else {
      pack_rows(block_.get(), from, block.begin, block.size(), width);
      return {block_.get(), width, transform};
    }
  }

  bool is_finite(GemmInput<T> values, int64_t count) const {
    const int64_t features = in_.value_features;
    if (values.pitch == features) return loops_.is_finite(values.data, count * features);
    for (int64_t i = 0; i < count; ++i) {
      if (!loops_.is_finite(values.data + i * values.pitch, features)) return false;
    }
    return true;
  }

  const Inputs<Stored>& in_;
  const AttentionLoops<T>& loops_ = loops_for<T>();
  int64_t most_rows_;
  PairScorer score_pairs_;
  std::vector<Row> rows_;
  attention::Matrix<const Stored> key_{};
  attention::Matrix<const Stored> value_{};
  int64_t first_query_ = 0;
  int64_t last_query_ = 0;
  /// The extra cache line keeps the rows out of each other's cache sets.
  int64_t pitch_ = (ceil_div(std::min(in_.keys, chunk_keys), 16) + 1) * 16;
  Scratch<T> queries_{most_rows_ * in_.features};
  Scratch<T> scores_{most_rows_ * pitch_};
  Scratch<T> mask_{most_rows_ * block_keys};
  Scratch<T> factors_{factor_room(pitch_)};
  Scratch<T> block_{block_keys * std::max(in_.features, in_.value_features)};
  Scratch<T> outputs_{2 * most_rows_ * in_.value_features};
  Normalizer<T> normalizers_[2][most_rows] = {};
  Coverage coverages_[chunk_keys / block_keys];
};

/// A job is one part of the keys, for one batch of a group's queries.
template <class Stored, class T>
void share_out(const Inputs<Stored>& in, const Outputs<T>& out, PairScorer score_pairs) {
  const int64_t group_rows = in.sharing * in.queries;
  const int64_t per_group = ceil_div(group_rows, most_rows);
  const int64_t rows = ceil_div(group_rows, per_group);
  const int64_t batches = in.members / in.sharing * per_group;
  const auto queries_of = [&](int64_t batch) {
    const int64_t first = batch % per_group * rows;
    return Queries{batch / per_group * group_rows + first, std::min(rows, group_rows - first)};
  };
  const int64_t features = in.value_features;
  const auto result_of = [&](int64_t row) {
    const int64_t member = row / in.queries;
    return Partial<T>{out.output[member].row(row % in.queries),
                      out.normalizers_of(member) + row % in.queries};
  };

  const int64_t threads = threads_for(cost_of(in));
  const int64_t keys = in.keys_for(in.queries);
  const int64_t blocks = ceil_div(keys, block_keys);
  const int64_t parts =
      batches >= 4 * threads ? 1 : std::min(blocks, threads / std::gcd(batches, threads));
  // The first part's results go straight to the output.
  const int64_t kept = (parts - 1) * in.members * in.queries;
  const Tensor memory = allocate({kept * (features + 2)}, dtype_of<T>, Device::cpu());
  const auto place_of = [&](int64_t row, int64_t part) {
    if (part == 0) return result_of(row);
    T* const place = data_or_null<T>(memory) + (row * (parts - 1) + part - 1) * (features + 2);
    return Partial<T>{place, reinterpret_cast<Normalizer<T>*>(place + features)};
  };

  const int64_t jobs = batches * parts;
  parallel_for(jobs, ceil_div(cost_of(in), jobs), [&](int64_t begin, int64_t end) {
    RowAttender<Stored> attender(in, rows, score_pairs);
    for (int64_t job = begin; job < end; ++job) {
      const Queries queries = queries_of(job / parts);
      const int64_t part = job % parts;
      const Partial<T> found = attender.run(
          queries, {blocks * part / parts * block_keys, blocks * (part + 1) / parts * block_keys});
      for (int64_t i = 0; i < queries.count; ++i) {
        const Partial<T> place = place_of(queries.first + i, part);
        std::copy_n(found.output + i * features, features, place.output);
        *place.normalizers = found.normalizers[i];
      }
    }
  });
  if (parts == 1) return;
  parallel_for_each(in.members * in.queries, parts * features, [&](int64_t row) {
    const Partial<T> whole = result_of(row);
    for (int64_t part = 1; part < parts; ++part) {
      const Partial<T> other = place_of(row, part);
      merge_row(whole.output, *whole.normalizers, other.output, *other.normalizers, features);
    }
  });
}

/// Null unless the keys can be read in place as whole vectors of bfloat16 pairs.
PairScorer pair_scorer_for(const attention::Problem& problem) {
  const Tensor& key = problem.key;
  const bool has_pairs = key.dtype() == DType::bfloat16 && key.size(-1) % 32 == 0 &&
                         key.strides()[key.rank() - 2] % 2 == 0;
  return has_pairs ? pair_scorer() : nullptr;
}

}  // namespace

bool prefers_rows(const attention::Problem& problem) {
  // A backward pass must make the very same scores again, and makes them by blocks.
  const int64_t queries = problem.query.size(-2);
  if (problem.is_recorded || queries > most_rows) return false;
  if (pair_scorer_for(problem) != nullptr) return true;
  const int64_t lanes = compute_dtype(problem.query.dtype()) == DType::float64
                            ? loops_for<double>().lanes
                            : loops_for<float>().lanes;
  // A row pays about a vector of products for each score, to sum across the lanes. A block pays for
  // its empty lanes, and an eighth more if it is a single vector wide.
  const int64_t products = problem.query.size(-1) + problem.value.size(-1);
  const int64_t eighths = queries <= lanes ? 9 * lanes : 8 * ceil_div(queries, lanes) * lanes;
  return 8 * queries * (products + lanes) <= eighths * products;
}

void attend_by_rows(const attention::Solution& out, const attention::Problem& problem) {
  dispatch<Floats>(problem.query.dtype(), [&]<class Stored>() {
    share_out(Inputs<Stored>(problem), Outputs<Compute<Stored>>(problem.batch, out),
              pair_scorer_for(problem));
  });
}

}  // namespace spool::detail::cpu
