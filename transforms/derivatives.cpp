#include <spool/transforms/derivatives.h>

#include <algorithm>
#include <utility>

#include <spool/autograd/convert.h>
#include <spool/autograd/rule.h>
#include <spool/core/capture.h>
#include <spool/core/random_state.h>
#include <spool/core/raw.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/create/create.h>
#include <spool/ops/elementwise/math.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <spool/transforms/detail/call.h>
#include <spool/transforms/detail/forward_sweep.h>
#include <spool/transforms/detail/lenient_grad.h>

namespace spool {

using namespace detail;

namespace {

using Tensors = std::vector<Tensor>;

JvpResult push_forward(const TensorFunction& function, TensorList inputs, TensorList tangents,
                       bool create_graph, bool cuts_tape) {
  Call call("jvp", inputs, create_graph);
  call.check_directions("tangent", tangents);
  TangentLevel level(create_graph, cuts_tape);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& x = call.inputs()[i];
    if (x.requires_grad() && tangents[i].defined()) level.seed(x, tangents[i]);
  }
  call.run(function);
  const Tensor tangent = level.tangent_of(call.output());
  return {call.handed_back(call.output()),
          tangent.defined() ? call.handed_back(tangent) : zeros_like(call.output())};
}

/// `count` tensors like `model`, stacked, which are 1 at the elements from `first` on in turn.
Tensor unit_vectors(const Tensor& model, std::int64_t first, std::int64_t count) {
  Shape shape = model.shape();
  shape.insert(0, count);
  Tensor units = zeros(shape, {.dtype = model.dtype(), .device = model.device()});
  fill(view(units, {count}, {model.numel() + 1}, first), 1);
  return units;
}

Shape jacobian_shape(const Tensor& y, const Tensor& x) {
  Shape shape = y.shape();
  for (const std::int64_t size : x.shape()) shape.push_back(size);
  return shape;
}

/// The Jacobians of `y`, by a backward pass for each of its elements.
Tensors jacobians_by_rows(const Tensor& y, const Tensors& inputs, bool create_graph) {
  std::vector<Tensors> rows(inputs.size());
  for (std::int64_t element = 0; element < y.numel(); ++element) {
    const Tensor seed = view(unit_vectors(y, element, 1), y.shape());
    const Tensors row = grad_or_zeros({y}, {seed}, inputs, create_graph);
    for (std::size_t i = 0; i < row.size(); ++i) rows[i].push_back(row[i]);
  }
  Tensors results(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].requires_grad()) continue;
    const Shape shape = jacobian_shape(y, inputs[i]);
    results[i] = rows[i].empty() ? allocate(shape, inputs[i]) : reshape(stack(rows[i]), shape);
  }
  return results;
}

/// Whether one backward pass agrees. It does not if a backward is not linear, as one that clips.
bool has_sum_of_rows(const Tensor& matrix, const Tensor& y, const Tensor& x) {
  const NoGrad unrecorded;
  const Tensor expected = flatten(grad_or_zeros({y}, {ones_like(y)}, {x}, false)[0]);
  const Tensor error = abs(sum_to(matrix, expected.shape()) - expected);
  const double tolerance = x.dtype() == DType::float64 ? 1e-10 : 1e-4;
  return allows_shortcut(all(error <= tolerance * max(sum_to(abs(matrix), expected.shape()))));
}

/// One Jacobian, by a tangent for each element of x. Unset where that may not give what backward
/// passes would: past a hook or an unusual custom op, or if a 0 met an infinite slope.
Tensor jacobian_by_columns(const Tensor& y, const Tensor& x, bool create_graph) try {
  if (x.numel() == 0) return allocate(jacobian_shape(y, x), x);
  const ForwardSweep sweep(x, y);
  if (sweep.has_hooks()) return {};
  const GradMode recorded(create_graph);
  Tensors columns;
  for (std::int64_t first = 0; first < x.numel(); first = std::ssize(columns)) {
    const std::int64_t count = std::min(sweep.directions_at_once(), x.numel() - first);
    const Tensors found = sweep.tangents(unstack(unit_vectors(x, first, count)));
    columns.insert(columns.end(), found.begin(), found.end());
  }
  // One transposition is far faster than interleaving the columns an element at a time.
  Tensor matrix = reshape(stack(std::exchange(columns, {})), {x.numel(), y.numel()});
  matrix = contiguous(transpose(matrix));
  matrix = to(astype(matrix, x.dtype()), x.device());
  if (!allows_shortcut(logical_not(any(isnan(matrix))))) return {};
  if (sweep.has_custom_ops() && !has_sum_of_rows(matrix, y, x)) return {};
  return reshape(matrix, jacobian_shape(y, x));
} catch (const NoDerivative&) {
  return {};
}

Tensors jacobians(const Tensor& y, const Tensors& inputs, bool create_graph) {
  std::int64_t columns = 0;
  for (const Tensor& x : inputs) columns += x.requires_grad() ? x.numel() : 0;
  if (y.numel() <= columns) return jacobians_by_rows(y, inputs, create_graph);
  Tensors results(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].requires_grad()) continue;
    results[i] = jacobian_by_columns(y, inputs[i], create_graph);
    if (!results[i].defined()) return jacobians_by_rows(y, inputs, create_graph);
  }
  return results;
}

}  // namespace

VjpResult vjp(const TensorFunction& function, TensorList inputs, const Tensor& cotangent,
              const DerivativeOptions& options) {
  const RecordedCall call("vjp", function, inputs, options.create_graph);
  call.check_like("the cotangent", cotangent, "the function's result", call.output());
  return {call.handed_back(call.output()),
          grad_or_zeros({call.output()}, {cotangent}, call.inputs(), options.create_graph)};
}

JvpResult jvp(const TensorFunction& function, TensorList inputs, TensorList tangents,
              const DerivativeOptions& options) {
  if (options.create_graph) {
    return push_forward(function, inputs, tangents, true, forward_mode.cuts_tape);
  }
  const RandomState before = random_state();
  const std::uint64_t cuts_before = cuts_reached();
  try {
    JvpResult result = push_forward(function, inputs, tangents, false, /*cuts_tape=*/true);
    if (cuts_reached() == cuts_before) return result;
  } catch (...) {
    if (cuts_reached() == cuts_before) throw;
  }
  // The function runs a backward pass of its own.
  cuts_reached() = cuts_before;
  if (random_state() != before) set_random_state(before);
  return push_forward(function, inputs, tangents, false, /*cuts_tape=*/false);
}

Tensors jacobian(const TensorFunction& function, TensorList inputs,
                 const DerivativeOptions& options) {
  const RecordedCall call("jacobian", function, inputs, options.create_graph);
  call.check_real();
  return jacobians(call.output(), call.inputs(), options.create_graph);
}

std::vector<Tensors> hessian(const TensorFunction& function, TensorList inputs,
                             const DerivativeOptions& options) {
  const RecordedCall call("hessian", function, inputs, options.create_graph);
  const Tensors gradients = call.scalar_gradient();
  call.check_real();
  std::vector<Tensors> blocks;
  for (const Tensor& gradient : gradients) {
    blocks.push_back(gradient.defined()
                         ? jacobians_by_rows(gradient, call.inputs(), options.create_graph)
                         : Tensors(inputs.size()));
  }
  return blocks;
}

Tensors hvp(const TensorFunction& function, TensorList inputs, TensorList vectors,
            const DerivativeOptions& options) {
  const RecordedCall call("hvp", function, inputs, options.create_graph);
  call.check_directions("vector", vectors);
  return grad_or_zeros(call.scalar_gradient(), vectors, call.inputs(), options.create_graph);
}

}  // namespace spool
