#include <algorithm>
#include <optional>

#include <spool/autograd/custom_op.h>
#include <spool/autograd/layout_trial.h>
#include <spool/autograd/record.h>
#include <spool/autograd/tape_watch.h>
#include <spool/core/check.h>
#include <spool/core/op_scope.h>
#include <spool/core/raw.h>

namespace spool {

using namespace detail;

const Tensor& Context::saved(std::size_t index) const {
  if (index >= saved_.size()) {
    fail("{}: saved({}) was asked for, but forward saved {} tensors", op_, index, saved_.size());
  }
  return saved_[index];
}

bool Context::needs_grad(std::size_t input) const {
  if (input >= needed_.size()) {
    fail("{}: needs_grad({}) was asked for, but there are {} inputs", op_, input, needed_.size());
  }
  return needed_[input];
}

namespace detail {

class CustomNode final : public Node {
 public:
  static std::vector<Tensor> run(std::string op, TensorList inputs, const CustomFunction& forward,
                                 CustomFunction rule) {
    Context context(op);
    for (const Tensor& input : inputs) context.needed_.push_back(is_recorded(input));
    std::vector<Tensor> given;
    std::vector<Tensor> computed;
    {
      const OpScope scope(op.c_str());
      {
        const NoGrad unrecorded;
        for (const Tensor& input : inputs) given.push_back(LayoutTrial::input(input));
        computed = forward(context, given);
      }
      for (const Tensor& value : computed) scope.check(value, inputs);
    }

    // Forward may return an input, or one tensor twice, so the outputs are new handles.
    std::vector<Tensor> results;
    std::vector<Tensor> differentiable;
    for (const Tensor& value : computed) {
      if (!value.defined()) fail("{}: forward returned an unset tensor", op);
      results.push_back(view(value, value.shape(), value.strides()));
      if (is_differentiable(value.dtype())) differentiable.push_back(results.back());
    }
    if (!is_recorded(inputs) || differentiable.empty()) return results;

    auto* node = new CustomNode(std::move(op), std::move(rule));
    connect(node, inputs, differentiable);
    for (const Tensor& result : results) node->is_on_tape_.push_back(result.requires_grad());
    for (Tensor& kept : context.saved_) {
      const auto is_kept = [&](const Tensor& other) { return other.is(kept); };
      const auto stand_in = std::find_if(given.begin(), given.end(), is_kept);
      if (stand_in != given.end()) kept = inputs[stand_in - given.begin()];
      const auto output = std::find_if(computed.begin(), computed.end(), is_kept);
      const bool is_input = std::any_of(inputs.begin(), inputs.end(), is_kept);
      const bool is_output = !is_input && output != computed.end();
      node->save(is_output ? results[output - computed.begin()] : kept);
      // The tape does not know how any other value depends on the inputs.
      if (!is_input && !is_output && kept.defined() && is_differentiable(kept.dtype())) {
        node->once_differentiable();
      }
    }
    node->saved_count_ = context.saved_.size();
    return results;
  }

  void apply(Backward& tape) override {
    Context context(op_);
    for (std::size_t i = 0; i < saved_count_; ++i) context.save(LayoutTrial::input(tape.saved(i)));
    for (std::size_t i = 0; i < inputs.size(); ++i) context.needed_.push_back(tape.needs(i));

    std::vector<Tensor> received;
    received.reserve(is_on_tape_.size());
    std::size_t output = 0;
    for (const bool is_on_tape : is_on_tape_) {
      received.push_back(is_on_tape ? LayoutTrial::gradient(traceable(tape.grad(output++)))
                                    : Tensor());
    }
    std::optional<TapeWatch> watch;
    // gradcheck can do better than an error: it shows which second derivative is wrong.
    if (grad_enabled() && !LayoutTrial::is_running()) watch.emplace();
    const std::vector<Tensor> gradients = rule_(context, received);
    const bool has_left_tape = watch && watch->was_left();
    watch.reset();
    if (gradients.size() != inputs.size()) {
      fail<Error>("{}: backward returned {} gradients for {} inputs", op_, gradients.size(),
                  inputs.size());
    }
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const Tensor& gradient = gradients[i];
      const bool is_untraced =
          grad_enabled() && gradient.defined() && (has_left_tape || !gradient.requires_grad());
      tape.set(i, is_untraced ? tape.without_derivative(gradient) : gradient);
    }
  }

 private:
  CustomNode(std::string op, CustomFunction rule)
      : Node(nullptr), op_(std::move(op)), rule_(std::move(rule)) {
    name = op_.c_str();
  }

  /// Under create_graph the incoming gradient always needs a gradient itself, so that a result
  /// with no graph shows that the rule left the tape.
  static Tensor traceable(const Tensor& gradient) {
    if (!grad_enabled() || gradient.requires_grad()) return gradient;
    return alias(gradient).set_requires_grad(true);
  }

  std::string op_;
  CustomFunction rule_;
  std::vector<bool> is_on_tape_;  ///< For each of forward's results.
  std::size_t saved_count_ = 0;
};

std::vector<Tensor> run_custom_op(std::string name, TensorList inputs,
                                  const CustomFunction& forward, CustomFunction backward) {
  return CustomNode::run(std::move(name), inputs, forward, std::move(backward));
}

}  // namespace detail
}  // namespace spool
