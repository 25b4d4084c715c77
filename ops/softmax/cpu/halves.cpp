#include <spool/ops/softmax/cpu/halves.h>

#include <algorithm>
#include <cstdint>

#include <spool/core/cpu/copy_loops.h>
#include <spool/core/cpu/parallel.h>
#include <spool/core/dispatch.h>
#include <spool/core/raw.h>

namespace spool::detail::cpu {
namespace {

using std::int64_t;

/// A tile holds whole slices: `depth` whole matrices, or else `width` columns of one.
struct Tiling {
  static constexpr int64_t wanted_size = 1 << 13;
  static constexpr int64_t line = 32;  ///< The elements in a cache line.

  AxisSplit split;
  int64_t width = std::min(split.inner, std::max(wanted_size / split.size / line * line, 2 * line));
  /// The last tile across also takes the columns that are left over.
  int64_t across = split.inner / width;
  int64_t depth = std::clamp<int64_t>(wanted_size / (split.size * split.inner), 1, split.outer);
  int64_t count = ceil_div(split.outer, depth) * across;
  int64_t largest = depth * split.size * (width + split.inner % width);
};

template <class T>
void run_on_tiles(SliceLoop loop, T* y, const T* x, const Tiling& tiling) {
  const AxisSplit& split = tiling.split;
  parallel_for(tiling.count, 4 * tiling.largest, [&](int64_t begin, int64_t end) {
    const Tensor memory = allocate({tiling.largest}, DType::float32, Device::cpu());
    auto* const wide = memory.data<float>();
    for (int64_t i = begin; i < end; ++i) {
      const int64_t outer = i / tiling.across * tiling.depth;
      const int64_t column = i % tiling.across * tiling.width;
      const bool is_last = (i + 1) % tiling.across == 0;
      const AxisSplit tile{std::min(tiling.depth, split.outer - outer), split.size,
                           is_last ? split.inner - column : tiling.width};
      const int64_t start = outer * split.size * split.inner + column;
      // Whole matrices are a single run.
      const int64_t rows = tile.outer * tile.size;
      const int64_t runs = tiling.across == 1 ? 1 : rows;
      const int64_t length = rows / runs * tile.inner;
      for (int64_t run = 0; run < runs; ++run) {
        convert_run(wide + run * length, x + start + run * split.inner, length);
      }
      loop(wide, wide, tile);
      for (int64_t run = 0; run < runs; ++run) {
        convert_run(y + start + run * split.inner, wide + run * length, length);
      }
    }
  });
}

}  // namespace

void run_widened(SliceLoop loop, const Tensor& y, const Tensor& x, const AxisSplit& split) {
  const Tiling tiling{split};
  if (tiling.count < threads_for(x.numel())) {
    // With too few tiles for the threads, they share the slices of one copy.
    const Tensor wide = copy_of(x, DType::float32, x.device());
    loop(wide.data<float>(), wide.data<float>(), split);
    return copy(y, wide);
  }
  dispatch<Types<Float16, BFloat16>>(
      x.dtype(), [&]<class T>() { run_on_tiles(loop, y.data<T>(), x.data<T>(), tiling); });
}

}  // namespace spool::detail::cpu
