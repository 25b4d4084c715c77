#include <spool/train/data/structure.h>

#include <algorithm>

#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/ops/concat/concat.h>

namespace spool::data::detail {
namespace {

using spool::detail::fail;

void check_batchable(const char* op, TensorList tensors) {
  const Tensor& first = tensors[0];
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& other = tensors[i];
    if (!other.defined()) fail("{}: element {} of the batch has an unset tensor", op, i);
    if (other.dtype() != first.dtype() || other.device() != first.device() ||
        other.rank() != first.rank()) {
      fail(
          "{}: element {} of the batch has {} {} on {}, but element 0 has {} {} on {}; dtypes, "
          "ranks and devices must agree",
          op, i, other.dtype(), other.shape(), other.device(), first.dtype(), first.shape(),
          first.device());
    }
  }
}

}  // namespace

Tensor Stack::operator()(TensorList tensors) const {
  check_batchable("batch", tensors);
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    if (tensors[i].shape() != tensors[0].shape()) {
      fail(
          "batch: element {} of the batch has shape {}, but element 0 has {}; use padded_batch "
          "where sizes differ",
          i, tensors[i].shape(), tensors[0].shape());
    }
  }
  return stack(tensors);
}

Padded Pad::operator()(TensorList tensors) const {
  check_batchable("padded_batch", tensors);
  Shape shape = tensors[0].shape();
  std::vector<std::int64_t> lengths;
  for (const Tensor& x : tensors) {
    for (std::int64_t axis = 0; axis < x.rank(); ++axis)
      shape[axis] = std::max(shape[axis], x.size(axis));
    lengths.push_back(x.rank() == 0 ? 1 : x.size(0));
  }
  shape.insert(0, std::ssize(tensors));
  const Device device = tensors[0].device();
  const Tensor values = full(shape, value, {.dtype = tensors[0].dtype(), .device = device});
  const Strides strides = values.strides().sub(1, values.rank());
  std::int64_t offset = 0;
  for (const Tensor& x : tensors) {
    spool::detail::copy(spool::detail::view(values, x.shape(), strides, offset), x);
    offset += values.strides()[0];
  }
  return {values, tensor(lengths, {lengths.size()}, {.device = device})};
}

void throw_unequal_keys(std::size_t position) {
  fail("batch: element {} of the batch does not have the keys of element 0", position);
}

}  // namespace spool::data::detail
