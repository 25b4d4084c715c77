#pragma once

#include <cstdint>
#include <span>

#include <spool/core/tensor.h>

namespace spool::detail::cpu {

/// Two tensors with the same dense layout. All the sums of a call have one floating or complex
/// dtype.
struct PartialSum {
  Tensor total;
  Tensor term;
};

/// Adds each term to its total, in order, so a total may be a later term. Every tensor is seen as
/// rows of `width` elements, and may be some whole rows of another. Threads share out the columns,
/// which takes one parallel loop however many sums there are.
void add_partial_sums(std::span<const PartialSum> sums, std::int64_t width);

}  // namespace spool::detail::cpu
