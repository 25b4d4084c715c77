// The sparsity pattern of an op that slides a window.
#pragma once

#include <spool/autograd/sparsity.h>
#include <spool/ops/common/detail/geometry.h>

namespace spool::detail {

/// Gives each window the union of the sets of its cells or, as the adjoint, each cell the union of
/// those of the windows over it. `sets` has the window's layout, and any number of channels.
Tensor unite_windows(Sparsity& pattern, const Tensor& sets, const WindowGeometry& window,
                     bool is_adjoint);

}  // namespace spool::detail
