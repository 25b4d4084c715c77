// A weight's gradient is a sum over all cells. Threads can split its terms, for which each needs
// partial sums of its own, or its elements, for which each reads the images again.
#pragma once

#include <cstdint>

#include <spool/core/function_ref.h>
#include <spool/core/tensor.h>

namespace spool::detail::cpu {

struct WeightSum {
  std::int64_t terms;  ///< In any unit, which is never split.
  std::int64_t work;   ///< In parallel_for's operations.
  /// Of x and y together. The partial sums take no more, however many threads there are.
  std::int64_t image_elements;
};

/// One thread's work: to write the sum of the terms [begin, end) to one of `slices` parts of
/// `sums`. The method chooses how to slice that.
struct WeightShare {
  Tensor sums;
  std::int64_t begin;
  std::int64_t end;
  std::int64_t slice;
  std::int64_t slices;
};

/// Calls `write` on the shares in parallel, and leaves the result in the contiguous `total`, whose
/// shape their `sums` have.
void sum_in_shares(const Tensor& total, const WeightSum& sum,
                   FunctionRef<void(const WeightShare&)> write);

}  // namespace spool::detail::cpu
