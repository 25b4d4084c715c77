#include <spool/core/cpu/partial_sums.h>

#include <algorithm>
#include <cstdint>
#include <span>

#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/layout.h>
#include <spool/core/numbers.h>

namespace spool::detail::cpu {
namespace {

template <class T>
void add_columns(const PartialSum& sum, std::int64_t width, std::int64_t begin, std::int64_t end) {
  T* const totals = static_cast<T*>(sum.total.raw_data());
  const T* const terms = static_cast<const T*>(sum.term.raw_data());
  for (std::int64_t row = 0, size = sum.total.numel(); row < size; row += width) {
    for (std::int64_t i = row + begin; i < row + end; ++i) {
      totals[i] = T(Compute<T>(totals[i]) + Compute<T>(terms[i]));
    }
  }
}

}  // namespace

void add_partial_sums(std::span<const PartialSum> sums, std::int64_t width) {
  if (sums.empty() || width == 0) return;
  constexpr std::int64_t unit = 16;  // A cache line of floats.
  std::int64_t rows = 0;
  for (const PartialSum& sum : sums) rows += sum.total.numel() / width;
  dispatch<Differentiables>(sums[0].total.dtype(), [&]<class T>() {
    parallel_for(ceil_div(width, unit), rows * unit, [&](std::int64_t begin, std::int64_t end) {
      for (const PartialSum& sum : sums) {
        add_columns<T>(sum, width, begin * unit, std::min(end * unit, width));
      }
    });
  });
}

}  // namespace spool::detail::cpu
