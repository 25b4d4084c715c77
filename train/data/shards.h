// Keeping the ranks' shards apart. They divide a pass between them only if every rank puts it in
// the same order.
#pragma once

#include <set>

#include <spool/train/data/stage.h>

namespace spool::data::detail {

/// The stages that feed a shard, and so are common to all ranks.
std::set<const Stage*> stages_before_shards(const Stage& last);

/// For the start of a pass with these keys. Gives the keys that are to replace them: rank 0's, for
/// the stages before a World's shard. Any other shard of this rank's is noted, so that the next
/// collective call can compare its seeds with the other ranks'.
PassKeys align_shards(const Stage& last, const PassKeys& keys, bool is_resumed);

}  // namespace spool::data::detail
