#pragma once

#include <spool/ops/cholesky/detail/analysis/graph.h>

namespace spool::detail {

/// Whether METIS's integers can count the graph's edges.
bool fits_metis(const Graph& graph);

/// METIS's nested dissection. It leaves the program's signal handlers and `rand` alone, and any
/// number of threads may be in it at once.
Indices metis_ordering(const Graph& graph);

}  // namespace spool::detail
