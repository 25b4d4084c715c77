#include <spool/train/ranks.h>

#include <mutex>
#include <utility>

#include <spool/core/backend.h>
#include <spool/core/fork.h>
#include <spool/core/random_state.h>

namespace spool::detail {
namespace {

struct Job {
  Membership membership;
  std::vector<RandomState> random_states = {};
  std::uint64_t random_resets = 0;  ///< When the states were noted.
  ShardNote shard = {};
};

constinit ForkSafeMutex job_mutex;

/// It is never destroyed, so that a static destructor can still save a checkpoint.
Job& job() { return immortal<Job>(); }

}  // namespace

Membership membership() {
  const std::lock_guard lock(job_mutex);
  return job().membership;
}

void set_membership(Membership membership) {
  const std::lock_guard lock(job_mutex);
  job() = {membership};
}

bool is_other_rank(std::int64_t writer) {
  const auto [rank, size] = membership();
  return size > 1 && writer != rank;
}

void note_random_states(std::vector<RandomState> states) {
  const std::lock_guard lock(job_mutex);
  job().random_states = std::move(states);
  job().random_resets = random_resets();
}

std::vector<RandomState> random_states_of_ranks() {
  const RandomState now = random_state();
  const std::lock_guard lock(job_mutex);
  std::vector<RandomState> states = job().random_states;
  if (std::ssize(states) != job().membership.size) return {};
  const RandomState then = states[job().membership.rank];
  if (job().random_resets != random_resets() || then.seed != now.seed) return {};
  for (RandomState& state : states) state.draws += now.draws - then.draws;
  return states;
}

void note_shard(ShardNote note) {
  const std::lock_guard lock(job_mutex);
  job().shard = note;
}

ShardNote take_shard_note() {
  const std::lock_guard lock(job_mutex);
  return std::exchange(job().shard, {});
}

std::int64_t digest_of(std::string_view text) {
  std::uint64_t digest = 0xcbf29ce484222325;
  for (const unsigned char c : text) digest = (digest ^ c) * 0x100000001b3;
  return static_cast<std::int64_t>(digest);
}

}  // namespace spool::detail
