#pragma once

#include <cstdint>

#include <spool/core/philox.h>

namespace spool::detail::cpu {

/// What random_block gives for each of the blocks [begin, end), for a uniform or a Bernoulli
/// draw, computed many blocks at a time. `values` is where the first of them goes.
void uniform_blocks(const RandomDraw& draw, std::int64_t begin, std::int64_t end, float* values);
void uniform_blocks(const RandomDraw& draw, std::int64_t begin, std::int64_t end, double* values);

}  // namespace spool::detail::cpu
