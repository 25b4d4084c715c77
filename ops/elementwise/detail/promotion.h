// The dtypes in which elementwise ops compute.
#pragma once

#include <spool/ops/elementwise/detail/kernels.h>

namespace spool::detail {

/// Boolean, integer, floating and complex, in that order.
constexpr int kind_of(DType dtype) {
  return int{dtype != DType::boolean} + int{is_differentiable(dtype)} + int{is_complex(dtype)};
}

/// The dtype to which the operands promote. Throws unless there is a tensor among them, and all
/// tensors are set and on one device.
DType common_dtype(const char* op, const Operands& in);
/// The same, but operands before `first` are only checked.
DType promote_from(const char* op, const Operands& in, std::size_t first);
/// The dtype in which `function` takes values of `dtype`: float32 if it takes no integers. Throws
/// if there is none.
DType widen_for(const char* op, Function function, DType dtype);
/// Whether `operand` is an integer number outside the range of `dtype`, an integer type.
bool overflows(const Operand& operand, DType dtype);
/// Throws if one does. For ops whose result would not be right even modulo the range.
void check_in_range(const char* op, const Operands& in, DType dtype);

inline DType dtype_for(const char* op, Function function, const Operands& in) {
  const DType dtype = common_dtype(op, in);
  return function.takes(dtype) ? dtype : widen_for(op, function, dtype);
}

/// The dtype to which the operands are converted for a result of `dtype`. That is float32 for a
/// 16-bit result with a tensor of another dtype, such as a count, which 16 bits may not hold.
inline DType working_dtype(DType dtype, const Operands& in) {
  for (std::size_t i = 0; is_half(dtype) && i < in.size(); ++i) {
    const Tensor* x = in[i].tensor();
    if (x != nullptr && x->dtype() != dtype && x->dtype() != DType::boolean) return DType::float32;
  }
  return dtype;
}

}  // namespace spool::detail
