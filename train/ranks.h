// What checkpoints and pipelines know of the other ranks of a distributed job. This library does
// not link MPI, so spool::distributed records it here at each collective call.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <spool/core/random_state.h>

namespace spool::detail {

struct Membership {
  int rank = 0;
  int size = 1;
};

/// Outside distributed::run, the process is the one rank of a job of its own.
Membership membership();
/// Also clears the recorded random states and shard.
void set_membership(Membership membership);
/// Whether a state that `writer` saved comes from another rank of this job.
bool is_other_rank(std::int64_t writer);

/// Records every rank's random state as of now.
void note_random_states(std::vector<RandomState> states);
/// Those states, each advanced by the draws that this rank has made since. Empty if there are none,
/// or if this rank has been seeded again, as the others then probably have been too.
std::vector<RandomState> random_states_of_ranks();

/// Digests of a pipeline from which this rank is taking its shard. Ranks whose stages are equal but
/// whose seeds are not would read some elements twice and others never.
struct ShardNote {
  std::int64_t stages = 0;
  std::int64_t seeds = 0;
};

void note_shard(ShardNote note);
/// The latest note since the last call, or zeros.
ShardNote take_shard_note();

/// FNV-1a. Unlike std::hash, it is the same on every machine.
std::int64_t digest_of(std::string_view text);

}  // namespace spool::detail
