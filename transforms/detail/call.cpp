#include <spool/transforms/detail/call.h>

#include <spool/autograd/convert.h>
#include <spool/core/check.h>
#include <spool/ops/create/create.h>
#include <spool/transforms/detail/lenient_grad.h>

namespace spool::detail {

Call::Call(const char* op, TensorList inputs, bool create_graph)
    : op_(op), create_graph_(create_graph) {
  for (const Tensor& input : inputs) {
    check_defined(op, fmt::format("input {}", inputs_.size()), input);
    // A new node for each input keeps apart the derivatives of a tensor that is listed twice.
    if (create_graph_ && input.requires_grad()) {
      inputs_.push_back(clone(input));
    } else {
      inputs_.push_back(detach(input).set_requires_grad(is_differentiable(input.dtype())));
    }
  }
}

void Call::run(const TensorFunction& function) {
  output_ = function(inputs_);
  check_defined(op_, "the function's result", output_);
  if (!is_differentiable(output_.dtype())) {
    fail("{}: the function's result is {}, which has no derivative", op_, output_.dtype());
  }
}

Tensor Call::handed_back(const Tensor& result) const {
  return create_graph_ ? result : detach(result);
}

Call::Tensors Call::scalar_gradient() const {
  if (output_.numel() != 1 || is_complex(output_.dtype())) {
    fail("{}: the function's result is {} {}, not one real number", op_, output_.dtype(),
         output_.shape());
  }
  return grad_or_zeros({output_}, {ones_like(output_)}, inputs_, true);
}

void Call::check_directions(std::string_view noun, TensorList directions) const {
  if (directions.size() != inputs_.size()) {
    fail("{}: there are {} inputs, but {} {}s", op_, inputs_.size(), directions.size(), noun);
  }
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (!directions[i].defined()) continue;
    check_like(fmt::format("{} {}", noun, i), directions[i], "its input", inputs_[i]);
  }
}

void Call::check_like(std::string_view name, const Tensor& x, std::string_view model_name,
                      const Tensor& model) const {
  check_same_type(op_, name, x, model_name, model);
  if (x.shape() != model.shape()) {
    fail("{}: {} has shape {}, but {} has {}", op_, name, x.shape(), model_name, model.shape());
  }
}

void Call::check_real() const {
  const auto check = [&](const Tensor& x) {
    if (!is_complex(x.dtype())) return;
    fail("{}: the inputs and the result must be real, not {}; jvp, vjp and hvp take complex ones",
         op_, x.dtype());
  };
  for (const Tensor& x : inputs_) check(x);
  check(output_);
}

}  // namespace spool::detail
