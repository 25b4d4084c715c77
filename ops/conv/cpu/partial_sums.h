// A weight's gradient is a sum over all cells. Each thread computes a partial sum.
#pragma once

#include <cstdint>

#include <spool/core/cpu/backend.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/kernels.h>
#include <spool/core/raw.h>

namespace spool::detail::cpu {

/// Calls `write(part, sums)` for each part in parallel, with a tensor like the contiguous `total`
/// to fill, and leaves the sum of those in `total`.
inline void sum_in_parts(const Tensor& total, std::int64_t parts,
                         FunctionRef<void(std::int64_t, const Tensor&)> write) {
  const Tensor others = allocate({parts - 1, total.numel()}, total);
  const auto sums_of = [&](std::int64_t part) {
    return part == 0 ? total : view(narrow_view(others, 0, part - 1, 1), total.shape());
  };
  parallel_for_each(parts, work_per_thread, [&](std::int64_t part) { write(part, sums_of(part)); });
  for (std::int64_t part = 1; part < parts; ++part) core_kernels().add(total, sums_of(part));
}

}  // namespace spool::detail::cpu
