#include <spool/train/random_part.h>

#include <spool/core/check.h>
#include <spool/ops/create/create.h>
#include <spool/train/ranks.h>

namespace spool::detail {
namespace {

std::uint64_t read_number(const TensorMap& state, const std::string& name) {
  const auto found = state.find(name);
  if (found == state.end() || found->second.rank() != 0 || !is_integer(found->second.dtype())) {
    fail("'random.{}' is missing, or is not one integer", name);
  }
  return found->second.item<std::uint64_t>();
}

}  // namespace

TensorMap RandomPart::state() {
  const auto [seed, draws] = random_state();
  TensorMap state{{"seed", tensor({seed}, {})}, {"draws", tensor({draws}, {})}};
  const auto [rank, size] = membership();
  if (size == 1) return state;
  std::vector<std::uint64_t> rows;
  for (const RandomState& row : random_states_of_ranks()) {
    rows.insert(rows.end(), {row.seed, row.draws});
  }
  state["rank"] = tensor<std::int64_t>({rank}, {});
  state["ranks"] = tensor(rows, {rows.size() / 2, 2});
  return state;
}

RandomPart::RandomPart(const TensorMap& state)
    : of_writer_{.seed = read_number(state, "seed"), .draws = read_number(state, "draws")} {
  if (!state.contains("ranks")) return;
  writer_ = static_cast<std::int64_t>(read_number(state, "rank"));
  const Tensor& table = state.at("ranks");
  if (table.dtype() != DType::uint64 || table.rank() != 2 || table.size(1) != 2) {
    fail("'random.ranks' is {} {}, not uint64 [ranks, 2]", table.dtype(), table.shape());
  }
  const auto rows = table.to_vector<std::uint64_t>();
  for (std::size_t i = 0; i < rows.size(); i += 2) of_ranks_.push_back({rows[i], rows[i + 1]});
}

void RandomPart::restore() const {
  const int rank = membership().rank;
  RandomState own = of_writer_;
  if (is_other_rank(writer_)) {
    // A rank that the file does not list keeps the seed that the program has given it.
    own = rank < std::ssize(of_ranks_) ? of_ranks_[rank]
                                       : RandomState{random_state().seed, of_writer_.draws};
  }
  set_random_state(own);
  note_random_states(of_ranks_);
}

}  // namespace spool::detail
