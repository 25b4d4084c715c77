// The comparisons of arithmetic.h, and the ops that select by them.
#include <spool/core/check.h>
#include <spool/ops/elementwise/arithmetic.h>
#include <spool/ops/elementwise/detail/map.h>

namespace spool {

using namespace detail;

namespace {

/// The result is boolean anyway, so integers are compared in a dtype that holds both.
DType comparison_dtype(const char* op, Function function, const Operand& a, const Operand& b) {
  DType dtype = dtype_for(op, function, {a, b});
  if (!is_integer(dtype)) return dtype;
  for (const Operand* x : {&a, &b}) {
    if (overflows(*x, dtype)) {
      return dtype == DType::uint64 || overflows(*x, DType::int64) ? DType::float64 : DType::int64;
    }
    const DType own = x->tensor() != nullptr ? x->tensor()->dtype() : dtype;
    if (own != DType::uint64 && dtype != DType::uint64) dtype = promote(dtype, own);
  }
  return dtype;
}

/// A number is compared as the tensor would have stored it, so that full(shape, 0.1) == 0.1.
Operand as_stored(const Operand& x, DType dtype) {
  if (x.tensor() != nullptr || !is_half(dtype)) return x;
  if (dtype == DType::float16) return static_cast<float>(scalar_as<Float16>(x.scalar()));
  return static_cast<float>(scalar_as<BFloat16>(x.scalar()));
}

Tensor compare(const char* op, Function function, const Operand& a, const Operand& b) {
  const DType dtype = comparison_dtype(op, function, a, b);
  return apply_converted(MapOp{op, function, dtype}, as_stored(a, dtype), as_stored(b, dtype));
}

Tensor logical(const char* op, Function function, const Tensor& a, const Tensor& b) {
  check_defined(op, "operand 0", a);
  check_same_device(op, "operand 1", b, "operand 0", a);
  return apply_converted(MapOp{op, function, DType::boolean}, Operand(a), Operand(b));
}

struct ExtremumOp : MapOp {
  /// True where b is chosen instead of a.
  Tensor (*loses)(const Operand& a, const Operand& b);

  static void save(Node& node, const Tensor& /*y*/, const Operand& a, const Operand& b) {
    node.save(a, b);
  }
  void vjp(Backward& tape) const {
    const Operand a = tape.saved_operand(0);
    const Operand b = tape.saved_operand(1);
    const Tensor share = where(equal(a, b), tape.grad() * 0.5, tape.grad());
    if (tape.needs(0)) set_summed(tape, 0, where(loses(a, b), 0, share));
    if (tape.needs(1)) set_summed(tape, 1, where(loses(b, a), 0, share));
  }
};

struct ClampOp : MapOp {
  static void save(Node& node, const Tensor& /*y*/, const Operand& x, const Operand& low,
                   const Operand& high) {
    node.save(x, low, high);
  }
  static void vjp(Backward& tape) {
    const Tensor& g = tape.grad();
    const Tensor& x = tape.saved(0);
    const Operand low = tape.saved_operand(1);
    const Operand high = tape.saved_operand(2);
    if (tape.needs(0)) set_summed(tape, 0, where(logical_and(x >= low, x <= high), g, 0));
    if (tape.needs(1))
      set_summed(tape, 1, where(logical_and(x < low, less_equal(low, high)), g, 0));
    if (tape.needs(2)) set_summed(tape, 2, where(logical_or(x > high, greater(low, high)), g, 0));
  }
};

struct WhereOp : MapOp {
  static void save(Node& node, const Tensor& /*y*/, const Operand& condition, const Operand& /*a*/,
                   const Operand& /*b*/) {
    node.save(condition);
  }
  static void vjp(Backward& tape) {
    if (tape.needs(1)) set_summed(tape, 1, where(tape.saved(0), tape.grad(), 0));
    if (tape.needs(2)) set_summed(tape, 2, where(tape.saved(0), 0, tape.grad()));
  }
};

}  // namespace

Tensor equal(const Operand& a, const Operand& b) {
  return compare("equal", function_of<fn::Equal>, a, b);
}
Tensor not_equal(const Operand& a, const Operand& b) {
  return compare("not_equal", function_of<fn::NotEqual>, a, b);
}
Tensor less(const Operand& a, const Operand& b) {
  return compare("less", function_of<fn::Less>, a, b);
}
Tensor less_equal(const Operand& a, const Operand& b) {
  return compare("less_equal", function_of<fn::LessEqual>, a, b);
}
Tensor greater(const Operand& a, const Operand& b) {
  common_dtype("greater", {a, b});  // So that an error numbers the operands as they were given.
  return compare("greater", function_of<fn::Less>, b, a);
}
Tensor greater_equal(const Operand& a, const Operand& b) {
  common_dtype("greater_equal", {a, b});
  return compare("greater_equal", function_of<fn::LessEqual>, b, a);
}

Tensor logical_and(const Tensor& a, const Tensor& b) {
  return logical("logical_and", function_of<fn::Minimum>, a, b);
}
Tensor logical_or(const Tensor& a, const Tensor& b) {
  return logical("logical_or", function_of<fn::Maximum>, a, b);
}
Tensor logical_not(const Tensor& x) {
  return compare("logical_not", function_of<fn::Equal>, x, false);
}

Tensor maximum(const Operand& a, const Operand& b) {
  return apply_in_range(ExtremumOp{{"maximum", function_of<fn::Maximum>}, less}, a, b);
}
Tensor minimum(const Operand& a, const Operand& b) {
  return apply_in_range(ExtremumOp{{"minimum", function_of<fn::Minimum>}, greater}, a, b);
}

Tensor clamp(const Tensor& x, const Operand& low, const Operand& high) {
  return apply_in_range(ClampOp{{"clamp", function_of<fn::Clamp>}}, Operand(x), low, high);
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  const DType dtype = promote_from("where", {condition, a, b}, 1);
  if (condition.dtype() != DType::boolean) {
    fail("where: the condition must be boolean, but is {}", condition.dtype());
  }
  check_in_range("where", {a, b}, dtype);
  return apply_as(dtype, WhereOp{{"where", function_of<fn::Where>}}, Operand(condition), a, b);
}

}  // namespace spool
