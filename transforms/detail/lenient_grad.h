#pragma once

#include <vector>

#include <spool/core/tensor.h>

namespace spool::detail {

/// Like grad with retain_graph, but skips each output that has no graph or no seed. The result for
/// a variable that is unset, needs no gradient or is not reached is unset.
std::vector<Tensor> lenient_grad(TensorList outputs, TensorList seeds, TensorList variables,
                                 bool create_graph);
/// The same, with zeros for a variable that is not reached.
std::vector<Tensor> grad_or_zeros(TensorList outputs, TensorList seeds, TensorList variables,
                                  bool create_graph);

}  // namespace spool::detail
