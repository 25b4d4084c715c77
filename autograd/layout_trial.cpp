#include <spool/autograd/convert.h>
#include <spool/autograd/layout_trial.h>
#include <spool/autograd/record.h>
#include <spool/core/extent.h>
#include <spool/core/raw.h>

namespace spool::detail {
namespace {

constinit thread_local const LayoutTrial* current_trial = nullptr;

/// Memory for a view of x's shape with these strides, and for as many elements again. The filler
/// is harmless to a kernel that reads it by mistake: a valid index, or a number inside most
/// domains.
Tensor padded_memory(const Tensor& x, const Strides& strides) {
  Tensor memory = allocate({extent_of(x.shape(), strides) + x.numel()}, x);
  fill(memory, is_differentiable(x.dtype()) ? Scalar(0.618) : Scalar(0));
  return memory;
}

Tensor recorded_as_copy_of(const Tensor& x, Tensor copied) {
  if (is_recorded(x)) {
    record("copy", {x}, copied, [](Backward& tape) { tape.set(0, tape.grad()); });
  }
  return copied;
}

/// x with its own strides. A broadcast x has less memory than elements, so it is moved.
Tensor with_padding(const Tensor& x) {
  const std::int64_t extent = extent_of(x.shape(), x.strides());
  if (extent >= x.numel()) return x;
  const Tensor memory = padded_memory(x, x.strides());
  copy(view(memory, {extent}), view(x, {extent}, {1}));
  return recorded_as_copy_of(x, view(memory, x.shape(), x.strides()));
}

}  // namespace

Tensor with_gaps(const Tensor& x) {
  if (!x.defined() || x.numel() < 2) return x;
  Strides strides = x.strides();
  std::int64_t stride = 2;
  for (std::int64_t axis = x.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride = stride * x.shape()[axis] + 1;
  }
  Tensor spread = view(padded_memory(x, strides), x.shape(), strides);
  copy(spread, x);
  return recorded_as_copy_of(x, std::move(spread));
}

LayoutTrial::LayoutTrial(Strided strided)
    : strided_(strided), outer_(std::exchange(current_trial, this)) {}

LayoutTrial::~LayoutTrial() { current_trial = outer_; }

bool LayoutTrial::is_running() { return current_trial != nullptr; }

// A contiguous input stays so, since the caller may have made it contiguous for the op's sake.
Tensor LayoutTrial::input(const Tensor& x) {
  if (!is_running() || !x.defined()) return x;
  return current_trial->strided_ == Strided::inputs ? with_padding(x) : contiguous(x);
}

// Nobody can promise a gradient's layout, which depends on the ops that follow.
Tensor LayoutTrial::gradient(const Tensor& x) {
  if (!is_running() || !x.defined()) return x;
  if (current_trial->strided_ != Strided::gradients) return contiguous(x);
  return x.is_contiguous() ? with_gaps(x) : with_padding(x);
}

}  // namespace spool::detail
