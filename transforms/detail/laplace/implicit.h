// The mode as a function of theta, by the implicit function theorem.
#pragma once

#include <memory>

#include <spool/transforms/detail/laplace/newton.h>

namespace spool::detail {

/// What the mode's rule needs from the Gaussian approximation, which is made after the mode. Both
/// have no graph.
struct AtMode {
  Tensor joint;
  SparseCholesky factor;
};

/// The mode that a search has found, recorded as a function of theta and of whatever else the joint
/// reads. `found` must be filled in before any backward pass.
Tensor recorded_mode(std::shared_ptr<const LatentModel> model, const Tensor& theta,
                     const ModeSearch& search, std::shared_ptr<const AtMode> found);

}  // namespace spool::detail
