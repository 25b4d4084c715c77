#include <spool/ops/concat/detail/kernels.h>

#include <spool/core/layout.h>
#include <spool/core/raw.h>

namespace spool::detail {

std::optional<std::int64_t> row_pitch(const Tensor& x, std::int64_t axis) {
  const Shape& shape = x.shape();
  const Strides& strides = x.strides();
  std::int64_t columns = 1;
  for (std::int64_t i = shape.rank() - 1; i >= axis; --i) {
    if (shape[i] != 1 && strides[i] != columns) return std::nullopt;
    columns *= shape[i];
  }
  std::int64_t pitch = 0;
  std::int64_t rows = 1;
  for (std::int64_t i = axis - 1; i >= 0; --i) {
    if (shape[i] == 1) continue;
    if (rows == 1) pitch = strides[i];
    if (strides[i] != rows * pitch) return std::nullopt;
    rows *= shape[i];
  }
  return pitch;
}

Tensor place_of(const Tensor& x, const Tensor& out, std::int64_t axis, std::int64_t column) {
  Strides strides = contiguous_strides(x.shape());
  for (std::int64_t i = 0; i < axis; ++i) strides[i] = out.strides()[i];
  return view(out, x.shape(), strides, column);
}

}  // namespace spool::detail
