#include <spool/ops/elementwise/detail/promotion.h>

#include <optional>

#include <spool/core/check.h>

namespace spool::detail {
namespace {

/// The dtype of a number when no operand is a tensor of its kind.
DType default_dtype(const Scalar& number) {
  if (is_complex(number.dtype())) return DType::complex64;
  return is_floating(number.dtype()) ? DType::float32 : number.dtype();
}

/// `weak` counts only if it is of a higher kind, and a floating `strong` keeps its precision.
std::optional<DType> combine(std::optional<DType> strong, std::optional<DType> weak) {
  if (!strong || !weak) return strong ? strong : weak;
  if (kind_of(*weak) <= kind_of(*strong)) return strong;
  return is_floating(*strong) ? promote(*strong, DType::complex64) : weak;
}

void check_tensors(const char* op, const Operands& in) {
  const Tensor* first = nullptr;
  for (std::size_t i = 0; i < in.size(); ++i) {
    const Tensor* x = in[i].tensor();
    if (x == nullptr) continue;
    if (!x->defined()) {
      if (in.size() == 1) check_defined(op, "the input", *x);
      fail("{}: operand {} is an unset tensor", op, i);
    }
    if (first == nullptr) first = x;
    if (x->device() != first->device()) {
      fail("{}: the operands must be on one device, but are on {} and {}; move one with `to`", op,
           first->device(), x->device());
    }
  }
  if (first == nullptr) fail("{}: at least one operand must be a tensor", op);
}

}  // namespace

DType promote_from(const char* op, const Operands& in, std::size_t first) {
  check_tensors(op, in);
  std::optional<DType> with_axes;
  std::optional<DType> without_axes;
  std::optional<DType> of_numbers;
  for (std::size_t i = first; i < in.size(); ++i) {
    const Tensor* x = in[i].tensor();
    auto& group = x == nullptr ? of_numbers : (x->rank() == 0 ? without_axes : with_axes);
    const DType dtype = x == nullptr ? default_dtype(in[i].scalar()) : x->dtype();
    try {
      group = group && group != dtype ? promote(*group, dtype) : dtype;
    } catch (const InvalidArgument&) {
      fail("{}: no dtype holds both {} and {}; convert one with astype", op, *group, dtype);
    }
  }
  return *combine(with_axes, combine(without_axes, of_numbers));
}

DType common_dtype(const char* op, const Operands& in) {
  // The usual case needs no promotion: tensors that agree, and numbers of no higher kind.
  const Tensor* lead = in[0].tensor() != nullptr ? in[0].tensor() : in[in.size() - 1].tensor();
  bool agree = lead != nullptr && lead->defined();
  for (std::size_t i = 0; i < in.size() && agree; ++i) {
    const Tensor* x = in[i].tensor();
    agree = x == nullptr
                ? kind_of(in[i].scalar().dtype()) <= kind_of(lead->dtype())
                : x->defined() && x->dtype() == lead->dtype() && x->device() == lead->device();
  }
  return agree ? lead->dtype() : promote_from(op, in, 0);
}

DType widen_for(const char* op, Function function, DType dtype) {
  if (function.takes(dtype)) return dtype;
  if (is_complex(dtype)) fail("{}: the dtype must be real, but is {}", op, dtype);
  if (function.takes(DType::int64)) {
    fail("{}: the dtype must be numeric, but is {}; convert with astype", op, dtype);
  }
  return DType::float32;
}

bool overflows(const Operand& operand, DType dtype) {
  if (operand.tensor() != nullptr || !is_integer(dtype)) return false;
  const Scalar& number = operand.scalar();
  const bool is_negative = number.real() < 0;
  const bool is_past_int64 = number.integer() < 0 && !is_negative;
  if (dtype == DType::uint64) return is_negative;
  bool survives = false;
  dispatch<Integers>(dtype, [&]<class T>() {
    survives = static_cast<std::int64_t>(scalar_as<T>(number)) == number.integer();
  });
  return is_past_int64 || !survives;
}

void check_in_range(const char* op, const Operands& in, DType dtype) {
  for (const Operand& x : in) {
    if (overflows(x, dtype)) {
      fail("{}: the number {} is outside the range of {}; widen the tensor with astype", op,
           x.scalar().real(), dtype);
    }
  }
}

}  // namespace spool::detail
