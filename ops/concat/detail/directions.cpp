#include <spool/ops/concat/detail/directions.h>

#include <spool/autograd/op.h>
#include <spool/core/raw.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/shape/shape.h>

namespace spool::detail {
namespace {

/// The stack as a view if the tensors lie evenly spaced in one storage, as add_stacked leaves them.
Tensor restack(TensorList parts) {
  const TensorBody& first = body_of(parts[0]);
  const std::int64_t step = body_of(parts[1]).data - first.data;
  const std::byte* expected = first.data;
  for (const Tensor& part : parts) {
    const TensorBody& body = body_of(part);
    if (body.storage.get() != first.storage.get() || body.data != expected ||
        body.strides != first.strides) {
      return {};
    }
    expected += step;
  }
  if (step < 0 || step % size_of(first.dtype) != 0) return {};
  Shape shape = first.shape;
  Strides strides = first.strides;
  shape.insert(0, std::ssize(parts));
  strides.insert(0, step / size_of(first.dtype));
  return view(parts[0], shape, strides);
}

}  // namespace

Tensor stack_tangents(std::span<const Forward> directions, std::size_t input, const Shape& shape) {
  Tensor stacked = directions[0].tangent(input);
  Shape wanted = shape;
  if (directions.size() > 1) {
    std::vector<Tensor> parts;
    for (const Forward& direction : directions) parts.push_back(direction.tangent(input));
    stacked = is_recorded(parts) ? Tensor() : restack(parts);
    if (!stacked.defined()) stacked = stack(parts);
    wanted.insert(0, std::ssize(parts));
    while (stacked.rank() < wanted.rank()) stacked = unsqueeze(stacked, 1);
  }
  return stacked.shape() == wanted ? stacked : broadcast_to(stacked, wanted);
}

void add_stacked(std::span<Forward> directions, const Tensor& terms) {
  if (directions.size() == 1) return directions[0].add(terms);
  const std::vector<Tensor> parts = unstack(terms);
  for (std::size_t i = 0; i < parts.size(); ++i) directions[i].add(parts[i]);
}

}  // namespace spool::detail
