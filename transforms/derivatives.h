// Derivatives of a function as values.
//
// The function is given its own handles to the inputs, so they need no gradient and are left as
// they are. It is called once, but see jvp. An input of an integer or boolean dtype is passed
// through, and its results are unset. Where the output does not depend on an input, the result is
// zeros.
#pragma once

#include <functional>
#include <vector>

#include <spool/core/options.h>
#include <spool/core/tensor.h>

namespace spool {

using TensorFunction = std::function<Tensor(const std::vector<Tensor>&)>;

struct DerivativeOptions {
  ByName by_name = ByName();
  /// Records the results, so that they can be differentiated and these calls can nest.
  bool create_graph = false;
};

struct VjpResult {
  Tensor output;
  std::vector<Tensor> gradients;  ///< One for each input.
};

/// The output, and the gradients that `cotangent`, shaped like it, gives the inputs.
VjpResult vjp(const TensorFunction& function, TensorList inputs, const Tensor& cotangent,
              const DerivativeOptions& options = {});

struct JvpResult {
  Tensor output;
  Tensor tangent;  ///< Shaped like the output.
};

/// The output, and its derivative along `tangents`: one for each input, unset for one that is held
/// fixed. This is forward mode: one pass, which keeps no tape unless create_graph is set. A
/// function that calls `grad` or `backward` itself does need one, and is started again with it.
JvpResult jvp(const TensorFunction& function, TensorList inputs, TensorList tangents,
              const DerivativeOptions& options = {});

/// For each input, a tensor with the output's axes and then that input's. It takes a backward pass
/// for each element of the output or, if they are fewer, a tangent for each of the inputs'. Real
/// dtypes only: for complex ones use jvp or vjp.
std::vector<Tensor> jacobian(const TensorFunction& function, TensorList inputs,
                             const DerivativeOptions& options = {});

/// For a real output of one element: block [i][j] has the axes of input i and then of input j.
std::vector<std::vector<Tensor>> hessian(const TensorFunction& function, TensorList inputs,
                                         const DerivativeOptions& options = {});

/// The Hessian times `vectors`, which are as jvp's tangents, without forming it: one result for
/// each input. Inputs may be complex.
std::vector<Tensor> hvp(const TensorFunction& function, TensorList inputs, TensorList vectors,
                        const DerivativeOptions& options = {});

}  // namespace spool
