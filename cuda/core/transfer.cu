#include <algorithm>
#include <cstdlib>
#include <utility>

#include <spool/cuda/core/transfer.h>

namespace spool::detail::cuda {
namespace {

/// Below this, most lanes of a tile would idle, and the cache serves a plain walk better.
constexpr std::int64_t least_tiled_size = 8;
/// Below this, narrow accesses cost less than a second launch.
constexpr std::int64_t least_split_length = std::int64_t{1} << 20;

void drop_axis(Transfer& transfer, std::int64_t axis) {
  transfer.shape.erase(axis);
  transfer.out_strides.erase(axis);
  transfer.in_strides.erase(axis);
}

void merge_axes(Transfer& transfer) {
  Strides strides[] = {std::move(transfer.out_strides), std::move(transfer.in_strides)};
  coalesce(transfer.shape, strides);
  transfer.out_strides = std::move(strides[0]);
  transfer.in_strides = std::move(strides[1]);
}

Transfer narrowed(Transfer transfer, std::int64_t axis, std::int64_t start, std::int64_t length) {
  transfer.out += start * transfer.out_strides[axis];
  transfer.in += start * transfer.in_strides[axis];
  transfer.shape[axis] = length;
  merge_axes(transfer);
  return transfer;
}

/// The first element of each matrix.
Transfer corners(Transfer part, std::int64_t row_axis) {
  part.shape.back() = 1;
  drop_axis(part, row_axis);
  merge_axes(part);
  return part;
}

}  // namespace

Transfer::Transfer(const Tensor& to, const Tensor& from)
    : device(to.device()),
      out(static_cast<std::byte*>(to.raw_data())),
      in(static_cast<std::byte*>(from.raw_data())),
      out_size(size_of(to.dtype())),
      in_size(size_of(from.dtype())) {
  if (to.is_contiguous() && from.is_contiguous()) {
    shape.push_back(to.numel());
    out_strides.push_back(out_size);
    in_strides.push_back(in_size);
    return;
  }
  Shape axes;
  for (std::int64_t axis = 0; axis < to.rank(); ++axis) axes.push_back(axis);
  std::sort(axes.begin(), axes.end(),
            [&](std::int64_t a, std::int64_t b) { return to.strides()[a] > to.strides()[b]; });
  for (const std::int64_t axis : axes) {
    shape.push_back(to.shape()[axis]);
    out_strides.push_back(to.strides()[axis] * out_size);
    in_strides.push_back(from.strides()[axis] * in_size);
  }
  merge_axes(*this);
}

void Transfer::split_elements(std::int64_t parts) {
  out_size /= parts;
  in_size /= parts;
  shape.push_back(parts);
  out_strides.push_back(out_size);
  in_strides.push_back(in_size);
  merge_axes(*this);
}

bool Transfer::join_elements(std::int64_t count) {
  const auto can_join = [&](const std::byte* data, const Strides& strides, std::int64_t size) {
    return strides.back() == size && is_aligned(data, size * count) &&
           std::all_of(strides.begin(), strides.end() - 1,
                       [&](std::int64_t stride) { return stride % (size * count) == 0; });
  };
  if (shape.back() % count != 0 || !can_join(out, out_strides, out_size) ||
      !can_join(in, in_strides, in_size)) {
    return false;
  }
  shape.back() /= count;
  out_strides.back() = out_size *= count;
  in_strides.back() = in_size *= count;
  if (shape.back() == 1) merge_axes(*this);
  return true;
}

void Transfer::join_widest() {
  std::int64_t count = 16 / out_size;
  while (count > 1 && !join_elements(count)) count /= 2;
}

std::optional<std::int64_t> Transfer::transposed_axis() const {
  if (out_strides.back() != out_size || std::abs(in_strides.back()) <= in_size ||
      shape.back() < least_tiled_size) {
    return std::nullopt;
  }
  for (std::int64_t axis = 0; axis < shape.rank() - 1; ++axis) {
    if (in_strides[axis] == in_size && shape[axis] >= least_tiled_size) return axis;
  }
  return std::nullopt;
}

void for_bulk_and_rest(const Transfer& transfer, FunctionRef<void(Transfer)> body) {
  const std::int64_t length = transfer.shape[0];
  const std::int64_t rest = length % 16;
  if (transfer.shape.rank() > 1 || length < least_split_length || rest == 0) return body(transfer);
  body(narrowed(transfer, 0, 0, length - rest));
  body(narrowed(transfer, 0, length - rest, rest));
}

void for_each_part(const Transfer& transfer, FunctionRef<void(const Transfer&)> body) {
  const Shape& shape = transfer.shape;
  const bool is_too_deep = shape.rank() > Walk::max_rank;
  if (!is_too_deep && shape.numel() <= Walk::max_count) return body(transfer);

  // Halving the shortest axis lowers the rank soonest, and halving the longest keeps all axes long.
  const auto* chosen = is_too_deep ? std::min_element(shape.begin(), shape.end())
                                   : std::max_element(shape.begin(), shape.end());
  const std::int64_t axis = chosen - shape.begin();
  const std::int64_t half = *chosen / 2;
  for_each_part(narrowed(transfer, axis, 0, half), body);
  for_each_part(narrowed(transfer, axis, half, *chosen - half), body);
}

Walk::Walk(const Transfer& part)
    : first_{part.out, part.in},
      count_(static_cast<int>(part.shape.numel())),
      rank_(static_cast<int>(part.shape.rank())) {
  for (int axis = 0; axis < rank_; ++axis) {
    // The outermost axis takes what is left of an index, with no division.
    axes_[axis] = {axis == 0 ? Divisor() : Divisor(part.shape[axis]), part.out_strides[axis],
                   part.in_strides[axis]};
  }
}

Tiling::Tiling(const Transfer& part, std::int64_t row_axis)
    : matrices(corners(part, row_axis)),
      rows(static_cast<int>(part.shape[row_axis])),
      columns(static_cast<int>(part.shape.back())),
      down(ceil_div(rows, side)),
      across(ceil_div(columns, side)),
      out_row_stride(part.out_strides[row_axis]),
      in_column_stride(part.in_strides.back()) {}

}  // namespace spool::detail::cuda
