#include <cmath>

#include <spool/core/check.h>
#include <spool/core/kernels.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/create/create.h>
#include <spool/ops/create/detail/factory.h>

namespace spool {
namespace detail {

Tensor blank(std::string_view op, const Shape& shape, const TensorOptions& options,
             DType default_dtype) {
  check_shape(op, shape);
  const DType dtype = options.dtype.value_or(default_dtype);
  if (options.requires_grad && !is_differentiable(dtype)) {
    fail("{}: only a floating or complex tensor can require a gradient, not {}", op, dtype);
  }
  Tensor out = allocate(shape, dtype, options.device.value_or(Device::cpu()));
  if (options.requires_grad) out.set_requires_grad(true);
  return out;
}

Tensor from_host(const void* values, std::size_t count, DType dtype, const Shape& shape,
                 const TensorOptions& options) {
  const OpScope scope("tensor");
  check_shape("tensor", shape);
  if (static_cast<std::int64_t>(count) != shape.numel()) {
    fail("tensor: shape {} has {} elements, but {} values were given", shape, shape.numel(), count);
  }
  Tensor out = blank("tensor", shape, options, dtype);
  if (count == 0) return out;
  const std::int64_t bytes = shape.numel() * size_of(dtype);
  const Device device = out.device();
  const Tensor landing = out.dtype() == dtype ? out : allocate(shape, dtype, device);
  backend(device).runtime.upload(Stream::current(device), landing.raw_data(), values, bytes);
  if (!landing.is(out)) copy(out, landing);
  return out;
}

Tensor filled(const char* op, const Shape& shape, Scalar value, const TensorOptions& options) {
  const OpScope scope(op);
  const bool is_real = !is_complex(value.dtype());
  Tensor out = blank(op, shape, options, is_real ? DType::float32 : DType::complex64);
  fill(out, value);
  return out;
}

TensorOptions like(const Tensor& model, TensorOptions options) {
  options.dtype = options.dtype.value_or(model.dtype());
  options.device = options.device.value_or(model.device());
  return options;
}

}  // namespace detail

using namespace detail;

namespace {

Tensor filled_like(const char* op, const Tensor& model, Scalar value,
                   const TensorOptions& options) {
  check_defined(op, "the model", model);
  return filled(op, model.shape(), value, like(model, options));
}

/// How many of start, start + step, ... lie short of stop. It may be too many for a tensor.
double step_count(const Scalar& start, const Scalar& stop, const Scalar& step, bool is_exact) {
  if (!is_exact) return std::max(0.0, std::ceil((stop.real() - start.real()) / step.real()));
  const __int128_t span = __int128_t{stop.integer()} - start.integer();
  const __int128_t count = (span + step.integer() - (step.integer() > 0 ? 1 : -1)) / step.integer();
  return count > 0 ? static_cast<double>(count) : 0;
}

}  // namespace

Tensor empty(const Shape& shape, const TensorOptions& options) {
  return blank("empty", shape, options, DType::float32);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) {
  return filled("zeros", shape, 0, options);
}

Tensor ones(const Shape& shape, const TensorOptions& options) {
  return filled("ones", shape, 1, options);
}

Tensor full(const Shape& shape, Scalar value, const TensorOptions& options) {
  return filled("full", shape, value, options);
}

Tensor empty_like(const Tensor& model, const TensorOptions& options) {
  check_defined("empty_like", "the model", model);
  return blank("empty_like", model.shape(), like(model, options), model.dtype());
}

Tensor zeros_like(const Tensor& model, const TensorOptions& options) {
  return filled_like("zeros_like", model, 0, options);
}

Tensor ones_like(const Tensor& model, const TensorOptions& options) {
  return filled_like("ones_like", model, 1, options);
}

Tensor full_like(const Tensor& model, Scalar value, const TensorOptions& options) {
  return filled_like("full_like", model, value, options);
}

Tensor arange(Scalar start, Scalar stop, Scalar step, const TensorOptions& options) {
  bool is_exact = true;
  for (const Scalar& argument : {start, stop, step}) {
    if (is_complex(argument.dtype()) || !std::isfinite(argument.real())) {
      fail("arange: start, stop and step must be real and finite");
    }
    is_exact = is_exact && !is_floating(argument.dtype());
  }
  if (step.real() == 0) fail("arange: the step must not be 0");
  const double count = step_count(start, stop, step, is_exact);
  if (count >= 0x1p53) fail("arange: {} elements are too many", count);

  const Shape shape{static_cast<std::int64_t>(count)};
  Tensor out = blank("arange", shape, options, is_exact ? DType::int64 : DType::float32);
  if (count == 0) return out;
  const DType wide = is_exact ? DType::int64 : DType::float64;
  const Tensor values = out.dtype() == wide ? out : allocate(shape, wide, out.device());
  backend(out.device()).core.sequence(values, start, step);
  if (!values.is(out)) copy(out, values);
  return out;
}

Tensor arange(Scalar start, Scalar stop, const TensorOptions& options) {
  return arange(start, stop, 1, options);
}

Tensor arange(Scalar stop, const TensorOptions& options) { return arange(0, stop, 1, options); }

Tensor eye(std::int64_t size, const TensorOptions& options) {
  Tensor out = filled("eye", {size, size}, 0, options);
  fill(view(out, {size}, {size + 1}), 1);
  return out;
}

}  // namespace spool
