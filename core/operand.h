#pragma once

#include <concepts>

#include <spool/core/scalar.h>
#include <spool/core/tensor.h>

namespace spool {

/// A parameter type that borrows a tensor or holds a C++ number. An op needs one to be a tensor.
class Operand {
 public:
  Operand(const Tensor& tensor) : tensor_(&tensor) {}
  template <std::convertible_to<Scalar> T>
  Operand(const T& number) : scalar_(number) {}

  /// Null for a number.
  const Tensor* tensor() const { return tensor_; }
  const Scalar& scalar() const { return scalar_; }
  bool requires_grad() const { return tensor_ != nullptr && tensor_->requires_grad(); }

 private:
  const Tensor* tensor_ = nullptr;
  Scalar scalar_ = false;
};

}  // namespace spool
