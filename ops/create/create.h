// New tensors.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <vector>

#include <spool/core/options.h>
#include <spool/core/scalar.h>
#include <spool/core/tensor.h>

namespace spool {

struct TensorOptions {
  ByName by_name = ByName();
  /// Unset means float32, unless the function says otherwise.
  std::optional<DType> dtype = std::nullopt;
  /// Unset means the CPU, or the model's device in the `_like` functions.
  std::optional<Device> device = std::nullopt;
  bool requires_grad = false;
};

/// Contiguous, with unspecified values.
Tensor empty(const Shape& shape, const TensorOptions& options = {});
Tensor zeros(const Shape& shape, const TensorOptions& options = {});
Tensor ones(const Shape& shape, const TensorOptions& options = {});
/// float32 for any real value, and complex64 for a complex one. For another dtype, the value is
/// converted as by astype.
Tensor full(const Shape& shape, Scalar value, const TensorOptions& options = {});

/// These take the shape, dtype and device of `model`, and are contiguous.
Tensor empty_like(const Tensor& model, const TensorOptions& options = {});
Tensor zeros_like(const Tensor& model, const TensorOptions& options = {});
Tensor ones_like(const Tensor& model, const TensorOptions& options = {});
Tensor full_like(const Tensor& model, Scalar value, const TensorOptions& options = {});

/// start, start + step, ... short of stop. int64 if all the arguments are integers.
Tensor arange(Scalar start, Scalar stop, Scalar step = 1, const TensorOptions& options = {});
Tensor arange(Scalar start, Scalar stop, const TensorOptions& options);
Tensor arange(Scalar stop, const TensorOptions& options = {});
/// The [size, size] identity matrix.
Tensor eye(std::int64_t size, const TensorOptions& options = {});

namespace detail {

Tensor from_host(const void* values, std::size_t count, DType dtype, const Shape& shape,
                 const TensorOptions& options);

}  // namespace detail

/// A copy of row-major values from a vector, array or span. The dtype defaults to the values' own.
template <class Range>
  requires Element<typename Range::value_type>
Tensor tensor(const Range& values, const Shape& shape, const TensorOptions& options = {}) {
  using T = typename Range::value_type;
  if constexpr (std::same_as<Range, std::vector<bool>>) {
    const std::vector<std::uint8_t> bytes(values.begin(), values.end());
    return detail::from_host(bytes.data(), bytes.size(), DType::boolean, shape, options);
  } else {
    return detail::from_host(std::data(values), values.size(), dtype_of<T>, shape, options);
  }
}

/// The same from a braced list: `tensor<double>({1, 2, 3, 4}, {2, 2})`.
template <Element T>
Tensor tensor(std::initializer_list<T> values, const Shape& shape,
              const TensorOptions& options = {}) {
  return detail::from_host(values.begin(), values.size(), dtype_of<T>, shape, options);
}

/// The same with the element type named: `tensor<float>(vector, {2, 2})`.
template <Element T, class Range>
  requires std::same_as<T, typename Range::value_type>
Tensor tensor(const Range& values, const Shape& shape, const TensorOptions& options = {}) {
  return tensor(values, shape, options);
}

/// With no shape, the result has one axis.
template <Element T>
Tensor tensor(std::initializer_list<T> values) {
  return tensor<T>(values, {values.size()});
}
template <class T = void, class Range>
  requires(Element<typename Range::value_type> &&
           (std::same_as<T, void> || std::same_as<T, typename Range::value_type>))
Tensor tensor(const Range& values) {
  return tensor(values, {values.size()});
}

}  // namespace spool
