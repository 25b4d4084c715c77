// What the elementwise ops share: promotion, checks, the call of the kernel, and recording.
#pragma once

#include <cstddef>
#include <cstdint>

#include <spool/autograd/convert.h>
#include <spool/autograd/fingerprint.h>
#include <spool/autograd/record.h>
#include <spool/autograd/widen.h>
#include <spool/ops/elementwise/detail/kernels.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>

namespace spool::detail {

/// Boolean, integer, floating and complex, in that order.
constexpr int kind_of(DType dtype) {
  return int{dtype != DType::boolean} + int{is_differentiable(dtype)} + int{is_complex(dtype)};
}

/// The dtype to which the operands promote. Throws unless one is a tensor, and all that are, are
/// set and on one device.
DType common_dtype(const char* op, const Operands& in);
/// The same where the first is a tensor that takes no part in promotion.
DType common_dtype_of_rest(const char* op, const Operands& in);
/// The dtype in which `function` takes values of `dtype`: float32 if it takes no integers. Throws
/// if there is none.
DType widen_for(const char* op, Function function, DType dtype);
/// Whether `operand` is an integer number outside the range of `dtype`, an integer type.
bool overflows(const Operand& operand, DType dtype);
/// Throws if one does. For ops whose result would not be right even modulo the range.
void check_in_range(const char* op, const Operands& in, DType dtype);

/// A new tensor that holds function(in...), for operands as ElementwiseKernels::map takes them.
/// Throws if they do not broadcast. Not recorded.
Tensor map(const char* op, Function function, DType dtype, const Operands& in);
/// The same for a rule with recording off. The first operand is the gradient that the rule
/// received, and has the result's shape and dtype. It is overwritten if nobody else can see it.
Tensor map_gradient(Function function, const Operands& in);
/// The same for the last use of the tape's gradient, as function(gradient, other).
Tensor map_gradient(Function function, Backward& tape, const Operand& other);

inline DType dtype_for(const char* op, Function function, const Operands& in) {
  const DType dtype = common_dtype(op, in);
  return function.takes(dtype) ? dtype : widen_for(op, function, dtype);
}

/// The dtype to which the operands are converted for a result of `dtype`. That is float32 for a
/// 16-bit result with a tensor of another dtype, such as a count, which 16 bits may not hold.
inline DType working_dtype(DType dtype, const Operands& in) {
  for (int i = 0; is_half(dtype) && i < in.size(); ++i) {
    const Tensor* x = in[i].tensor();
    if (x != nullptr && x->dtype() != dtype && x->dtype() != DType::boolean) return DType::float32;
  }
  return dtype;
}

/// y in `dtype`, on the tape.
inline Tensor rounded(Tensor y, DType dtype) {
  return y.dtype() == dtype ? std::move(y) : astype(y, dtype);
}

/// function(x), with x checked and converted. Not recorded.
Tensor map_unary(const char* op, Function function, const Tensor& x);

/// An operand that owns its tensor, if that had to be converted or comes from the tape. The
/// conversion is recorded, so no rule meets a mixture of dtypes.
class Argument : public Operand {
 public:
  Argument(const Operand& operand, DType dtype) : Operand(operand) {
    if (tensor() != nullptr && tensor()->dtype() != dtype) own(astype(*tensor(), dtype));
  }
  /// The tensor, or the number if that is unset.
  Argument(Tensor tensor, const Scalar& number) : Operand(number) {
    if (tensor.defined()) own(std::move(tensor));
  }
  Argument(const Argument&) = delete;
  Argument& operator=(const Argument&) = delete;
  ~Argument() = default;

  /// The tensor for the tape, which is unset for a number.
  const Tensor& input() const { return tensor() != nullptr ? *tensor() : owned_; }

 private:
  void own(Tensor tensor) {
    owned_ = std::move(tensor);
    static_cast<Operand&>(*this) = owned_;
  }

  Tensor owned_;
};

/// The operands of a binary op in their working dtype, and its result.
struct BinaryCall {
  BinaryCall(const char* name, Function function, const Operand& first, const Operand& second)
      : BinaryCall(name, function, first, second, dtype_for(name, function, {first, second})) {}

  /// Whether the result must be recorded.
  bool is_recorded() const { return detail::is_recorded(a.input(), b.input()); }
  /// Whichever operand is a number, if one is.
  const Scalar& number() const { return a.tensor() == nullptr ? a.scalar() : b.scalar(); }

  template <class Rule>
  Node& record(Rule rule) const {
    if (Fingerprint* print = Fingerprint::current()) print->add_number(number());
    return detail::record(op, {a.input(), b.input()}, y, std::move(rule));
  }

  Tensor result() && { return rounded(std::move(y), dtype); }

  /// The result, recorded if need be with `rule(tape, g, a, b)`, for which both operands are saved.
  /// The rule sees no 16-bit floats.
  template <class Rule>
  Tensor with_rule(Rule rule) && {
    if (is_recorded()) {
      record([rule, number = number()](Backward& tape) {
        rule(tape, widened(tape.grad()), Argument(widened(tape.saved(0)), number),
             Argument(widened(tape.saved(1)), number));
      }).save(a.input(), b.input());
    }
    return std::move(*this).result();
  }

  const char* op;
  DType dtype;  ///< Of the result.
  Argument a;
  Argument b;
  Tensor y;  ///< In the working dtype.

 private:
  BinaryCall(const char* name, Function function, const Operand& first, const Operand& second,
             DType promoted)
      : BinaryCall(name, function, first, second, promoted,
                   working_dtype(promoted, {first, second})) {}
  BinaryCall(const char* name, Function function, const Operand& first, const Operand& second,
             DType promoted, DType working)
      : op(name),
        dtype(promoted),
        a(first, working),
        b(second, working),
        y(map(name, function, working, {a, b})) {}
};

/// Gives an input that may have been broadcast its gradient, which may have been widened.
void set_summed(Backward& tape, std::size_t input, Tensor gradient);
/// The rule of a function that is flat wherever it is continuous.
void set_zeros(Backward& tape, std::size_t input);

/// Which tensor a unary op keeps for its rule.
enum class Keep : std::uint8_t { input, output };
/// The gradient of the input, from that of the output and the kept tensor.
using UnaryRule = Tensor (*)(const Tensor& g, const Tensor& kept);

/// function(x), recorded if need be. The rule sees no 16-bit floats: for those the input is kept,
/// and an output is computed again in float32.
Tensor unary(const char* op, Function function, const Tensor& x, Keep keep, UnaryRule rule);

/// A function whose gradient is one kernel, `backward(g, x)`. The tape points to it, so it must be
/// a constant with static storage.
struct Activation {
  const char* op;
  Function forward;
  Function backward;
  /// The second derivative at x, from recorded ops. `slope` is the first.
  Tensor (*curvature)(const Tensor& x, const Tensor& slope);

  /// The function of x, recorded if need be.
  Tensor operator()(const Tensor& x) const;
  /// Its derivative, likewise, for float32 or float64.
  Tensor slope(const Tensor& x) const;
};

}  // namespace spool::detail
