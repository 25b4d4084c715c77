#pragma once

#include <spool/spool.h>

/// The float64 Laplacian of a grid's cells, each joined to its four neighbours.
inline spool::CsrMatrix grid_laplacian(const spool::Shape& shape, spool::Device device) {
  const spool::Tensor cells = reshape(spool::arange(shape.numel(), {.device = device}), shape);
  const auto pairs_along = [&](int axis) {
    return spool::stack({flatten(slice(cells, axis, 1)), flatten(slice(cells, axis, 0, -1))}, 1);
  };
  const spool::Tensor pairs = spool::concat({pairs_along(0), pairs_along(1)});
  const spool::CsrMatrix lower = csr_from_coo(
      pairs, spool::ones({pairs.size(0)}, {.dtype = spool::DType::float64, .device = device}),
      {shape.numel(), shape.numel()});
  const spool::CsrMatrix neighbours = lower + transpose(lower);
  return add_diagonal(-neighbours, sum(neighbours, {.axes = -1}));
}
