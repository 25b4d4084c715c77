#include <algorithm>

#include <spool/core/cpu/jobs.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/ops/attention/cpu/blocks.h>

namespace spool::detail::cpu {
namespace {

using attention::Inputs;
using attention::Outputs;

/// Takes a block of queries at a time.
template <class Stored>
class BlockAttender {
 public:
  using T = Compute<Stored>;

  BlockAttender(const Inputs<Stored>& in, const Outputs<T>& out) : in_(in), out_(out) {}

  void run(std::int64_t member, std::int64_t first) {
    constexpr std::int64_t pitch = block_queries<T>;
    const std::int64_t features = in_.value_features;
    alignas(64) T maxima[pitch];
    alignas(64) T sums[pitch] = {};
    std::ranges::fill(maxima, hidden_score<T>);
    T* const totals = totals_.get();
    std::fill_n(totals, features * pitch, 0);

    tiles_.start(member, first);
    tiles_.for_each({0, in_.keys}, [&](std::int64_t /*first_key*/, const ScoreTile<T>& tile) {
      loops_for<T>().exponentiate(tile, maxima, sums, totals, features);
      multiply_weights<T>({features,
                           tile.width,
                           tile.rows,
                           tiles_.values.block(Transform::transpose),
                           {tile.data, pitch},
                           totals,
                           pitch,
                           totals,
                           pitch},
                          /*weights_are_left=*/false,
                          tile.mask == nullptr || tiles_.values.is_finite(tile.rows));
    });

    T* const rows = out_.output[member].row(first);
    transpose(rows, features, totals, pitch, features, tiles_.count);
    attention::Normalizer<T>* const normalizers = out_.normalizers_of(member) + first;
    for (std::int64_t i = 0; i < tiles_.count; ++i) {
      const T inverse_sum = sums[i] == 0 ? 0 : 1 / sums[i];
      normalizers[i] = {maxima[i], inverse_sum};
      std::for_each_n(rows + i * features, features, [=](T& x) { x *= inverse_sum; });
    }
  }

 private:
  const Inputs<Stored>& in_;
  const Outputs<T>& out_;
  ScoreTiles<Stored> tiles_{in_};
  Scratch<T> totals_{in_.value_features * block_queries<T>};
};

/// Threads take jobs as they come free, which changes no bits. A job is a whole member if there are
/// enough of those, since each thread packs the member's keys for itself.
template <class Stored, class T>
void share_out(const Inputs<Stored>& in, const Outputs<T>& out) {
  const std::int64_t threads = threads_for(cost_of(in));
  const std::int64_t blocks = ceil_div(in.queries, block_queries<T>);
  const std::int64_t parts = threads == 1 ? 1 : std::min(blocks, ceil_div(8 * threads, in.members));
  const std::int64_t jobs = in.members * parts;
  share_jobs(jobs, threads, [&](JobQueue& queue, std::int64_t /*thread*/) {
    BlockAttender<Stored> attender(in, out);
    while (const auto job = queue.take()) {
      // Causal blocks grow in cost, so the parts take turns.
      for (std::int64_t block = *job % parts; block < blocks; block += parts)
        attender.run(*job / parts, block * block_queries<T>);
    }
  });
}

}  // namespace

void attend_by_blocks(const attention::Solution& out, const attention::Problem& problem) {
  dispatch<Floats>(problem.query.dtype(), [&]<class Stored>() {
    share_out(Inputs<Stored>(problem), Outputs<Compute<Stored>>(problem.batch, out));
  });
}

}  // namespace spool::detail::cpu
