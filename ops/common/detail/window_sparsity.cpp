#include <spool/ops/common/detail/window_sparsity.h>

#include <spool/core/layout.h>
#include <spool/core/raw.h>

namespace spool::detail {

// A window is a box, so one axis can be taken at a time.
Tensor unite_windows(Sparsity& pattern, const Tensor& sets, const WindowGeometry& window,
                     bool is_adjoint) {
  Tensor united = packed(sets);
  for (std::int64_t i = 0; i < window.rank; ++i) {
    const WindowAxis& along = window.spatial(i);
    const Tensor pairs = allocate({2, along.output * along.kernel}, DType::int64, Device::cpu());
    std::int64_t* const windows = pairs.data<std::int64_t>();
    std::int64_t* const cells = windows + pairs.size(1);
    std::int64_t count = 0;
    for (std::int64_t w = 0; w < along.output; ++w) {
      for (std::int64_t tap = 0; tap < along.kernel; ++tap) {
        const std::int64_t cell = w * along.stride - along.before + tap * along.dilation;
        if (cell < 0 || cell >= along.input) continue;
        windows[count] = w;
        cells[count++] = cell;
      }
    }
    const auto list = [&](bool of_cells) {
      return view(pairs, {count}, {1}, of_cells ? pairs.size(1) : 0);
    };

    const std::int64_t axis = i + (window.layout == Layout::channels_first ? 2 : 1);
    const AxisSplit split = split_at(united.shape(), axis);
    Shape shape = united.shape();
    shape[axis] = is_adjoint ? along.input : along.output;
    united = view(pattern.scatter(view(united, {split.outer, split.size, split.inner}),
                                  list(!is_adjoint), list(is_adjoint), shape[axis]),
                  shape);
  }
  return united;
}

}  // namespace spool::detail
