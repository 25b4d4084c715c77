#pragma once

#include <vector>

#include <spool/core/tensor.h>

namespace spool::detail {

/// Like grad with retain_graph, but skips each output that has no graph or no seed. The result for
/// a variable that is unset, needs no gradient or is not reached is unset.
std::vector<Tensor> lenient_grad(TensorList outputs, TensorList seeds, TensorList variables,
                                 bool create_graph);

}  // namespace spool::detail
