#include <spool/ops/elementwise/math.h>

#include <numbers>

#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/detail/map.h>

namespace spool {

using namespace detail;

namespace {

DType checked_dtype(const char* op, const Tensor& x) {
  check_defined(op, "the input", x);
  return x.dtype();
}

/// A function that is flat between its steps, and changes no value that it has no kernel for.
Tensor stepped(const char* op, Function function, const Tensor& x) {
  const DType dtype = checked_dtype(op, x);
  if (!function.takes(dtype) && !is_complex(dtype)) return clone(x);
  return apply_unary(FlatOp{{op, function}}, x);
}

/// For dividing by a distance, in rules whose gradient is 0 at the origin.
Tensor zero_to_one(const Tensor& distance) { return where(distance == 0, 1, distance); }

/// Part 0 (real) or 1 (imaginary) of a complex tensor.
Tensor part_view(const Tensor& z, std::int64_t part) {
  const Tensor parts = parts_view(z);
  return view(parts, z.shape(), parts.strides().sub(0, z.rank()), part);
}

struct PartOp {
  static constexpr bool is_transparent = true;
  static constexpr Linearity linearity = Linearity::linear;
  static constexpr Role role = Role::views;
  const char* name;
  std::int64_t part;

  Tensor forward(const Tensor& z) const { return part_view(z, part); }
  void vjp(Backward& tape) const {
    const Tensor& g = tape.grad();
    const Tensor zero = zeros({}, {.dtype = g.dtype(), .device = g.device()});
    tape.set(0, part == 0 ? make_complex(g, zero) : make_complex(zero, g));
  }
  static void sparsity(Sparsity& pattern) { pattern.add_elementwise(); }
};

/// The imaginary part of a real tensor.
struct ZeroPartOp {
  static constexpr bool is_transparent = true;
  static constexpr Linearity linearity = Linearity::selection;
  static constexpr const char* name = "imag";
  static constexpr Role role = Role::moves;

  static Tensor forward(const Tensor& x) { return zeros_like(x); }
  static void vjp(Backward& tape) { set_zeros(tape, 0); }
};

struct MakeComplexOp {
  static constexpr bool is_transparent = true;
  static constexpr const char* name = "make_complex";
  static constexpr Role role = Role::moves;

  static Tensor forward(const Tensor& re, const Tensor& im) {
    Tensor z = allocate(broadcast_shapes(name, re.shape(), im.shape()),
                        promote(re.dtype(), DType::complex64), re.device());
    copy(part_view(z, 0), broadcast_view(re, z.shape()));
    copy(part_view(z, 1), broadcast_view(im, z.shape()));
    return z;
  }
  static void vjp(Backward& tape) {
    if (tape.needs(0)) set_summed(tape, 0, real(tape.grad()));
    if (tape.needs(1)) set_summed(tape, 1, imag(tape.grad()));
  }
  static void sparsity(Sparsity& pattern) { pattern.add_elementwise(); }
};

struct SquareOp : MapOp {
  Tensor forward(const Tensor& x) const { return map({x, x}); }
  static void save(Node& node, const Tensor& /*y*/, const Tensor& x) { node.save(x); }
  static void vjp(Backward& tape) {
    set_summed(tape, 0, widened(tape.grad()) * conj(tape.saved(0)) * 2);
  }
};

/// Its rule is exact in any dtype, so 16-bit floats need no widening.
struct AbsOp : MapOp {
  static void save(Node& node, const Tensor& /*y*/, const Tensor& x) { node.save(x); }
  static void vjp(Backward& tape) { tape.set(0, scaled(tape.take_grad(), sign(tape.saved(0)))); }
};

void atan2_rule(Backward& tape, In g, const Operand& y, const Operand& x) {
  // Dividing twice by the distance cannot overflow as its square would.
  const Tensor distance = zero_to_one(hypot(x, y));
  const Tensor share = g / distance;
  if (tape.needs(0)) set_summed(tape, 0, share * divide(x, distance));
  if (tape.needs(1)) set_summed(tape, 1, share * -divide(y, distance));
}

void hypot_rule(Backward& tape, In g, const Operand& x, const Operand& y) {
  const Tensor distance = zero_to_one(hypot(x, y));
  if (tape.needs(0)) set_summed(tape, 0, g * divide(x, distance));
  if (tape.needs(1)) set_summed(tape, 1, g * divide(y, distance));
}

/// `test` of both parts of a complex tensor, joined by `join`.
Tensor test_parts(const Tensor& z, Tensor (*test)(In), Tensor (*join)(In, In)) {
  return join(test(part_view(z, 0)), test(part_view(z, 1)));
}

constexpr ActivationOp real_tanh{{"tanh", function_of<fn::Tanh>},
                                 function_of<fn::TanhBackward>,
                                 [](In g, In x) { return scaled(scaled(tanh(x), -2), g); },
                                 Keep::input,
                                 /*is_curvature_relative=*/true};

}  // namespace

Tensor exp(const Tensor& x) {
  return unary("exp", function_of<fn::Exp>, x, Keep::output,
               [](Gradient g, In y) { return scaled(std::move(g), conj(y)); });
}
Tensor log(const Tensor& x) {
  return unary("log", function_of<fn::Log>, x, Keep::input,
               [](Gradient g, In x) { return g / conj(x); });
}
Tensor sqrt(const Tensor& x) {
  return unary("sqrt", function_of<fn::Sqrt>, x, Keep::output,
               [](Gradient g, In y) { return g / (2 * conj(y)); });
}
Tensor sin(const Tensor& x) {
  return unary("sin", function_of<fn::Sin>, x, Keep::input,
               [](Gradient g, In x) { return g * conj(cos(x)); });
}
Tensor cos(const Tensor& x) {
  return unary("cos", function_of<fn::Cos>, x, Keep::input,
               [](Gradient g, In x) { return g * -conj(sin(x)); });
}
Tensor tanh(const Tensor& x) {
  if (!is_complex(checked_dtype("tanh", x))) return apply_unary(real_tanh, x);
  return unary("tanh", function_of<fn::Tanh>, x, Keep::input, [](Gradient g, In z) {
    // 1 - tanh(z)^2, without the cancellation.
    const Tensor small = exp(-2 * where(real(z) < 0, -z, z));
    return g * conj(4 * small / square(1 + small));
  });
}
Tensor reciprocal(const Tensor& x) {
  return unary("reciprocal", function_of<fn::Reciprocal>, x, Keep::output,
               [](Gradient g, In y) { return -g * conj(y) * conj(y); });
}

Tensor expm1(const Tensor& x) {
  // y + 1 would lose all its digits where x is far below zero.
  return unary("expm1", function_of<fn::Expm1>, x, Keep::input,
               [](Gradient g, In x) { return g * exp(x); });
}
Tensor log1p(const Tensor& x) {
  return unary("log1p", function_of<fn::Log1p>, x, Keep::input,
               [](Gradient g, In x) { return g / (1 + x); });
}
Tensor log2(const Tensor& x) {
  return unary("log2", function_of<fn::Log2>, x, Keep::input,
               [](Gradient g, In x) { return g / x * std::numbers::log2e; });
}
Tensor log10(const Tensor& x) {
  return unary("log10", function_of<fn::Log10>, x, Keep::input,
               [](Gradient g, In x) { return g / x * std::numbers::log10e; });
}
Tensor rsqrt(const Tensor& x) {
  return unary("rsqrt", function_of<fn::Rsqrt>, x, Keep::output,
               [](Gradient g, In y) { return -0.5 * g * y * y * y; });
}
Tensor tan(const Tensor& x) {
  return unary("tan", function_of<fn::Tan>, x, Keep::output,
               [](Gradient g, In y) { return g * (1 + square(y)); });
}
Tensor asin(const Tensor& x) {
  return unary("asin", function_of<fn::Asin>, x, Keep::input,
               [](Gradient g, In x) { return g * rsqrt((1 - x) * (1 + x)); });
}
Tensor acos(const Tensor& x) {
  return unary("acos", function_of<fn::Acos>, x, Keep::input,
               [](Gradient g, In x) { return g * -rsqrt((1 - x) * (1 + x)); });
}
Tensor atan(const Tensor& x) {
  return unary("atan", function_of<fn::Atan>, x, Keep::input,
               [](Gradient g, In x) { return g / (1 + square(x)); });
}
Tensor sinh(const Tensor& x) {
  return unary("sinh", function_of<fn::Sinh>, x, Keep::input,
               [](Gradient g, In x) { return g * cosh(x); });
}
Tensor cosh(const Tensor& x) {
  return unary("cosh", function_of<fn::Cosh>, x, Keep::input,
               [](Gradient g, In x) { return g * sinh(x); });
}
Tensor erf(const Tensor& x) {
  return unary("erf", function_of<fn::Erf>, x, Keep::input, [](Gradient g, In x) {
    return g * (2 * std::numbers::inv_sqrtpi * exp(-square(x)));
  });
}

Tensor atan2(const Operand& y, const Operand& x) {
  return apply_promoted(BinaryOp{{"atan2", function_of<fn::Atan2>}, atan2_rule}, y, x);
}

Tensor hypot(const Operand& x, const Operand& y) {
  return apply_promoted(BinaryOp{{"hypot", function_of<fn::Hypot>}, hypot_rule}, x, y);
}

Tensor square(const Tensor& x) {
  return apply_unary(SquareOp{{"square", function_of<fn::Multiply>}}, x);
}

Tensor abs(const Tensor& x) {
  const DType dtype = checked_dtype("abs", x);
  if (dtype == DType::boolean) return clone(x);
  if (is_complex(dtype)) return hypot(real(x), imag(x));
  return apply_unary(AbsOp{{"abs", function_of<fn::Abs>}}, x);
}

Tensor sign(const Tensor& x) { return stepped("sign", function_of<fn::Sign>, x); }
Tensor floor(const Tensor& x) { return stepped("floor", function_of<fn::Floor>, x); }
Tensor ceil(const Tensor& x) { return stepped("ceil", function_of<fn::Ceil>, x); }
Tensor round(const Tensor& x) { return stepped("round", function_of<fn::Round>, x); }

Tensor isnan(const Tensor& x) {
  return apply(MapOp{"isnan", function_of<fn::NotEqual>, checked_dtype("isnan", x)}, x, x);
}

Tensor isinf(const Tensor& x) {
  const DType dtype = checked_dtype("isinf", x);
  if (is_complex(dtype)) return test_parts(x, isinf, logical_or);
  if (!is_floating(dtype)) return zeros_like(x, {.dtype = DType::boolean});
  return apply(MapOp{"isinf", function_of<fn::IsInf>, dtype}, x);
}

Tensor isfinite(const Tensor& x) {
  const DType dtype = checked_dtype("isfinite", x);
  if (is_complex(dtype)) return test_parts(x, isfinite, logical_and);
  if (!is_floating(dtype)) return ones_like(x, {.dtype = DType::boolean});
  return apply(MapOp{"isfinite", function_of<fn::IsFinite>, dtype}, x);
}

Tensor real(const Tensor& z) {
  return is_complex(checked_dtype("real", z)) ? apply(PartOp{"real", 0}, z) : z;
}

Tensor imag(const Tensor& z) {
  return is_complex(checked_dtype("imag", z)) ? apply(PartOp{"imag", 1}, z)
                                              : apply(ZeroPartOp(), z);
}

Tensor conj(const Tensor& z) {
  if (!is_complex(checked_dtype("conj", z))) return z;
  return apply_unary(SelfAdjointOp{{"conj", function_of<fn::Conj>}}, z);
}

Tensor angle(const Tensor& z) {
  if (is_complex(checked_dtype("angle", z))) return atan2(imag(z), real(z));
  return atan2(0, z + 0);  // The sum turns -0, which is not negative, into 0.
}

Tensor make_complex(const Tensor& re, const Tensor& im) {
  constexpr const char* op = "make_complex";

  check_floating(op, "the real part", re);
  check_floating(op, "the imaginary part", im);
  const DType dtype = real_dtype(promote(common_dtype(op, {re, im}), DType::complex64));
  return apply(MakeComplexOp(), astype(re, dtype), astype(im, dtype));
}

}  // namespace spool
