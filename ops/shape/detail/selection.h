// Taking some of a tensor's elements as a view, and its adjoint, which puts them back among zeros.
//
// A `pick` maps a tensor of the whole's shape, with any strides, to an unrecorded view of it in
// which no element appears twice.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include <spool/autograd/record.h>
#include <spool/core/raw.h>

namespace spool::detail {

struct PickSlice {
  std::int64_t axis;
  std::int64_t start;
  std::int64_t length;
  std::int64_t step = 1;
  bool drops_axis = false;

  Tensor operator()(const Tensor& x) const {
    Shape shape = x.shape();
    Strides strides = x.strides();
    const std::int64_t offset = length > 0 && x.numel() > 0 ? start * strides[axis] : 0;
    if (drops_axis) {
      shape.erase(axis);
      strides.erase(axis);
    } else {
      shape[axis] = length;
      if (length > 1) strides[axis] *= step;
    }
    return view(x, shape, strides, offset);
  }
};

template <class Pick>
Tensor take_view(const char* op, const Tensor& whole, const Pick& pick);

template <class Pick>
class PickedSubset final : public Subset {
 public:
  PickedSubset(const char* op, Pick pick) : op_(op), pick_(std::move(pick)) {}
  Tensor read(const Tensor& whole) const override { return take_view(op_, whole, pick_); }
  Tensor view_of(const Tensor& whole) const override { return pick_(whole); }

 private:
  const char* op_;
  Pick pick_;
};

/// The rule for an output that is the picked view of the first input.
template <class Pick>
void pass_back_view(Backward& tape, const char* op, const Pick& pick, std::size_t output = 0) {
  tape.pass_back(std::make_unique<PickedSubset<Pick>>(op, pick), output);
}

template <class Pick>
Tensor take_view(const char* op, const Tensor& whole, const Pick& pick) {
  Tensor part = pick(whole);
  if (is_recorded(whole)) {
    record(op, {whole}, part, [op, pick](Backward& tape) { pass_back_view(tape, op, pick); });
  }
  return part;
}

/// A new tensor of `shape` that holds `part` in the picked elements, and `background` elsewhere.
template <class Pick>
Tensor embed(const char* op, const Tensor& part, const Shape& shape, const Pick& pick,
             const Scalar& background = 0) {
  Tensor whole = allocate(shape, part);
  if (whole.numel() > part.numel()) fill(whole, background);
  copy(pick(whole), part);
  if (is_recorded(part)) {
    record(op, {part}, whole,
           [op, pick](Backward& tape) { tape.set(0, take_view(op, tape.grad(), pick)); });
  }
  return whole;
}

}  // namespace spool::detail
