#include <spool/autograd/convert.h>
#include <spool/autograd/grad_mode.h>
#include <spool/core/check.h>
#include <spool/core/raw.h>
#include <spool/ops/concat/concat.h>
#include <spool/ops/create/create.h>
#include <spool/ops/shape/shape.h>
#include <spool/transforms/derivatives.h>
#include <spool/transforms/detail/lenient_grad.h>

namespace spool {

using namespace detail;

namespace {

using Tensors = std::vector<Tensor>;

/// One recorded call of the user's function. Recording is on while the object lives.
class Call {
 public:
  Call(const char* op, const TensorFunction& function, TensorList inputs,
       const DerivativeOptions& options)
      : op_(op), create_graph_(options.create_graph) {
    for (const Tensor& input : inputs) {
      check_defined(op, fmt::format("input {}", inputs_.size()), input);
      // A new node for each input keeps apart the derivatives of a tensor that is listed twice.
      if (create_graph_ && input.requires_grad()) {
        inputs_.push_back(clone(input));
      } else {
        inputs_.push_back(detach(input).set_requires_grad(is_differentiable(input.dtype())));
      }
    }
    output_ = function(inputs_);
    check_defined(op, "the function's result", output_);
    if (!is_differentiable(output_.dtype())) {
      fail("{}: the function's result is {}, which has no derivative", op, output_.dtype());
    }
  }

  const Tensors& inputs() const { return inputs_; }
  const Tensor& recorded_output() const { return output_; }
  /// The output as the caller should have it.
  Tensor output() const { return create_graph_ ? output_ : detach(output_); }

  Tensors pull_back(const Tensor& seed, bool create_graph) const {
    return gradients({output_}, {seed}, inputs_, create_graph);
  }

  /// The recorded gradient of an output that is one real number.
  Tensors scalar_gradient() const {
    if (output_.numel() != 1 || is_complex(output_.dtype())) {
      fail("{}: the function's result is {} {}, not one real number", op_, output_.dtype(),
           output_.shape());
    }
    return pull_back(ones_like(output_), true);
  }

  void check_like(std::string_view name, const Tensor& x, std::string_view model_name,
                  const Tensor& model) const {
    check_same_type(op_, name, x, model_name, model);
    if (x.shape() != model.shape()) {
      fail("{}: {} has shape {}, but {} has {}", op_, name, x.shape(), model_name, model.shape());
    }
  }

  void check_directions(std::string_view noun, TensorList directions) const {
    if (directions.size() != inputs_.size()) {
      fail("{}: there are {} inputs, but {} {}s", op_, inputs_.size(), directions.size(), noun);
    }
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (!directions[i].defined()) continue;
      check_like(fmt::format("{} {}", noun, i), directions[i], "its input", inputs_[i]);
    }
  }

  /// The Jacobians of `y`, which was computed from the inputs.
  Tensors jacobians(const Tensor& y) const {
    for (const Tensor& x : inputs_) check_real(x);
    check_real(y);
    std::vector<Tensors> rows(inputs_.size());
    for (std::int64_t element = 0; element < y.numel(); ++element) {
      const Tensor seed = zeros_like(y);
      fill(view(seed, {}, {}, element), 1);
      const Tensors row = gradients({y}, {seed}, inputs_, create_graph_);
      for (std::size_t i = 0; i < row.size(); ++i) rows[i].push_back(row[i]);
    }
    Tensors results(inputs_.size());
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (!inputs_[i].requires_grad()) continue;
      Shape shape = y.shape();
      for (const std::int64_t size : inputs_[i].shape()) shape.push_back(size);
      results[i] = rows[i].empty() ? allocate(shape, inputs_[i]) : reshape(stack(rows[i]), shape);
    }
    return results;
  }

  /// lenient_grad, with zeros for the inputs that are not reached.
  static Tensors gradients(TensorList outputs, TensorList seeds, TensorList inputs,
                           bool create_graph) {
    Tensors results = lenient_grad(outputs, seeds, inputs, create_graph);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].requires_grad() && !results[i].defined()) results[i] = zeros_like(inputs[i]);
    }
    return results;
  }

 private:
  void check_real(const Tensor& x) const {
    if (is_complex(x.dtype())) {
      fail("{}: the inputs and the result must be real, not {}; jvp, vjp and hvp take complex ones",
           op_, x.dtype());
    }
  }

  GradMode recording_{true};
  const char* op_;
  bool create_graph_;
  Tensors inputs_;
  Tensor output_;
};

}  // namespace

VjpResult vjp(const TensorFunction& function, TensorList inputs, const Tensor& cotangent,
              const DerivativeOptions& options) {
  const Call call("vjp", function, inputs, options);
  call.check_like("the cotangent", cotangent, "the function's result", call.output());
  return {call.output(), call.pull_back(cotangent, options.create_graph)};
}

JvpResult jvp(const TensorFunction& function, TensorList inputs, TensorList tangents,
              const DerivativeOptions& options) {
  const Call call("jvp", function, inputs, options);
  call.check_directions("tangent", tangents);
  // The gradient is linear in its seed, so a second VJP, by the seed, gives the JVP.
  const Tensor seed = zeros_like(call.output(), {.requires_grad = true});
  return {call.output(),
          Call::gradients(call.pull_back(seed, true), tangents, {seed}, options.create_graph)[0]};
}

Tensors jacobian(const TensorFunction& function, TensorList inputs,
                 const DerivativeOptions& options) {
  const Call call("jacobian", function, inputs, options);
  return call.jacobians(call.recorded_output());
}

std::vector<Tensors> hessian(const TensorFunction& function, TensorList inputs,
                             const DerivativeOptions& options) {
  const Call call("hessian", function, inputs, options);
  std::vector<Tensors> blocks;
  for (const Tensor& gradient : call.scalar_gradient()) {
    blocks.push_back(gradient.defined() ? call.jacobians(gradient) : Tensors(inputs.size()));
  }
  return blocks;
}

Tensors hvp(const TensorFunction& function, TensorList inputs, TensorList vectors,
            const DerivativeOptions& options) {
  const Call call("hvp", function, inputs, options);
  call.check_directions("vector", vectors);
  return Call::gradients(call.scalar_gradient(), vectors, call.inputs(), options.create_graph);
}

}  // namespace spool
