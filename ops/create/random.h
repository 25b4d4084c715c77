// Counter-based random numbers. An element's value depends only on the seed, the number of draws
// before its own and its position, so every device and thread count gives the same integers and
// uniforms, and the same normals up to rounding.
#pragma once

#include <cstdint>

#include <spool/ops/create/create.h>

namespace spool {

struct RandomState {
  std::uint64_t seed = 0;
  std::uint64_t draws = 0;  ///< Each call below is one draw, whatever its size.

  friend bool operator==(const RandomState&, const RandomState&) = default;
};

/// The state is the process's, shared by all threads, except inside a RandomScope.
RandomState random_state();
void set_random_state(RandomState state);
/// Sets the seed and restarts the count. A process starts with seed 0.
void manual_seed(std::uint64_t seed);

/// Gives this thread a state of its own until the end of the scope.
class RandomScope {
 public:
  [[nodiscard]] explicit RandomScope(RandomState state);
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;
  ~RandomScope();

 private:
  RandomState state_;
  RandomState* outer_;
};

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
