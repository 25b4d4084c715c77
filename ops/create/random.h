// Counter-based random numbers. An element's value depends only on the seed, the number of draws
// before its own and its position, so every device and thread count gives the same integers and
// uniforms, and the same normals up to rounding.
#pragma once

#include <cstdint>

#include <spool/core/random_state.h>
#include <spool/ops/create/create.h>

namespace spool {

/// Uniform on [0, 1); for a complex dtype, each part is.
Tensor rand(const Shape& shape, const TensorOptions& options = {});
/// Normal with mean 0 and variance 1; for a complex dtype, each part has variance 1/2.
Tensor randn(const Shape& shape, const TensorOptions& options = {});
/// Uniform on the integers in [low, high), which the dtype, int64 by default, must hold.
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape,
               const TensorOptions& options = {});
/// 0 to size - 1 in random order, int64 by default. It is shuffled on the host.
Tensor randperm(std::int64_t size, const TensorOptions& options = {});
Tensor rand_like(const Tensor& model, const TensorOptions& options = {});
Tensor randn_like(const Tensor& model, const TensorOptions& options = {});

}  // namespace spool
