#pragma once

#include <cstdint>

#include <spool/core/backend.h>
#include <spool/core/dispatch.h>
#include <spool/core/tensor.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/detail/functions.h>

namespace spool::detail {

/// One of fn::AllFunctions, as a value.
struct Function {
  std::uint8_t index;
  bool is_predicate;
  std::uint16_t domain;  ///< One bit for each dtype.

  constexpr bool takes(DType dtype) const { return ((domain >> static_cast<int>(dtype)) & 1) != 0; }
};

template <class... T>
constexpr std::uint16_t dtype_bits(Types<T...> /*types*/) {
  return ((1 << static_cast<int>(dtype_of<T>)) | ...);
}

template <class F>
inline constexpr Function function_of{fn::AllFunctions::index_of<F>, F::is_predicate,
                                      dtype_bits(typename F::Domain{})};

/// A parameter type that borrows the arguments of a Function.
class Operands {
 public:
  static constexpr int most = 3;

  Operands(const Operand& a) : operands_{&a}, size_(1) {}
  Operands(const Operand& a, const Operand& b) : operands_{&a, &b}, size_(2) {}
  Operands(const Operand& a, const Operand& b, const Operand& c)
      : operands_{&a, &b, &c}, size_(3) {}

  int size() const { return size_; }
  const Operand& operator[](int index) const { return *operands_[index]; }

 private:
  const Operand* operands_[most];
  int size_;
};

struct ElementwiseKernels {
  virtual ~ElementwiseKernels() = default;

  /// out = function(in...), computed in compute_dtype(dtype), to which numbers are rounded. Each
  /// tensor in `in` is of `dtype` or boolean, has any strides, and broadcasts to `out`. `out` is
  /// contiguous and not empty, and overlaps no input unless it has just the same elements.
  virtual void map(Function function, DType dtype, const Tensor& out, const Operands& in) const = 0;
};

}  // namespace spool::detail
