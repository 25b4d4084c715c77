#include <spool/autograd/op.h>

#include <cstdint>
#include <string>

#include <spool/core/check.h>

namespace spool::detail {
namespace {

/// Whether two elements have one offset.
bool overlaps_itself(const Shape& shape, const Strides& strides) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::int64_t axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 0) return false;
    if (shape[axis] > 1) axes.emplace_back(strides[axis], shape[axis]);
  }
  std::ranges::sort(axes);
  // An axis that steps over all the finer ones cannot land on them.
  auto nested = axes.begin();
  std::int64_t reach = 0;
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    if (axis->first <= reach) nested = axis + 1;
    reach += axis->first * (axis->second - 1);
  }
  std::vector<std::int64_t> offsets{0};
  for (const auto& [stride, size] : std::span(axes.begin(), nested)) {
    const std::size_t finer = offsets.size();
    for (std::size_t i = 0; i < finer * (size - 1); ++i) offsets.push_back(offsets[i] + stride);
    std::ranges::sort(offsets);
    if (std::ranges::adjacent_find(offsets) != offsets.end()) return true;
  }
  return false;
}

}  // namespace

void inspect_op(OpLabel op, TensorList results, std::vector<Tensor> inputs) {
  if (inspector() == nullptr) return;
  inspector()->notice_op(results, inputs);
  // What an in-place op has overwritten no longer tells what came in.
  for (std::size_t i = 0; i < std::min(results.size(), inputs.size()); ++i) {
    if (inputs[i].is(results[i])) inputs[i] = Tensor();
  }
  if (!grad_enabled() && std::ranges::any_of(inputs, &Tensor::requires_grad) &&
      std::ranges::any_of(results, can_have_gradient)) {
    inspector()->notice_escape();
  }
  if (op.role != Role::computes) return;
  for (const Tensor& result : results) {
    inspector()->inspect(result, [&] { return std::string("the result of ") + op.name; }, inputs);
  }
}

void check_writable(const char* op, const Tensor& destination) {
  check_defined(op, "the destination", destination);
  const TensorBody& body = body_of(destination);
  if (grad_enabled() && (body.node || (body.base && body.base->node))) {
    fail(
        "{}: the destination {} a gradient, and in-place writes are not recorded; use `a = a + b` "
        "or slice_update, or write under NoGrad",
        op, body.node ? "needs" : "is a view of a tensor that needs");
  }
  for (std::int64_t axis = 0; axis < body.shape.rank(); ++axis) {
    if (body.numel > 0 && body.strides[axis] == 0 && body.shape[axis] > 1) {
      fail("{}: the destination is broadcast along axis {}; write to a clone", op, axis);
    }
  }
  // Only the strides that `wrap` was given can overlap in any other way.
  if (!body.contiguous && body.storage->is_shared && overlaps_itself(body.shape, body.strides)) {
    fail(
        "{}: the destination's strides {} give some of its {} elements one address; write to a "
        "clone",
        op, body.strides, body.shape);
  }
}

}  // namespace spool::detail
