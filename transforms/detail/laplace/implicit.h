// The mode as a function of theta, by the implicit function theorem.
#pragma once

#include <memory>

#include <spool/transforms/detail/laplace/newton.h>

namespace spool::detail {

/// The mode that a search has found, recorded as a function of theta and of whatever else the joint
/// reads. Before any backward pass, `factor` must be given that of the Hessian there, detached.
Tensor recorded_mode(std::shared_ptr<const LatentModel> model, const Tensor& theta,
                     const ModeSearch& search, std::shared_ptr<const SparseCholesky> factor);

}  // namespace spool::detail
