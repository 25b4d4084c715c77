#include <spool/ops/conv/cpu/weight_sums.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include <spool/core/cpu/parallel.h>
#include <spool/core/cpu/partial_sums.h>
#include <spool/core/layout.h>
#include <spool/core/raw.h>

namespace spool::detail::cpu {

void sum_in_shares(const Tensor& total, const WeightSum& sum,
                   FunctionRef<void(const WeightShare&)> write) {
  const std::int64_t threads = threads_for(sum.work);
  const std::int64_t most_parts = std::min(sum.terms, 1 + sum.image_elements / total.numel());
  const std::int64_t slices = ceil_div(threads, most_parts);
  const std::int64_t parts = threads / slices;

  std::vector<PartialSum> others;
  others.reserve(parts - 1);
  while (std::ssize(others) < parts - 1) others.push_back({total, allocate(total.shape(), total)});
  parallel_for_each(parts * slices, work_per_thread, [&](std::int64_t i) {
    const std::int64_t part = i / slices;
    write({part == 0 ? total : others[part - 1].term, sum.terms * part / parts,
           sum.terms * (part + 1) / parts, i % slices, slices});
  });
  add_partial_sums(others, total.numel());
}

}  // namespace spool::detail::cpu
