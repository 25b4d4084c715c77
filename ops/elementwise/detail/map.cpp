#include <spool/ops/elementwise/detail/map.h>

#include <optional>

#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/create/create.h>

namespace spool::detail {
namespace {

/// What a number becomes when no tensor of its kind is there to say.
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
  for (int i = 0; i < in.size(); ++i) {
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

DType promote_from(const char* op, const Operands& in, int first) {
  check_tensors(op, in);
  std::optional<DType> with_axes;
  std::optional<DType> without_axes;
  std::optional<DType> of_numbers;
  for (int i = first; i < in.size(); ++i) {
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

[[gnu::cold, gnu::noinline]] void check_result(const OpScope& scope, const Tensor& result,
                                               const Operands& in) {
  Tensor inputs[Operands::most];
  for (int i = 0; i < in.size(); ++i) {
    if (in[i].tensor() != nullptr) inputs[i] = *in[i].tensor();
  }
  scope.check(result, TensorList(inputs));
}

}  // namespace

DType common_dtype(const char* op, const Operands& in) {
  // The usual case needs no promotion: tensors that agree, and numbers of no higher kind.
  const Tensor* lead = in[0].tensor() != nullptr ? in[0].tensor() : in[in.size() - 1].tensor();
  bool agree = lead != nullptr && lead->defined();
  for (int i = 0; i < in.size() && agree; ++i) {
    const Tensor* x = in[i].tensor();
    agree = x == nullptr
                ? kind_of(in[i].scalar().dtype()) <= kind_of(lead->dtype())
                : x->defined() && x->dtype() == lead->dtype() && x->device() == lead->device();
  }
  return agree ? lead->dtype() : promote_from(op, in, 0);
}

DType common_dtype_of_rest(const char* op, const Operands& in) { return promote_from(op, in, 1); }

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
  for (int i = 0; i < in.size(); ++i) {
    if (overflows(in[i], dtype)) {
      fail("{}: the number {} is outside the range of {}; widen the tensor with astype", op,
           in[i].scalar().real(), dtype);
    }
  }
}

Tensor map(const char* op, Function function, DType dtype, const Operands& in) {
  const OpScope scope(op);
  int index = 0;
  while (in[index].tensor() == nullptr) ++index;
  const Device device = in[index].tensor()->device();
  const Shape* shape = &in[index].tensor()->shape();
  std::optional<Shape> stretched;
  while (++index < in.size()) {
    const Tensor* x = in[index].tensor();
    if (x == nullptr || x->shape() == *shape) continue;
    stretched = broadcast_shapes(op, *shape, x->shape());
    shape = &*stretched;
  }
  Tensor out = allocate(*shape, function.is_predicate ? DType::boolean : dtype, device);
  if (out.numel() > 0) backend(device).elementwise.map(function, dtype, out, in);
  if (scope.is_active()) check_result(scope, out, in);
  return out;
}

Tensor map_gradient(Function function, const Operands& in) {
  const Tensor& g = *in[0].tensor();
  Tensor out = is_exclusive(g) ? g : allocate(g.shape(), g);
  if (out.numel() > 0) backend(g.device()).elementwise.map(function, g.dtype(), out, in);
  return out;
}

Tensor map_gradient(Function function, Backward& tape, const Operand& other) {
  Tensor g = tape.take_grad();
  if (!is_exclusive(g)) return map_gradient(function, {g, other});
  if (g.numel() > 0) backend(g.device()).elementwise.map(function, g.dtype(), g, {g, other});
  return g;
}

Tensor map_unary(const char* op, Function function, const Tensor& x) {
  check_defined(op, "the input", x);
  if (function.takes(x.dtype())) return map(op, function, x.dtype(), {x});
  const DType dtype = widen_for(op, function, x.dtype());
  return map(op, function, dtype, {astype(x, dtype)});
}

void set_summed(Backward& tape, std::size_t input, Tensor gradient) {
  const TensorType& type = tape.input(input);
  if (gradient.shape() != type.shape) gradient = sum_to(gradient, type.shape);
  tape.set(input, rounded(std::move(gradient), type.dtype));
}

void set_zeros(Backward& tape, std::size_t input) {
  if (!tape.needs(input)) return;
  const TensorType& type = tape.input(input);
  tape.set(input, zeros(type.shape, {.dtype = type.dtype, .device = type.device}));
}

Tensor unary(const char* op, Function function, const Tensor& x, Keep keep, UnaryRule rule) {
  Tensor y = map_unary(op, function, x);
  if (!is_recorded(x)) return y;
  if (is_half(x.dtype())) {
    record(op, {x}, y, [=](Backward& tape) {
      Tensor kept = widened(tape.saved(0));
      if (keep == Keep::output) kept = unary(op, function, kept, keep, rule);
      set_summed(tape, 0, rule(widened(tape.grad()), kept));
    }).save(x);
  } else {
    record(op, {x}, y, [rule](Backward& tape) {
      tape.set(0, rule(tape.grad(), tape.saved(0)));
    }).save(keep == Keep::input ? x : y);
  }
  return y;
}

Tensor Activation::operator()(const Tensor& x) const {
  Tensor y = map_unary(op, forward, x);
  if (is_recorded(x)) {
    record(op, {x}, y, [this](Backward& tape) {
      if (!grad_enabled()) return tape.set(0, map_gradient(backward, tape, tape.saved(0)));
      set_summed(tape, 0, widened(tape.grad()) * slope(widened(tape.saved(0))));
    }).save(x);
  }
  return y;
}

Tensor Activation::slope(const Tensor& x) const {
  Tensor y = map(op, backward, x.dtype(), {1, x});
  if (is_recorded(x)) {
    record(op, {x}, y, [this](Backward& tape) {
      tape.set(0, tape.grad() * curvature(tape.saved(0), tape.saved(1)));
    }).save(x, y);
  }
  return y;
}

}  // namespace spool::detail
