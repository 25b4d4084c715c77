// One small, valid call of each public function that takes tensors or sparse matrices.
#pragma once

#include <cstdint>
#include <vector>

#include <spool/core/tensor.h>

namespace spool::test {

struct Call {
  /// On the test device. Those that are floating need a gradient.
  std::vector<Tensor> arguments;
  const char* name;
  /// Gives the function's main result.
  Tensor (*run)(const std::vector<Tensor>& arguments);
  /// The arguments from this one on may be unset.
  std::size_t first_optional = SIZE_MAX;
};

/// What `run` throws if an argument that stands for a sparse matrix cannot be made into one.
struct NoSuchMatrix {};

/// The functions, and with them the layers and optimisers.
std::vector<Call> function_calls();
std::vector<Call> all_calls();

/// Runs the call and its backward pass, and waits for the device.
void run_through(const Call& call, const std::vector<Tensor>& arguments);

}  // namespace spool::test
