// Tensors over memory that spool does not own.
#pragma once

#include <functional>
#include <optional>

#include <spool/core/options.h>
#include <spool/core/tensor.h>

namespace spool {

struct WrapOptions {
  ByName by_name = ByName();
  /// In elements, and not negative. Unset means row-major with no gaps.
  std::optional<Strides> strides = std::nullopt;
  /// Where the memory is.
  Device device = Device::cpu();
  /// Called once, on the thread that drops the last tensor or view over the memory, after the
  /// device has finished with it. It must not throw. If `wrap` throws, it is never called.
  std::function<void()> release = nullptr;
};

/// A tensor whose first element is at `data`. Nothing is copied, and spool writes there only when
/// an in-place op is given the tensor. The memory must outlive the tensor, its views, any graph
/// that saved them and any work queued on them. A backward pass throws if elements that it needs
/// have changed since they were saved, by whatever means.
Tensor wrap(void* data, DType dtype, const Shape& shape, const WrapOptions& options = {});

/// The same with the dtype of the pointer.
template <Element T>
Tensor wrap(T* data, const Shape& shape, const WrapOptions& options = {}) {
  static_assert(!std::is_const_v<T>, "a tensor can be written to; `tensor` copies constant data");
  return wrap(data, dtype_of<T>, shape, options);
}

}  // namespace spool
