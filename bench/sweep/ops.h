// The sweep's ops in spool. peer/torch_sweep.py has the same in PyTorch.
#pragma once

#include <string>

#include <spool/ops/reduce/aggregation.h>

#include "../workloads.h"

namespace bench {

/// An empty name is float32, or the sum.
spool::DType dtype_named(const std::string& name);
spool::Aggregation aggregation_named(const std::string& name);

/// Copies of the inputs, in the dtypes that the case gives them.
Tensors constant_operands(const Setup& setup, const Tensors& inputs);

/// The inputs are the operands' values, and then the seed of the gradient.
Step sweep_step(const Setup& setup, const Tensors& inputs);

/// The shape that the seed must have, given the other inputs.
spool::Shape result_shape(const Setup& setup, const Tensors& inputs);

}  // namespace bench
