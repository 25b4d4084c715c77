#include <spool/ops/create/create.h>
#include <spool/ops/create/detail/factory.h>
#include <spool/ops/ctc/detail/compact.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/index/index.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>

namespace spool::detail {

PaddedLabels compact_rows(const Tensor& values, const Tensor& keep, Scalar padding) {
  const Tensor lengths = sum(keep, {.axes = 1});
  const std::int64_t longest = keep.numel() == 0 ? 0 : max(lengths).item<std::int64_t>();
  const Tensor blank = zeros({values.size(0), longest}, like(values, {}));
  if (longest == 0) return {blank, lengths};
  // What is dropped adds 0 to a neighbour's place.
  const Tensor places = maximum(cumsum(keep, 1) - 1, 0);
  const Tensor moved = scatter_add(blank, places, where(keep, values, 0), 1);
  const Tensor is_used = arange(longest, {.device = values.device()}) < unsqueeze(lengths, 1);
  return {where(is_used, moved, padding), lengths};
}

Tensor run_starts(const Tensor& values) {
  if (values.size(1) == 0) return zeros_like(values, {.dtype = DType::boolean});
  return pad(slice(values, 1, 1) != slice(values, 1, 0, -1), 1, 0, {.value = true});
}

}  // namespace spool::detail
