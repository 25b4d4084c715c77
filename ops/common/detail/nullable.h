#pragma once

#include <spool/core/tensor.h>

namespace spool::detail {

/// The memory of an optional tensor as an array of T, or null if x is unset. Ignores the dtype.
template <class T>
T* data_or_null(const Tensor& x) {
  return x.defined() ? static_cast<T*>(x.raw_data()) : nullptr;
}

}  // namespace spool::detail
