#include <spool/autograd/tape_watch.h>

namespace spool::detail {

// It hides the outer inspector, which must still see the values.
void TapeWatch::inspect(const Tensor& values, Origin origin, TensorList inputs) const {
  if (outer_ != nullptr) outer_->inspect(values, origin, inputs);
}

}  // namespace spool::detail
