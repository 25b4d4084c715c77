#pragma once

#include <cstdint>
#include <forward_list>
#include <memory>
#include <utility>

#include <spool/autograd/grad_mode.h>
#include <spool/autograd/gradient_sum.h>
#include <spool/autograd/node.h>

namespace spool::detail {

/// What a rule sees of the backward pass. It runs only if some input's gradient is needed, and
/// with recording on only under create_graph (ask grad_enabled()).
class Backward {
 public:
  /// `received` has one entry for each output; `targets` one for each input, null if not needed.
  Backward(Node& node, GradientSum* received, GradientSum* const* targets);

  /// The gradient of an output, dense, with any strides; zeros if none arrived.
  const Tensor& grad(std::size_t output = 0);
  /// The same, for its last use. Handing it on costs less than sharing it.
  Tensor take_grad() {
    grad();
    return std::move(grads_[0]);
  }
  bool has_grad(std::size_t output) const {
    return grads_[output].defined() || !received_[output].empty();
  }
  /// After Node::accept_row_sparse: the first output's gradient if it is row-sparse, else null.
  const RowSparse* sparse_grad() const { return sparse_.values.defined() ? &sparse_ : nullptr; }

  /// Whether the outputs' gradients hold under half as many elements as the outputs.
  bool is_mostly_zero() const;

  const Tensor& saved(std::size_t index);
  /// The same where an Operand was saved.
  Operand saved_operand(std::size_t index) {
    const Tensor& tensor = saved(index);
    const Scalar* number = node_.saved_number(index);
    return number != nullptr ? Operand(*number) : Operand(tensor);
  }
  std::size_t input_count() const { return node_.inputs.size(); }
  std::size_t output_count() const { return node_.outputs.size(); }
  bool needs(std::size_t input) const { return targets_[input] != nullptr; }
  /// The shape, dtype and device of an input whose gradient is needed.
  const TensorType& input(std::size_t index) const {
    const Edge& edge = node_.inputs[index];
    return edge.node()->outputs[edge.output];
  }
  const TensorType& output(std::size_t index) const { return node_.outputs[index]; }

  /// Gives an input its gradient, which must have its shape, dtype and device and may be a view.
  /// An input that is given none has gradient zero. Does nothing if the input needs none.
  void set(std::size_t input, Tensor gradient);
  /// Only with recording off: a row-sparse gradient carries no graph.
  void set(std::size_t input, RowSparse gradient);
  /// Gives an input all that another pass has summed for it, in the form that it has there.
  void set(std::size_t input, GradientSum gradient);
  /// For an op whose output is `subset` of its first input: passes the output's gradient back, if
  /// there is one, without making it as large as the input. Use this in place of grad(output).
  void pass_back(std::unique_ptr<const Subset> subset, std::size_t output = 0);

  /// Runs the node's rule.
  void run();
  /// `gradient`, made to depend on all that the rule could have read, by a step that throws.
  Tensor without_derivative(const Tensor& gradient);

 private:
  /// Taking a gradient may record a sum, which needs recording on and must precede any barrier.
  void take_all_grads();
  void check_type(std::size_t input, const Shape& shape, const Tensor& values) const;

  Node& node_;
  GradientSum* received_;
  GradientSum* const* targets_;
  SmallVector<Tensor, 1> grads_;
  std::forward_list<Tensor> saved_outputs_;  ///< Put back on the tape, under create_graph.
  RowSparse sparse_;
  bool forbids_derivative_ = false;
};

}  // namespace spool::detail
