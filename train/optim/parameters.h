// Argument checks shared by the optimisers and the clipping functions.
#pragma once

#include <vector>

#include <spool/core/tensor.h>

namespace spool::detail {

/// Throws unless each is a floating or complex leaf that can be written.
void check_parameters(const char* op, TensorList parameters);
/// Throws if two different leaves start at one address, since their steps would race.
void check_no_aliasing(const char* op, TensorList parameters);
/// The checked parameters in order, each once.
std::vector<Tensor> distinct_parameters(const char* op, TensorList parameters);

}  // namespace spool::detail
