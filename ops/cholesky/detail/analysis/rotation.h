// Shortens a tall elimination tree with no more fill, by one of Liu's tree rotations.
#pragma once

#include <spool/ops/cholesky/detail/analysis/elimination.h>

namespace spool::detail {

/// A permutation that eliminates the tree's longest path from both ends towards its middle. Its
/// factor has no entry that the given one lacks. On a band this is the twisted factorisation.
Indices from_both_ends(const AdjacencyLists& graph, const Elimination& elimination);

}  // namespace spool::detail
