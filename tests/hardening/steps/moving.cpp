// Steps that only move elements.
#include <algorithm>

#include <spool/spool.h>

#include "hardening/steps/parts.h"

namespace spool::test::steps {
namespace {

Tensor reshaped(Draw& d) {
  const Tensor x = d.operand();
  Shape shape;
  for (const int64_t axis : d.permutation(x.rank())) shape.push_back(x.size(axis));
  return reshape(x, d.coin() ? shape : Shape{x.numel()});
}

Tensor permuted(Draw& d) {
  const Tensor x = d.operand();
  return permute(x, d.permutation(x.rank()));
}

Tensor broadcast(Draw& d) {
  const Tensor x = d.operand();
  const int64_t axis = d.between(0, x.rank());
  const Tensor wider = unsqueeze(x, axis);
  return broadcast_to(wider, with_size(wider, axis, d.between(0, 4)));
}

Tensor sliced(Draw& d) {
  const auto [x, axis] = along_axis(d);
  const Shape cut = d.list(2, 0, 2);
  return slice(x, axis, cut[0], x.size(axis) + 1 - cut[1], d.between(1, 3));
}

Tensor selected(Draw& d) {
  const auto [x, axis] = along_axis(d, 1);
  return select(x, axis, d.between(-x.size(axis), x.size(axis) - 1));
}

Tensor updated(Draw& d) {
  const auto [x, axis] = along_axis(d);
  const int64_t start = d.between(0, x.size(axis));
  const int64_t length = d.between(0, x.size(axis) - start);
  return slice_update(x, d.shaped(with_size(x, axis, length)), axis, start);
}

Tensor triangle(Draw& d) {
  const Tensor x = matrices(d);
  const int64_t offset = d.between(-3, 3);
  if (d.coin()) return d.coin() ? tril(x, offset) : triu(x, offset);
  return d.coin() ? diagonal(x, offset) : diag_embed(diagonal(x), offset);
}

Tensor padded(Draw& d) {
  const Tensor x = d.operand({.least_rank = 2});
  const Shape before = d.list(2, 0, 3);
  const Shape after = d.list(2, 0, 3);
  if (d.coin()) return pad(x, before, after);
  const PadMode mode = d.one_of({PadMode::replicate, PadMode::reflect, PadMode::circular});
  return pad(d.lengthened(d.lengthened(x, -1), -2), before, after, {.mode = mode});
}

Tensor repeated(Draw& d) {
  const auto [x, axis] = along_axis(d);
  const int64_t count = d.between(0, 3);
  return d.coin() ? tile(x, count) : repeat_interleave(x, count, axis);
}

Tensor turned(Draw& d) {
  const auto [x, axis] = along_axis(d);
  return d.coin() ? roll(x, d.between(-7, 7), axis) : flip(x, d.axes(x));
}

Tensor concatenated(Draw& d) {
  const auto [x, axis] = along_axis(d);
  Tensors parts{x};
  for (int64_t more = d.between(0, 4); more > 0; --more) {
    parts.push_back(d.coin() ? x : d.shaped(with_size(x, axis, d.between(0, 3))));
  }
  return concat(parts, axis);
}

Tensor restacked(Draw& d) {
  const auto [x, axis] = along_axis(d, 1);
  const int64_t first = d.between(1, std::min<int64_t>(x.size(axis), 5));
  Tensors parts = unstack(split(x, {first, x.size(axis) - first}, axis)[0], axis);
  parts.push_back(d.shaped(parts[0].shape()));
  return stack(parts, d.axis(x));
}

Tensor gathered(Draw& d) {
  const auto [x, axis] = along_axis(d, 1);
  const bool is_sparse = d.coin() && from_front(axis, x) == 0;
  const Tensor indices = d.indices(d.list(d.between(0, 2), 0, 4), x.size(axis));
  return gather(x, indices, {.axis = axis, .sparse_grad = is_sparse});
}

Tensor taken(Draw& d) {
  const auto [x, axis] = along_axis(d, 1);
  const Tensor indices = d.indices(with_size(x, axis, d.between(0, 4)), x.size(axis));
  return take_along_axis(x, indices, axis);
}

Tensor masked(Draw& d) {
  const Tensor x = d.operand();
  const Tensor mask = d.mask(x.shape().sub(d.between(0, x.rank()), x.rank()));
  if (d.coin()) return where(mask, x, d.partner(x));
  return d.coin() ? masked_fill(x, mask, 1) : masked_select(x, mask);
}

Tensor through_sparse(Draw& d) {
  const CsrMatrix s = d.sparse(d.shape(d.between(2, 3)));
  const int64_t offset = d.between(-2, 2);
  switch (d.below(6)) {
    case 0: return to_dense(transpose(s));
    case 1: return to_dense(triu(s, offset));
    case 2: return diagonal(s, offset);
    case 3: return with_pattern(s, d.sparse(s.shape()).pattern()).values();
    case 4: return csr_from_dense(d.shaped(s.shape()), s.pattern()).values();
    default: return to_dense(block_diagonal(s.rank() == 3 ? tril(s) : stack({s, tril(s)})));
  }
}

}  // namespace

std::vector<Step> moving_list() {
  return {STEP(reshaped), STEP(permuted), STEP(broadcast),    STEP(sliced),
          STEP(selected), STEP(updated),  STEP(triangle),     STEP(padded),
          STEP(repeated), STEP(turned),   STEP(concatenated), STEP(restacked),
          STEP(gathered), STEP(taken),    STEP(masked),       STEP(through_sparse)};
}

}  // namespace spool::test::steps
