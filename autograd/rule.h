// What an op's rules see: Backward in reverse mode, and Forward in forward mode.
#pragma once

#include <cstdint>
#include <forward_list>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <spool/autograd/grad_mode.h>
#include <spool/autograd/gradient_sum.h>
#include <spool/autograd/node.h>
#include <spool/core/error.h>

namespace spool::detail {

/// A custom op lacks the derivative that was asked for.
struct NoDerivative : Error {
  using Error::Error;
};

/// A node, as any of its rules sees it. Recording is on only if the rule's results must be
/// differentiable in turn (ask grad_enabled()).
class Rule {
 public:
  explicit Rule(Node& node) : node_(node) {}

  const Tensor& saved(std::size_t index);
  /// The same where an Operand was saved.
  Operand saved_operand(std::size_t index) {
    const Tensor& tensor = saved(index);
    const Scalar* number = node_.saved_number(index);
    return number != nullptr ? Operand(*number) : Operand(tensor);
  }
  std::size_t input_count() const { return node_.inputs.size(); }
  std::size_t output_count() const { return node_.outputs.size(); }
  const TensorType& output(std::size_t index) const { return node_.outputs[index]; }
  Node& node() const { return node_; }

 protected:
  /// `result`, made to depend on the node's inputs and on `received` by a step that throws.
  Tensor behind_barrier(const Tensor& result, TensorList received) const;

 private:
  Node& node_;
  std::forward_list<Tensor> saved_outputs_;  ///< Put back on the tape, while recording is on.
};

/// What a rule sees of the backward pass. It runs only if some input's gradient is needed.
class Backward : public Rule {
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

  bool needs(std::size_t input) const { return targets_[input] != nullptr; }
  /// The shape, dtype and device of an input whose gradient is needed.
  const TensorType& input(std::size_t index) const {
    if (broadcast_type_ != nullptr) return *broadcast_type_;
    const Edge& edge = node().inputs[index];
    return edge.node()->outputs[edge.output];
  }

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
  friend class Forward;

  /// Taking a gradient may record a sum, which needs recording on and must precede any barrier.
  void take_all_grads();
  void check_type(std::size_t input, const Shape& shape, const Tensor& values) const;

  GradientSum* received_;
  GradientSum* const* targets_;
  SmallVector<Tensor, 1> grads_;
  RowSparse sparse_;
  /// If set, the rule is told that every input has this type, and so sums no gradient.
  const TensorType* broadcast_type_ = nullptr;
  bool forbids_derivative_ = false;
};

/// What a rule sees of one direction in forward mode. It runs only if some input has a tangent.
class Forward : public Rule {
 public:
  /// `tangents` has one entry for each input, unset where the tangent is zero.
  Forward(Node& node, std::vector<Tensor> tangents);
  Forward(Forward&&) = default;
  virtual ~Forward() = default;

  bool has_tangent(std::size_t input) const { return tangents_[input].defined(); }
  /// Like the input, with any strides, or unset.
  const Tensor& tangent(std::size_t input = 0) const { return tangents_[input]; }
  const std::vector<Tensor>& tangents() const { return tangents_; }

  /// Adds a term, which has the output's type and may be a view, to the tangent of an output.
  virtual void add(Tensor term, std::size_t output = 0);
  /// For an elementwise op: what `vjp` gives an input for this gradient, before it is summed to the
  /// input's shape. The output's shape broadcasts to the gradient's.
  Tensor times_slope(std::size_t input, Tensor gradient) const;
  /// `term`, made to depend on all that the rule could have read, by a step that throws.
  Tensor without_derivative(const Tensor& term) const { return behind_barrier(term, tangents_); }

  /// The tangent of each output, unset where it was given no term.
  std::vector<Tensor> take_results();

 private:
  std::vector<Tensor> tangents_;
  std::vector<GradientSum> sums_;
};

/// The tangent rule of any node whose `vjp` is made of ops. That is linear in the gradient, so
/// differentiating it by the gradient gives its transpose. Throws NoDerivative for other nodes.
void transpose_vjp(std::span<Forward> directions);

}  // namespace spool::detail
