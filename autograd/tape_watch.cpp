#include <spool/autograd/tape_watch.h>

#include <algorithm>

#include <spool/autograd/grad_mode.h>

namespace spool::detail {

void TapeWatch::inspect(const Tensor& values, Origin /*origin*/, TensorList inputs) const {
  const bool has_lost_graph = !grad_enabled() && values.defined() &&
                              is_differentiable(values.dtype()) &&
                              std::ranges::any_of(inputs, &Tensor::requires_grad);
  was_left_ = was_left_ || has_lost_graph;
}

}  // namespace spool::detail
