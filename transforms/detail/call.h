// Calling the user's function for one of the transforms.
#pragma once

#include <string_view>
#include <vector>

#include <spool/autograd/forward_mode.h>
#include <spool/autograd/grad_mode.h>
#include <spool/transforms/derivatives.h>

namespace spool::detail {

/// One call of a function, on handles of its own. Recording is on while the object lives.
class Call {
 public:
  using Tensors = std::vector<Tensor>;

  /// Makes the handles. With `create_graph` they stay connected to the inputs.
  Call(const char* op, TensorList inputs, bool create_graph);

  /// Calls the function, and checks its result.
  void run(const TensorFunction& function);

  const Tensors& inputs() const { return inputs_; }
  const Tensor& output() const { return output_; }
  /// A result as the caller should have it.
  Tensor handed_back(const Tensor& result) const;

  /// The recorded gradients of an output that is one real number.
  Tensors scalar_gradient() const;

  /// Throws unless there is one for each input, which is unset or like the input.
  void check_directions(std::string_view noun, TensorList directions) const;
  void check_like(std::string_view name, const Tensor& x, std::string_view model_name,
                  const Tensor& model) const;
  /// Throws if an input or the output is complex.
  void check_real() const;

 private:
  GradMode recording_{true};
  const char* op_;
  bool create_graph_;
  Tensors inputs_;
  Tensor output_;
};

/// A Call that has run, and whose tape is kept even inside jvp.
class RecordedCall : KeepTape, public Call {
 public:
  RecordedCall(const char* op, const TensorFunction& function, TensorList inputs, bool create_graph)
      : Call(op, inputs, create_graph) {
    run(function);
  }
};

}  // namespace spool::detail
