#include <spool/ops/elementwise/arithmetic.h>

#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/detail/map.h>

namespace spool {

using namespace detail;

namespace {

/// Of the tensor, which must outlive the result, or of the number if that is unset.
Argument conjugate(const Tensor& tensor, const Scalar& number) {
  if (tensor.defined() && !is_complex(tensor.dtype())) return {tensor, tensor.dtype()};
  if (tensor.defined()) return {conj(tensor), number};
  if (!is_complex(number.dtype())) return {Tensor(), number};
  return {Tensor(), Complex<double>(number.real(), -number.imag())};
}

/// A number as a tensor of rank 0 like `model`, for rules that must apply functions to it.
Tensor as_tensor(const Operand& operand, const Tensor& model) {
  if (operand.tensor() != nullptr) return *operand.tensor();
  return full({}, operand.scalar(), {.dtype = model.dtype(), .device = model.device()});
}

bool is_boolean(const Operand& x) {
  return x.tensor() != nullptr && x.tensor()->dtype() == DType::boolean;
}

/// The tape's gradient times a factor of its dtype, or a mask, that broadcasts to it.
Tensor scale_gradient(Backward& tape, const Operand& factor, bool is_last_use) {
  const Tensor& g = tape.grad();
  if (grad_enabled()) return g * factor;
  constexpr Function product = function_of<fn::Multiply>;
  return is_last_use ? map_gradient(product, tape, factor)
                     : map("multiply", product, g.dtype(), {g, factor});
}

/// Whether terms of an input's gradient would be rounded to 16 bits before they are summed.
bool sums_halves(Backward& tape, std::size_t input) {
  return is_half(tape.input(input).dtype) && tape.input(input).shape != tape.grad().shape();
}

void pow_rule(Backward& tape, const Tensor& g, const Operand& base, const Operand& exponent) {
  const Tensor b = as_tensor(base, g);
  if (exponent.tensor() == nullptr && !is_complex(exponent.scalar().dtype())) {
    const double power = exponent.scalar().real();
    if (power == 0) return set_zeros(tape, 0);
    return set_summed(tape, 0, g * conj(power * pow(b, power - 1)));
  }
  // At a base of 0 the formulas give 0 * inf, where the limits are 0.
  const Tensor e = as_tensor(exponent, g);
  if (tape.needs(0)) {
    const Tensor safe = where(logical_and(b == 0, e == 0), 1, b);
    set_summed(tape, 0, g * conj(e * pow(safe, e - 1)));
  }
  if (tape.needs(1)) {
    const Tensor safe = where(logical_and(b == 0, real(e) >= 0), 1, b);
    set_summed(tape, 1, g * conj(pow(safe, e) * log(safe)));
  }
}

/// One node, where two products would pass three gradients to x.
Tensor cube(const Tensor& x) {
  constexpr Function product = function_of<fn::Multiply>;
  Tensor y = map("pow", product, x.dtype(), {x, x});
  if (y.numel() > 0) backend(y.device()).elementwise.map(product, y.dtype(), y, {y, x});
  if (is_recorded(x)) {
    record("pow", {x}, y, [](Backward& tape) {
      tape.set(0, scale_gradient(tape, 3, true) * conj(square(tape.saved(0))));
    }).save(x);
  }
  return y;
}

/// The powers that a cheaper function gives, or an unset tensor.
Tensor common_power(const Tensor& x, double power) {
  if (power == 1) return clone(x);
  if (power == 2) return square(x);
  // A 16-bit square would be rounded on the way to the cube.
  if (power == 3 && !is_half(x.dtype())) return cube(x);
  if (power == -1) return reciprocal(x);
  if (power == 0.5) return sqrt(x);
  if (power == -0.5 && is_floating(x.dtype())) return rsqrt(x);
  return {};
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) {
  BinaryCall call("add", function_of<fn::Add>, a, b);
  if (call.is_recorded()) {
    call.record([](Backward& tape) {
      if (tape.needs(0) && tape.needs(1)) set_summed(tape, 0, tape.grad());
      set_summed(tape, tape.needs(1) ? 1 : 0, tape.take_grad());
    });
  }
  return std::move(call).result();
}

Tensor subtract(const Operand& a, const Operand& b) {
  BinaryCall call("subtract", function_of<fn::Subtract>, a, b);
  if (call.is_recorded()) {
    call.record([](Backward& tape) {
      if (tape.needs(0)) set_summed(tape, 0, tape.grad());
      if (tape.needs(1)) tape.set(1, -sum_to(tape.grad(), tape.input(1).shape));
    });
  }
  return std::move(call).result();
}

Tensor multiply(const Operand& first, const Operand& second) {
  constexpr Function product = function_of<fn::Multiply>;
  const DType promoted = common_dtype("multiply", {first, second});
  const DType dtype = working_dtype(promoted, {first, second});
  // Kernels read a mask as it is, and it is saved at one byte for each element.
  const Argument a(first, is_boolean(first) ? DType::boolean : dtype);
  const Argument b(second, is_boolean(second) ? DType::boolean : dtype);
  Tensor y = map("multiply", product, dtype, {a, b});
  if (!is_recorded(a.input(), b.input())) return rounded(std::move(y), promoted);

  const Tensor unneeded;
  const Scalar& number = a.tensor() == nullptr ? a.scalar() : b.scalar();
  if (Fingerprint* print = Fingerprint::current()) print->add_number(number);
  record("multiply", {a.input(), b.input()}, y,
         [number](Backward& tape) {
           for (const std::size_t i : {0, 1}) {
             if (!tape.needs(i)) continue;
             const bool is_last_use = i == 1 || !tape.needs(1);
             const Argument other = conjugate(tape.saved(1 - i), number);
             set_summed(tape, i,
                        sums_halves(tape, i) ? widened(tape.grad()) * other
                                             : scale_gradient(tape, other, is_last_use));
           }
         })
      .save(b.input().requires_grad() ? a.input() : unneeded,
            a.input().requires_grad() ? b.input() : unneeded);
  return rounded(std::move(y), promoted);
}

Tensor divide(const Operand& a, const Operand& b) {
  BinaryCall call("divide", function_of<fn::Divide>, a, b);
  if (is_half(call.y.dtype()) && call.b.input().defined()) {
    // The rule below would read a rounded quotient, and sum rounded terms.
    return std::move(call).with_rule(
        [](Backward& tape, const Tensor& g, const Operand& a, const Operand& b) {
          const Tensor share = g / b;
          if (tape.needs(0)) set_summed(tape, 0, share);
          if (tape.needs(1)) set_summed(tape, 1, share * -divide(a, b));
        });
  }
  if (call.is_recorded()) {
    call.record([number = call.number()](Backward& tape) {
          const Tensor share = tape.grad() / conjugate(tape.saved(0), number);
          if (tape.needs(0)) set_summed(tape, 0, share);
          if (tape.needs(1)) tape.set(1, -sum_to(share * conj(tape.saved(1)), tape.input(1).shape));
        })
        .save(call.b.input(), call.b.input().requires_grad() ? call.y : Tensor());
  }
  return std::move(call).result();
}

Tensor floor_divide(const Operand& a, const Operand& b) {
  BinaryCall call("floor_divide", function_of<fn::FloorDivide>, a, b);
  check_in_range(call.op, {a, b}, call.y.dtype());
  if (call.is_recorded()) {
    call.record([](Backward& tape) {
      set_zeros(tape, 0);
      set_zeros(tape, 1);
    });
  }
  return std::move(call).result();
}

Tensor remainder(const Operand& a, const Operand& b) {
  BinaryCall call("remainder", function_of<fn::Remainder>, a, b);
  check_in_range(call.op, {a, b}, call.y.dtype());
  return std::move(call).with_rule(
      [](Backward& tape, const Tensor& g, const Operand& a, const Operand& b) {
        if (tape.needs(0)) set_summed(tape, 0, g);
        if (tape.needs(1)) set_summed(tape, 1, g * -floor_divide(a, b));
      });
}

Tensor pow(const Operand& base, const Operand& exponent) {
  const DType dtype = common_dtype("pow", {base, exponent});
  check_in_range("pow", {base, exponent}, dtype);
  if (exponent.tensor() == nullptr && is_differentiable(dtype) && exponent.scalar().imag() == 0) {
    Tensor y = common_power(astype(*base.tensor(), dtype), exponent.scalar().real());
    if (y.defined()) return y;
  }
  return BinaryCall("pow", function_of<fn::Pow>, base, exponent).with_rule(pow_rule);
}

Tensor operator-(const Tensor& x) {
  Tensor y = map_unary("negate", function_of<fn::Negate>, x);
  if (is_recorded(x)) record("negate", {x}, y, [](Backward& tape) { tape.set(0, -tape.grad()); });
  return y;
}

}  // namespace spool
