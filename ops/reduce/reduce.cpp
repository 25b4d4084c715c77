// The reductions that are one fold each, and cumsum.
#include <spool/ops/reduce/reduce.h>

#include <algorithm>
#include <cmath>
#include <span>

#include <spool/autograd/convert.h>
#include <spool/autograd/record.h>
#include <spool/core/check.h>
#include <spool/core/dispatch.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/detail/fold.h>
#include <spool/ops/shape/shape.h>

namespace spool {
namespace {

using namespace detail;

DType sum_dtype(DType dtype) { return is_differentiable(dtype) ? dtype : DType::int64; }

Tensor folded(const FoldTask& task, const Tensor& x, const ReducedAxes& axes, DType dtype) {
  Tensor y = allocate(axes.result, dtype, x.device());
  fold_into(task, y, x, axes.kept);
  return y;
}

/// A gradient with its reduced axes put back, over `divisor`, which 16 bits may not hold.
Tensor shared_out(const Tensor& gradient, const Shape& kept, const Operand& divisor) {
  const Tensor wide = astype(reshape(gradient, kept), compute_dtype(gradient.dtype()));
  return astype(wide / divisor, gradient.dtype());
}

/// For each element of a matrix, the product of the others in its row. Multiplying the two halves
/// of a row together halves the problem, so the work is linear and nothing is divided.
Tensor product_of_others(const Tensor& rows) {
  const std::int64_t size = rows.size(1);
  if (size <= 1) return ones_like(rows);
  const std::int64_t half = ceil_div(size, 2);
  const Tensor even = size % 2 == 0 ? rows : pad(rows, 0, 1, {.value = 1});
  const Tensor halves = reshape(even, {rows.size(0), 2, half});
  const Tensor other_pairs = product_of_others(select(halves, 1, 0) * select(halves, 1, 1));
  return slice(flatten(unsqueeze(other_pairs, 1) * flip(halves, 1), 1), 1, 0, size);
}

Tensor product_of_others(const Tensor& x, const Shape& kept) {
  if (x.numel() == 0) return x;
  const Shape order = with_reduced_last(kept);
  Shape inverse = order;
  for (std::int64_t axis = 0; axis < order.rank(); ++axis) inverse[order[axis]] = axis;
  const Tensor arranged = permute(x, order);
  const Tensor others = product_of_others(reshape(arranged, {kept.numel(), -1}));
  return permute(reshape(others, arranged.shape()), inverse);
}

/// Whether dividing these products by a factor gives the product of the others, as it does unless
/// one has left the normal range. Asking a GPU would make the host wait.
bool can_divide(const Tensor& products) {
  const DType dtype = products.dtype();
  if (!products.device().is_cpu() || (dtype != DType::float32 && dtype != DType::float64)) {
    return false;
  }
  bool are_normal = false;
  dispatch<NativeFloats>(dtype, [&]<class T>() {
    const std::span values(products.data<T>(), products.numel());
    are_normal = std::ranges::all_of(values, [](T value) { return std::isnormal(value); });
  });
  return are_normal;
}

ReducedAxes ordered_axes(const char* op, const Tensor& x, const ReduceOptions& options) {
  ReducedAxes axes(op, x, options.axes, options.keepdims);
  if (is_complex(x.dtype())) fail("{}: the input is {}, which has no order", op, x.dtype());
  if (axes.count == 0) {
    fail("{}: the input has shape {}, and an empty axis has no extreme", op, x.shape());
  }
  return axes;
}

Tensor extreme(const char* op, Fold fold, const Tensor& x, const ReduceOptions& options) {
  const OpScope scope(op);
  const ReducedAxes axes = ordered_axes(op, x, options);
  Tensor y = folded({.fold = fold}, x, axes, x.dtype());
  if (is_recorded(x)) {
    record(op, {x}, y, [kept = axes.kept](Backward& tape) {
      const Tensor input = tape.saved(0);
      const Tensor is_extreme = logical_or(input == reshape(tape.saved(1), kept), isnan(input));
      const Tensor ties = allocate(kept, DType::int64, input.device());
      fold_into({.fold = Fold::sum}, ties, is_extreme, kept);
      tape.set(0, where(is_extreme, shared_out(tape.grad(), kept, ties), 0));
    }).save(x, y);
  }
  scope.check(y, x);
  return y;
}

Tensor truth(const char* op, Fold fold, const Tensor& x, const ReduceOptions& options) {
  const OpScope scope(op);
  const ReducedAxes axes(op, x, options.axes, options.keepdims);
  if (axes.count == 0) {
    return full(axes.result, fold == Fold::min, {.dtype = DType::boolean, .device = x.device()});
  }
  return folded({.fold = fold}, astype(x, DType::boolean), axes, DType::boolean);
}

}  // namespace

Tensor sum(const Tensor& x, const ReduceOptions& options) {
  const OpScope scope("sum");
  const ReducedAxes axes("sum", x, options.axes, options.keepdims);
  Tensor y = folded({.fold = Fold::sum}, x, axes, sum_dtype(x.dtype()));
  if (is_recorded(x)) {
    record("sum", {x}, y, [kept = axes.kept](Backward& tape) {
      const Tensor& gradient = tape.grad();
      const Shape& shape = tape.input(0).shape;
      tape.set(0, broadcast_to(gradient.rank() == 0 ? gradient : reshape(gradient, kept), shape));
    });
  }
  scope.check(y, x);
  return y;
}

Tensor mean(const Tensor& x, const ReduceOptions& options) {
  const OpScope scope("mean");
  const ReducedAxes axes("mean", x, options.axes, options.keepdims);
  const auto count = static_cast<double>(axes.count);
  const FoldTask task{.fold = Fold::sum, .divisor = count};
  if (!is_differentiable(x.dtype())) {
    return scope.checked(folded(task, astype(x, DType::float32), axes, DType::float32), x);
  }
  Tensor y = folded(task, x, axes, x.dtype());
  if (is_recorded(x)) {
    record("mean", {x}, y, [kept = axes.kept, count](Backward& tape) {
      tape.set(0, broadcast_to(shared_out(tape.grad(), kept, count), tape.input(0).shape));
    });
  }
  scope.check(y, x);
  return y;
}

Tensor prod(const Tensor& x, const ReduceOptions& options) {
  const OpScope scope("prod");
  const ReducedAxes axes("prod", x, options.axes, options.keepdims);
  Tensor y = folded({.fold = Fold::prod}, x, axes, sum_dtype(x.dtype()));
  if (is_recorded(x)) {
    record("prod", {x}, y, [kept = axes.kept](Backward& tape) {
      const DType dtype = tape.input(0).dtype;
      const Tensor input = astype(tape.saved(0), compute_dtype(dtype));
      const Tensor others = !grad_enabled() && can_divide(tape.saved(1))
                                ? reshape(tape.saved(1), kept) / input
                                : product_of_others(input, kept);
      tape.set(0, astype(reshape(tape.grad(), kept) * conj(others), dtype));
    }).save(x, y);
  }
  scope.check(y, x);
  return y;
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  const OpScope scope("sum_to");
  check_defined("sum_to", "the input", x);
  if (x.shape() == shape) return x;
  if (!broadcasts_to(shape, x.shape())) {
    fail("sum_to: the shape {} does not broadcast to the input's, {}", shape, x.shape());
  }
  Shape kept = Shape::filled(x.rank() - shape.rank(), 1);
  for (const std::int64_t size : shape) kept.push_back(size);
  Tensor y = allocate(shape, sum_dtype(x.dtype()), x.device());
  fold_into({.fold = Fold::sum}, y, x, kept);
  if (is_recorded(x)) {
    record("sum_to", {x}, y,
           [](Backward& tape) { tape.set(0, broadcast_to(tape.grad(), tape.input(0).shape)); });
  }
  scope.check(y, x);
  return y;
}

Tensor max(const Tensor& x, const ReduceOptions& options) {
  return extreme("max", Fold::max, x, options);
}

Tensor min(const Tensor& x, const ReduceOptions& options) {
  return extreme("min", Fold::min, x, options);
}

Tensor argmax(const Tensor& x, const ReduceOptions& options) {
  const OpScope scope("argmax");
  return folded({.fold = Fold::argmax}, x, ordered_axes("argmax", x, options), DType::int64);
}

Tensor argmin(const Tensor& x, const ReduceOptions& options) {
  const OpScope scope("argmin");
  return folded({.fold = Fold::argmin}, x, ordered_axes("argmin", x, options), DType::int64);
}

Tensor all(const Tensor& x, const ReduceOptions& options) {
  return truth("all", Fold::min, x, options);
}

Tensor any(const Tensor& x, const ReduceOptions& options) {
  return truth("any", Fold::max, x, options);
}

Tensor cumsum(const Tensor& x, std::int64_t axis, const CumsumOptions& options) {
  const OpScope scope("cumsum");
  check_defined("cumsum", "the input", x);
  axis = normalize_axis("cumsum", axis, x.rank());
  const DType dtype = sum_dtype(x.dtype());
  const Tensor input = packed(x, compute_dtype(dtype));
  const Tensor sums = allocate(x.shape(), input);
  if (x.numel() > 0) {
    const auto reals = [](const Tensor& z) { return is_complex(z.dtype()) ? parts_view(z) : z; };
    const Tensor out = reals(sums);
    backend(x.device())
        .reduce.cumsum(out, reals(input), split_at(out.shape(), axis), options.exclusive,
                       options.reverse);
  }
  Tensor y = packed(sums, dtype);
  if (is_recorded(x)) {
    const CumsumOptions adjoint{.exclusive = options.exclusive, .reverse = !options.reverse};
    record("cumsum", {x}, y,
           [axis, adjoint](Backward& tape) { tape.set(0, cumsum(tape.grad(), axis, adjoint)); });
  }
  scope.check(y, x);
  return y;
}

}  // namespace spool
