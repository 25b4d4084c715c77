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
  return map(op, function, dtype,
             {Argument(as_stored(a, dtype), dtype), Argument(as_stored(b, dtype), dtype)});
}

Tensor logical(const char* op, Function function, const Tensor& a, const Tensor& b) {
  check_defined(op, "operand 0", a);
  check_same_device(op, "operand 1", b, "operand 0", a);
  return map(op, function, DType::boolean, {astype(a, DType::boolean), astype(b, DType::boolean)});
}

/// `loses(a, b)` tells where a is passed over for b.
Tensor extremum(const char* op, Function function, const Operand& a, const Operand& b,
                Tensor (*loses)(const Operand&, const Operand&)) {
  BinaryCall call(op, function, a, b);
  check_in_range(op, {a, b}, call.y.dtype());
  if (call.is_recorded()) {
    call.record([loses, number = call.number()](Backward& tape) {
          const Argument a(tape.saved(0), number);
          const Argument b(tape.saved(1), number);
          const Tensor share = where(equal(a, b), tape.grad() * 0.5, tape.grad());
          if (tape.needs(0)) set_summed(tape, 0, where(loses(a, b), 0, share));
          if (tape.needs(1)) set_summed(tape, 1, where(loses(b, a), 0, share));
        })
        .save(call.a.input(), call.b.input());
  }
  return std::move(call).result();
}

void clamp_rule(Backward& tape, const Tensor& x, const Operand& low, const Operand& high) {
  const Tensor& g = tape.grad();
  if (tape.needs(0)) set_summed(tape, 0, where(logical_and(x >= low, x <= high), g, 0));
  if (tape.needs(1)) set_summed(tape, 1, where(logical_and(x < low, less_equal(low, high)), g, 0));
  if (tape.needs(2)) set_summed(tape, 2, where(logical_or(x > high, greater(low, high)), g, 0));
}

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
  return extremum("maximum", function_of<fn::Maximum>, a, b, less);
}
Tensor minimum(const Operand& a, const Operand& b) {
  return extremum("minimum", function_of<fn::Minimum>, a, b, greater);
}

Tensor clamp(const Tensor& x, const Operand& low, const Operand& high) {
  constexpr Function function = function_of<fn::Clamp>;
  const DType promoted = dtype_for("clamp", function, {x, low, high});
  const DType dtype = working_dtype(promoted, {x, low, high});
  check_in_range("clamp", {low, high}, dtype);
  const Argument value(x, dtype);
  const Argument floor(low, dtype);
  const Argument ceiling(high, dtype);
  Tensor y = map("clamp", function, dtype, {value, floor, ceiling});
  if (is_recorded(value.input(), floor.input(), ceiling.input())) {
    record("clamp", {value.input(), floor.input(), ceiling.input()}, y,
           [low = low.scalar(), high = high.scalar()](Backward& tape) {
             clamp_rule(tape, tape.saved(0), Argument(tape.saved(1), low),
                        Argument(tape.saved(2), high));
           })
        .save(value.input(), floor.input(), ceiling.input());
  }
  return rounded(std::move(y), promoted);
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  const DType promoted = common_dtype_of_rest("where", {condition, a, b});
  const DType dtype = working_dtype(promoted, {a, b});
  if (condition.dtype() != DType::boolean) {
    fail("where: the condition must be boolean, but is {}", condition.dtype());
  }
  check_in_range("where", {a, b}, dtype);
  const Argument chosen(a, dtype);
  const Argument other(b, dtype);
  Tensor y = map("where", function_of<fn::Where>, dtype, {condition, chosen, other});
  if (is_recorded(chosen.input(), other.input())) {
    record("where", {chosen.input(), other.input()}, y, [](Backward& tape) {
      if (tape.needs(0)) set_summed(tape, 0, where(tape.saved(0), tape.grad(), 0));
      if (tape.needs(1)) set_summed(tape, 1, where(tape.saved(0), 0, tape.grad()));
    }).save(condition);
  }
  return rounded(std::move(y), promoted);
}

}  // namespace spool
