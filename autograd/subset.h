#pragma once

#include <spool/core/ref.h>
#include <spool/core/tensor.h>

namespace spool::detail {

/// The elements that an op reads from its input, as a view or by their indices. Such an op is
/// linear, and its adjoint adds each element's gradient at the place that it came from. A rule that
/// hands its Subset to Backward::pass_back needs no gradient of the input's full size.
///
/// In each member, `whole` has the input's shape and any strides.
class Subset : public Counted {
 public:
  virtual ~Subset() = default;

  /// The op itself, recorded.
  virtual Tensor read(const Tensor& whole) const = 0;
  /// The same as an unrecorded view, or unset if no view of `whole` shows these elements.
  virtual Tensor view_of(const Tensor& /*whole*/) const { return {}; }
  /// The adjoint, added to `whole`. GradientSum calls it only where there is no view.
  virtual void scatter_add(const Tensor& whole, const Tensor& part) const;
  /// Whether one element may be read several times.
  virtual bool may_repeat() const { return false; }
};

}  // namespace spool::detail
