#include <spool/autograd/convert.h>
#include <spool/autograd/record.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>

namespace spool {

using namespace detail;

namespace {

Tensor recorded_copy(const char* op, const Tensor& x, DType dtype, Device device) {
  const OpScope scope(op);
  Tensor y = copy_of(x, dtype, device);
  if (dtype != x.dtype()) scope.check(y, x);
  if (is_differentiable(dtype) && is_recorded(x)) {
    record(op, {x}, y, [](Backward& tape) {
      tape.set(0, to(astype(tape.grad(), tape.input(0).dtype), tape.input(0).device));
    });
  }
  return y;
}

}  // namespace

Tensor astype(const Tensor& x, DType dtype) {
  check_defined("astype", "the input", x);
  return x.dtype() == dtype ? x : recorded_copy("astype", x, dtype, x.device());
}

Tensor to(const Tensor& x, Device device) {
  check_defined("to", "the input", x);
  return x.device() == device ? x : recorded_copy("to", x, x.dtype(), device);
}

Tensor clone(const Tensor& x) {
  check_defined("clone", "the input", x);
  return recorded_copy("clone", x, x.dtype(), x.device());
}

Tensor contiguous(const Tensor& x) {
  check_defined("contiguous", "the input", x);
  return x.is_contiguous() ? x : recorded_copy("contiguous", x, x.dtype(), x.device());
}

Tensor detach(const Tensor& x) {
  check_defined("detach", "the input", x);
  report_escape(x);
  return alias(x);
}

}  // namespace spool
