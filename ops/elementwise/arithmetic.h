// Arithmetic, comparison and selection, element by element.
//
// Operands broadcast, and dtypes promote, as in PyTorch: a C++ number or a tensor of rank 0 never
// widens a tensor of its own kind. Results are contiguous. Integer arithmetic wraps.
#pragma once
#include <spool/core/operand.h>

namespace spool {

Tensor add(const Operand& a, const Operand& b);
Tensor subtract(const Operand& a, const Operand& b);
Tensor multiply(const Operand& a, const Operand& b);
/// True division: integers give float32.
Tensor divide(const Operand& a, const Operand& b);
/// The quotient rounded down, and what it leaves, which has b's sign. Real dtypes. An integer
/// divided by 0 gives 0 for both.
Tensor floor_divide(const Operand& a, const Operand& b);
Tensor remainder(const Operand& a, const Operand& b);
/// An integer to a negative integer power is truncated toward zero.
Tensor pow(const Operand& base, const Operand& exponent);
/// NaN if either is. Equal operands share the gradient.
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
/// min(max(x, low), high). x has the gradient wherever low <= x <= high.
Tensor clamp(const Tensor& x, const Operand& low, const Operand& high);
/// a where the boolean `condition` holds, and b elsewhere. Both may be numbers.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);

/// These give booleans. Complex numbers have no order.
Tensor equal(const Operand& a, const Operand& b);
Tensor not_equal(const Operand& a, const Operand& b);
Tensor less(const Operand& a, const Operand& b);
Tensor less_equal(const Operand& a, const Operand& b);
Tensor greater(const Operand& a, const Operand& b);
Tensor greater_equal(const Operand& a, const Operand& b);
/// Any value but zero counts as true.
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);

Tensor operator-(const Tensor& x);

inline Tensor operator+(const Tensor& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Tensor& a, const Operand& b) { return subtract(a, b); }
inline Tensor operator*(const Tensor& a, const Operand& b) { return multiply(a, b); }
inline Tensor operator/(const Tensor& a, const Operand& b) { return divide(a, b); }
inline Tensor operator==(const Tensor& a, const Operand& b) { return equal(a, b); }
inline Tensor operator!=(const Tensor& a, const Operand& b) { return not_equal(a, b); }
inline Tensor operator<(const Tensor& a, const Operand& b) { return less(a, b); }
inline Tensor operator<=(const Tensor& a, const Operand& b) { return less_equal(a, b); }
inline Tensor operator>(const Tensor& a, const Operand& b) { return greater(a, b); }
inline Tensor operator>=(const Tensor& a, const Operand& b) { return greater_equal(a, b); }

inline Tensor operator+(Scalar a, const Tensor& b) { return add(a, b); }
inline Tensor operator-(Scalar a, const Tensor& b) { return subtract(a, b); }
inline Tensor operator*(Scalar a, const Tensor& b) { return multiply(a, b); }
inline Tensor operator/(Scalar a, const Tensor& b) { return divide(a, b); }
inline Tensor operator<(Scalar a, const Tensor& b) { return less(a, b); }
inline Tensor operator<=(Scalar a, const Tensor& b) { return less_equal(a, b); }
inline Tensor operator>(Scalar a, const Tensor& b) { return greater(a, b); }
inline Tensor operator>=(Scalar a, const Tensor& b) { return greater_equal(a, b); }

// These match exactly, so that C++20 does not prefer the forms above with their operands swapped.
inline Tensor operator==(const Tensor& a, const Tensor& b) { return equal(a, b); }
inline Tensor operator!=(const Tensor& a, const Tensor& b) { return not_equal(a, b); }
inline Tensor operator==(const Operand& a, const Tensor& b) { return equal(a, b); }
inline Tensor operator!=(const Operand& a, const Tensor& b) { return not_equal(a, b); }

/// Writes in place, which is never recorded. With recording on, these throw if the destination,
/// the tensor that it is a view of, or the operand needs a gradient. The operand broadcasts to the
/// destination and may overlap it. The result must not be of a wider kind than the destination.
const Tensor& operator+=(const Tensor& destination, const Operand& operand);
const Tensor& operator-=(const Tensor& destination, const Operand& operand);
const Tensor& operator*=(const Tensor& destination, const Operand& operand);
const Tensor& operator/=(const Tensor& destination, const Operand& operand);
/// The same, but `source` is converted as by astype, and may be on another device.
const Tensor& assign(const Tensor& destination, const Operand& source);

}  // namespace spool
